"""Turns the sampler's records, which sampler.h declares, into rows of the `samples` frame."""

from __future__ import annotations

import json
import struct
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from optap.collectors.hijack.python.own_code import OwnCode
from optap.records import SAMPLES, Batch
from optap.util import text
from optap.util.arrays import int_array, text_array
from optap.util.stacks import Site

_SITE, _NEW_ROW, _SAME_ROW, _LAST_ROW, _PROCESS_ENDED = range(5)
_HEAD = struct.Struct("II")
_SITE_RECORD = struct.Struct("8xIIiHHI")
_ROW_RECORD = struct.Struct("8xIiqII32s")  # the last field is the sample: its stack's hash, and what the thread did
_ACTIVITY = struct.Struct("8xB?22s")
_REMEMBERED_SAMPLES = 1024
_LEAD_STEP_US = 50  # reading a stack takes about as long, and a finer figure would only take room
_STATES = ("running", "gil", "blocked")
_CHARACTERS = {1: "B", 2: "H", 4: "I"}
_LEFT_OUT = Site("", 0, "(frames left out)")
_TRAMPOLINE = "__init__"  # the file of a frame that 3.13 puts around a constructor, and hides from tracebacks
_Place = tuple[str | None, int | None, str | None]
_NOWHERE = (None, None, None)
_TEXTS = ("state", "blocked_in", "file", "function", "library_file", "library_function", "python_stack")


class Identified(Protocol):
    pid: int
    rank: int


class _Sample(NamedTuple):
    state: str
    holds_gil: bool
    blocked_in: str | None
    file: str | None
    line: int | None
    function: str | None
    library_file: str | None
    library_line: int | None
    library_function: str | None
    python_stack: str


class SampleDecoder:
    def __init__(self, epoch_offset_ns: int) -> None:
        self._epoch_offset_ns = epoch_offset_ns
        self._own_code = OwnCode()
        self._sites: dict[int, tuple[Site, str]] = {0: (_LEFT_OUT, _as_json(_LEFT_OUT))}
        self._known: dict[bytes, _Sample] = {}
        self._open: dict[tuple[int, int], tuple[int, int, _Sample]] = {}  # by process and thread, with start and lead

    def decode(self, records: bytes, processes: Mapping[int, Identified]) -> tuple[Batch | None, list[int]]:
        """Returns the rows that have ended, and the keys of the processes that have."""
        rows: list[tuple[int, ...]] = []
        samples: list[_Sample] = []
        ended, position = [], 0
        forgotten = []  # last, since a stack that was being read may still name one
        while position < len(records):
            kind, size = _HEAD.unpack_from(records, position)
            record, position = records[position : position + size], position + size
            if kind == _SITE:
                forgotten.append(self._define(record))
                continue
            key, tid, at_ns, count, lead_us, identity = _ROW_RECORD.unpack_from(record)
            if kind == _PROCESS_ENDED:
                ended.append(key)
                continue
            if count:
                start_ns, lead_ns, sample = self._open.pop((key, tid))
                process = processes[key]
                times = start_ns + self._epoch_offset_ns, at_ns - start_ns, lead_ns
                rows.append((*times, count, process.rank, process.pid, tid))
                samples.append(sample)
            if kind == _NEW_ROW:
                sample = self._known.get(identity) or self._describe(identity, record[_ROW_RECORD.size :])
            if kind != _LAST_ROW:
                self._open[key, tid] = at_ns, lead_us // _LEAD_STEP_US * _LEAD_STEP_US * 1000, sample
        for number in filter(None, forgotten):
            del self._sites[number]
        return _batch(rows, samples) if rows else None, ended

    def _define(self, record: bytes) -> int:
        """Returns the number of the site that this one replaces."""
        number, replaced, line, file_width, name_width, file_bytes = _SITE_RECORD.unpack_from(record)
        names = record[_SITE_RECORD.size :]
        site = Site(_text(names[:file_bytes], file_width), line, _text(names[file_bytes:], name_width))
        self._sites[number] = site, _as_json(site)
        return int(replaced)

    def _describe(self, identity: bytes, sites: bytes) -> _Sample:
        state, holds_gil, blocked_in = _ACTIVITY.unpack(identity)
        frames = [self._sites[number] for number in memoryview(sites).cast("I")[::-1]]
        stack, texts = zip(*([frame for frame in frames if frame[0].file != _TRAMPOLINE] or frames), strict=True)
        own = self._own_code.innermost(stack)
        own_site: _Place = _NOWHERE if own is None else stack[own]
        library_site: _Place = _NOWHERE if own == len(stack) - 1 else stack[-1]
        if len(self._known) == _REMEMBERED_SAMPLES:
            del self._known[next(iter(self._known))]
        self._known[identity] = _Sample(
            _STATES[state],
            holds_gil,
            blocked_in.rstrip(b"\0").decode() or None,
            *own_site,
            *library_site,
            f"[{','.join(texts)}]",
        )
        return self._known[identity]


def _text(characters: bytes, width: int) -> str:
    if width == 1:
        return characters.decode("latin-1")
    points = memoryview(characters).cast(_CHARACTERS[width])  # type: ignore[call-overload]
    return text.valid("".join(chr(min(point, 0x10FFFF)) for point in points))


def _as_json(site: Site) -> str:
    return json.dumps(site, ensure_ascii=False, separators=(",", ":"))


def _batch(rows: list[tuple[int, ...]], samples: list[_Sample]) -> Batch:
    numbers = np.array(rows, np.int64)
    order = np.argsort(numbers[:, 0], kind="stable")
    columns: dict[str, Any] = dict(
        zip(
            ("start_ns", "duration_ns", "lead_ns", "sample_count", "rank_id", "pid", "tid"),
            numbers[order].T.copy(),
            strict=True,
        )
    )
    for name, values in zip(_Sample._fields, zip(*samples, strict=True), strict=True):
        if name in _TEXTS:
            columns[name] = text_array(order, values)
        elif name == "holds_gil":
            columns[name] = np.array(values)[order]
        else:
            lines = np.array([-1 if line is None else line for line in values], np.int64)[order]
            columns[name] = int_array(lines, lines >= 0)
    return SAMPLES.batch(len(rows), **columns)
