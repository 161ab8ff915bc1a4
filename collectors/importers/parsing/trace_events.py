"""Streams the events of a Trace Event JSON file: an object with "traceEvents", or a bare array."""

from __future__ import annotations

import decimal
import functools
import io
import json
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

import msgspec
import numpy as np

from optap.collectors.importers.format import ImportContext, NoEventsError, TraceFile
from optap.collectors.importers.parsing.json_text import Brackets, Utf8, brackets, escape_quotes, mend
from optap.errors import OptapError
from optap.util.arrays import Flags, Integers

MAX_EVENT_BYTES = 32 << 20  # and as much again for what precedes the events, and for what follows them
MAX_NESTING = 200
MAX_CONTAINERS = 4_000_000  # in the same; each takes 30 times the room in memory that it does in the file
NO_TIME = -(2**63)
MAX_TIME_NS = 2**62 - 1  # so that a start and a duration add up without overflow

_READ_BYTES = 1 << 20
_EVENTS_KEY = re.compile(rb'"traceEvents"\s*:\s*\[')
_LIKELY_BOUNDARY = re.compile(rb".*\}(?=\s*,\s*\{)", re.DOTALL)
_METADATA = msgspec.json.Decoder(dict[str, msgspec.Raw])
_NULL = msgspec.Raw(b"null")
_FLOAT_IS_EXACT_BELOW_US = 2**43  # up to here, float64 is within half a nanosecond
_DECIMALS = decimal.Context(prec=60, traps=[decimal.InvalidOperation])

Microseconds = int | float | str | None


class Event(msgspec.Struct, gc=False):
    """A format adds the fields it needs, such as a typed `args`, in a subclass. Others are skipped unparsed."""

    ph: str = ""
    cat: str | None = None
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: Microseconds = None
    dur: Microseconds = None


E = TypeVar("E", bound=Event)


def head_text(file: TraceFile) -> str:
    """The start of a file as text, for recognizing it."""
    return Utf8(io.BytesIO(file.head)).read(len(file.head)).decode()


class _Spelled(msgspec.Struct, gc=False):
    ts: msgspec.Raw = _NULL
    dur: msgspec.Raw = _NULL


class Chunk(Generic[E]):
    """Consecutive events, until the next chunk is read. Copy any Raw field that must last, or it keeps all the text."""

    def __init__(self, events: list[E], text: bytes, path: Path, line: int) -> None:
        self.events = events
        self._text, self._path, self._line = text, path, line

    def starts(self, events: Sequence[E]) -> Integers:
        """Of some of the events, in exact nanoseconds. NO_TIME where missing or out of range."""
        return self._nanoseconds(events, [event.ts for event in events])

    def intervals(self, events: Sequence[E]) -> tuple[Integers, Integers, Flags]:
        """Their starts and durations, and which have both and do not end before they start."""
        times = self._nanoseconds(events, [event.ts for event in events] + [event.dur for event in events])
        starts, durations = times[: len(events)], times[len(events) :]
        return starts, durations, (starts != NO_TIME) & (durations >= 0)

    def error(self, event: E, cause: str) -> OptapError:
        index = next(index for index, other in enumerate(self.events) if other is event)
        return _error(self._path, self._line, self._text, _event_offset(self._text, index), cause)

    def _nanoseconds(self, events: Sequence[E], values: list[Microseconds]) -> Integers:
        """`values` holds each event's start, and then perhaps each one's duration."""
        try:
            floats = np.fromiter(values, np.float64, len(values))
        except (ValueError, OverflowError):
            floats = np.full(len(values), np.nan)
        sizes = np.abs(floats)
        (inexact,) = np.nonzero(~(sizes < _FLOAT_IS_EXACT_BELOW_US))  # or missing
        if inexact.size and set(map(type, values)) == {int}:  # as in older traces, which count from 1970
            (inexact,) = np.nonzero(~(sizes <= MAX_TIME_NS // 1000))
        floats[inexact] = 0
        wholes = floats.astype(np.int64)
        times: Integers = wholes * 1000 + np.rint((floats - wholes) * 1000).astype(np.int64)
        for index in inexact.tolist():
            times[index] = self._from_digits(events[index % len(events)], "ts" if index < len(events) else "dur")
        return times

    def _from_digits(self, event: E, field: str) -> int:
        if (value := getattr(event, field)) is None:
            return NO_TIME
        digits = str(getattr(self._spelled[id(event)], field), "ascii") if isinstance(value, float) else str(value)
        try:
            time = _DECIMALS.create_decimal(digits.strip()).scaleb(3, _DECIMALS)
        except decimal.InvalidOperation:
            raise self.error(event, f'"{field}" is {json.dumps(digits)[:40]}, not a number of microseconds') from None
        return round(time) if time.is_finite() and time.copy_abs() <= MAX_TIME_NS else NO_TIME

    @functools.cached_property
    def _spelled(self) -> dict[int, _Spelled]:
        """Each event's times as they were written, by its id."""
        try:
            spelled = msgspec.json.decode(self._text, type=list[_Spelled])
        except msgspec.DecodeError:
            spelled = msgspec.json.decode(mend(self._text), type=list[_Spelled])
        return dict(zip(map(id, self.events), spelled, strict=True))


class TraceEvents(Generic[E]):
    """Iterate once, for chunks of bounded size. A file that is cut off yields its whole events and a warning."""

    def __init__(self, path: Path, context: ImportContext, event_type: type[E]) -> None:
        self.metadata: dict[str, msgspec.Raw] = {}
        """The members beside "traceEvents". Those that follow it appear once the events have been read."""
        self._path, self._context, self._event_type = path, context, event_type
        self._decoder = _list_decoder(event_type)
        self._buffer, self._line = b"", 1  # what is not consumed yet, and the line it starts on

    def __iter__(self) -> Iterator[Chunk[E]]:
        # After freeing a block this large, glibc reuses each chunk's buffers and does not fault them in again.
        np.empty(8 * _READ_BYTES, np.uint8)
        with self._context.open(self._path) as stream:
            text = Utf8(stream)
            is_object = self._read_header(text)
            if (yield from self._read_events(text)):
                self._read_trailer(text, is_object)

    def _read_header(self, text: Utf8) -> bool:
        while self._fill(text, 'what precedes "traceEvents"'):
            if self._buffer.lstrip().startswith(b"["):
                self._consume(self._buffer.index(b"["))
                return False
            before, *rest = self._buffer.partition(b'"traceEvents"')
            self._buffer = b"".join((escape_quotes(before), *rest))
            found = self._brackets()
            for key in _EVENTS_KEY.finditer(self._buffer):
                index = np.searchsorted(found.positions, key.end() - 1)
                if key.end() - 1 in found.positions[index : index + 1] and found.depths[index] == 2:
                    self.metadata = self._decode(_METADATA, self._buffer[: key.end()] + b"]}")
                    del self.metadata["traceEvents"]
                    self._consume(key.end() - 1)
                    return True
        self._check_unfinished()
        raise NoEventsError(f'{self._path} ends before any "traceEvents" list: it is cut off, or is not a trace')

    def _read_events(self, text: Utf8) -> Generator[Chunk[E], None, bool]:
        """Returns whether the list ended. The buffer always starts with its opening bracket."""
        while True:
            if chunk := self._take_by_guess() or (self._escape_quotes() and self._take_by_guess()):
                yield chunk
                chunk.events.clear()  # the next ones then reuse their memory, and miss the cache less
            else:
                positions, depths = self._brackets()
                if (closings := positions[depths == 0]).size:
                    yield self._take(int(closings[0]))
                    return True
                if (ends := positions[depths == 1][1:]).size and self._buffer[ends[-1] + 1 :].strip():
                    yield self._take(int(ends[-1]) + 1)
            if not self._fill(text, "an event"):
                self._escape_quotes()
                if not (self._brackets().depths == 0).any():
                    break
        positions, depths = self._brackets()
        if (ends := positions[depths == 1][1:]).size:
            yield self._take(int(ends[-1]) + 1)
        self._note_cut()
        return False

    def _read_trailer(self, text: Utf8, is_object: bool) -> None:
        self._buffer = b'{"":' * is_object + self._buffer
        while self._fill(text, 'what follows "traceEvents"'):
            pass
        if not is_object:
            self._decode(self._decoder, self._buffer)
            return
        whole = self._buffer = escape_quotes(self._buffer + b"\n")[:-1]
        if not (self._brackets().depths == 0).any():
            self._note_cut()
            whole = _whole_members(self._buffer)
        members = self._decode(_METADATA, whole)
        if "traceEvents" in members:
            raise self._error(whole, whole.find(b'"traceEvents"'), 'there is a second "traceEvents"')
        self.metadata |= {key: value for key, value in members.items() if key}

    def _take_by_guess(self) -> Chunk[E] | None:
        """Text that looks like the end of an event is one if all before it parses, which spares a scan."""
        if len(self._buffer) <= MAX_EVENT_BYTES and (boundary := _LIKELY_BOUNDARY.match(self._buffer)):
            array = self._array(boundary.end())
            with suppress(msgspec.DecodeError, RecursionError):
                return self._chunk(self._decoder.decode(array), array)
        return None

    def _escape_quotes(self) -> bool:
        """Returns whether there were any. Until then, they hide the brackets that follow."""
        size, self._buffer = len(self._buffer), escape_quotes(self._buffer)
        return len(self._buffer) > size

    def _take(self, end: int) -> Chunk[E]:
        array = self._array(end)
        try:
            events = self._decode(self._decoder, array)
        except OptapError:
            events = self._with_times_as_text(array)
        return self._chunk(events, array)

    def _with_times_as_text(self, array: bytes) -> list[E]:
        """A time that no float holds, such as 1e999, is a fault of its own event and must not cost the others."""
        fields = [(name, msgspec.Raw, _NULL) for name in ("ts", "dur")]
        lenient = msgspec.defstruct("Lenient", fields, bases=(self._event_type,))
        events = self._decode(_list_decoder(lenient), array)
        for event in events:
            event.ts, event.dur = _as_text(event.ts), _as_text(event.dur)
        return list(events)

    def _array(self, end: int) -> bytes:
        return b"".join((memoryview(self._buffer)[:end], b"]"))

    def _chunk(self, events: list[E], array: bytes) -> Chunk[E]:
        chunk = Chunk(events, array, self._path, self._line)
        self._consume(len(array) - 1)
        rest = self._buffer.lstrip()
        if rest[:1] not in b",]\0":
            raise self._error(self._buffer, len(self._buffer) - len(rest), "a comma is missing between events")
        self._buffer = b"[" + (self._buffer.replace(b",", b"", 1) if rest.startswith(b",") else self._buffer)
        return chunk

    def _consume(self, count: int) -> None:
        self._line += int(np.count_nonzero(np.frombuffer(self._buffer, np.uint8, count) == ord("\n")))
        self._buffer = self._buffer[count:]

    def _fill(self, text: Utf8, what: str) -> bool:
        if len(self._buffer) > MAX_EVENT_BYTES:
            self._buffer = self._buffer[: 1 << 20]  # enough to tell a large event from a stray quote in a small one
            self._check_unfinished()
            offset = len(self._buffer) - len(self._buffer[1:].lstrip())
            raise self._error(self._buffer, offset, f"{what} is larger than the limit of {MAX_EVENT_BYTES >> 20} MiB")
        # Doubling keeps the rescans of one large event linear.
        more = text.read(max(_READ_BYTES, min(len(self._buffer), MAX_EVENT_BYTES + 1 - len(self._buffer))))
        self._buffer += more
        if len(self._buffer) > MAX_CONTAINERS and sum(map(self._buffer.count, (b"[", b"{"))) > MAX_CONTAINERS:
            raise self._error(
                self._buffer, 0, f"{what} has more lists and objects than the limit of {MAX_CONTAINERS:,}"
            )
        return bool(more)

    def _brackets(self) -> Brackets:
        found = brackets(self._buffer)
        if (too_deep := found.positions[found.depths > MAX_NESTING]).size:
            raise self._too_deep(int(too_deep[0]))
        return found

    def _too_deep(self, offset: int) -> OptapError:
        return self._error(self._buffer, offset, f"JSON is nested deeper than the limit of {MAX_NESTING} levels")

    def _decode(self, decoder: msgspec.json.Decoder[Any], text: bytes) -> Any:
        try:
            with suppress(msgspec.DecodeError):
                return decoder.decode(text)
            text = mend(text)
            return decoder.decode(text)
        except msgspec.DecodeError as error:
            raise self._explain(error, text) from None
        except RecursionError:  # a stray quote hid the brackets from the scan
            raise self._too_deep(0) from None

    def _check_unfinished(self) -> None:
        """A stray quote hides every later bracket, which must not pass for a cut."""
        text = mend(re.sub(rb"(?<![\w.+-])[\w.+-]++\Z", b"", self._buffer.rstrip(b"\0")).rstrip(b"\\"))
        try:
            msgspec.json.decode(text, type=msgspec.Raw)
        except msgspec.DecodeError as error:
            if "truncated" not in str(error):
                raise self._explain(error, text) from None
        except RecursionError:
            raise self._too_deep(0) from None

    def _note_cut(self) -> None:
        self._check_unfinished()
        self._context.note_cut(self._path)

    def _explain(self, error: msgspec.DecodeError, text: bytes) -> OptapError:
        cause, offset = str(error), len(text)
        if found := re.fullmatch(r"(?:JSON is malformed: )?(.*) \(byte (\d+)\)", cause):
            cause, offset = f"invalid JSON: {found[1]}", int(found[2])
        elif found := re.fullmatch(r"(.*) - at `\$\[(\d+)\]\.?(.*)`", cause):
            what = f'"{found[3]}" of an event' if found[3] else "an event"
            cause, offset = f"{what} is wrong: {found[1].lower()}", _event_offset(text, int(found[2]))
        return self._error(text, offset, cause)

    def _error(self, text: bytes, offset: int, cause: str) -> OptapError:
        return _error(self._path, self._line, text, offset, cause)


def _list_decoder(event_type: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(list[event_type], strict=False)


def _as_text(time: msgspec.Raw) -> str | None:
    text = str(time, "utf-8")
    return json.loads(text) if text.startswith(('"', "null")) else text


def _whole_members(unfinished: bytes) -> bytes:
    """The members of an object that a comma shows to be complete."""
    end = len(unfinished)
    for _ in range(64):
        if (end := unfinished.rfind(b",", 0, end)) < 0:
            break
        with suppress(msgspec.DecodeError):
            _METADATA.decode(whole := unfinished[:end] + b"}")
            return whole
    return b"{}"


def _event_offset(array: bytes, index: int) -> int:
    positions, depths = brackets(array)
    starts = positions[1:][depths[:-1] == 1]
    return int(starts[min(index, len(starts) - 1)]) if len(starts) else 0


def _error(path: Path, first_line: int, text: bytes, offset: int, cause: str) -> OptapError:
    line = first_line + text.count(b"\n", 0, offset)
    return OptapError(f"{path}, line {line}: {cause}")
