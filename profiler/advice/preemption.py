"""The rule for threads that are ready to run, and have no core."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd

from optap.advice.findings import Finding, sentences, took
from optap.advice.timeline import ProcessTimeline
from optap.query.columns import read
from optap.query.filters import THREAD
from optap.query.intervals import bounds
from optap.records import DEVICES, OFF_CPU
from optap.util.text import plural

_LEAST_SHARE = 0.1
_WANTS_A_CORE = 0.1  # of the time
_FEWER_THREADS = "lower OMP_NUM_THREADS or torch.set_num_threads(), and the DataLoader's num_workers"


def too_few_cores(timeline: ProcessTimeline) -> Iterator[Finding]:
    waiting = timeline.explanation.during("preempted") & timeline.whole
    if waiting.total_ns < _LEAST_SHARE * timeline.length_ns:
        return
    devices = read(timeline.scope.query, DEVICES, "rank_id", "host", "runtime", "allowed_cores", "quota_millicores")
    cpus = devices[devices["runtime"] == "host"]
    own = cpus[cpus["rank_id"] == timeline.rank]
    neighbours = cpus.loc[cpus["host"].isin(own["host"]), "rank_id"]
    threads = _demand(timeline, {timeline.rank, *neighbours})
    wanted, got = threads["wanted"].sum(), (threads["wanted"] - threads["waited"]).sum()
    busy = threads[threads["wanted"] >= _WANTS_A_CORE]
    allowed, quota = own["allowed_cores"].to_numpy().max(initial=0), own["quota_millicores"].to_numpy().max(initial=0)
    has_quota = 0 < quota / 1000 < (allowed or float("inf"))
    limit = quota / 1000 if has_quota else allowed
    is_own_demand = limit > 0 and got > 0.8 * limit and wanted > 1.1 * limit
    if is_own_demand and has_quota:
        remedy = f"Raise the container's CPU limit, or {_FEWER_THREADS} to fit it."
    elif is_own_demand:
        remedy = f"The job's threads compete with each other. Give it more cores, or {_FEWER_THREADS}."
    else:
        remedy = sentences(
            f"Other programs {'took' if limit else 'or a CPU limit took'} the cores. Stop them, or give this job "
            "cores of its own.",
            len(busy) > 1
            and len(timeline.ops)
            and f"Until then, {_FEWER_THREADS}: an op waits for the slowest of its threads.",
        )
    processes = busy.index.get_level_values("pid").nunique()
    yield Finding(
        "too_few_cores",
        "The program waits for a free core",
        sentences(
            f"It was ready to run and had no core for {took(waiting.total_ns)}.",
            len(busy)
            and f"{plural(len(busy), 'thread')} in {processes:,} process{'es' * (processes > 1)} wanted {wanted:.1f} "
            f"cores on average, and got {got:.1f}.",
            allowed and f"It may run on {plural(int(allowed), 'core')}.",
            has_quota and f"Its cgroup's quota is {limit:g} core{'s' * bool(limit != 1)}.",
        ),
        remedy,
        waiting,
        least_share=_LEAST_SHARE,
        causes=("preempted",),
    )


def _demand(timeline: ProcessTimeline, ranks: set[int]) -> pd.DataFrame:
    """By thread: the shares of the time in which it `wanted` a core, and `waited` for one."""
    whole = timeline.whole
    rows = timeline.scope.overlapping(OFF_CPU, None, whole, *THREAD, "state", "off_cpu_ns")
    rows = rows[rows["rank_id"].isin(ranks)]
    starts, ends = bounds(rows)
    away = whole.within(starts, ends) * (rows["off_cpu_ns"] / rows["duration_ns"].clip(lower=1)) / whole.total_ns
    is_blocked = rows["state"] == "blocked"
    threads = (
        rows.assign(end_ns=ends, blocked=away * is_blocked, waited=away * ~is_blocked)
        .groupby(THREAD)
        .agg({"start_ns": "min", "end_ns": "max", "blocked": "sum", "waited": "sum"})
    )
    # A thread is known to have lived only from its first row to its last.
    alive = whole.within(threads["start_ns"].to_numpy(), threads["end_ns"].to_numpy()) / whole.total_ns
    return threads.assign(wanted=(alive - threads["blocked"]).clip(lower=0))
