"""Writes one report as a table, CSV or JSON."""

from __future__ import annotations

from pathlib import Path

from optap.analysis.ranks import ranks_in, unrecorded_ranks
from optap.query.query import Query
from optap.reports.catalog import REPORTS, run_default
from optap.reports.data import ReportData
from optap.sinks.results import emit
from optap.sinks.terminal.messages import say


def emit_report(
    query: Query, by: str | None, format: str, output: Path | None, top: int | None, **options: object
) -> None:
    report, rows = (REPORTS[by], REPORTS[by].run(query, **options)) if by else run_default(query)
    if format == "table":
        data = ReportData(query)
        emit(rows, format, output, limit=top or report.rows_shown, table=report.table(rows, data))
        say(*report.notes(rows, data))
    else:
        emit(rows, format, output, limit=top)
    if report.lists_ranks and len(rows) and (missing := unrecorded_ranks(query, ranks_in(query))):
        say(missing)
