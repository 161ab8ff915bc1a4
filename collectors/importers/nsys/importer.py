"""Nsight Systems reports, once exported to SQLite."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from optap.collectors.importers.format import ImportContext, NoEventsError, TraceFile
from optap.collectors.importers.parsing.runs import Run, assign_ranks
from optap.records import Batch

_SQLITE = b"SQLite format 3\0"
_REPORT = b"NVIDIA Tegra Profiler Report"
_TABLE_NAMES = (b"StringIds", b"CUPTI_ACTIVITY_KIND_", b"NVTX_EVENTS")


def recognizes(file: TraceFile) -> bool:
    if not file.head.startswith(_SQLITE):
        return file.head.startswith(_REPORT)
    from optap.collectors.importers.nsys.database import schema_text

    # The head serves where the file is damaged or gzipped, so that the user is told which.
    return any(name in text for text in (file.head, schema_text(file.path)) for name in _TABLE_NAMES)


def read(files: Sequence[TraceFile], context: ImportContext) -> Iterator[Batch]:
    from optap.collectors.importers.nsys.database import open_export, stated_rank
    from optap.collectors.importers.nsys.reader import NsysReader

    exports = [file.path for file in files if file.head.startswith(_SQLITE)]
    for file in files:
        if file.path not in exports and file.path.with_suffix(".sqlite") not in exports:
            advice = f"{file.path} is in Nsight Systems' closed format: give what nsys export --type sqlite writes"
            if not exports:
                raise NoEventsError(advice)
            context.warn(advice)
    ranks = assign_ranks(exports, list(map(stated_rank, exports)), context)
    for path, rank in zip(exports, ranks, strict=True):
        with open_export(path, context) as export:
            yield from NsysReader(export, Run(context, "cuda", rank)).read()
