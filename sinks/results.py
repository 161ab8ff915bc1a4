"""Writes a command's result as a table, CSV or JSON."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import IO

import pandas as pd

from optap.analysis.summaries import UNATTRIBUTED
from optap.sinks.files.csv import write_csv
from optap.sinks.files.json import write_json
from optap.sinks.files.output import check_output, replacing
from optap.sinks.terminal.table import write_table

_WRITERS = {"csv": write_csv, "json": write_json}


def emit(frame: pd.DataFrame, format: str, output: Path | None, *, limit: int | None = None) -> None:
    """Output that may be read without stderr says within itself that its times are simulated."""
    simulated = frame.attrs.get("simulated") and "simulated" not in frame
    if simulated and format != "table":
        frame = frame.assign(simulated=True)

    def write(file: IO[str]) -> None:
        if format == "table":
            write_table(frame, file, limit=limit)
            if simulated and not file.isatty():
                file.write("(simulated times)\n")
        else:
            _WRITERS[format](frame.iloc[:limit], file)

    write_out(write, output, as_utf8=format == "csv")


def write_out(write: Callable[[IO[str]], object], output: Path | None, *, as_utf8: bool) -> None:
    if output is None:
        if as_utf8 and hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(encoding="utf-8")
        write(sys.stdout)
        return
    check_output(output)
    with replacing(output) as file:
        write(file)


def ops_for_people(summary: pd.DataFrame) -> pd.DataFrame:
    """Puts what ranks the rows first, and leaves out device columns when there was no device."""
    if summary["self_device_ns"].any():
        return summary[["name", "calls", "self_device_ns", "self_ns", "device_ns", "total_ns", "p50_ns", "p99_ns"]]
    with_share = summary.assign(share=summary["self_ns"] / max(1, summary["self_ns"].sum()))
    return with_share[["name", "calls", "self_ns", "share", "total_ns", "p50_ns", "p99_ns"]]


def has_ops(summary: pd.DataFrame) -> bool:
    return bool((summary["name"] != UNATTRIBUTED).any())
