"""PyTorch's traces, as its Kineto library writes them, and the timelines that optap exports in their image."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from optap.collectors.importers.format import ImportContext, TraceFile
from optap.collectors.importers.kineto.detection import is_trace
from optap.records import Batch


class Kineto:
    def recognizes(self, file: TraceFile) -> bool:
        return is_trace(file)

    def read(self, files: Sequence[TraceFile], context: ImportContext) -> Iterator[Batch]:
        from optap.collectors.importers.kineto.reader import KinetoReader

        return KinetoReader(files, context).batches()


FORMAT = Kineto()
