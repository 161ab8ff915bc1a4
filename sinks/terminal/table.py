"""Tables for people: human units, and names that cannot act on the terminal."""

from __future__ import annotations

from collections.abc import Mapping
from typing import IO, TypeVar

import pandas as pd
from rich.cells import cell_len, set_cell_size
from rich.text import Text

from optap.reports.columns import ReportColumn, ReportTable
from optap.sinks.terminal.page import console_for
from optap.util.text import encodable, plural

Key = TypeVar("Key")

GAP = 2  # between columns

_PIPE_WIDTH = 160
_MIN_NAME_WIDTH = 24


def write_table(
    table: ReportTable | pd.DataFrame, file: IO[str], *, limit: int | None = None, noun: str = "row"
) -> None:
    console = console_for(file, _PIPE_WIDTH)
    if isinstance(table, pd.DataFrame):
        frame, declared = table, {name: ReportColumn.undeclared(name) for name in table.columns}
    else:
        frame, declared = table.rows, {column.name: column for column in table.columns}
        frame = frame.assign(**{table.columns[0].name: frame["short_name"]}) if "short_name" in frame else frame
    shown, first = frame.iloc[:limit], next(iter(declared))
    columns = {name: [*map(column.format, shown[name])] for name, column in declared.items()}
    wanted = {name: max(map(cell_len, [declared[name].heading, *cells])) for name, cells in columns.items()}
    floors = {name: column.least_width for name, column in declared.items() if column.least_width}
    widths, spare = fit(wanted, {**floors, first: _MIN_NAME_WIDTH}, console.width, least_columns=3)
    widths[first] = max(widths[first] + min(spare, 0), min(wanted[first], 8))
    numeric, encoding = {name for name in widths if frame[name].dtype.kind in "iuf"}, console.encoding

    def aligned(name: str, cell: str) -> str:
        cell = shorten(encodable(cell, encoding), widths[name])
        padding = " " * (widths[name] - cell_len(cell))
        return padding + cell if name in numeric else cell + padding

    # Not rich's own table, which takes a millisecond and 10 kB for each row.
    gap, rule = " " * GAP, "-" if console.options.ascii_only else "─"
    console.print(
        Text(gap.join(aligned(name, declared[name].heading) for name in widths), style="bold"), soft_wrap=True
    )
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


def shorten(cell: str, width: int) -> str:
    """Cuts the middle, since both ends tell long names apart."""
    if cell_len(cell) <= width:
        return cell
    tail = width // 3
    return set_cell_size(cell, width - tail - 2) + ".." + set_cell_size(cell[::-1], tail)[::-1]
