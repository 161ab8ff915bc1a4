"""Lines of aligned cells for a screen of a fixed width. Every cell is text, whatever it holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from optap.sinks.terminal.table import GAP, fit, shorten
from optap.util.text import printable

_WIDEST_FILLED = 100  # beyond this, the eye loses the row between a name and its figures


class Cell(NamedTuple):
    text: str
    style: str = ""


class GridColumn(NamedTuple):
    heading: str
    right: bool = False
    floor: int | None = None  # it may be shortened down to this
    fills: bool = False  # takes the room that is left


def line(text: str, width: int, style: str = "") -> Text:
    shown = printable(text)
    return Text(shorten(shown, width) if width > 4 else shown[: max(0, width)], style)


def grid(columns: Sequence[GridColumn], rows: Sequence[Sequence[Cell | str]], width: int) -> list[Text]:
    """The heading, then a line for each row. Empty columns are left out, and then the last ones if they must be."""
    cells = [[_printable(cell) for cell in row] for row in rows]
    wanted = {
        index: max(cell_len(column.heading), *(cell_len(row[index].text) for row in cells))
        for index, column in enumerate(columns)
        if any(row[index].text for row in cells)
    }
    floors = {index: column.floor for index, column in enumerate(columns) if column.floor}
    widths, spare = fit(wanted, floors, width, least_columns=1)
    if (filling := next((index for index in widths if columns[index].fills), None)) is not None:
        widths[filling] += max(0, spare - max(0, width - _WIDEST_FILLED))

    def join(row: Sequence[Cell]) -> Text:
        joined = Text(" " * GAP).join(_pad(row[index], size, columns[index].right) for index, size in widths.items())
        joined.rstrip()
        return joined

    return [join([Cell(column.heading, "bold") for column in columns]), *map(join, cells)]


def side_by_side(left: list[Text], right: list[Text], left_width: int) -> list[Text]:
    lines = []
    for index in range(max(len(left), len(right))):
        joined = left[index].copy() if index < len(left) else Text()
        joined.pad_right(left_width - joined.cell_len)
        lines.append(joined + right[index] if index < len(right) else joined)
    return lines


def _printable(cell: Cell | str) -> Cell:
    return Cell(printable(cell)) if isinstance(cell, str) else Cell(printable(cell.text), cell.style)


def _pad(cell: Cell, width: int, right: bool) -> Text:
    text = Text(shorten(cell.text, width), cell.style)
    padding = Text(" " * (width - text.cell_len))
    return padding + text if right else Text.assemble(text, padding)
