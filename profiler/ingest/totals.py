"""Running counts of the rows that a run has stored."""

from __future__ import annotations

from collections.abc import Iterable

from optap.records import FRAMES, Batch, timings_in


class RowCounts:
    def __init__(self) -> None:
        self.rows = dict.fromkeys(FRAMES, 0)
        self.timings: set[str] = set()

    def add(self, batches: Iterable[Batch]) -> None:
        for batch in batches:
            self.add_batch(batch)

    def add_batch(self, batch: Batch) -> None:
        self.timings |= timings_in(batch.table)
        self.rows[batch.frame.name] += batch.table.num_rows
