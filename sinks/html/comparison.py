"""The page of a diff."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pandas as pd

from optap.charts import bars
from optap.charts.markup import Markup, clipped, join, tag
from optap.charts.steps import STEPS_WORTH_A_CHART, step_lines
from optap.charts.style import NothingToShow
from optap.query.query import Query
from optap.reports.columns import ReportTable
from optap.reports.comparison import DIFF
from optap.reports.data import ReportData
from optap.sinks.html.overview import about
from optap.sinks.html.page import Section, banner, page, tile
from optap.util.text import format_duration, sentence

_TONES = {"slower": "bad", "faster": "good"}
_TILES = {
    ("step", "host"): "Step",
    ("run", "host"): "Whole run",
    ("outside", "host"): "Time outside ops",
    ("rest", "host"): "Work outside steps",
    ("total", "device"): "Device time",
    ("total", "host"): "Host time in ops",
}
_WORK = ["op", "kernel"]


def diff_page(queries: Sequence[Query], names: Sequence[str], changes: pd.DataFrame, remarks: Sequence[str]) -> str:
    """`changes` is the diff of the two sessions, and `remarks` all that the command says about it."""
    sides = [*map(ReportData, queries)]
    steps = {side: it.steps for side, it in zip("AB", sides, strict=True)}
    title = " → ".join(clipped(name, 100) for name in names)
    header = join(
        tag("h1", title, tag("span", "simulated", class_="badge unclear") if changes.attrs["simulated"] else None),
        (
            tag("p", tag("b", f"{side}: {clipped(name, 100)}"), " · ", about(data), class_="hint")
            for side, name, data in zip("AB", names, sides, strict=True)
        ),
        banner([remark if remark.startswith(tuple(names)) else sentence(remark) for remark in remarks]),
        tag("dl", _tiles(changes), class_="tiles"),
    )
    charts = {
        "On the device": lambda: bars.changes(changes, "device"),
        "On the host": lambda: bars.changes(changes, "host"),
    }
    work, parts = changes[changes["kind"].isin(_WORK)], changes[~changes["kind"].isin(_WORK)]
    work = work.loc[work["delta_ns"].abs().sort_values(ascending=False, kind="stable").index]
    tables = {
        "Changed": lambda: _table(work[work["change"] != "same"], "No op or kernel changed."),
        "All": lambda: _table(work, "There are no ops or kernels to compare."),
    }
    hint = "A change counts if it is larger than the noise, or explains the step's change. Ops show self time."
    sections = [
        Section("Step, causes and ranges").add({"": lambda: _table(parts, "There is nothing to compare.")}),
        Section("Largest changes").add(charts),
        Section("Ops and kernels", hint, "Search ops and kernels").add(tables, as_tabs=True),
    ]
    if any(rows["step"].nunique() >= STEPS_WORTH_A_CHART for rows in steps.values()):
        sections.append(Section("Steps").add({"": lambda: step_lines(steps)}))
    return page(f"{title} · optap", header, sections)


def _tiles(changes: pd.DataFrame) -> Iterator[Markup]:
    for row in changes[changes["kind"].isin([kind for kind, _ in _TILES])].to_dict("records"):
        times = f"{format_duration(row['a_ns'])} → {format_duration(row['b_ns'])}, {row['change']}"
        name = _TILES[row["kind"], row["clock"]]
        yield tile(name, _percent(row["a_ns"], row["b_ns"]), times, _TONES.get(row["change"], ""))
    counts = changes.loc[changes["kind"].isin(_WORK), "change"].astype(str).value_counts()
    for change, beside in (("slower", "new"), ("faster", "gone")):
        count = counts.get(change, 0)
        yield tile(f"Rows {change}", f"{count:,}", f"{counts.get(beside, 0):,} {beside}", _TONES[change] * bool(count))


def _percent(a_ns: int, b_ns: int) -> str:
    return f"{b_ns / a_ns - 1:+,.1%}" if a_ns else "-"


def _table(rows: pd.DataFrame, if_empty: str) -> ReportTable:
    if rows.empty:
        raise NothingToShow(if_empty)
    return DIFF.table(rows)
