"""Huawei's Ascend profiles: the files and folders of torch_npu's profiler, msprof and msopprof."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from optap.collectors.importers.format import ImportContext, NoEventsError, TraceFile
from optap.collectors.importers.parsing.tables import find_table
from optap.collectors.importers.parsing.trace_events import head_text
from optap.records import Batch

_NAME, _CORE = "(op)?name", "tasktype|acceleratorcore"
_SIGNATURES = {
    "tasks": (
        _NAME,
        "(task)?starttime(us|ns|ms)?",
        "(task)?duration(us|ns|ms)",
        f"{_CORE}|optype|(task)?waittimeus|block(dim|num)",
    ),
    "incomplete": (_CORE, "(task)?waittimeus|block(dim|num)"),
    "launches": ("opname", "optype", "taskdurationus", "block(dim|num)"),
    "incomplete launches": ("currentfreq", "ratedfreq"),
    "cores": ("blockid", "subblockid"),
    "memory": ("component", "timestampus", "totalallocatedmb", "totalreservedmb"),
    "op totals": ("optype", "coretype", "count", "totaltimeus"),
    "step totals": ("step", "computing", "free"),
    "call totals": ("level", "apiname", "timeus", "count"),
    "host totals": ("name", "hostselfdurationus", "deviceselfdurationus"),
}
_TASKS = "give the kernel_details.csv or op_summary.csv of the same run, or the whole folder"
_NO_EVENTS = {
    **{kind: f"holds only {kind}: {_TASKS}" for kind in _SIGNATURES if kind.endswith("totals")},
    "incomplete": "lacks one of the columns Name, Start Time(us) and Duration(us) that Ascend's tasks need",
    "incomplete launches": "lacks one of the columns Op Name, Op Type, Task Duration(us) and Block Dim",
    "cores": "holds only counters per core: give the OpBasicInfo.csv beside it too, or their folder",
}
_ASCEND_TRACK = re.compile(r'"name"\s*:\s*"(Ascend Hardware|CANN|Overlap Analysis)"')
_ASCEND_EVENT = re.compile(r'"(Fwd thread id"|Task Type"|AscendCL@|torch_to_npu"|Enqueue)')
_QUOTED_TIME = re.compile(r'"ts"\s*:\s*"\d')
_KINETO = re.compile(r'"(Ev Idx|schemaVersion|deviceProperties)"')


def recognizes(file: TraceFile) -> bool:
    return _is_timeline(file) or find_table(file, _SIGNATURES) is not None


def read(files: Sequence[TraceFile], context: ImportContext) -> Iterator[Batch]:
    from optap.collectors.importers.ascend.captures import captures, read_capture
    from optap.collectors.importers.ascend.msopprof import read_launches

    timelines = [file.path for file in files if _is_timeline(file)]
    tables = [table for file in files if (table := find_table(file, _SIGNATURES))]
    if not timelines and all(table.kind in _NO_EVENTS for table in tables):
        raise NoEventsError(f"{tables[0].path} {_NO_EVENTS[tables[0].kind]}")
    of_captures = [table for table in tables if table.kind not in ("launches", "cores")]
    for capture in captures(of_captures, timelines, context):
        idle = [table for table in capture.tables if table.kind in _NO_EVENTS]
        has_events = capture.timelines or len(idle) < len(capture.tables)
        for table in [table for table in idle if table.kind.startswith("incomplete")] if has_events else idle[:1]:
            context.warn(f"{table.path} {_NO_EVENTS[table.kind]}")
        yield from read_capture(capture, context)
    yield from read_launches(tables, context)


def _is_timeline(file: TraceFile) -> bool:
    """Host ops come first and can fill the head.

    Unlike Kineto's, they have no external id, and are in a bare array or have their times in quotation marks.
    """
    head = head_text(file).lstrip()
    if not head.startswith(("[", "{")) or '"ph"' not in head or '"External id"' in head:
        return False
    from_framework = _ASCEND_EVENT.search(head) or '"python_function"' in head
    if from_framework and _QUOTED_TIME.search(head) and not _KINETO.search(head):
        return True
    return bool(_ASCEND_TRACK.search(head) or (head.startswith("[") and _ASCEND_EVENT.search(head)))
