"""Some rows of each frame, in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from optap.records import Batch, Frame
from optap.util.arrays import Flags


class Window:
    def __init__(self, batches: Iterable[Batch] = ()) -> None:
        self._tables: dict[Frame, pa.Table] = {}
        for batch in batches:
            self.add(batch)

    def __len__(self) -> int:
        return sum(map(len, self._tables.values()))

    def __getitem__(self, frame: Frame) -> pa.Table:
        return self._tables[frame] if frame in self._tables else frame.schema.empty_table()

    def __setitem__(self, frame: Frame, table: pa.Table) -> None:
        self._tables[frame] = table

    def __iter__(self) -> Iterator[Batch]:
        return iter([Batch(frame, table) for frame, table in self._tables.items() if len(table)])

    def add(self, batch: Batch) -> None:
        frame, table = batch
        self._tables[frame] = pa.concat_tables([self[frame], table]) if len(self[frame]) else table

    def take(self, frame: Frame, chosen: Flags | None = None) -> Batch:
        """Removes those rows, or all."""
        table = self[frame]
        chosen = np.ones(len(table), np.bool_) if chosen is None else chosen
        self._tables[frame] = table.filter(~np.asarray(chosen))
        return Batch(frame, table.filter(chosen))

    def scan(self, frame: Frame, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        yield self[frame].select(columns or frame.schema.names)
