"""Reads of bytes that nothing had written, and allocated bytes that nothing ever touched."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from optap.sanitizer.arrays import Numbers
from optap.sanitizer.findings import Fault, Place
from optap.sanitizer.interfaces import SPACES
from optap.sanitizer.model.accesses import READ
from optap.sanitizer.model.memories import Memories
from optap.sanitizer.model.operands import GM
from optap.sanitizer.model.program import KernelProgram
from optap.sanitizer.order.ordering import Ordering
from optap.sanitizer.rules.coverage import SOLID, Coverage, Spans
from optap.sanitizer.rules.pairs import Pairs
from optap.util.arrays import Flags, Integers


def check_unwritten(
    program: KernelProgram, memories: Memories, ordering: Ordering, has_all_syncs: bool
) -> Iterator[Fault]:
    """A core's buffers start each launch unwritten. Global memory stays written until it is freed."""
    accesses = program.accesses
    inside, reads = accesses.start < memories.end_inside, accesses.mode == READ
    times = program.turn_by_group[program.group[accesses.row]] << 32 | ordering.time + 1
    if not has_all_syncs:  # nothing then says that another core's write came too late
        times[_writes_near_other_cores(program, ordering)] &= ~0xFFFFFFFF
    for on_chip in (False, True):
        chosen = inside & ((accesses.space != GM) == on_chip)
        asking = np.flatnonzero(chosen & reads & ordering.ran & program.wanted[accesses.row])
        covers = _spans(program, memories, np.flatnonzero(chosen & ~reads), times)
        covers = covers if on_chip else covers.followed_by(_host_writes(memories))
        rows = accesses.row[asking]
        coverage = Coverage(program, covers, _spans(program, memories, asking, times), rows, on_chip)
        for place, run, repeats in coverage.faults("unwritten_read", program.lines(rows, accesses.space[asking])):
            index, other = int(asking[place]), Place()
            if on_chip:
                message = f"reads bytes of {SPACES[accesses.space[index]]} that this block has not written"
            else:
                allocation = memories.allocation[index]
                message = f"reads bytes of {memories.describe(allocation)} that nothing has written"
                other = program.place(memories.rows[allocation], "allocated")
            yield program.access_finding("unwritten_read", "error", index, run, message, other=other, repeats=repeats)


def check_unused(program: KernelProgram, memories: Memories) -> Iterator[Fault]:
    """Only of processes that ran kernels, and ran each to its end."""
    accesses, begins = program.accesses, program.begin_by_launch
    judged = np.setdiff1d(program.process[program.in_kernel], program.process[begins[~program.ended_by_launch]])
    asking = np.flatnonzero(np.isin(program.process[memories.rows], judged) & program.wanted[memories.rows])
    touching = np.flatnonzero((accesses.space == GM) & (accesses.start < memories.end_inside))
    covers = _spans(program, memories, touching, np.zeros(len(accesses), np.int64)).followed_by(_host_writes(memories))
    ends, rows = memories.ends[asking], memories.rows[asking]
    asked = Spans(asking, memories.starts[asking], ends, np.full(len(asking), SOLID), np.full(len(asking), 2**62))
    for place, run, repeats in Coverage(program, covers, asked, rows, False).faults("unused", program.lines(rows)):
        allocation, row = int(asking[place]), int(rows[place])
        first, end = (int(bound - memories.starts[allocation]) for bound in run)
        message = f"bytes {first:,} to {end:,} of {memories.describe(allocation)} are never read or written"
        at = program.place(row, "allocated")
        yield program.finding(
            "unused", "warning", row, at, message, space="GM", start=run[0], end=run[1], repeats=repeats
        )


def _spans(program: KernelProgram, memories: Memories, chosen: Integers, times: Integers) -> Spans:
    accesses = program.accesses
    spaces, shapes = accesses.space[chosen], accesses.shape[chosen].astype(np.int64)
    buffers = program.core[accesses.row[chosen]] * len(SPACES) + spaces
    return Spans(
        np.where(spaces == GM, memories.allocation[chosen], buffers),
        accesses.start[chosen],
        memories.end_inside[chosen],
        np.where(program.shapes.solid()[shapes], SOLID, shapes),
        times[chosen],
    )


def _host_writes(memories: Memories) -> Spans:
    rows, allocations, starts, ends = np.array(memories.host_writes, np.int64).reshape(-1, 4).T
    return Spans(allocations, starts, ends, np.full(len(rows), SOLID), rows << 32)


def _writes_near_other_cores(program: KernelProgram, ordering: Ordering) -> Numbers:
    accesses = program.accesses
    if not len(members := np.flatnonzero((accesses.space == GM) & (accesses.start < accesses.end))):
        return members
    pairs = Pairs(program, ordering, members, program.group[accesses.row[members]], accesses.end[members])
    are_near: Flags = ~pairs.of_one_core & (accesses.mode[pairs.members] != READ)
    return pairs.members[are_near]
