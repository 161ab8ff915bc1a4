"""Leaks, bad frees, use after free and overlong copies, found by replaying `memory_calls`."""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import pyarrow as pa

from optap.query.query import Query
from optap.records import MEMORY_CALLS
from optap.sanitizer.findings import Fault, Place, Severity
from optap.sanitizer.rules.host_memory_blocks import AddressSpace, Block, Note
from optap.util.text import plural

# What each runtime answers to a bad address. Any other error, such as an earlier kernel's, says nothing of it.
_REFUSALS = {"cuda": {1, 17}, "hip": {1, 17}, "ascend": {100000, 107000, 507899}, "opencl": {-30, -38}}
_PADDING_BYTES = {"ascend": 64}  # the most that is added to an allocation, so that a copy into them is accepted

# Installed libraries keep pools and workspaces until the process ends, and the program could not free those.
_KEEPS_MEMORY = re.compile(
    r"-packages/|^/(usr/)?lib(64)?/|^/(usr/local/cuda|opt/rocm)|/Ascend/(ascend-toolkit|cann|driver|nn)"
    r"|/lib(c10|torch|tensorflow|xla|rmm|nvinfer|[nrh]ccl|MIOpen|opapi|(cu|roc|hip)(blas|dnn|fft|rand|solver|sparse))[^/]*$"
)
_NOUNS = {"object": "memory object", "device": "device allocation", "host": "pinned allocation"}
_BATCH_ROWS = 1 << 14


def check_host_memory(query: Query) -> Iterator[Fault]:
    rows = query.at_any_time().table(MEMORY_CALLS).sort_by("start_ns").select(Note._fields)
    batches = ([_values(column) for column in batch.columns] for batch in rows.to_batches(_BATCH_ROWS))
    notes = itertools.chain.from_iterable(map(Note, *columns) for columns in batches)
    # With a free missing from the record, its block would look leaked.
    return replay(notes, find_leaks=not query.info.dropped)


def replay(notes: Iterable[Note], *, find_leaks: bool = True) -> Iterator[Fault]:
    ledgers: dict[tuple[int, int, str], _Ledger] = {}
    exited = set()
    for note in notes:
        if note.action == "exit":
            exited.add((note.process, note.pid))
            continue
        if (key := (note.process, note.pid, note.runtime)) not in ledgers:
            ledgers[key] = _Ledger(note.runtime)
        yield from ledgers[key].take(note)
    for key, ledger in ledgers.items():
        yield from ledger.finish()
        if find_leaks and key[:2] in exited:
            yield from _leaks(ledger.blocks())


def _values(column: pa.Array) -> list[object]:
    return list((column.cast(pa.string()) if pa.types.is_dictionary(column.type) else column).to_pylist())


@dataclass
class _MemoryCall:
    """What is known of a call before it returns, by how it must end for that to be a fault."""

    certain: list[Fault] = field(default_factory=list)
    unless_accepted: list[Fault] = field(default_factory=list)
    if_refused: list[Fault] = field(default_factory=list)  # or if it never returned
    if_nothing_is_live: list[Fault] = field(default_factory=list)
    touches_live_memory: bool = False
    frees: list[tuple[Note, Block]] = field(default_factory=list)


class _Ledger:
    def __init__(self, runtime: str) -> None:
        self._refusals = _REFUSALS.get(runtime, set())
        self._validates = runtime != "opencl"  # there a stale handle is undefined behaviour, and may well succeed
        self._objects: dict[int, Block] = {}
        self._addresses = AddressSpace()
        self._arguments: dict[int | None, dict[int, Block | None]] = defaultdict(dict)
        self._calls: dict[int, _MemoryCall] = defaultdict(_MemoryCall)
        self._actions: dict[str, Callable[[Note], object]] = {
            "allocate": self._allocate,
            "adopt": lambda note: self._addresses.clear(note.address, note.bytes and note.address + note.bytes),
            "retain": self._retain,
            "free": self._free,
            "read": self._access,
            "write": self._access,
            "use": self._access,
            "pass": self._pass,
            "bind": self._bind,
            "launch": self._launch,
        }

    def take(self, note: Note) -> list[Fault]:
        if note.action == "return":
            return self._settle(self._calls.pop(note.tid), note.status) if note.tid in self._calls else []
        if action := self._actions.get(note.action):
            action(note)
        return []

    def finish(self) -> list[Fault]:
        return [finding for call in self._calls.values() for finding in self._settle(call, None)]

    def blocks(self) -> Iterable[Block]:
        return itertools.chain(self._objects.values(), self._addresses.blocks.values())

    def _settle(self, call: _MemoryCall, status: int | None) -> list[Fault]:
        """Memory that no hook saw allocated may lie anywhere, so the runtime's answer has a say."""
        found = call.certain
        if status != 0 or not self._validates:
            found += call.unless_accepted
        if status is None or status in self._refusals:
            found += call.if_refused + call.if_nothing_is_live
        elif not call.touches_live_memory:
            found += call.if_nothing_is_live
        for note, block in call.frees if status in self._refusals else ():
            block.count(references=1)
            block.badly_freed = True
            message = f"{note.name} refuses to free a {_describe(block)}: it may be the wrong function for it"
            found.append(_finding("invalid_free", message, note, block, block.made.place("allocated by")))
        return found

    def _find(self, note: Note) -> Block | None:
        return self._objects.get(note.address) if note.space == "object" else self._addresses.at(note.address)

    def _allocate(self, note: Note) -> None:
        block = Block(note, self._objects.get(note.owner or 0))
        if block.parent:
            block.parent.count(views=1)
        if note.space == "object":
            self._objects[note.address] = block
        elif note.address and note.bytes:
            self._addresses.add(block)

    def _retain(self, note: Note) -> None:
        if block := self._access(note):
            block.count(references=1)
            block.retained = note

    def _free(self, note: Note) -> None:
        call, block = self._calls[note.tid], self._find(note)
        if not block:
            message = f"{note.name} is given {note.address:#x}, which was never allocated"
            sure = not self._validates and note.space != "object"  # clSVMFree has no status
            if note.address:
                (call.certain if sure else call.if_refused).append(
                    Fault("invalid_free", "error", message, space=note.space, at=note.place())
                )
        elif inside := note.address - block.made.address:
            block.badly_freed = True
            message = f"{note.name} is given an address {plural(inside, 'byte')} into a {_describe(block)}"
            call.unless_accepted.append(
                _finding("invalid_free", message, note, block, block.made.place("allocated by"))
            )
        elif block.references:
            block.count(references=-1)
            block.freed = note
            call.frees.append((note, block))
        else:
            message = f"{note.name} frees a {_describe(block)} that was already freed"
            call.unless_accepted.append(_finding("double_free", message, note, block, _freeing(block)))

    def _access(self, note: Note) -> Block | None:
        """Returns the block, if it is alive."""
        call, block = self._calls[note.tid], self._find(note)
        if not block:
            # Off the end of a block altogether, but near enough to have come from it.
            near = self._addresses.before(note.address) if note.space == "device" and note.bytes else None
            if near and near.alive and note.address - near.end < near.bytes:
                in_padding = note.address - near.end < _PADDING_BYTES.get(note.runtime, 0)
                (call.certain if in_padding else call.if_refused).append(_overrun(note, near))
            return None
        if not block.alive:
            # The host's allocator may have handed the same addresses out again.
            on_device = block.made.space != "host"
            certainty = {"host": call.if_refused, "any": call.if_nothing_is_live}.get(note.space, call.certain)
            (certainty if on_device else call.if_refused).append(_use_after_free(note, block))
            return None
        call.touches_live_memory = True
        if note.bytes and _first_byte(note) + note.bytes > block.end:
            call.certain.append(_overrun(note, block))
        return block

    def _pass(self, note: Note) -> None:
        """A word among a kernel's arguments, which need not be a pointer."""
        block, previous = self._find(note), self._addresses.at(note.address - 1)
        if block and not block.alive and block.made.space == "device" and not (previous and previous.alive):
            severity: Severity = "error" if note.address == block.start else "warning"
            self._calls[note.tid].certain.append(_use_after_free(note, block, severity))

    def _bind(self, note: Note) -> None:
        self._arguments[note.owner][note.offset] = self._access(note._replace(offset=0))

    def _launch(self, note: Note) -> None:
        """A kernel's handle may have been another's before, which had more arguments."""
        for index, block in self._arguments[note.owner].items():
            if index < note.offset and block and not block.alive:
                message = f"argument {index} of the kernel is a {_describe(block)} that has been freed"
                self._calls[note.tid].certain.append(_finding("use_after_free", message, note, block, _freeing(block)))


def _first_byte(note: Note) -> int:
    return note.offset if note.space == "object" else note.address


def _describe(block: Block) -> str:
    return f"{block.bytes:,}-byte {'sub-buffer' if block.parent else _NOUNS.get(block.made.space, 'allocation')}"


def _freeing(block: Block) -> Place:
    return block.freed.place("freed by") if block.freed else Place()


def _finding(
    kind: str,
    message: str,
    note: Note,
    block: Block,
    other: Place,
    span: tuple[int, int] | None = None,
    severity: Severity = "error",
) -> Fault:
    start, end = span or (block.start, block.end)
    return Fault(kind, severity, message, space=block.made.space, start=start, end=end, at=note.place(), other=other)


def _verb(note: Note) -> str:
    return {"read": "reads", "write": "writes", "pass": "gives a kernel"}.get(note.action, "uses")


def _use_after_free(note: Note, block: Block, severity: Severity = "error") -> Fault:
    span = (_first_byte(note), _first_byte(note) + note.bytes) if note.bytes else None
    message = f"{note.name} {_verb(note)} a {_describe(block)} that has been freed"
    return _finding("use_after_free", message, note, block, _freeing(block), span, severity)


def _overrun(note: Note, block: Block) -> Fault:
    start = _first_byte(note)
    end = start + (note.bytes or 0)
    message = (
        f"{note.name} {_verb(note)} bytes {start - block.start:,} to {end - block.start:,} of a {_describe(block)}"
    )
    outside = (max(start, block.end), end)
    return _finding("copy_out_of_bounds", message, note, block, block.made.place("allocated by"), outside)


def _leaks(blocks: Iterable[Block]) -> Iterator[Fault]:
    by_places = defaultdict(list)
    for block in blocks:
        if block.references and not block.badly_freed and not _KEEPS_MEMORY.search(block.made.library or ""):
            retaining = block.retained.place("retained by") if block.retained else Place()
            by_places[block.made.place("allocated by"), retaining].append(block)
    for (at, other), (first, *more) in by_places.items():
        total = sum(block.bytes for block in (first, *more))
        what = f"{total:,} bytes in {len(more) + 1:,} allocations are" if more else f"a {_describe(first)} is"
        yield replace(_finding("leak", f"{what} never freed", first.made, first, other), at=at, repeats=len(more) + 1)
