"""Reads back a timeline from `optap export`, whose events carry their rows' columns, so nothing is inferred."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from optap import records
from optap.collectors.importers.format import ImportContext
from optap.collectors.importers.kineto.header import base_ns, member
from optap.collectors.importers.kineto.ranks import Extent, Ranks
from optap.collectors.importers.parsing.trace_events import Chunk, Event, TraceEvents
from optap.errors import OptapError, describe
from optap.records import Batch, Frame
from optap.transport.status import Count
from optap.util.arrays import ARROW_TYPES, text_array
from optap.util.text import plural

EXPORTED = re.compile(r'"optap"\s*:\s*\{\s*"(version|devices)"')  # as written, or with its keys sorted

_VERSION = 1
_ID_LIMIT = 2**53
_FRAMES = {
    "cpu_op": records.OPS,
    "cuda_runtime": records.RUNTIME_CALLS,
    "kernel": records.KERNELS,
    "gpu_memcpy": records.TRANSFERS,
    "gpu_memset": records.TRANSFERS,
    "cpu_instant_event": records.MEMORY,
    "user_annotation": records.RANGES,
    "metrics": records.METRICS,
    "step": records.STEPS,
    "window": records.WINDOWS,
    **{frame.track.category: frame for frame in records.FRAMES.values() if frame.track},
}


class _ExportedEvent(Event, gc=False):
    args: dict[str, Any] = msgspec.field(default_factory=dict)


class _Summary(msgspec.Struct):
    version: int = _VERSION
    last_id: Annotated[int, msgspec.Meta(ge=0, lt=_ID_LIMIT)] = 0
    ranks: list[int] = []
    world_size: Count = 0
    finished: bool = True
    dropped: Count = 0
    invalid: Count = 0
    warnings: list[str] = []
    devices: list[dict[str, Any]] = []


def read_exported(path: Path, ranks: Ranks, context: ImportContext) -> Iterator[Batch]:
    events = TraceEvents(path, context, _ExportedEvent)
    timeline = None
    for chunk in events:
        if timeline is None:
            timeline = _ExportedTimeline(path, events.metadata, ranks, context)
            yield timeline.devices
        yield from timeline.batches(chunk)


class _ExportedTimeline:
    def __init__(self, path: Path, metadata: dict[str, msgspec.Raw], ranks: Ranks, context: ImportContext) -> None:
        if not metadata.keys() >= {"optap", "baseTimeNanoseconds"}:
            raise OptapError(f'{path} was exported by optap, but "traceEvents" no longer comes last')
        summary = member(path, metadata, "optap", _Summary, _Summary())
        if summary.version != _VERSION:
            raise OptapError(f"{path} is a timeline of version {summary.version}: upgrade optap to read it")
        for rank in summary.ranks:
            ranks.admit(Extent(path), rank)
        self._context = context
        self._stacks: dict[str, str] = {}  # each thread's last
        self._base_ns = base_ns(path, metadata)
        self._id_shift = context.reserve_ids(summary.last_id + 1) - 1
        if self._id_shift + summary.last_id >= _ID_LIMIT:
            raise OptapError(f"{path} has more ids than fit in one session with the files before it")
        context.truncated |= not summary.finished
        context.world_size = max(context.world_size, summary.world_size)
        context.invalid += summary.invalid
        for warning in summary.warnings:
            context.warn(warning)
        if summary.dropped:
            context.warn(f"{path}: {plural(summary.dropped, 'record')} had been dropped from the session it shows")
        try:
            self._exported_devices = pa.array([row.get("device") for row in summary.devices], pa.int64())
            self._devices = pa.array([context.new_device() for _ in summary.devices], pa.int64())
            self.devices = self._batch(records.DEVICES, summary.devices, {})
        except (ValueError, OverflowError, pa.ArrowException) as error:
            raise OptapError(f"{path}: its devices are wrong: {describe(error)[:200]}") from None

    def batches(self, chunk: Chunk[_ExportedEvent]) -> Iterator[Batch]:
        by_category: defaultdict[str, list[_ExportedEvent]] = defaultdict(list)
        for event in chunk.events:
            if event.cat in _FRAMES:
                by_category[event.cat].append(event)
            if "stack_shared" in event.args:
                self._restore_stack(chunk, event)
        for category, events in by_category.items():
            try:
                yield self._events(_FRAMES[category], chunk, events)
            except (ValueError, OverflowError, pa.ArrowException):
                for event in events:
                    try:
                        self._events(_FRAMES[category], chunk, [event])
                    except (ValueError, OverflowError, pa.ArrowException) as error:
                        raise chunk.error(event, f"not as optap exported it: {describe(error)[:200]}") from None
                raise

    def _restore_stack(self, chunk: Chunk[_ExportedEvent], event: _ExportedEvent) -> None:
        """Each is written as its difference from the one before."""
        thread, args = str([event.args.get(name) for name in ("rank_id", "pid", "tid")]), event.args
        before, shared, rest = self._stacks.get(thread, ""), args["stack_shared"], args.get("python_stack")
        if not (isinstance(shared, int) and 0 <= shared <= len(before) and isinstance(rest, str)):
            raise chunk.error(event, "not as optap exported it: its stack does not follow from the one before")
        self._stacks[thread] = args["python_stack"] = before[:shared] + rest

    def _events(self, frame: Frame, chunk: Chunk[_ExportedEvent], events: list[_ExportedEvent]) -> Batch:
        if frame in (records.MEMORY, records.METRICS):
            starts, durations = chunk.starts(events), np.zeros(len(events), np.int64)
        else:
            starts, durations, _ = chunk.intervals(events)
        if (starts < 0).any() or (durations < 0).any():
            raise ValueError("its time is missing or negative")
        columns: dict[str, Any] = {"start_ns": starts + self._base_ns, "duration_ns": durations}
        if frame is records.METRICS:
            del columns["duration_ns"]
        if "name" in frame.schema.names:
            names = self._context.codes("names")
            columns["name"] = text_array(names.of([event.name for event in events]), list(names))
        return self._batch(frame, [event.args for event in events], columns)

    def _batch(self, frame: Frame, rows: list[dict[str, Any]], columns: dict[str, Any]) -> Batch:
        rest = [column for column in frame.columns if column.name not in columns]
        fields = [(column.name, pa.string() if column.type == "text" else ARROW_TYPES[column.type]) for column in rest]
        for column, values in zip(rest, pa.array(rows, pa.struct(fields)).flatten(), strict=True):
            if column.type == "text":
                values = values.dictionary_encode()
            elif column.refers_to == "id":
                values = pc.add(values, self._id_shift)
            elif column.refers_to == "device":
                values = self._devices.take(pc.index_in(values, self._exported_devices))
            columns[column.name] = values
        return frame.batch(len(rows), **columns)
