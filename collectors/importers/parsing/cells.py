"""Turns CSV cells into exact numbers and names, or says which cell stands in the way."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NoReturn, TypeVar

import numpy as np
import pyarrow as pa

from optap.errors import OptapError
from optap.util import text
from optap.util.arrays import Integers, text_array

T = TypeVar("T")

# The power of ten from each unit to nanoseconds.
UNIT_DIGITS = {"ns": 0, "us": 3, "ms": 6}

_MISSING = frozenset(("", "N/A", "NA", "n/a", "#N/A"))
_NUMBER = re.compile(r"[+-]?(\d{1,40}([.,]\d{0,40})?|[.,]\d{1,40})([eE][+-]?\d{1,3})?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,'\s]\d{3})+([.,]\d+)?")
_LIMIT = 1 << 62  # so that a start and a duration add up in int64
_SPREADSHEET_DIGITS = 15
_ROUND_BY_CHANCE = 5  # more times than this do not all end in zero by chance
_USE_ORIGINAL = "use the file as the profiler wrote it"


class Rows:
    """Some rows of a table. Columns are named by their keys, and one that the table lacks has no values."""

    def __init__(
        self,
        path: Path,
        separator: str,
        titles: list[str],
        keys: list[str],
        records: list[tuple[int, list[str]]],
        may_be_cut: bool,
    ) -> None:
        self.path, self.titles, self.keys = path, titles, keys
        self.may_be_cut = may_be_cut  # the last row has no line end
        self.lines = [line for line, _ in records]
        self._separator = separator
        self._columns: list[Sequence[str]] = list(zip(*(cells for _, cells in records), strict=False))

    def __len__(self) -> int:
        return len(self.lines)

    def drop_last(self) -> None:
        self.lines.pop()
        self._columns = [column[:-1] for column in self._columns]

    def first_of(self, *keys: str) -> str:
        """The spelling that this table uses."""
        return next((key for key in keys if key in self.keys), keys[0])

    def cells(self, key: str) -> Sequence[str]:
        if key not in self.keys:
            return [""] * len(self)
        index = self.keys.index(key)
        if self.keys.count(key) > 1:
            raise OptapError(f"{self.path}: the header has more than one column {text.printable(self.titles[index])}")
        return self._columns[index]

    def parse(self, key: str, parser: Callable[[str], T]) -> list[T | None]:
        """Calls `parser` once for each distinct cell that is not missing. Its ValueError states the cause."""
        cells = self.cells(key)
        parsed: dict[str, T | None] = dict.fromkeys(cells)
        for cell in parsed:
            try:
                if (value := cell.strip()) not in _MISSING:
                    parsed[cell] = parser(value)
            except ValueError as error:
                self.refuse(key, cells.index(cell), str(error))
        return list(map(parsed.__getitem__, cells))

    def texts(self, key: str) -> list[str | None]:
        return self.parse(key, str)

    def names(self, key: str) -> pa.Array:
        codes: dict[str, int] = {}
        rows = np.array([codes.setdefault(cell, len(codes)) for cell in self.cells(key)])
        for cell in codes:
            if not cell.strip():
                self.refuse(key, self.cells(key).index(cell), "is empty")
        return text_array(rows, [cell.strip() for cell in codes])

    def optional_integers(self, key: str) -> list[int | None]:
        return self.parse(key, _whole_number)

    def integers(self, key: str, default: int) -> Integers:
        return np.array([default if value is None else value for value in self.optional_integers(key)], np.int64)

    def durations(self, key: str, unit: str) -> Integers:
        """Nanoseconds, from the digits as written. Finer digits are rounded to the nearest."""
        if unit != "ns":
            self._check_decimal_marks(key)
        values = self.parse(key, _whole_number if unit == "ns" else lambda cell: _scaled(cell, UNIT_DIGITS[unit]))
        if None in values:
            self.refuse(key, values.index(None), "is not a number")
        return np.array(values, np.int64)

    def moments(self, key: str, unit: str) -> Integers:
        """Like durations, but long enough for a spreadsheet to have dropped digits."""
        values = self.durations(key, unit)
        if (row := _first_rounded(self.cells(key))) is not None:
            self.refuse(key, row, f"has lost its last digits, as happens in a spreadsheet: {_USE_ORIGINAL}")
        return values

    def measures(self, key: str) -> list[float | None]:
        """Counters, where a cell such as ``inf`` or ``nan`` means that nothing was counted."""
        self._check_decimal_marks(key)
        return self.parse(key, _measure)

    def refuse(self, key: str, row: int, cause: str) -> NoReturn:
        cell = self.cells(key)[row].strip()
        shown = f" {text.printable(cell[:40])!r}" if cell else ""
        title = text.printable(self.titles[self.keys.index(key)])
        raise OptapError(f"{self.path}, line {self.lines[row]}: {title}{shown} {cause}")

    def _check_decimal_marks(self, key: str) -> None:
        """A comma is a decimal mark unless the column could as well be using it between thousands."""
        cells = self.cells(key)
        if "," not in "".join(cells):
            return
        commas = [row for row, cell in enumerate(cells) if "," in cell]
        all_like_groups = all(_GROUPED.fullmatch(cells[row].strip()) for row in commas)
        if any("." in cell for cell in cells) or (all_like_groups and self._separator != ";"):
            self.refuse(key, commas[0], f"may have a decimal comma or thousands separators: {_USE_ORIGINAL}")


def _decimal(cell: str) -> Decimal:
    if _NUMBER.fullmatch(cell):
        return Decimal(cell.replace(",", "."))
    # A spreadsheet that takes 79089.520 for a whole number writes 79.089.520, so grouping is never undone.
    raise ValueError(f"has thousands separators: {_USE_ORIGINAL}" if _GROUPED.fullmatch(cell) else "is not a number")


def _bounded(value: int) -> int:
    if abs(value) >= _LIMIT:
        raise ValueError("is out of range")
    return value


def _whole_number(cell: str) -> int:
    if cell.isdecimal() and len(cell) < 19:
        return int(cell)
    if _GROUPED.fullmatch(cell):
        raise ValueError(f"has thousands separators: {_USE_ORIGINAL}")
    value = _decimal(cell)
    if value != int(value):
        raise ValueError("is not a whole number")
    return _bounded(int(value))


def _scaled(cell: str, digits: int) -> int:
    whole, _, fraction = cell.partition(".")
    if len(fraction) <= digits and len(whole) < 19 and (whole + fraction).isdecimal():
        return _bounded(int(whole + fraction.ljust(digits, "0")))
    return _bounded(round(_decimal(cell).scaleb(digits)))


def _measure(cell: str) -> float | None:
    try:
        value = float(cell)
    except ValueError:
        value = float(_decimal(cell))
    return value if math.isfinite(value) else None


def _first_rounded(cells: Sequence[str]) -> int | None:
    """Spreadsheets keep 15 digits, and save a long number with an exponent or with zeros for the rest."""
    if "e" in "".join(cells).lower():
        lost = {row: int(_decimal(c.strip()).as_tuple().exponent) for row, c in enumerate(cells) if "e" in c.lower()}
        # An exact value drops its trailing zeros in this notation too, but not many, and not in every row.
        if min(lost.values()) > 0 or max(lost.values()) > 4:
            return next(row for row, digits in lost.items() if digits > 0)
    kept = 0
    for cell in cells:
        found = re.fullmatch(r"(\d{16,})(?:[.,]0*)?", cell.strip())
        if not found or (kept := max(kept, len(found[1].rstrip("0")))) > _SPREADSHEET_DIGITS:
            return None
    from_round_origin = "0000" in cells[0].strip()[:16]  # as generated times are, and a clock's hardly ever
    return 0 if kept == _SPREADSHEET_DIGITS and len(cells) > _ROUND_BY_CHANCE and not from_round_origin else None
