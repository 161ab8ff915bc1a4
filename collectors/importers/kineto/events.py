"""The first pass over a trace: sorts its events by kind into rows of numbers.

This is most of an import's time, so events are read a column at a time, in comprehensions that call nothing.
"""

from __future__ import annotations

import copy
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from itertools import compress
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec
import numpy as np

from optap.collectors.importers import cupti
from optap.collectors.importers.format import ImportContext
from optap.collectors.importers.kineto.inputs import SEPARATOR, element_bytes
from optap.collectors.importers.kineto.python_frames import is_source
from optap.collectors.importers.kineto.row_buffer import RowBuffer, Rows
from optap.collectors.importers.limits import MAX_TRACKS, Codes, cached_if_short
from optap.collectors.importers.parsing.nesting import NONE
from optap.collectors.importers.parsing.trace_events import MAX_TIME_NS, NO_TIME, Chunk, Event
from optap.frameworks.ops import values_matter
from optap.util.arrays import Flags, Integers

KERNEL, COPY, FILL = range(3)

_ABSENT = msgspec.Raw(b"null")
_ENCODE = msgspec.json.Encoder().encode  # of a Raw, the quickest copy that can be hashed
_MOST_CATEGORIES = 1000
_NO_DIMENSIONS = [NONE] * 3
_CALL_CATEGORY = re.compile(r"(\w+_)?runtime|\w+_driver")
_TASK_KINDS = {"kernel": KERNEL, "gpu_memcpy": COPY, "memcpy": COPY, "gpu_memset": FILL, "memset": FILL}
_OLD_AUTOGRAD_TRACK = "CPU functions"  # whose ops have no category
_SYNC_TYPES = {
    "Event Sync": cupti.EVENT_SYNC,
    "Stream Wait Event": cupti.STREAM_WAIT,
    "Stream Sync": cupti.STREAM_SYNC,
    "Context Sync": cupti.CONTEXT_SYNC,
}
_OUT_OF_MEMORY = "[OutOfMemory]"
_DETAILS = ("context", "graph", "graph_node", "registers", "shared_memory", "source", "destination")
# These repeat what other events say, or are the profiler's own.
_IGNORED = {
    *("gpu_user_annotation", "python", "trace", "external_correlation"),
    *("cuda_event", "cuda_profiler_range", "xpu_sync"),
}


def _named(name: str, default: Any = NONE) -> Any:
    return msgspec.field(name=name, default=default)


class Args(msgspec.Struct, gc=False, frozen=True):
    """Untyped, because an op's keyword arguments land here too, under any name."""

    external_id: Any = _named("External id")
    old_external_id: Any = _named("external id")
    autograd_sequence: Any = _named("Sequence number")
    dims: msgspec.Raw = _named("Input Dims", _ABSENT)
    old_dims: msgspec.Raw = _named("Input dims", _ABSENT)
    types: msgspec.Raw = _named("Input type", _ABSENT)
    concrete: msgspec.Raw = _named("Concrete Inputs", _ABSENT)
    finished: Any = True
    correlation: Any = NONE
    device: Any = NONE
    stream: Any = NONE
    grid: msgspec.Raw = _ABSENT
    block: msgspec.Raw = _ABSENT
    context: Any = NONE
    graph: Any = _named("graph id")
    graph_node: Any = _named("graph node id")
    registers: Any = _named("registers per thread")
    shared_memory: Any = _named("shared memory")
    peer_context: Any = _named("inContext")
    source: Any = _named("fromDevice")
    destination: Any = _named("toDevice")
    awaited_stream: Any = _named("wait_on_stream")
    awaited_correlation: Any = _named("wait_on_cuda_event_record_corr_id")
    size: Any = _named("bytes")
    collective: Any = _named("Collective name", None)
    group: Any = _named("Process Group Name", None)
    old_group: Any = _named("Process Group ID", None)
    sequence: Any = _named("Seq")
    elements_in: Any = _named("In msg nelems")
    elements_out: Any = _named("Out msg nelems")
    dtype: Any = ""
    device_type: Any = _named("Device Type", 0)
    device_id: Any = _named("Device Id")
    address: Any = _named("Addr")
    change: Any = _named("Bytes", 0)
    allocated: Any = _named("Total Allocated")
    reserved: Any = _named("Total Reserved")
    title: Any = _named("name", None)  # of a track
    rank: Any = None  # TraceLens adds these two when it merges ranks
    pid_raw: Any = None


_NO_ARGS = Args()


class KinetoEvent(Event, gc=False):
    args: Args | None = None


class Collective(NamedTuple):
    group: str | None
    size: int
    is_point_to_point: bool


class Outline(NamedTuple):
    first_ns: int
    last_ns: int
    pid: int  # of the first thread
    tid: int


class Gathered:
    """Times are still the file's own. Names, threads, inputs and collectives are codes into the tables here."""

    def __init__(self, context: ImportContext) -> None:
        self._context = context
        timed = {"start": "i8", "duration": "i8", "name": "i4", "process": "i4"}
        scope = {**timed, "thread": "i4", "finished": "?"}
        links = {"external": "i8", "correlation": "i8"}
        collective = {"collective": "i4", "sequence": "i8"}
        self.ops = RowBuffer(**scope, **collective, external="i8", autograd_sequence="i8", inputs="i4")
        self.calls = RowBuffer(**scope, **links)
        self.ranges = RowBuffer(**scope)
        placed = {**timed, **links, "kind": "i1", "device": "i8", "stream": "i8"}
        self.tasks = RowBuffer(
            **placed, **collective, **dict.fromkeys(_DETAILS, "i8"), size="i8", grid="3i8", block="3i8"
        )
        self.syncs = RowBuffer(**placed, context="i8", awaited_stream="i8", awaited_correlation="i8")
        levels = dict.fromkeys(("device", "address", "change", "allocated", "reserved"), "i8")
        self.memory = RowBuffer(start="i8", duration="i1", process="i4", thread="i4", failed="?", **levels)
        self.overheads = RowBuffer(**timed)  # on no thread
        self.frames = RowBuffer(**timed, thread="i4")  # Python's, with codes of their own
        self.frame_names: Codes[str] = context.codes("Python frames")
        self.frame_threads: Codes[tuple[int, int]] = context.codes("threads", MAX_TRACKS)
        self.names: Codes[str] = context.codes("names")
        self.threads: Codes[tuple[int, int]] = context.codes("threads")
        self.inputs: Codes[bytes] = context.codes("inputs")  # as spell_inputs takes them
        self.collectives: Codes[Collective] = context.codes("collectives")
        self.processes: Codes[int | str | None] = context.codes("pids", MAX_TRACKS)  # as spelled, devices' included
        self.process_titles: dict[int | str | None, str] = {}
        self.process_ranks: dict[int, int] = {}
        self.unknown_categories: Counter[str] = Counter()
        self.invalid = 0
        self._spelled_threads: Codes[tuple[Any, Any]] = context.codes("threads", MAX_TRACKS)
        self._thread_codes = np.empty(0, np.int32)  # by spelling
        self._values_matter = np.empty(0, np.bool_)  # by name

    @property
    def buffers(self) -> list[RowBuffer]:
        return [self.ops, self.calls, self.ranges, self.tasks, self.memory]

    @property
    def all_buffers(self) -> dict[str, RowBuffer]:
        return {name: buffer for name, buffer in vars(self).items() if isinstance(buffer, RowBuffer)}

    @property
    def is_empty(self) -> bool:
        return not any(buffer.rows for buffer in self.buffers)

    @cached_property
    def outline(self) -> Outline:
        """Of the host's events, or else of the tasks. Ask only once the rows are final."""
        on_host = [buffer for buffer in self.buffers if buffer.rows and buffer is not self.tasks]
        first_ns, last_ns, thread = MAX_TIME_NS, -MAX_TIME_NS, len(self.threads)
        for _, rows in (batch for buffer in on_host or [self.tasks] for batch in buffer.batches()):
            first_ns, last_ns = min(first_ns, int(rows["start"].min())), max(last_ns, int(rows["start"].max()))
            thread = min(thread, int(rows["thread"].min())) if on_host else thread
        return Outline(first_ns, last_ns, *(list(self.threads)[thread] if on_host else (0, 0)))

    def process_numbers(self) -> Integers:
        return np.array(list(map(_track_number, self.processes)), np.int64)

    def only(self, holds: Callable[[Rows], Flags]) -> Gathered:
        """Some of the rows, with the same tables."""
        part = copy.copy(self)
        vars(part).pop("outline", None)
        vars(part).update({name: buffer.only(holds) for name, buffer in self.all_buffers.items()})
        return part

    def drop(self, is_invalid: Callable[[Rows], Flags]) -> None:
        kept = self.only(lambda rows: ~is_invalid(rows))
        self.invalid += sum(all.rows - some.rows for all, some in zip(self.buffers, kept.buffers, strict=True))
        self.close()
        vars(self).update(kept.all_buffers)

    def call_names(self) -> list[str]:
        names = list(self.names)
        return [names[code] for code in np.unique(self.calls.columns("name")[0]).tolist()]

    def close(self) -> None:
        for buffer in self.all_buffers.values():
            buffer.close()

    def add(self, chunk: Chunk[KinetoEvent]) -> None:
        by_category: defaultdict[str | None, list[KinetoEvent]] = defaultdict(list)
        memory = []
        for event in chunk.events:
            if event.ph == "X":
                by_category[event.cat].append(event)
            elif event.name in ("[memory]", _OUT_OF_MEMORY):
                memory.append(event)
            elif event.name == "process_name" and event.args and len(self.process_titles) < MAX_TRACKS:
                self.process_titles[event.pid] = str(event.args.title)[:200]
            elif event.ph == "B":
                self._leave_out(f"{event.cat} (as begin and end)", 1)
        if memory:
            self._add_memory(chunk, memory)
        if uncategorized := by_category.pop(None, None):
            for event in uncategorized:
                by_category["cpu_op" if event.pid == _OLD_AUTOGRAD_TRACK else None].append(event)
        for spelled, events in by_category.items():
            category = (spelled or "").lower()
            if category in ("cpu_op", "operator"):
                self._add_ops(*self._scopes(chunk, events))
            elif category == "user_annotation":
                self.ranges.append(**self._scopes(chunk, events)[2])
            elif category == "python_function":
                self._add_frames(chunk, events)
            elif category == "overhead":
                self.overheads.append(**self._timed(chunk, events)[2])
            elif category == "cuda_sync":
                self._add_syncs(*self._timed(chunk, [event for event in events if event.name in _SYNC_TYPES]))
            elif category in _TASK_KINDS:
                self._add_tasks(_TASK_KINDS[category], *self._timed(chunk, events))
            elif _CALL_CATEGORY.fullmatch(category):
                events, args, columns = self._scopes(chunk, events)
                self.calls.append(**columns, **_links(args))
            elif category not in _IGNORED:
                self._leave_out(spelled or "none", len(events))

    def _leave_out(self, category: str, events: int) -> None:
        known, category = self.unknown_categories, category[:40]
        known[category if category in known or len(known) < _MOST_CATEGORIES else "others"] += events

    def _possible(self, events: list[KinetoEvent], possible: Flags) -> tuple[list[KinetoEvent], list[Args]]:
        if not possible.all():
            self.invalid += len(events) - int(possible.sum())
            events = list(compress(events, possible))
        return events, [_NO_ARGS if event.args is None else event.args for event in events]

    def _timed(
        self, chunk: Chunk[KinetoEvent], events: list[KinetoEvent]
    ) -> tuple[list[KinetoEvent], list[Args], dict[str, Any]]:
        starts, durations, possible = chunk.intervals(events)
        events, args = self._possible(events, possible)
        names = self.names.of([event.name for event in events])
        columns = {"start": starts[possible], "duration": durations[possible], "name": names}
        return events, args, {**columns, "process": self._processes(events)}

    def _processes(self, events: list[KinetoEvent]) -> Any:
        known = len(self.processes)
        codes = self.processes.of([event.pid for event in events])
        if len(self.processes) > known:
            for code, row in zip(*np.unique(codes, return_index=True), strict=True):
                args = events[row].args or _NO_ARGS
                if args.pid_raw is not None and 0 <= (rank := _integer(args.rank)) < 2**31:
                    self.process_ranks[int(code)] = rank
        return codes

    def _scopes(
        self, chunk: Chunk[KinetoEvent], events: list[KinetoEvent]
    ) -> tuple[list[KinetoEvent], list[Args], dict[str, Any]]:
        events, args, columns = self._timed(chunk, events)
        finished = np.frombuffer(bytes([arg.finished is not False for arg in args]), np.bool_)
        return events, args, {**columns, "thread": self._threads(events), "finished": finished}

    def _threads(self, events: list[KinetoEvent]) -> Any:
        """Old traces spell one thread both as a number and as a string."""
        codes = self._spelled_threads.of([(event.pid, event.tid) for event in events])
        if new := self._spelled_threads.since(len(self._thread_codes)):
            self._thread_codes = np.append(self._thread_codes, self.threads.of([_thread(*track) for track in new]))
        return self._thread_codes[codes]

    def _add_ops(self, events: list[KinetoEvent], args: list[Args], columns: dict[str, Any]) -> None:
        if new := self.names.since(len(self._values_matter)):
            self._values_matter = np.append(self._values_matter, list(map(values_matter, new)))
        keys = [SEPARATOR.join((arg.dims, arg.old_dims, arg.types)) for arg in args]
        for row in np.flatnonzero(self._values_matter[columns["name"]]).tolist():
            keys[row] += SEPARATOR + args[row].concrete
        self.ops.append(
            **columns,
            **self._collectives(args),
            external=_integers([arg.external_id for arg in args]),
            autograd_sequence=_integers([arg.autograd_sequence for arg in args]),
            inputs=self.inputs.of(keys),
        )

    def _add_frames(self, chunk: Chunk[KinetoEvent], events: list[KinetoEvent]) -> None:
        sources = set(filter(is_source, {event.name for event in events}))
        if events := [event for event in events if event.name in sources]:
            starts, durations, possible = chunk.intervals(events)
            events = list(compress(events, possible))
            names = self.frame_names.of([event.name for event in events])
            threads = self.frame_threads.of([_thread(event.pid, event.tid) for event in events])
            times = {"start": starts[possible], "duration": durations[possible]}
            self.frames.append(**times, name=names, thread=threads, process=self._processes(events))

    def _add_tasks(self, kind: int, events: list[KinetoEvent], args: list[Args], columns: dict[str, Any]) -> None:
        details = _fields(args, *_DETAILS)
        if kind == COPY:
            details["context"] = _or_else(details["context"], lambda row: _integer(args[row].peer_context))
        self.tasks.append(
            **details,
            **columns,
            **_links(args),
            **self._collectives(args),
            kind=kind,
            device=_devices(events, args),
            stream=_or_else(_integers([arg.stream for arg in args]), lambda row: _track_number(events[row].tid)),
            size=_integers([arg.size for arg in args]),
            grid=_dimensions([arg.grid for arg in args], self._context.codes("grids")),
            block=_dimensions([arg.block for arg in args], self._context.codes("blocks")),
        )

    def _add_syncs(self, events: list[KinetoEvent], args: list[Args], columns: dict[str, Any]) -> None:
        self.syncs.append(
            **columns,
            **_links(args),
            **_fields(args, "context", "stream", "awaited_stream", "awaited_correlation"),
            device=_devices(events, args),
            kind=[_SYNC_TYPES[event.name] for event in events],
        )

    def _add_memory(self, chunk: Chunk[KinetoEvent], events: list[KinetoEvent]) -> None:
        starts = chunk.starts(events)
        events, args = self._possible(events, starts != NO_TIME)
        starts = starts[starts != NO_TIME]
        on_device = _integers([arg.device_type for arg in args]) > 0
        devices = np.where(on_device, _integers([arg.device_id for arg in args]), NONE)
        self.memory.append(
            start=starts,
            duration=0,
            process=self._processes(events),
            thread=self._threads(events),
            failed=[event.name == _OUT_OF_MEMORY for event in events],
            device=devices,
            address=_integers([arg.address for arg in args]),
            change=_integers([arg.change for arg in args]),
            allocated=_integers([arg.allocated for arg in args]),
            reserved=_integers([arg.reserved for arg in args]),
        )

    def _collectives(self, args: list[Args]) -> dict[str, Any]:
        codes, sequences = np.full((2, len(args)), NONE)
        for row in [row for row, arg in enumerate(args) if arg.collective is not None]:
            arg = args[row]
            group = arg.old_group if arg.group is None else arg.group
            elements = _integer(arg.elements_in) or _integer(arg.elements_out)
            element = element_bytes(str(arg.dtype))
            size = 0 if arg.collective == "barrier" else elements * element if element and elements >= 0 else NONE
            is_point_to_point = str(arg.collective).startswith(("send", "recv"))
            name = None if group in (None, "") else str(group)
            codes[row] = self.collectives[Collective(name, _integer(size), is_point_to_point)]
            sequences[row] = _integer(arg.sequence)
        return {"collective": codes, "sequence": sequences}


def _links(args: list[Args]) -> dict[str, Integers]:
    external = _integers([arg.old_external_id if arg.external_id == NONE else arg.external_id for arg in args])
    return {"external": external, "correlation": _integers([arg.correlation for arg in args])}


def _devices(events: list[KinetoEvent], args: list[Args]) -> Integers:
    return _or_else(_integers([arg.device for arg in args]), lambda row: _track_number(events[row].pid))


def _fields(args: list[Args], *names: str) -> dict[str, Integers]:
    return {name: _integers(list(map(attrgetter(name), args))) for name in names}


def _dimensions(triples: list[msgspec.Raw], spellings: Codes[bytes]) -> Integers:
    codes = spellings.of(list(map(_ENCODE, triples)))
    return np.array(list(map(_triple, spellings)), np.int64).reshape(-1, 3)[codes]


@cached_if_short(4096)
def _triple(spelled: bytes) -> list[int]:
    with suppress(msgspec.DecodeError, RecursionError):
        return list(map(_integer, msgspec.json.decode(spelled, type=tuple[Any, Any, Any])))
    return _NO_DIMENSIONS


def _integers(values: list[Any]) -> Integers:
    try:
        return np.fromiter(values, np.int64, len(values))
    except (TypeError, ValueError, OverflowError):
        return np.fromiter(map(_integer, values), np.int64, len(values))


def _integer(value: Any) -> int:
    try:
        number = int(value, 0) if isinstance(value, str) else int(value)
    except (TypeError, ValueError, OverflowError):
        return NONE
    # An address may use the top bit.
    return number if -(2**63) <= number < 2**63 else number - 2**64 if 0 < number < 2**64 else NONE


def _or_else(values: Integers, fallback: Callable[[int], int]) -> Integers:
    for row in np.flatnonzero(values == NONE).tolist():
        values[row] = fallback(row)
    return values


def _thread(pid: int | str | None, tid: int | str | None) -> tuple[int, int]:
    return _track_number(pid), _track_number(tid)


def _track_number(track: int | str | None) -> int:
    """From 7, "7", "stream 7" or "[TP00] 7". A track with only a name gets a number that stays the same."""
    if not isinstance(track, str):
        return _integer(track or 0)
    found = re.fullmatch(r"(?:\[[^]]*\] )?(?:stream |thread |GPU )?(-?[0-9]{1,19})(?: .*)?", track)
    return _integer(int(found[1])) if found else zlib.crc32(track.encode()) >> 1
