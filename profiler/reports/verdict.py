"""An explanation in a few plain lines."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pandas as pd

from optap.advice.findings import label, listed, percent, took
from optap.analysis.explain.compiler import GRAPH_BREAK
from optap.analysis.explain.explanation import Explanation
from optap.analysis.explain.steps import slow_steps, step_times
from optap.analysis.explain.utilization import utilization
from optap.analysis.prediction import usual_step_ns
from optap.query.intervals import Intervals
from optap.query.phases import PHASES
from optap.util.stacks import line_label, shown_path
from optap.util.text import plural, printable

Verdict = list[tuple[str, str]]  # each line's heading, which is empty where the one before goes on, and its text

HEADING_WIDTH = 9
HEADLINES = ("Step", "Run")

_MOST_CAUSES, _MOST_NAMED = 5, 3
_NAME_WIDTH = 36
_LEAST_CAUSE, _LEAST_PHASE = 0.03, 0.005
_WELL_COVERED, _HALF_COVERED = 0.8, 0.5
_BOUND_BY = {
    "communication": "communication",
    "straggler": "waiting for another rank",
    "copy": "copies",
    "launch": "launching kernels",
    "sync": "waits that empty the device's queue",
    "python": "Python code",
    "gc": "garbage collection",
    "gil": "waiting for the GIL",
    "blocked": "sleep, I/O or a lock",
    "preempted": "waiting for a free core",
    "compile": "compiling",
    "profiler": "the profiler's own cost",
    "host": "the host",
    "other": "something that was not recorded",
}
_BLOCKED_BY = {
    "sleep": "sleeping",
    "lock": "waiting on a lock or a queue",
    "file": "file I/O",
    "socket": "the network",
    "child": "waiting for a subprocess",
}


def verdict(found: Explanation, table: pd.DataFrame, is_straggler: bool, more: Mapping[str, Iterable[str]]) -> Verdict:
    """`table` is the summed pieces, and `more` has further lines by their heading."""
    pieces = found.pieces
    times = step_times(pieces)
    parts = {
        "Step" if len(times) else "Run": [f"{_length(found, times)}. {_bound(found, table, is_straggler)}."],
        "Phases": _phases(table),
        "Causes": _causes(found, table, len(times)),
        "Device": _device(found),
        "Slowest": slowest(found),
        **more,
    }
    return [("" if at else heading, line) for heading, lines in parts.items() for at, line in enumerate(lines)]


def as_text(lines: Verdict) -> str:
    return "\n".join(heading.ljust(HEADING_WIDTH) + printable(text) for heading, text in lines)


def place(row: Mapping[Any, Any], prefix: str = "") -> str:
    """Such as "train.py:12 in main". The prefix `library_` gives the library's frame."""
    return line_label(row[f"{prefix}file"], row[f"{prefix}line"], row[f"{prefix}function"], shown_path)


def _length(found: Explanation, times: pd.Series[int]) -> str:
    simulated = ", predicted on a simulated device" * found.activity.simulated
    if len(times) < 2:
        return took(found.pieces["duration_ns"].sum()) + simulated
    spread = f"from {took(times.min())} to {took(times.max())}"
    median = usual_step_ns(times, found.activity.batches) if simulated else times.median()
    # The causes' times are means, which a few slow steps can move far from the median.
    mean = f", mean {took(times.mean())}" * bool(abs(times.mean() / max(median, 1) - 1) > 0.1)
    return f"{took(median)} (median of {len(times):,}, {spread}{mean}){simulated}"


def _bound(found: Explanation, table: pd.DataFrame, is_straggler: bool) -> str:
    shares = table.groupby("cause", observed=True)["share"].sum().sort_values(ascending=False)

    def named(cause: Any) -> str:
        rows = table[table["cause"] == cause]
        words = _BOUND_BY.get(cause) or ("kernels" if found.activity.on_device else "ops on the CPU")
        if cause == "blocked":
            words = _BLOCKED_BY.get(rows["detail"].iloc[0], words)
        if cause == "compile" and str(rows["detail"].iloc[0]).startswith(GRAPH_BREAK):
            words = "graph breaks"
        if rows.loc[rows["phase"] == "data", "share"].sum() * 2 > shares[cause]:
            words += " in the loader's workers" if rows["worker"].iloc[0] else " in loading data"
        return f"{words} ({percent(shares[cause])})"

    leading = shares.index[:2][shares.iloc[:2] * 2 > shares.iloc[0]]
    who = f"Rank {found.activity.rank} is the straggler, and is bound" if is_straggler else "Bound"
    return f"{who} by {', then by '.join(map(named, leading))}"


def _phases(table: pd.DataFrame) -> Iterator[str]:
    shares = table.groupby("phase", observed=True)["share"].sum()
    shown = [phase for phase in PHASES if shares.get(phase, 0) >= _LEAST_PHASE]
    if shown != ["other"]:
        yield ", ".join(f"{phase} {percent(shares[phase])}" for phase in shown)


def _causes(found: Explanation, table: pd.DataFrame, steps: int) -> Iterator[str]:
    topics = [rows for _, rows in table.groupby("topic", sort=False) if rows["share"].sum() >= _LEAST_CAUSE]
    cells = [
        (percent(rows["share"].sum()), took(rows["time_ns"].sum() // max(steps, 1)), rows["cause"].iloc[0])
        for rows in topics[:_MOST_CAUSES]
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for (share, time, cause), rows in zip(cells, topics, strict=False):
        yield f"{share:>{widths[0]}}  {time:>{widths[1]}}  {cause:<{widths[2]}}  {_about(found, rows)}".rstrip()


def _about(found: Explanation, rows: pd.DataFrame) -> str:
    """One topic: its phase, if it has mainly one, its hottest line, and what ran there."""
    top, total = rows.iloc[0], rows["share"].sum()
    phase = top["phase"] != "other" and rows.loc[rows["phase"] == top["phase"], "share"].sum() > 0.8 * total
    lines = len(rows.loc[rows["file"].notna(), ["file", "line"]].drop_duplicates())
    on_one_line = rows.loc[(rows["file"] == top["file"]) & (rows["line"] == top["line"]), "share"].sum() * 2 > total
    is_everywhere = top["cause"] in ("preempted", "launch") and not on_one_line
    where = "" if is_everywhere else _where(top.to_dict(), lines - 1)
    pieces = found.pieces
    if top["cause"] in ("compute", "communication", "copy"):
        own = pieces[(pieces["cause"] == top["cause"]) & (pieces["phase"] == top["phase"])]
        sizes = own.groupby("detail", observed=True)["duration_ns"].sum().nlargest(2)
        what = ", ".join(
            f"{label(name, _NAME_WIDTH)} {percent(ns / pieces['duration_ns'].sum())}" for name, ns in sizes.items()
        )
    elif top["detail"] == "lock" and not top["worker"]:
        waits = pieces[
            (pieces["cause"] == "blocked") & (pieces["file"] == top["file"]) & (pieces["line"] == top["line"])
        ]
        other = found.meanwhile(Intervals.of(waits))
        what = _what(top.to_dict()) if other is None else f"lock, while another thread was at {place(other.to_dict())}"
    elif top["cause"] == "python" and not where:
        what = "too few samples to name a line"
    else:
        what = _what(top.to_dict())
    return _joined(", ".join(filter(None, [top["phase"] if phase else "", where])), what)


def _where(row: Mapping[Any, Any], more_lines: int = 0) -> str:
    if not (where := place(row) or place(row, "library_")):
        return ""
    whose = "held at " if row["cause"] == "gil" else "a worker at " * bool(row["worker"])
    return whose + where + f" and {plural(more_lines, 'more line')}" * (more_lines > 0)


def _what(row: Mapping[Any, Any]) -> str:
    detail = label(row["detail"]) if isinstance(row["detail"], str) else ""
    is_informative = row["cause"] in ("python", "blocked", "gil", "compile") and isinstance(row["file"], str)
    return ", in ".join(filter(None, [detail, place(row, "library_") if is_informative else ""]))


def _joined(where: str, what: str) -> str:
    return f"{where} ({what})" if where and what else where or what


def _device(found: Explanation) -> Iterator[str]:
    activity, pieces = found.activity, found.pieces
    if activity.device is None:
        return
    length_ns = int(pieces["duration_ns"].sum())
    busy = f"busy {pieces.loc[pieces['busy'], 'duration_ns'].sum() / length_ns:.1%} of the time"
    name = "simulated " * activity.simulated + activity.device["name"].removeprefix("unknown")
    yield ", ".join(filter(None, [name, "" if activity.has_only_tasks else busy]))
    if not (used := utilization(activity, length_ns)):
        return
    rates = f"{percent(used.share)}: {used.tflop_per_s:,.1f} of {used.peak_tflops:,.0f} TFLOP/s in {used.precision}"
    known = f"FLOPs are known for {percent(used.covered)} of the kernels' time"
    if used.covered >= _WELL_COVERED:
        yield f"Model FLOPs utilization {rates}"
    elif used.covered >= _HALF_COVERED:
        yield f"Model FLOPs utilization {rates}, or more: {known}"
    else:
        yield f"Model FLOPs utilization unknown: {known}"


def slowest(found: Explanation) -> Iterator[str]:
    pieces, steps = found.pieces, found.activity.steps
    if (decodes := steps["stage"] == "decode").any():  # a prefill is meant to be slower
        pieces = pieces[pieces["step"].isin(steps["step"][decodes])]
    if not (slow := slow_steps(pieces)):
        return
    numbers, reason = [*map(str, slow.times.index)], slow.reason.to_dict()
    if len(numbers) > _MOST_NAMED:
        numbers[_MOST_NAMED:] = [f"{len(numbers) - _MOST_NAMED:,} more"]
    where = _joined(_where(reason), _what(reason)) if reason["cause"] != "preempted" else ""
    yield (
        f"Step{'s' * (len(numbers) > 1)} {listed(numbers)} took {took(slow.extra_ns)} longer than the rest, with "
        f"{took(slow.reason_ns)} more of {reason['cause']}{', mostly ' * bool(where)}{where}"
    )
