"""Runs the rules, divides the time among their findings, and ranks them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from optap.advice import (
    arithmetic,
    communication,
    compiled,
    copies,
    cores,
    fallback,
    host_causes,
    loading,
    overhead,
    preemption,
    stalls,
    waiting,
)
from optap.advice.bound import bound
from optap.advice.costed_calls import CostedCalls
from optap.advice.examination import NOTHING, PROJECTED, THOROUGH, Effort, Examination
from optap.advice.findings import NO_SOURCE, Finding, listed, sentences
from optap.advice.timeline import ProcessTimeline, hottest, main_cause, source_of
from optap.analysis.ranks import missing_ranks
from optap.analysis.scope import ExaminedProcess, choose_processes, find_processes
from optap.query.columns import MISSING, optional
from optap.query.intervals import Intervals
from optap.query.query import Query
from optap.query.totals import categorical
from optap.util.text import sentence

_NO_KERNELS = "Kernels were launched but not timed, so the rules for devices could not run."
_BETWEEN_REQUESTS = (
    "Waits outside ops and ranges are left out, since this looks like a server waiting for requests. "
    "If it is a loop, call optap.step()."
)


@dataclass(frozen=True, eq=False)
class _Claim:
    finding: Finding
    rank: int
    saving_ns: int
    length_ns: int
    simulated: bool
    cause: str | None = None
    cause_ns: int = 0  # the part of the saving that has that cause


def advise(query: Query, effort: Effort = THOROUGH) -> pd.DataFrame:
    return advice_on(Examination(query, effort))


def advice_on(examination: Examination) -> pd.DataFrame:
    query, scope, effort, first = examination.query, examination.scope, examination.effort, examination.process
    processes = find_processes(scope) or [*filter(None, [first])]
    ranks = communication.summarize_ranks(scope.query, processes)
    missing = missing_ranks(query, ranks["rank_id"]) if len(ranks) else None
    others = [it for it in choose_processes(processes, ranks, effort.timelines) if not _is_same(it, first)]
    chosen = [first, *others][: effort.timelines] if first else []
    examined = [process.rank for process in chosen]
    matched = set(ranks.loc[ranks["matched"] > 0, "rank_id"])
    waiting = matched - set(ranks.loc[ranks["straggler"].astype(bool), "rank_id"])
    claims: list[_Claim] = []
    waits_ns: list[int] = []
    length_ns, is_projected, lacks_kernels, has_waits = 0, False, False, False
    for timeline in map(examination.timeline, chosen):
        claims += _claims(timeline, timeline.rank in matched, bool(missing))
        if timeline.rank in waiting:
            waits_ns.append(timeline.explanation.during("straggler").total_ns)
        length_ns = max(length_ns, timeline.length_ns)
        is_projected |= timeline.is_projected
        has_waits |= timeline.waits_for_requests.total_ns * 10 > timeline.length_ns
        lacks_kernels |= not (timeline.on_device or timeline.on_cpu)
    claims = _one_for_all_ranks(claims, examined)
    simulated = any(process.device is not None and process.device["simulated"] for process in processes)
    for finding, rank, saving_ns in communication.stragglers(ranks, missing):
        # In part of its wait, a rank may have had other work or no core.
        lost_ns = min(saving_ns, sum(waits_ns) // len(waits_ns) if waits_ns else length_ns)
        if lost_ns >= finding.least_share * length_ns > 0:
            claims.append(_Claim(finding, rank, lost_ns, length_ns, simulated, "straggler", lost_ns))
    for finding, rank, is_simulated in examination.leaks:
        claims.append(_Claim(finding, rank, 0, length_ns, is_simulated))
    advice = _frame(sorted(claims, key=lambda claim: -claim.saving_ns))
    advice.attrs = {
        "scope": sentences(
            examination.scope_sentence(len(scope.steps), length_ns) if processes else NOTHING,
            len(examined) < len(processes) and _in_detail(examined, len(processes)),
            examination.outside_steps(chosen, length_ns),
            missing and sentence(missing),
            has_waits and _BETWEEN_REQUESTS,
            is_projected and PROJECTED,
            lacks_kernels and _NO_KERNELS,
        ),
        "bound": bound(examination.first) if examination.first else "",
        "steps": len(scope.steps),
        "examined_ns": length_ns,
    }
    return advice


def _findings(timeline: ProcessTimeline, is_matched: bool, lacks_ranks: bool) -> Iterator[Finding]:
    """In the order in which they get to claim time: a known cause before a symptom."""
    yield from compiled.recompiled_functions(timeline)
    yield from waiting.recompilation(timeline)
    yield from loading.kernel_loading(timeline)
    yield from waiting.data_wait(timeline)
    yield from waiting.host_sync(timeline)
    yield from compiled.graph_break(timeline)
    yield from overhead.scalar_reads(timeline)
    yield from fallback.ai_cpu_fallback(timeline)
    yield from copies.pageable_copies(timeline)
    yield from copies.small_copies(timeline)
    yield from communication.exposed_communication(timeline, is_matched, lacks_ranks)
    yield from copies.exposed_copies(timeline)
    yield from overhead.launch_bound(timeline)
    yield from overhead.tiny_ops(timeline)
    yield from host_causes.host_causes(timeline)
    yield from stalls.host_stall(timeline)
    costed = CostedCalls(timeline)
    yield from arithmetic.unaligned_shapes(timeline, costed)
    yield from cores.idle_cores(timeline)
    yield from arithmetic.under_roofline(timeline, costed)
    yield from arithmetic.wide_matmuls(timeline, costed)
    yield from arithmetic.weight_bound(timeline, costed)
    yield from preemption.too_few_cores(timeline)


def _claims(timeline: ProcessTimeline, is_matched: bool, lacks_ranks: bool) -> Iterator[_Claim]:
    """A saving is what a replay gains without that time. No moment is claimed twice, so they fit in the whole."""
    for finding in _findings(timeline, is_matched, lacks_ranks) if timeline.length_ns else ():
        least_ns = finding.least_share * timeline.length_ns
        if (unclaimed := (finding.saved & timeline.whole) - timeline.claimed).total_ns < least_ns:
            continue
        pieces = timeline.pieces_in(unclaimed, *finding.causes)
        if (saved := Intervals.of(pieces)).total_ns < least_ns:
            continue
        if (share := timeline.gains.share(saved)) * saved.total_ns < least_ns or not share:
            continue
        timeline.claimed |= saved
        cause, cause_ns, source = finding.causes[0], 0, finding.source
        if len(pieces):
            main = main_cause(pieces)
            cause, cause_ns = main["cause"].iloc[0], int(main["duration_ns"].sum() * share)
            if source == NO_SOURCE and cause != "preempted":  # which is no line's fault
                source = source_of(hottest(main))
        finding = dataclasses.replace(finding, saved=saved, source=source)
        saving_ns = int(saved.total_ns * share)
        yield _Claim(finding, timeline.rank, saving_ns, timeline.length_ns, timeline.simulated, cause, cause_ns)


def _is_same(one: ExaminedProcess, other: ExaminedProcess | None) -> bool:
    def identity(process: ExaminedProcess) -> tuple[int, int, int]:
        return process.rank, process.pid, MISSING if process.device is None else process.device["device"]

    return other is not None and identity(one) == identity(other)


def _one_for_all_ranks(claims: list[_Claim], ranks: list[int]) -> list[_Claim]:
    """Ranks run side by side, so their savings are never added. The first is shown, unless another lost more."""
    alike: dict[tuple[str, str], list[_Claim]] = {}
    for claim in claims:
        alike.setdefault((claim.finding.rule, claim.finding.key), []).append(claim)
    merged = []
    for group in alike.values():
        most_ns = max(claim.saving_ns for claim in group)
        claim = next(claim for claim in group if claim.saving_ns >= 0.8 * most_ns)
        if len(set(ranks)) > 1:
            evidence = f"{claim.finding.evidence} {_how_widespread(claim.rank, {it.rank for it in group}, set(ranks))}"
            claim = dataclasses.replace(claim, finding=dataclasses.replace(claim.finding, evidence=evidence))
        merged.append(claim)
    return merged


def _how_widespread(shown: int, found: set[int], examined: set[int]) -> str:
    if len(found) == 1:
        return f"Only rank {shown} shows this."
    how_many = "Every rank examined shows" if found == examined else f"{len(found)} of {len(examined)} ranks show"
    return f"{how_many} this; the figures are rank {shown}'s."


def _overlap(one: _Claim, other: _Claim) -> bool:
    if one is other or not (one.saving_ns and other.saving_ns):
        return False
    rules = {one.finding.rule, other.finding.rule}
    if "straggler" in rules:  # whatever slows that rank is what the others wait for
        return one.rank == other.rank and "exposed_communication" not in rules
    shared_ns = one.finding.saved.overlap_ns(other.finding.saved)
    return shared_ns * 20 > min(one.saving_ns, other.saving_ns)


def _frame(claims: list[_Claim]) -> pd.DataFrame:
    findings = [claim.finding for claim in claims]
    overlaps = [dict.fromkeys(other.finding.rule for other in claims if _overlap(claim, other)) for claim in claims]
    return pd.DataFrame(
        {
            "rule": categorical([finding.rule for finding in findings]),
            "message": categorical([finding.message for finding in findings]),
            "saving_ns": np.array([claim.saving_ns for claim in claims], np.int64),
            "saving_share": np.array([claim.saving_ns / max(claim.length_ns, 1) for claim in claims], np.float64),
            "evidence": categorical([finding.evidence for finding in findings]),
            "remedy": categorical([finding.remedy for finding in findings]),
            "file": categorical([finding.source.file or None for finding in findings]),
            "line": optional([finding.source.line or MISSING for finding in findings]),
            "module": categorical([finding.source.module or None for finding in findings]),
            "rank_id": np.array([claim.rank for claim in claims], np.int64),
            "overlaps": categorical([", ".join(rules) or None for rules in overlaps]),
            "simulated": np.array([claim.simulated for claim in claims], np.bool_),
            "cause": categorical([claim.cause for claim in claims]),
            "cause_ns": np.array([claim.cause_ns for claim in claims], np.int64),
            "function": categorical([finding.source.function for finding in findings]),
        }
    )


def _in_detail(ranks: list[int], processes: int) -> str:
    some = sorted(set(ranks))
    which = f"rank{'s' if len(some) > 1 else ''} {listed([*map(str, some)])}"
    return f"Of {processes:,} devices or processes, only {len(ranks)} in detail ({which})."
