"""Running op and kernel tables, so that the end of a run costs the same however long it was."""

from __future__ import annotations

from optap.analysis.summaries import KernelSummary, OpSummary
from optap.ingest.totals import RowCounts
from optap.records import Batch

_MAX_NAMES = 10_000


class RunningTotals(RowCounts):
    def __init__(self) -> None:
        super().__init__()
        self.ops, self.kernels = OpSummary(_MAX_NAMES), KernelSummary(_MAX_NAMES)

    def add_batch(self, batch: Batch) -> None:
        super().add_batch(batch)
        self.ops.add(batch)
        self.kernels.add(batch)
