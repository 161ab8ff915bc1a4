"""Reports as HTML tables. The page's script sorts, searches and unfolds them."""

from __future__ import annotations

from typing import Any

import pandas as pd

from optap.charts.markup import Markup, clipped, join, tag
from optap.charts.style import NothingToShow
from optap.reports.columns import ReportColumn, ReportTable
from optap.reports.data import ReportData
from optap.reports.declaration import Report
from optap.util.text import sentence

ROWS_UNFOLDED = 12

_TEXT_CHARACTERS, _FULL_NAME_CHARACTERS = 200, 1000


def report_table(data: ReportData, report: Report) -> ReportTable:
    query = data.excerpt_for(*report.excerpt_of).query
    inputs = (column for frame, names in report.inputs.items() for rows in query.scan(frame, names) for column in rows)
    if not report.inputs or any(column.null_count < len(column) for column in inputs):
        result, notes = data.analyze(report.analysis, *report.excerpt_of)
        if len(rows := report.part(result)):
            return report.table(rows, data)._replace(notes=[*notes, *map(sentence, report.notes(rows, data))])
    raise NothingToShow(f"There are no {report.needs}.")


def table_markup(table: ReportTable, most_rows: int) -> Markup:
    rows = table.rows.head(most_rows)
    numeric = {column.name for column in table.columns if rows[column.name].dtype.kind in "iuf"}
    largest = {name: rows[name].abs().max() for name in table.bars if name in numeric}

    def cell(column: ReportColumn, row: dict[Any, Any]) -> Markup:
        value = row[column.name]
        if column.name in numeric:
            return _number(column, value, largest.get(column.name))
        return _text(column, value, row.get("short_name", value) if column is table.columns[0] else value)

    lines = (
        tag("tr", (cell(column, row) for column in table.columns), hidden=at >= ROWS_UNFOLDED)
        for at, row in enumerate(rows.to_dict("records"))
    )
    head = tag("thead", tag("tr", (_heading(column, column.name in numeric) for column in table.columns)))
    return tag("div", tag("table", head, tag("tbody", lines), data_unfolded=ROWS_UNFOLDED), class_="scrolls")


def _heading(column: ReportColumn, is_number: bool) -> Markup:
    button = tag("button", column.heading, title=column.meaning.replace("`", ""))
    return tag("th", button, class_="number" if is_number else None, scope="col")


def _number(column: ReportColumn, value: Any, largest: float | None) -> Markup:
    if pd.isna(value):
        return tag("td", "-")
    bar = f"--bar:{abs(value) / largest:.1%}" if largest else None
    return tag("td", column.format(value), data_n=f"{value:.6g}" if isinstance(value, float) else value, style=bar)


def _text(column: ReportColumn, value: Any, short: Any) -> Markup:
    if not isinstance(value, str):
        return tag("td", "" if pd.isna(value) else column.format(value), class_="text")
    if column.name == "change":
        return tag("td", tag("span", value, class_=f"badge {value}"), class_="text")
    text = clipped(short, _TEXT_CHARACTERS)
    if text != value:
        text = tag("details", join(tag("summary", text), clipped(value, _FULL_NAME_CHARACTERS)))
    return tag("td", text, class_="code" if column.unit == "name" else "text")
