"""What a session is, in a few lines. A notebook shows this, and the HTML report begins with it."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterator

from optap.advice.examination import AT_A_GLANCE
from optap.analysis.caveats import losses
from optap.analysis.summaries import has_ops
from optap.charts.markup import Markup, clipped, tag
from optap.hardware.device_names import product_name
from optap.query.excerpts import EVENT_FRAMES
from optap.query.query import Query
from optap.reports.columns import ReportColumn
from optap.reports.data import ReportData, describe
from optap.reports.explanation import Explained, explain
from optap.reports.kernels import TYPE
from optap.reports.ops import OP
from optap.reports.verdict import HEADLINES
from optap.store.metadata import SessionInfo
from optap.util.text import count_rows, format_duration, plural, sentence

MOST_ROWS_READ = 2_000_000  # displaying a value must not keep anyone waiting

_TOP, _MOST_LISTED = 8, 4
_CELL = "padding:2px 12px 2px 0;border:0;background:none;white-space:nowrap;text-align:"
_ACCENT = "rgba(76,134,232,.3)"


def command_of(info: SessionInfo) -> str:
    commands = (producer.status.command for producer in info.producers.values() if producer.status.command)
    command = next(commands, [""])
    is_notebook = command[0].endswith("ipykernel_launcher.py")
    return clipped(shlex.join(command), 300) if command[0] and not is_notebook else ""


def hardware(data: ReportData) -> str:
    """Such as "8 x NVIDIA H100". The CPU counts only where there is nothing else."""
    devices = data.devices
    accelerators = devices[devices["runtime"] != "host"]
    counts = Counter(
        "simulated " * row["simulated"] + clipped(product_name(row), 60)
        for row in (accelerators if len(accelerators) else devices.drop_duplicates("name")).to_dict("records")
    )
    names = [f"{count:,} \N{MULTIPLICATION SIGN} " * (count > 1) + name for name, count in counts.most_common()]
    return ", ".join(names[:_MOST_LISTED] + ["…"] * (len(names) > _MOST_LISTED))


def losses_of(info: SessionInfo) -> list[str]:
    return [*map(sentence, losses(info))]


def summary_html(query: Query) -> Markup:
    """Past MOST_ROWS_READ, only what the manifest and the devices frame say."""
    data, info = ReportData(query), query.info
    stored = {frame.name: query.stored_rows(frame) for frame in EVENT_FRAMES}
    is_small, is_filtered = sum(stored.values()) <= MOST_ROWS_READ, query.is_filtered
    rows = data.stats.rows if is_small else stored
    facts = {
        "Command": command_of(info),
        "Narrowed to": is_filtered and clipped(describe(query.row_filter, query), 200),
        "Devices": hardware(data),
        "Length": is_small and _length(data),
        "Records in the whole session" if is_filtered and not is_small else "Records": count_rows(rows) or "none",
    }
    cautions = ["Device times are simulated, not measured."] * data.simulated + losses_of(info) + info.all_warnings
    hint = "Next: .explain(), .advice(), .op_summary(), .plot.timeline(), .narrow(steps=...)"
    return tag(
        "div",
        tag("div", tag("b", "optap session "), tag("code", str(query.directory))),
        verdict_html(explained) if is_small and (explained := explain(query, AT_A_GLANCE)).verdict else None,
        _table(
            [_cell(name, "left;opacity:.65"), _cell(text, "left;white-space:normal")]
            for name, text in facts.items()
            if text
        ),
        [tag("div", "⚠ ", clipped(caution, 400), style="color:#c9741a") for caution in cautions[: 2 * _MOST_LISTED]],
        _costliest(data) if is_small else None,
        tag("div", hint, style="opacity:.65"),
        style="font-size:13px;line-height:1.5",
    )


def verdict_html(explained: Explained) -> Markup:
    styles = dict.fromkeys(HEADLINES, "font-weight:600") | {"Causes": "font-family:monospace;font-size:.92em"}
    lines, heading = [], ""
    for lead, text in explained.verdict:
        heading = lead or heading
        style = f"left;white-space:pre-wrap;overflow-wrap:anywhere;{styles.get(heading, '')}"
        lines.append([_cell(lead, "left;opacity:.65;vertical-align:top"), _cell(clipped(text, 500), style)])
    return tag("div", _table(iter(lines)), tag("div", explained.rows.attrs["scope"], style="opacity:.65"))


def _length(data: ReportData) -> str:
    length = format_duration(data.stats.last_ns - data.stats.first_ns)
    steps = data.steps
    if steps.empty:
        return length
    median = format_duration(int(steps["duration_ns"].median()))
    return f"{length}; {plural(steps['step'].nunique(), 'step')}, median {median}"


def _costliest(data: ReportData) -> Markup | None:
    report, rows = (OP, data.ops) if has_ops(data.ops) else (TYPE, data.kernel_types)
    totals = {name: total for name in report.bars.split() if (total := rows[name].sum())}
    if not totals:
        return None
    name, *figures = map(report.column, ["name", "calls", *totals])
    lines = [[_heading(name, "left"), *(_heading(column, "right") for column in figures)]]
    for row in rows.head(_TOP).to_dict("records"):
        lines.append([_cell(clipped(row["name"], 70), "left"), _cell(f"{row['calls']:,}", "right")])
        for column, total in totals.items():
            bar = f"background:linear-gradient(90deg,{_ACCENT} {row[column] / total:.1%},transparent 0);min-width:9em"
            text = f"{format_duration(row[column])} · {row[column] / total:.0%}" if row[column] else "-"
            lines[-1].append(_cell(text, f"right;{bar}"))
    return _table(iter(lines))


def _heading(column: ReportColumn, side: str) -> Markup:
    return tag("td", column.heading, title=column.meaning, style=f"{_CELL}{side};font-weight:600")


def _cell(text: str, style: str) -> Markup:
    return tag("td", text, style=_CELL + style)


def _table(lines: Iterator[list[Markup]]) -> Markup:
    rows = (tag("tr", cells, style="background:none") for cells in lines)
    return tag("table", rows, style="margin:6px 0;border-collapse:collapse;table-layout:auto;font-size:inherit")
