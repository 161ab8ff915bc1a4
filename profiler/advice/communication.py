"""Rules for collectives. Time spent waiting for another rank is that rank's, and the rest is communication."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator

import pandas as pd

from optap.advice.findings import Finding, kernel_label, largest, listed, percent, sentences, took
from optap.advice.timeline import ProcessTimeline
from optap.analysis.ranks import rank_summary
from optap.analysis.scope import ExaminedProcess
from optap.errors import OptapWarning
from optap.frameworks.framework import Role
from optap.frameworks.kernel_names import without_serials
from optap.frameworks.ops import matcher
from optap.query.columns import MISSING, read
from optap.query.filters import PROCESS
from optap.query.grouping import first_known, matches
from optap.query.intervals import Intervals, bounds
from optap.query.query import Query
from optap.records import KERNELS, OPS
from optap.util.text import format_bytes, plural, sentence

_EXCHANGE = re.compile(r"send|recv|receive|all_?(to|2)_?all|a2a", re.IGNORECASE)  # which DDP's options do not affect
_EXPERTS = re.compile(r"dispatch|combine|notify|moe", re.IGNORECASE)
_SMALL_MESSAGE_BYTES = 1 << 20
_UNSEEN_WAITS = "This includes any wait for ranks that were not recorded."
_LEAST_MESSAGES = 10
_SLOWER_THAN_PEERS = 1.05


def exposed_communication(timeline: ProcessTimeline, is_matched: bool, lacks_ranks: bool) -> Iterator[Finding]:
    """`is_matched` says whether any of this rank's collectives were matched with other ranks'."""
    calls = timeline.tasks[timeline.tasks["communication"]]
    if calls.empty:
        return
    compute = Intervals.of(timeline.kernels) if timeline.on_device else timeline.explanation.during("compute")
    exposed = timeline.faster(calls, calls["duration_ns"]) if timeline.on_device else Intervals.of(calls)
    exposed &= timeline.explanation.during("communication", "straggler")
    if not exposed.total_ns:
        return
    exposed_ns = exposed.within(*bounds(calls))
    names = without_serials(first_known(calls["op_type"], calls["name"]))
    costliest = largest(names, exposed_ns)
    kinds = [f"{kernel_label(name)} ({took(min(ns, exposed.total_ns))})" for name, ns in costliest]
    waited = timeline.explanation.during("straggler").overlap_ns(exposed)
    longest = calls["duration_ns"].max()
    has_outlier = not is_matched and len(calls) > 2 and exposed_ns.max() * 2 > exposed.total_ns
    sizes = calls.loc[calls["bytes"] >= 0, "bytes"]
    are_small = len(sizes) >= _LEAST_MESSAGES * max(1, len(timeline.steps)) and sizes.mean() < _SMALL_MESSAGE_BYTES
    if has_outlier:
        remedy = "Load all ranks together to see whether one arrives late. If none does, send less or overlap it."
    elif _EXPERTS.search(kernel_label(costliest[0][0])):
        remedy = (
            "Split the batch in two, so that one half's experts compute while the other's tokens travel. Or send "
            "less: dispatch in FP8, balance the experts' load, or route each token to fewer nodes."
        )
    elif _EXCHANGE.search(costliest[0][0]):
        remedy = (
            "Start the exchange earlier (async_op=True) and compute something else before waiting for it, or send "
            "less: a narrower dtype, or a split of the model that keeps more of it on one node."
        )
    elif are_small:
        remedy = "Send fewer, larger messages: flatten tensors into one buffer, or raise DDP's bucket_cap_mb."
    elif exposed.total_ns - waited > compute.total_ns:
        remedy = (
            "There is too little compute to hide it, so communicate less: accumulate gradients under no_sync(), "
            "reduce in 16 bits, or give each rank a larger batch."
        )
    else:
        remedy = (
            "Start collectives earlier and wait for them later (async_op=True, DDP's buckets, FSDP's prefetch), "
            "or send less: reduce in 16 bits, or accumulate gradients under no_sync()."
        )
    yield Finding(
        "exposed_communication",
        "Communication is not hidden behind compute",
        sentences(
            f"{plural(len(calls), 'collective')} took {took(Intervals.of(calls).total_ns)}, and held up compute for "
            f"{took(exposed.total_ns)}, mostly in {listed(kinds)}. Compute took {took(compute.total_ns)}.",
            are_small and f"The mean message size is {format_bytes(int(sizes.mean()))}.",
            has_outlier and f"One call alone took {took(longest)}, which suggests a wait for another rank.",
            (not is_matched or lacks_ranks) and not has_outlier and _UNSEEN_WAITS,
            waited * 20 > exposed.total_ns and f"The {took(waited)} spent waiting for other ranks is not counted.",
        ),
        remedy,
        exposed,
        source=timeline.source(calls["op"], exposed_ns),
        least_share=0.05,
        causes=("communication",),
    )


def _cpu_compute(top_ops: pd.DataFrame) -> Intervals:
    return Intervals.of(top_ops[~matches(top_ops["name"], matcher(Role.COLLECTIVE))])


def summarize_ranks(query: Query, processes: list[ExaminedProcess]) -> pd.DataFrame:
    """The rank summary, except that on the CPU it is ops that collectives overlap with."""
    if len({process.rank for process in processes}) < 2:
        return pd.DataFrame(columns=["rank_id", "matched", "wait_ns", "straggler"])
    with warnings.catch_warnings(action="ignore", category=OptapWarning):  # the scope cuts through some collectives
        ranks = rank_summary(query)
    if on_cpu := {(process.rank, process.pid) for process in processes if process.device is None}:
        columns = (*PROCESS, "start_ns", "duration_ns")
        calls = read(query, KERNELS, *columns, "communication", only="communication")
        collectives = {process: Intervals.of(own) for process, own in calls.groupby(PROCESS)}
        ops = read(query, OPS, *columns, "name", "parent")
        for process, own in ops[ops["parent"] == MISSING].groupby(PROCESS):
            if process in on_cpu and process in collectives:
                overlap_ns = collectives[process].overlap_ns(_cpu_compute(own))
                ranks.loc[ranks["rank_id"] == own["rank_id"].iloc[0], "overlap_ns"] += overlap_ns
    return ranks


def stragglers(ranks: pd.DataFrame, missing: str | None) -> Iterator[tuple[Finding, int, int]]:
    """From the rank summary: each finding, its rank and its saving. `missing` names the ranks not compared."""
    if len(ranks) < 2:
        return
    # A wait that compute covers costs nothing.
    ranks = ranks.assign(lost_ns=ranks["wait_ns"].clip(upper=ranks["communication_ns"] - ranks["overlap_ns"]))
    late = ranks[ranks["straggler"]]
    if len(late):
        yield _slowest(late, ranks[~ranks["straggler"]], missing)
    elif ranks["matched"].any() and ranks["lost_ns"].any():
        worst = ranks.iloc[ranks["lost_ns"].argmax()]
        finding = Finding(
            "straggler",
            "Different ranks are late at different times, and the others wait",
            f"Over all collectives, each of {len(ranks):,} ranks waited about {took(ranks['wait_ns'].mean())} for the "
            "last to arrive. "
            + (f"{sentence(missing)} All may be waiting for one of those." if missing else "No one rank is to blame."),
            (
                "Load all ranks together to see whether one of the others is late. If none is, even"
                if missing
                else "Even"
            )
            + " out the work of each step: batch samples of similar length, and have all ranks collect garbage, log "
            "and save in the same steps.",
            least_share=0.05,
        )
        yield finding, int(worst["rank_id"]), int(ranks["lost_ns"].mean())


def _slowest(late: pd.DataFrame, peers: pd.DataFrame, missing: str | None) -> tuple[Finding, int, int]:
    cost = next((name for name in ("compute_ns", "op_ns") if late[name].all() and peers[name].all()), "step_p50_ns")
    worst = late.sort_values(["caused_wait_ns", cost]).iloc[-1]
    own_ns, usual_ns = int(worst[cost]), int(peers[cost].median())
    what = {"compute_ns": "kernels", "op_ns": "ops", "step_p50_ns": "median step"}[cost]
    works_longer = own_ns > _SLOWER_THAN_PEERS * usual_ns > 0
    if worst["matched"]:
        saving_ns = int(peers["lost_ns"].median())
    else:
        saving_ns = (own_ns - usual_ns) * (int(worst["steps"]) if cost == "step_p50_ns" else 1)
    others = [str(rank) for rank in late["rank_id"] if rank != worst["rank_id"]]
    finding = Finding(
        "straggler",
        f"Rank {worst['rank_id']} {'keeps the others waiting' if worst['matched'] else 'is slower than the others'}",
        sentences(
            worst["matched"]
            and f"It arrived last at {worst['arrived_last']:,} of {plural(int(worst['matched']), 'collective')}, and "
            f"the other ranks each waited about {took(peers['wait_ns'].median())}"
            + (f", {took(saving_ns)} of it with nothing else to do." if saving_ns < peers["wait_ns"].median() else "."),
            f"Its {what} took {took(own_ns)}, {percent(own_ns / usual_ns - 1)} more than theirs."
            if works_longer
            else f"Its {what} took no longer than theirs, so the delay is elsewhere on its host.",
            others and f"Also late: rank {listed(others[:8])}.",
            missing and f"{sentence(missing)} One of those may be later still.",
        ),
        "Check that it has no more data than the others. If not, look at what else runs on its "
        f"{'device' if cost == 'compute_ns' else 'host'}, and at the clocks and temperature there."
        if works_longer
        else "Look for work that only this rank does, such as logging or saving, and for slow storage or a busy host.",
    )
    return finding, int(worst["rank_id"]), max(saving_ns, 0)
