"""PyTorch's traces, as its Kineto library writes them, and the timelines that optap exports in their image."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from optap.collectors.importers.format import ImportContext, TraceFile
from optap.collectors.importers.kineto.exported import EXPORTED
from optap.collectors.importers.kineto.reader import KinetoReader
from optap.collectors.importers.parsing.trace_events import head_text
from optap.records import Batch

# Other tools write Trace Event JSON too, often beside files that another importer reads.
_CATEGORY = re.compile(
    r'"cat"\s*:\s*"(cpu_op|user_annotation|python_function|cuda_runtime|kernel|gpu_memcpy|Operator|Runtime|Kernel)"'
)
_MEMBER = re.compile(r'"(deviceProperties|distributedInfo|baseTimeNanoseconds)"\s*:|"traceEvents"\s*:\s*\[\s*\]')
_OLD_AUTOGRAD = re.compile(r'"pid"\s*:\s*"CPU functions"')
_WEAK_SIGN = re.compile(r'"schemaVersion"|"process_labels"|"PyTorch Profiler"')
_ASCEND = re.compile(r'"profilingType"\s*:|"Ascend Hardware"')


def recognizes(file: TraceFile) -> bool:
    if not file.head.lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n").startswith((b"{", b"[")):
        return False
    head = head_text(file)
    if _MEMBER.search(head) or EXPORTED.search(head) or _OLD_AUTOGRAD.search(head):
        return True
    is_likely = _CATEGORY.search(head) or ('"traceEvents"' in head and _WEAK_SIGN.search(head))
    return bool(is_likely) and not _ASCEND.search(head)


def read(files: Sequence[TraceFile], context: ImportContext) -> Iterator[Batch]:
    return KinetoReader(files, context).batches()
