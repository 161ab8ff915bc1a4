"""Which allocation or on-chip buffer each access falls in."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from optap.sanitizer import interfaces as mstx
from optap.sanitizer.arrays import NEVER, starts_of_runs
from optap.sanitizer.interfaces import SPACES
from optap.sanitizer.model.columns import clamped
from optap.sanitizer.model.operands import GM
from optap.sanitizer.model.program import KernelProgram
from optap.sanitizer.model.shapes import LARGEST_BUFFER
from optap.util.arrays import Integers
from optap.util.text import plural

NOWHERE = -1

# L1, L0C and UB in KiB, from CANN's platform files. A chip that is not listed is taken for a 910B.
_BUFFERS = {
    "910": (1024, 256, 256),
    "910B": (512, 128, 192),
    "310P": (1024, 256, 256),
    "310B": (1024, 128, 248),
    "950": (512, 256, 248),
}


def buffer_bytes(family: str) -> list[int]:
    """By space. One whose size is not published gets that of the largest."""
    kib = dict(zip(("L1", "L0C", "UB"), _BUFFERS.get(family, _BUFFERS["910B"]), strict=True), L0A=64, L0B=64)
    return [kib[space] << 10 if space in kib else LARGEST_BUFFER for space in SPACES]


class _Heap:
    """A process's live allocations. One that is overlapped by a newer one must have been freed unseen."""

    def __init__(self) -> None:
        self.starts: list[int] = []
        self.ends: list[int] = []
        self.numbers: list[int] = []

    def overlapping(self, start: int, end: int) -> slice:
        return slice(bisect_right(self.ends, start), bisect_left(self.starts, end))

    def replace(self, places: slice, *allocations: tuple[int, int, int]) -> list[int]:
        removed = self.numbers[places]
        for column, values in enumerate((self.starts, self.ends, self.numbers)):
            values[places] = [allocation[column] for allocation in allocations]
        return removed

    def holding(self, addresses: list[int]) -> list[int]:
        starts, ends, numbers = self.starts, self.ends, self.numbers
        places = ((bisect_right(starts, address) - 1, address) for address in addresses)
        return [numbers[at] if at >= 0 and address < ends[at] else NOWHERE for at, address in places]


class Memories:
    """An access belongs to the allocation that holds its first byte when its launch begins."""

    def __init__(self, program: KernelProgram) -> None:
        self._program, accesses = program, program.accesses
        self.rows = np.flatnonzero(program.is_kind(mstx.ALLOC) & (program["bytes"] != 0))  # this and the next three
        self.starts = clamped(program["address"][self.rows])  # are by allocation
        self.ends = self.starts + clamped(program["bytes"][self.rows])
        self.freed_at = np.full(len(self.rows), NEVER)
        self.host_writes: list[tuple[int, int, int, int]] = []  # row, allocation, start, end
        self.allocation = np.full(len(accesses), NOWHERE, np.int32)  # by access, as is the rest
        self._follow_heaps()
        sizes = np.array([*map(buffer_bytes, program.family_by_chip)], np.int64).reshape(-1, len(SPACES))
        on_chip = sizes[program.chip[accesses.row], accesses.space]
        self.limit = np.where(accesses.space == GM, np.append(self.ends, 0)[self.allocation], on_chip)
        self.end_inside = np.minimum(accesses.end, self.limit)

    def _follow_heaps(self) -> None:
        program = self._program
        heaps: dict[int, _Heap] = defaultdict(_Heap)
        rows = np.flatnonzero(program.is_kind(*mstx.FROM_THE_HOST))
        starts = clamped(program["address"][rows])
        columns = (rows, program["kind"][rows], program.process[rows], starts, starts + clamped(program["bytes"][rows]))
        events = zip(*(column.tolist() for column in columns), strict=True)
        allocations, followed = iter(range(len(self.rows))), 0
        for before, process, chosen in self._groups(rows):
            for _, (row, kind, owner, start, end) in zip(range(before - followed), events, strict=False):
                heap = heaps[owner]
                if kind == mstx.FREE.id:
                    places = heap.overlapping(start, start + 1)
                    if heap.starts[places] == [start]:
                        self.freed_at[heap.replace(places)] = row
                elif start == end:
                    continue
                elif kind == mstx.ALLOC.id:
                    self.freed_at[heap.replace(heap.overlapping(start, end), (start, end, next(allocations)))] = row
                else:
                    places = heap.overlapping(start, end)
                    program.budget.spend(places.stop - places.start, row)
                    for at in range(places.start, places.stop):
                        written = (max(start, heap.starts[at]), min(end, heap.ends[at]))
                        self.host_writes.append((row, heap.numbers[at], *written))
            followed = before
            self.allocation[chosen] = heaps[process].holding(program.accesses.start[chosen].tolist())

    def _groups(self, host_rows: Integers) -> Iterator[tuple[int, int, Integers]]:
        """The global accesses of one process that follow the same number of host records, and then the end."""
        program = self._program
        chosen = np.flatnonzero(program.accesses.space == GM)
        rows = program.accesses.row[chosen]
        keys = np.searchsorted(host_rows, program.begin_by_launch)[program.launch[rows]] << 32 | program.process[rows]
        order = np.argsort(keys, kind="stable")
        firsts = np.flatnonzero(starts_of_runs(keys[order]))
        for key, group in zip(keys[order[firsts]].tolist(), np.split(chosen[order], firsts[1:]), strict=False):
            yield key >> 32, key & 0xFFFFFFFF, group
        yield len(host_rows), 0, chosen[:0]

    def describe(self, allocation: int) -> str:
        name = self._program.text("name", self.rows[allocation])
        size = int(self.ends[allocation] - self.starts[allocation])
        return f"{repr(name) if name else 'an allocation'} of {plural(size, 'byte')}"
