"""Totals that are kept while a program runs, so that the tables at its end cost the same however long it was."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING

from optap.ingest.totals import RowCounts
from optap.records import KERNELS, OPS, TRANSFERS, Batch

if TYPE_CHECKING:
    from optap.analysis.summaries import KernelSummary, OpSummary

_MAX_NAMES = 10_000


class RunningTotals(RowCounts):
    """The summaries need pandas, which a run with no ops or kernels does not wait for."""

    @cached_property
    def ops(self) -> OpSummary:
        from optap.analysis.summaries import OpSummary

        return OpSummary(_MAX_NAMES)

    @cached_property
    def kernels(self) -> KernelSummary:
        from optap.analysis.summaries import KernelSummary

        return KernelSummary(_MAX_NAMES)

    def add_batch(self, batch: Batch) -> None:
        super().add_batch(batch)
        if batch.frame in (OPS, KERNELS, TRANSFERS):
            self.ops.add(batch)
            self.kernels.add(batch)
