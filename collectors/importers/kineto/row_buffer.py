"""Holds a trace's rows until all are read, since an event may precede or follow those that it refers to."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

from optap.util.arrays import Flags

Rows = npt.NDArray[np.void]

_BATCH_ROWS = 1 << 17


class RowBuffer:
    """Rows of integers. The latest are in memory, and any others in a temporary file. Append all before reading any."""

    def __init__(self, **types: str) -> None:
        self._types = types
        self._type = np.dtype(list(types.items()))
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._latest = np.empty(_BATCH_ROWS, self._type)
        self.rows = self._in_file = 0

    def append(self, **columns: Any) -> None:
        held, count = self.rows - self._in_file, len(columns["start"])
        fits = held + count <= _BATCH_ROWS
        rows = self._latest[held : held + count] if fits else np.empty(count, self._type)
        for name in self._type.names or ():
            rows[name] = columns[name]
        self.rows += count
        if not fits:
            self._file.writelines([self._latest[:held].data, rows.data])
            self._in_file = self.rows

    def batches(self) -> Iterator[tuple[slice, Rows]]:
        for first in range(0, self._in_file, _BATCH_ROWS):
            self._file.seek(first * self._type.itemsize)
            rows = np.frombuffer(self._file.read(_BATCH_ROWS * self._type.itemsize), self._type)
            yield slice(first, first + len(rows)), rows
        if held := self.rows - self._in_file:
            yield slice(self._in_file, self.rows), self._latest[:held]

    def columns(self, *names: str) -> list[npt.NDArray[Any]]:
        columns = [np.empty(self.rows, self._type[name]) for name in names]
        for where, rows in self.batches():
            for name, column in zip(names, columns, strict=True):
                column[where] = rows[name]
        return columns

    def only(self, holds: Callable[[Rows], Flags]) -> RowBuffer:
        kept = RowBuffer(**self._types)
        for _, rows in self.batches():
            chosen = rows[holds(rows)]
            kept.append(**{name: chosen[name] for name in self._types})
        return kept

    def close(self) -> None:
        self._file.close()
