"""An explanation for people: the verdict, then the rows."""

from __future__ import annotations

from typing import IO

from optap.reports.explanation import EXPLANATION, Explained
from optap.reports.verdict import HEADING_WIDTH, HEADLINES
from optap.sinks.terminal.page import Page
from optap.sinks.terminal.table import write_table

_ROWS_SHOWN = 20


def write_verdict(explained: Explained, file: IO[str], command: str = "") -> None:
    page, heading = Page(file, pipe_width=120, widest=160), ""
    for lead, text in explained.verdict:
        heading = lead or heading
        page.write(text, "bold" * (heading in HEADLINES), lead=lead.ljust(HEADING_WIDTH), wrap=heading != "Causes")
    page.write(explained.rows.attrs["scope"], "dim")
    if command:
        page.write(f"For every line: {command}", "dim", wrap=False)


def write_explanation(explained: Explained, file: IO[str], limit: int | None = None) -> None:
    write_verdict(explained, file)
    if len(explained.rows):
        file.write("\n")
        write_table(EXPLANATION.table(explained.rows), file, limit=limit or _ROWS_SHOWN)
