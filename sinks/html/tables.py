"""Frames as HTML tables. The page's script sorts, searches and unfolds them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from optap.charts.bars import signed_duration
from optap.charts.markup import Markup, clipped, join, tag
from optap.sinks.terminal.table import format_cell

ROWS_UNFOLDED = 12

_TEXT_CHARACTERS, _FULL_NAME_CHARACTERS = 200, 1000
_IN_CODE_FONT = {"name", "shapes", "dtype", "op_name", "top_holder", "top_op", "source", "module"}
# Any other column is headed by its own name.
_HEADINGS = {
    "self_device_ns": ("self device", "Kernels and transfers that the op itself launched"),
    "device_ns": ("device", "Kernels and transfers launched from anywhere inside it"),
    "self_ns": ("self host", "Time on the host outside child ops"),
    "host_total_ns": ("host", "Time on the host, with all that it called"),
    "p50_ns": ("p50", "The median call, within 1%"),
    "p99_ns": ("p99", "The 99th percentile of calls, within 1%"),
    "op_name": ("launched by", None),
    "on": ("device", None),
    "rank_id": ("rank", None),
    "op_ns": ("in ops", "Time on the host inside ops"),
    "busy_ns": ("device busy", "While a kernel or transfer that the step launched was running"),
    "overlap_ns": ("overlap", "Compute and communication at once"),
    "wait_ns": ("waited", "In collectives, for ranks that had not yet arrived"),
    "caused_wait_ns": ("awaited", "All that the other ranks waited for this one"),
    "arrived_last": ("last in", "Collectives that it was the last to reach"),
    "waited_for": ("for rank", "The rank that caused most of the waiting"),
    "tflop_per_s": ("TFLOP/s", None),
    "gflop_per_s": ("GFLOP/s", None),
    "gb_per_s": ("GB/s", None),
    "best_gb_per_s": ("best GB/s", None),
    "flops_per_byte": ("FLOP/B", "FLOPs for each byte that must be read or written"),
    "roof_share": ("of roof", "Of the rate that the device's nominal peaks allow at this intensity"),
    "delay_p50_ns": ("delay p50", "From the start of the launch call to the start of the kernel"),
    "a_ns": ("A", None),
    "b_ns": ("B", None),
    "a_calls": ("calls in A", None),
    "b_calls": ("calls in B", None),
    "percent": ("%", None),
}


@dataclass(frozen=True)
class HtmlTable:
    """A column that is blank throughout is left out. `short_name`, if the rows have it, stands for `name`."""

    rows: pd.DataFrame
    columns: str  # their names, with spaces between
    notes: Sequence[str] = ()
    bars: str = ""  # the columns whose cells show their size

    def markup(self, most_rows: int) -> Markup:
        rows = self.rows.head(most_rows)
        columns = [name for name in self.columns.split() if name in rows and not _is_blank(name, rows[name])]
        numeric = {name for name in columns if rows[name].dtype.kind in "iuf"}
        largest = {name: rows[name].abs().max() for name in self.bars.split() if name in numeric}
        lines = (
            tag(
                "tr",
                (_cell(name, row, name in numeric, largest.get(name)) for name in columns),
                hidden=at >= ROWS_UNFOLDED,
            )
            for at, row in enumerate(rows.to_dict("records"))
        )
        head = tag("thead", tag("tr", (_heading(name, name in numeric) for name in columns)))
        return tag("div", tag("table", head, tag("tbody", lines), data_unfolded=ROWS_UNFOLDED), class_="scrolls")


def _is_blank(name: str, values: pd.Series[Any]) -> bool:
    is_label = name in ("step", "rank_id", "device", "waited_for")
    return not any(pd.notna(value) and (value or is_label) for value in values.tolist())


def _heading(name: str, is_number: bool) -> Markup:
    words, meaning = _HEADINGS.get(name, (name.removesuffix("_ns").removesuffix("_bytes").replace("_", " "), None))
    return tag("th", tag("button", words, title=meaning), class_="number" if is_number else None, scope="col")


def _cell(name: str, row: dict[Any, Any], is_number: bool, largest: float | None) -> Markup:
    value = row[name]
    if pd.isna(value):
        return tag("td", "-" if is_number else "")
    if is_number:
        text = signed_duration(value) if name == "delta_ns" and value else format_cell(name, value)
        bar = f"--bar:{abs(value) / largest:.1%}" if largest else None
        return tag("td", text, data_n=f"{value:.6g}" if isinstance(value, float) else value, style=bar)
    if isinstance(value, bool):
        return tag("td", "yes" if value else "", class_="text")
    if name == "change":
        return tag("td", tag("span", value, class_=f"badge {value}"), class_="text")
    short = row.get("short_name", value) if name == "name" else value
    text = clipped(short, _TEXT_CHARACTERS)
    if text != value:
        text = tag("details", join(tag("summary", text), clipped(value, _FULL_NAME_CHARACTERS)))
    return tag("td", text, class_="code" if name in _IN_CODE_FONT else "text")
