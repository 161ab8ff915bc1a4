"""PyTorch's traces, as its Kineto library writes them, and the timelines that optap exports in their image."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from optap.collectors.importers.format import ImportContext, NoEventsError, TraceFile
from optap.collectors.importers.kineto.events import Gathered, KinetoEvent
from optap.collectors.importers.kineto.exported import EXPORTED, read_exported
from optap.collectors.importers.kineto.frames import Frames
from optap.collectors.importers.kineto.header import Header
from optap.collectors.importers.kineto.merged import MergedRank, parts_of
from optap.collectors.importers.kineto.ranks import Ranks, extent_of, rank_in_name
from optap.collectors.importers.parsing.runs import unset_times
from optap.collectors.importers.parsing.trace_events import TraceEvents, head_text
from optap.errors import OptapError
from optap.records import Batch
from optap.util.text import plural

# Other tools write Trace Event JSON too, often beside files that another importer reads.
_CATEGORY = re.compile(
    r'"cat"\s*:\s*"(cpu_op|user_annotation|python_function|cuda_runtime|kernel|gpu_memcpy|Operator|Runtime|Kernel)"'
)
_MEMBER = re.compile(r'"(deviceProperties|distributedInfo|baseTimeNanoseconds)"\s*:|"traceEvents"\s*:\s*\[\s*\]')
_OLD_AUTOGRAD = re.compile(r'"pid"\s*:\s*"CPU functions"')
_WEAK_SIGN = re.compile(r'"schemaVersion"|"process_labels"|"PyTorch Profiler"')
_ASCEND = re.compile(r'"profilingType"\s*:|"Ascend Hardware"')
_ONNX_RUNTIME = re.compile(r'"cat"\s*:\s*"(Session|Node)"')
_LIKELY_SECONDARY = re.compile(r"merged|\.async_llm\b")


def recognizes(file: TraceFile) -> bool:
    if not file.head.lstrip(b"\xef\xbb\xbf\xfe\xff\0 \t\r\n").startswith((b"{", b"[")):
        return False
    head = head_text(file)
    if _MEMBER.search(head) or EXPORTED.search(head) or _OLD_AUTOGRAD.search(head):
        return True
    is_likely = _CATEGORY.search(head) or ('"traceEvents"' in head and _WEAK_SIGN.search(head))
    return bool(is_likely) and not _ASCEND.search(head)


def read(files: Sequence[TraceFile], context: ImportContext) -> Iterator[Batch]:
    return _Reader(files, context).batches()


class _Reader:
    """Decides what each trace is: a rank's, several ranks', a copy of those, or no rank's.

    What a merged or host-only file is depends on the others, so it is read after them.
    """

    def __init__(self, files: Sequence[TraceFile], context: ImportContext) -> None:
        self._files, self._context = files, context
        self._ranks = Ranks(context, several_files=len(files) > 1)
        self._later: list[TraceFile] = []

    def batches(self) -> Iterator[Batch]:
        for file in self._files:
            if _LIKELY_SECONDARY.search(file.path.name):  # which spares reading it twice
                self._later.append(file)
            else:
                yield from self._read(file, can_wait=self._ranks.several_files)
        for file in self._later:
            yield from self._read(file, can_wait=False)

    def _read(self, file: TraceFile, can_wait: bool) -> Iterator[Batch]:
        head = head_text(file)
        try:
            if EXPORTED.search(head):
                yield from read_exported(file.path, self._ranks, self._context)
            elif _ONNX_RUNTIME.search(head):
                raise NoEventsError(f"{file.path} is an ONNX Runtime profile, which optap does not read")
            else:
                yield from self._read_trace(file, can_wait)
        except NoEventsError as error:
            self._context.unread.append(error)

    def _read_trace(self, file: TraceFile, can_wait: bool) -> Iterator[Batch]:
        path, context = file.path, self._context
        events = TraceEvents(path, context, KinetoEvent)
        with closing(Gathered(context)) as trace:
            for chunk in events:
                trace.add(chunk)
            if "optap" in events.metadata:
                raise OptapError(f'{path} was exported by optap, but its "optap" member no longer comes first')
            _drop_unset_times(trace)
            if not self._has_events(path, trace):
                context.invalid += trace.invalid
                return
            header = Header(path, events.metadata, trace.call_names())
            parts = parts_of(path, trace, context)
            has_no_rank = header.rank is None and rank_in_name(path) is None and not trace.tasks.rows
            if can_wait and (parts or has_no_rank):
                self._later.append(file)
            elif parts:
                yield from self._read_parts(path, trace, header, parts)
            elif has_no_rank and self._ranks.is_bystander(extent_of(path, trace, header)):
                context.warn(f"{path} is left out: it has no rank and no device work, like a server's front end")
            else:
                context.invalid += trace.invalid
                yield from Frames(path, trace, header, header.rank, self._ranks, context).batches()

    def _read_parts(self, path: Path, trace: Gathered, header: Header, parts: list[MergedRank]) -> Iterator[Batch]:
        copies = 0
        for part in parts:
            with closing(trace.only(part.holds)) as own:
                if own.is_empty:
                    continue
                if self._ranks.has(extent_of(path, own, header), part.rank if part.is_named else None):
                    copies += 1
                else:
                    yield from Frames(path, own, header, part.rank, self._ranks, self._context).batches()
        if copies:
            self._context.warn(f"{path} repeats {plural(copies, 'rank')} from other files, and each counts once")
        if copies < len(parts):
            self._context.invalid += trace.invalid

    def _has_events(self, path: Path, trace: Gathered) -> bool:
        if unknown := trace.unknown_categories:
            categories = ", ".join(repr(category) for category, _ in unknown.most_common(5))
            if trace.is_empty and not self._ranks.several_files:
                raise OptapError(f"{path} is not a PyTorch trace: its events have the categories {categories}")
            left_out = plural(unknown.total(), "event")
            self._context.warn(f"{path}: left out {left_out} of unknown categories: {categories}")
        if trace.is_empty:
            self._context.warn(f"{path} holds no ops, calls or device work")
        return not trace.is_empty


def _drop_unset_times(trace: Gathered) -> None:
    """An event that could not be timed, on the host or on the device, is written at time 0."""
    extremes, has_zeros = [np.empty(0, np.int64)], False
    for buffer in trace.all_buffers.values():
        for _, rows in buffer.batches():
            timed = rows["start"][rows["start"] > 0]
            has_zeros |= len(timed) < len(rows)
            extremes.append(np.array([timed.min(), timed.max()]) if len(timed) else timed)
    if has_zeros:
        others = np.concatenate(extremes)
        trace.drop(lambda rows: unset_times(rows["start"], rows["duration"], others))
