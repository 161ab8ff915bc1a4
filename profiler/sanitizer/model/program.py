"""A session's kernel records, arranged for checking: by launch and core, with their accesses worked out.

All launches are checked in one pass, so a session of many small ones costs what one large one does.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from optap.records import MSTX
from optap.sanitizer import interfaces as mstx
from optap.sanitizer.arrays import Numbers, first_of_each, number_distinct, starts_of_runs
from optap.sanitizer.findings import Fault, Place, Severity
from optap.sanitizer.interfaces import PIPES, SPACES, Interface
from optap.sanitizer.limits import MOST_FINDINGS, Budget, TooTangled
from optap.sanitizer.model.accesses import ATOMIC, READ, WRITE, AccessReader
from optap.sanitizer.model.columns import TextNumbers, numbers
from optap.sanitizer.model.operands import GM
from optap.sanitizer.model.strides import Run
from optap.util.arrays import Flags, Integers

_KEPT = (
    *("kind", "kernel", "launch", "device", "block", "file", "line", "name", "collective", "address", "bytes"),
    *("on_pipe", "to_pipe", "flag", "peer", "value", "comparison", "polls", "merges", "drains", "vector_only"),
    *("cores", "cube_cores", "devices", "group"),
)
_CHUNK_ROWS = 1 << 17
_VERBS = {READ: "read", WRITE: "write", ATOMIC: "atomic write"}
# A pair of merging sets hides all between them but these.
_NEVER_HIDDEN = (mstx.SET_FLAG, mstx.WAIT_FLAG, mstx.PIPE_BARRIER, mstx.SET_ATOMIC, mstx.KERNEL_END)


class KernelProgram:
    """Arrays are indexed by a record's row, unless their name says by what."""

    def __init__(self, tables: Iterable[pa.Table], devices: pa.Table) -> None:
        self._texts, reader = TextNumbers(), AccessReader()
        self._columns: dict[str, Numbers] = {}
        self.gave_up: TooTangled | None = None
        self._load(tables, reader)
        pa.default_memory_pool().release_unused()  # the wide tables are done with, and numpy cannot reuse their room
        self.rows = len(self["kind"])
        self.shapes, self.bad = reader.shapes, reader.bad
        self.budget = Budget(self.rows)
        self.wanted = np.ones(self.rows, np.bool_)  # whether faults in it are reported
        self.unlisted: set[str] = set()  # the kinds with more faults than are listed
        self._place_on_devices(devices)
        self._arrange_launches()
        self._arrange_cores()
        accesses = reader.finish()
        accesses.mode[(accesses.mode == WRITE) & (accesses.space == GM) & self._atomic()[accesses.row]] = ATOMIC
        kept = self.in_effect[accesses.row]
        self.accesses = accesses if kept.all() else accesses.take(kept)

    def __getitem__(self, column: str) -> Numbers:
        return self._columns[column]

    def is_kind(self, *interfaces: Interface) -> Flags:
        return np.isin(self["kind"], [interface.id for interface in interfaces])

    def text(self, column: str, row: int) -> str | None:
        return self._texts.texts[int(self[column][row])]

    def _load(self, tables: Iterable[pa.Table], reader: AccessReader) -> None:
        parts = {name: [numbers(MSTX.schema.empty_table(), name, self._texts)] for name in _KEPT}
        rows = 0
        for chunk in (table[at : at + _CHUNK_ROWS] for table in tables for at in range(0, len(table), _CHUNK_ROWS)):
            for name in _KEPT:
                parts[name].append(numbers(chunk, name, self._texts))
            try:
                reader.read(chunk, parts["kind"][-1], rows)
            except TooTangled as error:
                self.gave_up = error
                break
            rows += len(chunk)
        self._columns = {name: np.concatenate(parts.pop(name)) for name in _KEPT}

    def _place_on_devices(self, devices: pa.Table) -> None:
        """A process has one address space for all its devices."""
        described = {row["device"]: row for row in devices.to_pylist()}
        distinct = number_distinct(self["device"])
        found = [described.get(device, {}) for device in self["device"][first_of_each(distinct)].tolist()]
        owners: dict[Any, int] = {}
        processes = [owners.setdefault(tuple(map(row.get, ("host", "rank_id", "pid"))), len(owners)) for row in found]
        self.process = np.array(processes, np.int32)[distinct]
        self.chip = distinct.astype(np.int32)
        self.family_by_chip: list[str] = [row.get("family", "") for row in found]

    def _arrange_launches(self) -> None:
        """A process's host reports on a device count as one more launch, of no kernel."""
        self.in_kernel = self["launch"] > 0
        self.launch = number_distinct(self["device"], self["launch"])
        self.begin_by_launch = begins = first_of_each(self.launch)
        self.ended_by_launch = ~self.in_kernel[begins]
        self.ended_by_launch[self.launch[self.is_kind(mstx.KERNEL_END)]] = True
        alone = np.where(self["group"][begins] == 0, begins, -1)
        self.group_by_launch = number_distinct(self.process[begins], self["group"][begins], alone)
        self.group = self.group_by_launch[self.launch]
        # A group runs when its last launch begins.
        self.turn_by_group = np.zeros(self.group_by_launch.max(initial=-1) + 1, np.int64)
        np.maximum.at(self.turn_by_group, self.group_by_launch, begins)
        self.ended_by_group = np.ones(len(self.turn_by_group), np.bool_)
        self.ended_by_group[self.group_by_launch[~self.ended_by_launch]] = False

    def _arrange_cores(self) -> None:
        """Ticks count records from 1, a core after another and a group after another, in the order of their turns."""
        self.row_by_tick = order = np.lexsort((self["block"], self.launch, self.turn_by_group[self.group]))
        starts = starts_of_runs(self.launch[order]) | starts_of_runs(self["block"][order])
        self.first_tick_by_core = np.flatnonzero(starts) + 1
        self.row_by_core = order[starts]
        self.tick, self.core = np.empty(self.rows, np.int64), np.empty(self.rows, np.int64)
        self.tick[order], self.core[order] = np.arange(1, self.rows + 1), np.cumsum(starts) - 1
        on_cube = self["block"] < self["cube_cores"][self.begin_by_launch][self.launch]
        self.in_effect = ~self._merged_away() & ~(on_cube & self.is_kind(*mstx.VECTOR_OPS))

    def _merged_away(self) -> Flags:
        marks = self.is_kind(mstx.SET_CROSS_SYNC) & self["merges"]
        seen = np.concatenate([[0], np.cumsum(marks[self.row_by_tick])])
        inside: Flags = (seen[self.tick] - seen[self.first_tick_by_core[self.core] - 1]) % 2 == 1
        return inside & ~self.is_kind(*_NEVER_HIDDEN)

    def _atomic(self) -> Flags:
        latest = self.latest(self.is_kind(mstx.SET_ATOMIC))
        return np.asarray((latest >= 0) & (self["value"][latest] != 0))

    def latest(self, marked: Flags) -> Integers:
        """For each record, the row of the last marked one of its core so far, or -1."""
        ticks = np.maximum.accumulate(np.where(marked, self.tick, 0)[self.row_by_tick])[self.tick - 1]
        return np.where(ticks >= self.first_tick_by_core[self.core], self.row_by_tick[ticks - 1], -1)

    def cores_awaited(self, barrier: int) -> int:
        return int(self["cores"][barrier] or self.cores_invited[barrier])

    @cached_property
    def cores_invited(self) -> Numbers:
        """Whom a barrier that names no number waits for: every block of its launch, or every vector block."""
        begins = self.begin_by_launch[self.launch]
        left_out = self["cube_cores"][begins] * self["vector_only"]
        return np.asarray(np.maximum(self["cores"][begins] - left_out, 1), np.uint32)

    def lines(self, rows: Numbers, *more: Numbers) -> Integers:
        """Numbers the rows so that those of one line of source, alike in `more`, get one number."""
        return number_distinct(*(self[name][rows] for name in ("kernel", "file", "line", "kind", "name")), *more)

    def repeats(self, kind: str, rows: Numbers, *more: Numbers) -> Iterator[tuple[int, int]]:
        """Merges faults by line: the place in `rows` of each line's first, and how many it has."""
        places = np.flatnonzero(self.wanted[rows])
        lines = self.lines(rows[places], *(column[places] for column in more))
        firsts = places[first_of_each(lines)]
        if len(firsts) > MOST_FINDINGS:
            self.unlisted.add(kind)
        return zip(firsts[:MOST_FINDINGS].tolist(), np.bincount(lines)[:MOST_FINDINGS].tolist(), strict=True)

    def instruction(self, row: int) -> str:
        if (collective := self["collective"][row]) < len(mstx.COLLECTIVES):
            return mstx.COLLECTIVES[int(collective)]
        return self.text("name", row) or mstx.BY_ID.get(int(self["kind"][row]), mstx.ERROR).kind

    def place(self, row: int, what: str) -> Place:
        block = int(self["block"][row]) if self.in_kernel[row] else None
        return Place(what, self.text("file", row), int(self["line"][row]) or None, block, int(self["device"][row]))

    def place_of_access(self, index: int) -> Place:
        row, mode, pipe = (int(getattr(self.accesses, name)[index]) for name in ("row", "mode", "pipe"))
        return self.place(row, f"{_VERBS[mode]} by {self.instruction(row)} on {PIPES[pipe]}")

    def finding(self, kind: str, severity: Severity, row: int, at: Place, message: str, **more: Any) -> Fault:
        return Fault(kind, severity, message, self.text("kernel", row), at.device, at.block, at=at, **more)

    def access_finding(self, kind: str, severity: Severity, index: int, run: Run, message: str, **more: Any) -> Fault:
        row, space = int(self.accesses.row[index]), SPACES[int(self.accesses.space[index])]
        at = self.place_of_access(index)
        return self.finding(kind, severity, row, at, message, space=space, start=run[0], end=run[1], **more)
