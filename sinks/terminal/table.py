"""Tables for people: human units, and names that cannot act on the terminal."""

from __future__ import annotations

from collections.abc import Mapping
from typing import IO, Any, TypeVar

import pandas as pd
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from optap.util.text import format_bytes, format_duration, plural, printable

Key = TypeVar("Key")

GAP = 2  # between columns

_PIPE_WIDTH = 160
_MIN_NAME_WIDTH = 24
_HEADINGS = {"rank_id": "rank", "idle_share": "idle %", "percent": "%"}
_RATES = {"gb_per_s": "GB/s", "gflop_per_s": "GFLOP/s", "tflop_per_s": "TFLOP/s", "flops_per_byte": "FLOP/B"}
_IDENTIFIERS = {"device", "pid", "rank_id", "step"}
# Columns that may be shortened, beside the first, and how far.
_LONG_TEXTS = {"shapes": 20, "top_holder": 24, "group": 12}


def write_table(frame: pd.DataFrame, file: IO[str], *, limit: int | None = None, noun: str = "row") -> None:
    """A column's name decides its unit. `short_name`, if there is one, is shown in place of the first column."""
    console = Console(file=file, width=None if file.isatty() else _PIPE_WIDTH, highlight=False, emoji=False)
    if "short_name" in frame:
        frame = frame.assign(**{frame.columns[0]: frame["short_name"]}).drop(columns="short_name")
    shown = frame if limit is None else frame.head(limit)
    columns = {name: [format_cell(name, value) for value in shown[name]] for name in frame.columns}
    wanted = {name: max(map(cell_len, [_heading(name), *cells])) for name, cells in columns.items()}
    first = frame.columns[0]
    widths, spare = fit(wanted, {**_LONG_TEXTS, first: _MIN_NAME_WIDTH}, console.width, least_columns=3)
    widths[first] = max(widths[first] + min(spare, 0), min(wanted[first], 8))
    numeric, encoding = {name for name in widths if frame[name].dtype.kind in "iuf"}, console.encoding

    def aligned(name: str, cell: str) -> str:
        cell = shorten(cell.encode(encoding, "replace").decode(encoding), widths[name])
        padding = " " * (widths[name] - cell_len(cell))
        return padding + cell if name in numeric else cell + padding

    # Not rich's own table, which takes a millisecond and 10 kB for each row.
    gap, rule = " " * GAP, "-" if console.options.ascii_only else "─"
    console.print(Text(gap.join(aligned(name, _heading(name)) for name in widths), style="bold"), soft_wrap=True)
    file.write((rule * GAP).join(rule * width for width in widths.values()) + "\n")
    file.writelines(gap.join(aligned(name, columns[name][row]) for name in widths) + "\n" for row in range(len(shown)))
    file.flush()
    if len(shown) < len(frame):
        console.print(Text(f"and {plural(len(frame) - len(shown), f'more {noun}')}", style="dim"))


def fit(wanted: dict[Key, int], floors: Mapping[Key, int], room: int, least_columns: int) -> tuple[dict[Key, int], int]:
    """The widths of the columns that stay, and the room to spare, which may be negative.

    Those with a floor give way first, the widest of them before the others. After that, the last columns go.
    """
    widths = {key: min(width, floors.get(key, width)) for key, width in wanted.items()}

    def spare() -> int:
        return room - sum(widths.values()) - GAP * (len(widths) - 1)

    while len(widths) > least_columns and spare() < 0:
        widths.popitem()
    while spare() > 0 and (cut := [key for key in widths if widths[key] < wanted[key]]):
        widths[min(cut, key=widths.__getitem__)] += 1
    return widths, spare()


def _heading(column: str) -> str:
    for rate, unit in _RATES.items():
        column = column.replace(rate, unit)
    return _HEADINGS.get(column, column.removesuffix("_ns").removesuffix("_bytes").replace("_", " "))


def format_cell(column: str, value: Any) -> str:
    if pd.isna(value):
        return "-"
    if isinstance(value, str):
        return printable(value)
    if column.endswith("_ns"):
        return format_duration(value) if value else "-"
    if column.endswith("bytes"):
        return format_bytes(value)
    if column.endswith("share"):
        return f"{value:.1%}"
    if column == "percent":
        return f"{value:+,.{0 if abs(value) >= 100 else 1}f}%"
    if isinstance(value, float):
        is_whole_count = column.endswith("calls") and value.is_integer()
        return f"{value:,.{0 if abs(value) >= 100 or is_whole_count else 2}f}"
    return f"{value:,}" if type(value) is int and column not in _IDENTIFIERS else printable(str(value))


def shorten(cell: str, width: int) -> str:
    """Cuts the middle, since both ends tell long names apart."""
    if cell_len(cell) <= width:
        return cell
    tail = width // 3
    return set_cell_size(cell, width - tail - 2) + ".." + set_cell_size(cell[::-1], tail)[::-1]
