"""Gathers a timeline's events into compact columns. A track may be named after its events."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from optap.collectors.importers.ascend import vocabulary
from optap.collectors.importers.format import ImportContext
from optap.collectors.importers.limits import MAX_TRACKS, Codes
from optap.collectors.importers.parsing.host_ops import HostEvents
from optap.collectors.importers.parsing.runs import ABSENT, unset_times
from optap.collectors.importers.parsing.trace_events import NO_TIME, Chunk, Event, TraceEvents
from optap.util.arrays import Integers

HARDWARE = "Ascend Hardware"
COLLECTIVES = ("HCCL", "Communication")

# Arrows to a device task, from the op and from the call that launched it.
_FLOWS = {
    ("async_npu", "s"): "op arrow tail",
    ("async_npu", "f"): "op arrow head",
    ("HostToDevice", "s"): "call arrow tail",
    ("HostToDevice", "f"): "call arrow head",
}
# Tasks that only order streams or move a collective's data. They are not kernels, and the tables leave them out.
_CONTROL = re.compile(
    r"(EVENT|NOTIFY|PROFILING|PROFILER|MODEL|STREAM|LABEL|PLACE|MEM_W[A-Z]+|CAPTURE|DAVID|END|FLIP|MAINTENANCE)"
    r"(_[A-Z_]+)?|(?i:notify[ _](wait|record)|write[ _]value|reduce[ _](inline|async\w*)|[sr]dma(send|_sqe)?)"
)


class Arguments(msgspec.Struct, gc=False):
    """Typed loosely, since counters and other tracks use the same keys for other things."""

    name: Any = None
    labels: Any = None
    task_type: Any = msgspec.field(default=None, name="Task Type")
    correlation_id: Any = None
    sequence: Any = msgspec.field(default=None, name="Sequence number")
    shapes: Any = msgspec.field(default=None, name="Input Dims")
    dtypes: Any = msgspec.field(default=None, name="Input type")
    size: Any = msgspec.field(default=None, name="data size(Byte)")
    direction: Any = msgspec.field(default=None, name="memcpy direction")
    count: Any = None
    data_type: Any = None


class AscendEvent(Event):
    id: int | float | str | None = None
    args: Arguments | None = None


_NO_ARGUMENTS = Arguments()
_Details = dict[str, Callable[[AscendEvent, Arguments], int]]


class Events:
    """Each kind of event has the columns of Intervals, and some details. Texts are codes into `texts`."""

    def __init__(self, paths: Sequence[Path], context: ImportContext) -> None:
        self.track_names: dict[int, str] = {}
        self.track_ordinals: dict[int, int] = {}
        self._context = context
        self._codes: Codes[str] = context.codes("names and shapes")
        self._spellings: Codes[Hashable] = context.codes("threads", MAX_TRACKS)
        self._latest_ns = 0
        self._aliases: dict[Hashable, int] = {}
        self._parts: dict[tuple[str, str], list[Integers]] = defaultdict(list)
        queue: _Details = {"correlation": lambda _, args: _amount(args.correlation_id)}
        flow: _Details = {"flow": lambda event, _: hash(event.id)}
        self._details: dict[str, _Details] = {
            "op": {
                "sequence": lambda _, args: _amount(args.sequence),
                "input_shapes": lambda _, args: self._shapes(args.shapes),
                "input_dtypes": lambda _, args: self._dtypes(args.dtypes),
            },
            "call": {},
            "task": {
                "engine": lambda _, args: self._code(vocabulary.engine(str(args.task_type))),
                "direction": lambda _, args: self._code(_direction(str(args.direction))),
                "bytes": lambda _, args: _bytes(args),
            },
            **dict.fromkeys(("enqueue", "dequeue"), queue),
            **dict.fromkeys(_FLOWS.values(), flow),
        }
        for path in paths:
            for chunk in TraceEvents(path, context, AscendEvent):
                self._add(chunk)
        self.texts = list(self._codes)

    def column(self, kind: str, name: str) -> Integers:
        parts = self._parts[kind, name]
        if len(parts) != 1:
            parts[:] = [np.concatenate([np.empty(0, np.int64), *parts])]
        return parts[0]

    def intervals(self, kind: str) -> HostEvents:
        return HostEvents(*(self.column(kind, name) for name in HostEvents._fields))

    def _add(self, chunk: Chunk[AscendEvent]) -> None:
        by_kind: dict[str, list[AscendEvent]] = defaultdict(list)
        for event in chunk.events:
            if event.ph == "M":
                self._name_track(event)
            elif kind := self._kind(event):
                by_kind[kind].append(event)
        for kind, events in by_kind.items():
            if kind in _FLOWS.values():
                starts, durations = chunk.starts(events), np.zeros(len(events), np.int64)
                valid = starts != NO_TIME
            else:
                starts, durations, valid = chunk.intervals(events)
                valid &= (starts >= 0) & ~unset_times(starts, durations, np.r_[starts, self._latest_ns])
                self._latest_ns = int(starts.max(initial=self._latest_ns))
                self._context.invalid += int(np.count_nonzero(~valid))
            columns: dict[str, Any] = {
                "names": [self._name(event) for event in events],
                "pids": [self._number(event.pid) for event in events],
                "tids": [self._number(event.tid) for event in events],
                "starts": starts,
                "durations": durations,
            }
            for name, detail in self._details[kind].items():
                columns[name] = [detail(event, event.args or _NO_ARGUMENTS) for event in events]
            for name, values in columns.items():
                self._parts[kind, name].append(np.asarray(values, np.int64)[valid])

    def _kind(self, event: AscendEvent) -> str | None:
        if event.ph != "X":
            return _FLOWS.get((event.cat or "", event.ph))
        if event.cat in ("cpu_op", "enqueue", "dequeue"):
            return event.cat.removeprefix("cpu_")
        if event.args and event.args.task_type:  # the file may be cut off before it names the track
            self.track_names.setdefault(self._number(event.pid), HARDWARE)
        track = self.track_names.get(self._number(event.pid))
        if track == "CANN" or (track is None and not event.cat and "@" in event.name):
            return "call"
        if track == HARDWARE:
            return None if _is_control(event) else "task"
        return "task" if track in (None, *COLLECTIVES) and event.name.startswith("hcom") else None

    def _name_track(self, event: AscendEvent) -> None:
        args = event.args or _NO_ARGUMENTS
        if event.name == "process_name":
            self.track_names[self._number(event.pid)] = str(args.name)[:100]
        elif event.name == "process_labels" and (npu := re.fullmatch(r"NPU ?(\d{1,9})", str(args.labels))):
            self.track_ordinals[self._number(event.pid)] = int(npu[1])

    def _name(self, event: AscendEvent) -> int:
        """Arrows each have a name of their own, which would only fill memory."""
        return self._code(event.name.removeprefix("AscendCL@") if event.ph == "X" else None)

    def _code(self, text: str | None) -> int:
        return ABSENT if text is None else self._codes[text]

    def _number(self, id: int | str | None) -> int:
        """Old versions spell process and thread ids as text, such as ``Stream 3``."""
        if isinstance(id, int) and 0 <= id < 1 << 53:
            return id
        if id not in self._aliases:
            code = self._spellings[id]
            digits = re.fullmatch(r"(?:[A-Za-z]+ )?(\d{1,15})", str(id))
            self._aliases[id] = int(digits[1]) if digits else (1 << 30) + code
        return self._aliases[id]

    def _shapes(self, listed: object) -> int:
        return self._code(vocabulary.shapes_json(listed, ";\r\n")) if isinstance(listed, str) else ABSENT

    def _dtypes(self, listed: object) -> int:
        return self._code(vocabulary.dtypes_json(listed)) if isinstance(listed, str) else ABSENT


def _is_control(event: AscendEvent) -> bool:
    task_type = str((event.args or _NO_ARGUMENTS).task_type)
    if vocabulary.engine(task_type) != "unknown" or event.name.upper().startswith("MEMCPY"):
        return False
    return event.name == task_type or bool(_CONTROL.fullmatch(event.name) or _CONTROL.fullmatch(task_type))


def _amount(value: object) -> int:
    if isinstance(value, str) and value.isdecimal() and len(value) < 19:
        return int(value)
    return value if isinstance(value, int) and 0 <= value < 1 << 62 else ABSENT


def _bytes(args: Arguments) -> int:
    """Of a copy, or of a collective, which counts elements."""
    bits = args.data_type and re.search(r"\d+$", str(args.data_type))
    if bits and (count := _amount(args.count)) != ABSENT:
        return _amount(count * int(bits[0][:3]) // 8)
    return _amount(args.size)


def _direction(words: str) -> str:
    found = re.match("(host|device) to (host|device)", words)
    return found[0].replace(" ", "_") if found else "unknown"
