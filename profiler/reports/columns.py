"""A report's column, with its unit, heading and meaning; a table of them; and the columns that reports share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from optap.util.text import format_bytes, format_duration, printable

_UNIT_BY_SUFFIX = {"_ns": "ns", "bytes": "bytes", "share": "share"}
_IDS = {"device", "pid", "rank_id", "step"}


class ReportColumn(NamedTuple):
    name: str
    unit: str  # ns, bytes, share, count, id, name (the program's own text), text, flag, or a rate such as GB/s
    heading: str
    meaning: str
    least_width: int | None = None  # a terminal may shorten its cells to this
    signed: bool = False

    @classmethod
    def undeclared(cls, name: str) -> ReportColumn:
        """For a frame that is no report. The name gives the unit."""
        unit = next((unit for suffix, unit in _UNIT_BY_SUFFIX.items() if name.endswith(suffix)), "id" * (name in _IDS))
        words = name.replace("gb_per_s", "GB/s").removesuffix("_ns").removesuffix("_bytes").replace("_", " ")
        return cls(name, unit, words, "")

    def format(self, value: Any) -> str:
        if pd.isna(value):
            return "-"
        if isinstance(value, str):
            return printable(value)
        sign = "+" if self.signed and value > 0 else ""
        if self.unit == "ns":
            return sign + format_duration(value) if value else "-"
        if self.unit == "bytes":
            return format_bytes(value)
        if self.unit == "share":
            return f"{value:.1%}"
        if self.unit == "flag":
            return "yes" if value else ""
        if self.unit == "%":
            return f"{value:+,.{0 if abs(value) >= 100 else 1}f}%"
        if isinstance(value, float):
            return f"{value:,.{0 if abs(value) >= 100 or (self.unit == 'count' and value.is_integer()) else 2}f}"
        return f"{value:,}" if type(value) is int and self.unit != "id" else printable(str(value))

    def is_blank(self, values: pd.Series[Any]) -> bool:
        return not any(self.unit == "id" or value != 0 for value in values.dropna().tolist())


class ReportTable(NamedTuple):
    """Rows for people. If they have `short_name`, it is shown in place of the first column."""

    rows: pd.DataFrame
    columns: Sequence[ReportColumn]
    bars: Sequence[str] = ()
    notes: Sequence[str] = ()


RANK = ReportColumn("rank_id", "id", "rank", "The rank in a distributed job.")
PID = ReportColumn("pid", "id", "pid", "The process.")
DEVICE = ReportColumn("device", "id", "device", "The device's number in the devices frame. Tables show its name.")
SHORT_NAME = ReportColumn("short_name", "name", "", "The name without namespaces and parameters, as tables show it.")
INPUT_SHAPES = ReportColumn("input_shapes", "text", "", "The shape of each input, as a JSON list.")
INPUT_DTYPES = ReportColumn("input_dtypes", "text", "", "The data type of each input, as a JSON list.")
SHAPES = ReportColumn("shapes", "name", "shapes", "The shapes of the inputs.", least_width=20)
DTYPE = ReportColumn("dtype", "name", "dtype", "The data type of the first tensor among the inputs.")
P50 = ReportColumn("p50_ns", "ns", "p50", "The median duration of one call.")
P99 = ReportColumn("p99_ns", "ns", "p99", "The 99th percentile of the duration of one call.")
COMPUTE = ReportColumn("compute_ns", "ns", "compute", "Time in which a compute kernel was running.")
COMMUNICATION = ReportColumn("communication_ns", "ns", "comm", "Time in which a communication kernel was running.")
OVERLAP = ReportColumn("overlap_ns", "ns", "overlap", "Time in which compute and communication ran together.")
SPAN = ReportColumn("span_ns", "ns", "span", "From the start of the first task on a device to the end of the last.")
IDLE = ReportColumn("idle_ns", "ns", "idle", "The part of the span in which no kernel or transfer was running.")
IN_OPS = ReportColumn("op_ns", "ns", "in ops", "Host time inside ops.")
