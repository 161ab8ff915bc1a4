"""Writes a command's result as a table, CSV or JSON."""

from __future__ import annotations

from pathlib import Path
from typing import IO

import pandas as pd

from optap.reports.columns import ReportTable
from optap.sinks.files.output import write_out
from optap.sinks.files.tables import write_csv, write_json
from optap.sinks.terminal.table import write_table

_WRITERS = {"csv": write_csv, "json": write_json}


def emit(
    frame: pd.DataFrame, format: str, output: Path | None, *, limit: int | None = None, table: ReportTable | None = None
) -> None:
    """Output that may be read without stderr says within itself that its times are simulated.

    `table` is how people see the frame, if that is declared.
    """
    simulated = frame.attrs.get("simulated") and "simulated" not in frame
    if simulated and format != "table":
        frame = frame.assign(simulated=True)

    def write(file: IO[str]) -> None:
        if format == "table":
            write_table(table or frame, file, limit=limit)
            if simulated and not file.isatty():
                file.write("(simulated times)\n")
        else:
            _WRITERS[format](frame.iloc[:limit], file)

    write_out(write, output, as_utf8=format == "csv")
