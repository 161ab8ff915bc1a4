"""Faults of one access by itself: out of bounds, outside its tensor, or misaligned."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from optap.sanitizer.findings import Fault, Place
from optap.sanitizer.interfaces import SPACES
from optap.sanitizer.model.accesses import READ
from optap.sanitizer.model.columns import FARTHEST
from optap.sanitizer.model.memories import NOWHERE, Memories
from optap.sanitizer.model.operands import GM
from optap.sanitizer.model.program import KernelProgram
from optap.sanitizer.model.strides import Run
from optap.util.arrays import Flags
from optap.util.text import plural


def check_bounds(program: KernelProgram, memories: Memories) -> Iterator[Fault]:
    accesses = program.accesses
    outside = accesses.end > memories.limit
    for index, repeats in _by_line(program, "out_of_bounds", outside):
        run, message, other = _out_of_bounds(program, memories, index)
        yield program.access_finding("out_of_bounds", "error", index, run, message, other=other, repeats=repeats)

    beyond_tensor = (accesses.end > accesses.tensor_end) & (accesses.space != GM) & ~outside
    for index, repeats in _by_line(program, "tensor_bounds", beyond_tensor):
        start, end = int(accesses.address[index]), int(accesses.tensor_end[index])
        message = f"{_overrun(program, index, end)} its tensor of {plural(end - start, 'byte')} at {start:#x}"
        run = _run_from(program, index, end)
        yield program.access_finding("tensor_bounds", "error", index, run, message, repeats=repeats)

    misaligned = accesses.address.view(np.uint64) % accesses.alignment != 0
    for index, repeats in _by_line(program, "misaligned", misaligned):
        message = f"address {int(accesses.address[index]) % 2**64:#x} is not a multiple of {accesses.alignment[index]}"
        run = _run_from(program, index, 0)
        yield program.access_finding("misaligned", "error", index, run, message, repeats=repeats)


def _by_line(program: KernelProgram, kind: str, faulty: Flags) -> Iterator[tuple[int, int]]:
    chosen, accesses = np.flatnonzero(faulty), program.accesses
    for place, repeats in program.repeats(kind, accesses.row[chosen], accesses.mode[chosen], accesses.space[chosen]):
        yield int(chosen[place]), repeats


def _start(program: KernelProgram, index: int) -> int:
    start = int(program.accesses.start[index])
    return start if start < FARTHEST else max(start, int(program.accesses.address[index]) % 2**64)


def _run_from(program: KernelProgram, index: int, address: int) -> Run:
    start = _start(program, index)
    run = program.shapes[program.accesses.shape[index]].run_from(max(address - start, 0)) or (0, 1)
    return start + run[0], start + run[1]


def _verb(program: KernelProgram, index: int) -> str:
    return "reads" if program.accesses.mode[index] == READ else "writes"


def _overrun(program: KernelProgram, index: int, limit: int) -> str:
    end = _start(program, index) + program.shapes[program.accesses.shape[index]].end
    return f"{_verb(program, index)} up to {plural(end - limit, 'byte')} past the end of"


def _out_of_bounds(program: KernelProgram, memories: Memories, index: int) -> tuple[Run, str, Place]:
    limit, allocation = int(memories.limit[index]), int(memories.allocation[index])
    run = _run_from(program, index, limit)
    if (space := int(program.accesses.space[index])) != GM:
        return run, f"{_overrun(program, index, limit)} {SPACES[space]}, which has {limit:,}", Place()
    if allocation != NOWHERE:
        message = f"{_overrun(program, index, limit)} {memories.describe(allocation)}"
        return run, message, program.place(memories.rows[allocation], "allocated")

    # It starts in no live allocation, so name the one that it most likely meant.
    row, start, verb = program.accesses.row[index], int(program.accesses.start[index]), _verb(program, index)
    begin = program.begin_by_launch[program.launch[row]]
    older = (memories.rows < begin) & (program.process[memories.rows] == program.process[row])
    distances = np.maximum(memories.starts - start, start + 1 - memories.ends)
    if len(freed := np.flatnonzero(older & (distances <= 0))):
        message = f"{verb} {memories.describe(freed[-1])} after it was freed"
        return run, message, program.place(memories.freed_at[freed[-1]], "freed")
    if not len(live := np.flatnonzero(older & (memories.freed_at > begin))):
        return run, f"{verb} global memory, of which none is allocated", Place()
    nearest = int(live[distances[live].argmin()])
    if (ahead := int(memories.starts[nearest])) > start:
        run, where = (run[0], min(run[1], ahead)), f"{plural(ahead - start, 'byte')} before"
    else:
        where = f"{plural(run[0] - int(memories.ends[nearest]), 'byte')} past the end of"
    return run, f"{verb} from {where} {memories.describe(nearest)}", program.place(memories.rows[nearest], "allocated")
