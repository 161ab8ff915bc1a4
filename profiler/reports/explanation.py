"""The explanation of a session's steps: its verdict, its rows, and what was examined."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import pandas as pd

from optap.advice.examination import NOTHING, PROJECTED, THOROUGH, Effort, Examination
from optap.advice.findings import percent, sentences, took
from optap.analysis.explain.device import MISSING_COLLECTIVE, NO_HOST, QUEUED
from optap.analysis.explain.examined import first_imports
from optap.analysis.explain.explanation import Explanation
from optap.analysis.explain.outliers import comparable_steps, explain_outliers
from optap.analysis.explain.table import COLUMNS, summed
from optap.analysis.explain.thread import RECORDING
from optap.analysis.graph_breaks import PLACE
from optap.analysis.out_of_memory import failure_line
from optap.analysis.ranks import rank_list, ranks_in, unrecorded_ranks
from optap.analysis.requests import describe_serving
from optap.analysis.sampling import describe_cost, sample_of
from optap.hardware.device_names import device_name
from optap.query.columns import MISSING, optional
from optap.query.intervals import Intervals
from optap.query.query import Query
from optap.records import OPS, SAMPLES
from optap.reports.columns import ReportColumn
from optap.reports.declaration import TableLayout
from optap.reports.throttling import throttling_lines
from optap.reports.verdict import Verdict, as_text, place, slowest, verdict
from optap.util.text import plural, sentence

_WORTH_A_NOTE = 0.02  # of the time examined
_NOTES = {
    NO_HOST: "The session has no record of the host, so why the device was idle for {} of the time is unknown.",
    QUEUED: "For {} of the time, tasks were queued and no recorded one ran: some of the device's work is missing.",
    MISSING_COLLECTIVE: "For {} of the time, queued tasks seem to have waited for collectives that are missing.",
}
_OWN, _LIBRARY = "The innermost frame in your own code.", "The innermost frame of all, if that is in a library."


def _with_places(rows: pd.DataFrame) -> pd.DataFrame:
    def places(prefix: str) -> pd.Series[str]:
        return pd.Series([place(row, prefix) or None for row in rows.to_dict("records")], rows.index, str)

    return rows.assign(
        step_ns=rows["time_ns"] // rows.attrs["steps"] if rows.attrs["steps"] > 1 else 0,
        where=places(""),
        library=places("library_"),
    )


EXPLANATION = TableLayout(
    columns=[
        ReportColumn("phase", "text", "phase", "data, forward, backward, optimizer or other."),
        ReportColumn("cause", "text", "cause", "What the step was waiting for."),
        ReportColumn("time_ns", "ns", "time", "Over all the steps examined."),
        ReportColumn("share", "share", "share", "Of the time examined."),
        *(ReportColumn(name, "name", name, _OWN) for name in ("file", "line", "function")),
        ReportColumn("detail", "name", "detail", "The main op, kernel, kind of wait or late rank.", least_width=20),
        *(ReportColumn(f"library_{name}", "name", "", _LIBRARY) for name in ("file", "line", "function")),
        ReportColumn("worker", "flag", "worker", "Whether the cause and the line are a loader worker's."),
    ],
    derived=[
        ReportColumn("step_ns", "ns", "a step", "The mean for one step."),
        ReportColumn("where", "name", "where", _OWN, least_width=30),
        ReportColumn("library", "name", "library", _LIBRARY, least_width=24),
    ],
    prepare=_with_places,
    shown="cause phase share time_ns step_ns? where? detail? library? worker?",
    bars="share",
)


class Explained(NamedTuple):
    rows: pd.DataFrame  # as `Session.explain` returns them
    verdict: Verdict


def explain(query: Query, effort: Effort = THOROUGH) -> Explained:
    return explanation_of(Examination(query, effort))


def explanation_of(examination: Examination) -> Explained:
    query, is_straggler = examination.query, examination.is_straggler
    found = examination.first.explanation if examination.first else None
    if found is None or found.pieces.empty:
        empty = pd.DataFrame({name: pd.Series(dtype=_dtype(name)) for name in COLUMNS})
        empty.attrs = {"examined_ns": 0, "steps": 0, "rank": None, "scope": NOTHING, "verdict": ""}
        return Explained(EXPLANATION.described(empty, query), [])
    if query.info.budgets:  # the usual step is not recorded
        found = replace(found, pieces=found.pieces[found.pieces["detail"] != RECORDING].reset_index(drop=True))
    table = summed(found.pieces)
    lines = verdict(found, table, is_straggler, _more(examination, found))
    rows = table[COLUMNS].assign(**{name: optional(table[name]) for name in ("line", "library_line")})
    steps = found.pieces.loc[found.pieces["step"] != MISSING, "step"].nunique()
    rows.attrs = {
        "examined_ns": int(rows["time_ns"].sum()),
        "steps": steps,
        "rank": found.activity.rank,
        "scope": sentences(*_scope(examination, found, steps)),
        "verdict": as_text(lines),
    }
    return Explained(EXPLANATION.described(rows, query), lines)


def _more(examination: Examination, found: Explanation) -> dict[str, Iterable[str]]:
    """What other analyses add to the verdict. A run ends with its own account of a failed allocation."""
    query = examination.within_reach
    memory = [*_leaks(examination), None if examination.effort.only_last_stored else failure_line(query)]
    return {
        "Clock": throttling_lines(
            query, _from_first_to_last(found) if query.info.budgets else Intervals.of(found.pieces)
        ),
        "Serving": describe_serving(query.with_unrecorded_steps() if query.info.budgets else examination.scope.source),
        "Compile": _graph_breaks(found.activity.compilations),
        "Memory": [line.removesuffix(".") for line in memory if line],
        **(_of_budget(examination, found) if query.info.budgets else {}),
    }


def _from_first_to_last(found: Explanation) -> Intervals:
    """Few readings of a device fall in the steps that a budget records."""
    examined = Intervals.of(found.pieces)
    return Intervals.between(examined.starts[:1], examined.ends[-1:])


def _of_budget(examination: Examination, found: Explanation) -> dict[str, Iterable[str]]:
    query, rank, pid = examination.within_reach, found.activity.rank, found.activity.pid
    steps = comparable_steps(query, rank, pid)
    others = steps.loc[~steps["recorded"].astype(bool), "duration_ns"]
    sampled = f"ops and kernels are from {sample_of(examination.query).words}"
    sampled += f"; the others took {took(others.median())} (median)" if 0 < len(others) < len(steps) else ""
    outliers = explain_outliers(query, rank, pid)
    whose = f"On rank {outliers.activity.rank}: " if outliers and outliers.activity.rank != rank else ""
    return {
        "Slowest": [whose + line for line in slowest(outliers)] if outliers else [],
        "Sampled": [sampled, *describe_cost(query)],
    }


def _leaks(examination: Examination) -> Iterator[str]:
    for finding, rank, _ in examination.leaks:
        where = place({**finding.source._asdict(), "function": None})
        whose = f" on rank {rank}" * (len(ranks_in(examination.within_reach.unfiltered())) > 1)
        yield f"{finding.message}{whose}{where and f', keeping tensors from {where}'}"


def _graph_breaks(compilations: pd.DataFrame) -> Iterator[str]:
    breaks = compilations[compilations["kind"] == "graph_break"].drop_duplicates(PLACE)
    if len(breaks):
        where = place(first := breaks.to_dict("records")[0]) or place(first, "library_")
        yield plural(len(breaks), "graph break") + f", {'the first ' * (len(breaks) > 1)}at {where}" * bool(where)


def _dtype(name: str) -> str:
    known = {"time_ns": "int64", "share": "float64", "line": "Int64", "library_line": "Int64", "worker": "bool"}
    return known.get(name, "category")


def _scope(examination: Examination, found: Explanation, steps: int) -> Iterator[object]:
    query, scope, activity, pieces = examination.within_reach, examination.scope, found.activity, found.pieces
    length_ns, ranks = int(pieces["duration_ns"].sum()), ranks_in(query.unfiltered())
    if not query.stored_rows(OPS):  # such ranks, as of JAX, have no devices
        ranks |= {rank for rank in query.unfiltered().values(SAMPLES, "rank_id") if rank >= 0}
    whose = f" of rank {activity.rank}{', the straggler' * examination.is_straggler}" * (len(ranks) > 1)
    where = "" if activity.device is None else f" on {device_name(activity.device.to_dict())}"
    yield examination.scope_sentence(steps, length_ns, where + whose)
    if imports_ns := first_imports(activity, found.tid).total_ns:
        yield f"The first {took(imports_ns)} went on imports, and is left out: include it with --time 0-."
    yield len(ranks) > 1 and scope.asked.ranks is None and f"Choose among ranks {rank_list(ranks)} with --ranks."
    yield len(ranks) > 1 and (missing := unrecorded_ranks(query, ranks)) and sentence(missing)
    yield examination.outside_steps([activity], length_ns)
    is_left_out = not steps and (activity.on_device or not found.is_sampled)
    if is_left_out and activity.between_requests.total_ns > _WORTH_A_NOTE * length_ns:
        yield "With no steps, waits outside ops and ranges are left out, as a server's would be."
    if activity.has_only_tasks:
        yield "This is the time of the simulated kernels alone. For the host's, add --devices cpu."
    elif activity.simulated:
        yield "The device is simulated, so these times are predicted."
        yield activity.is_projected and PROJECTED
    elif not (activity.on_device or activity.on_cpu):
        yield f"This is the host's time alone{', since kernels were not timed' * (scope.asked.devices is None)}."
    for detail, note in _NOTES.items():
        if (share := pieces.loc[pieces["detail"] == detail, "duration_ns"].sum() / length_ns) >= _WORTH_A_NOTE:
            yield note.format(percent(share))
    yield (
        query.info.budgets and len(activity.ops) and "Only recorded time is examined, less what recording added to it."
    )
    yield scope.is_unrecorded and "Their ops and kernels were not recorded, so ops count as `host`."
    if not found.is_sampled and found.during("host").total_ns > _WORTH_A_NOTE * length_ns:
        yield "There are no stack samples to say more of the host."
