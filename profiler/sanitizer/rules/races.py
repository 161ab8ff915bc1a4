"""Two accesses to one byte: races, and cores that overwrite each other."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from optap.sanitizer.arrays import first_of_each, number_distinct
from optap.sanitizer.findings import Fault, Place
from optap.sanitizer.interfaces import PIPES
from optap.sanitizer.limits import MOST_FINDINGS
from optap.sanitizer.model.accesses import ATOMIC, READ, WRITE
from optap.sanitizer.model.memories import Memories
from optap.sanitizer.model.operands import GM
from optap.sanitizer.model.program import KernelProgram
from optap.sanitizer.order.ordering import Ordering
from optap.sanitizer.rules.pairs import NONE, Pairs
from optap.util.arrays import Flags, Integers

_CONFLICTS = {READ: (WRITE, ATOMIC), WRITE: (READ, WRITE, ATOMIC), ATOMIC: (READ, WRITE)}
_HAZARDS = {(False, True): ("raw", "read after write"), (True, False): ("war", "write after read")}


def check_races(program: KernelProgram, memories: Memories, ordering: Ordering) -> Iterator[Fault]:
    accesses = program.accesses
    ends = np.where(accesses.space == GM, accesses.end, memories.end_inside)
    if not len(members := np.flatnonzero(ordering.ran & (accesses.start < ends))):
        return
    spaces = accesses.space[members]
    owners = np.where(spaces == GM, program.group[accesses.row[members]], ordering.core[members])
    pairs = Pairs(program, ordering, members, number_distinct(owners, spaces, ordering.era[members]), ends[members])
    del spaces, owners, ends
    modes = accesses.mode[pairs.members]
    sides = [(modes == mode, np.isin(modes, others)) for mode, others in _CONFLICTS.items()]
    for later, earlier, repeats in _by_line(program, pairs, "race", sides, racing=True):
        writes = (bool(modes[later] != READ), bool(modes[earlier] != READ))
        kind, hazard = _HAZARDS.get(writes, ("waw", "write after write"))
        index, other = int(pairs.members[later]), program.place_of_access(pairs.members[earlier])
        message = f"{hazard}: {_remedy(program, index, int(pairs.members[earlier]), other)}"
        run = pairs.first_shared(later, earlier)
        yield program.access_finding(f"{kind}_race", "error", index, run, message, other=other, repeats=repeats)


def _remedy(program: KernelProgram, index: int, other_index: int, other: Place) -> str:
    at = program.place_of_access(index)
    pipe, other_pipe = (PIPES[program.accesses.pipe[each]] for each in (index, other_index))
    if at.device != other.device:
        return f"no signal or barrier orders {pipe} of this device after {other_pipe} of the other"
    if at.block != other.block:
        return f"no flag or barrier orders {pipe} of block {at.block} after {other_pipe} of block {other.block}"
    if pipe == other_pipe:
        return f"no barrier on {pipe} lies between them"
    return f"no flag from {other_pipe} to {pipe} lies between them"


def check_overwrites(program: KernelProgram, ordering: Ordering) -> Iterator[Fault]:
    accesses = program.accesses
    members = np.flatnonzero((accesses.space == GM) & (accesses.mode == WRITE) & (accesses.start < accesses.end))
    if not len(members):
        return
    pairs = Pairs(program, ordering, members, program.group[accesses.row[members]], accesses.end[members])
    shared = ~pairs.of_one_core
    for later, earlier, repeats in _by_line(program, pairs, "overwrite", [(shared, shared)], racing=False):
        other, run = program.place_of_access(pairs.members[earlier]), pairs.first_shared(later, earlier)
        message = "two cores write the same bytes, and not atomically"
        index = int(pairs.members[later])
        yield program.access_finding("overwrite", "warning", index, run, message, other=other, repeats=repeats)


def _by_line(
    program: KernelProgram, pairs: Pairs, kind: str, sides: list[tuple[Flags, Flags]], *, racing: bool
) -> Iterator[tuple[int, int, int]]:
    """For each two lines that conflict: a later access, an earlier one, and how many such pairs were seen.

    A search gives each access one partner. So a line that has some is searched again without their lines, until it has
    none: the work follows the number of faults in the source, not the number of pairs.
    """
    accesses, members = program.accesses, pairs.members
    rows = accesses.row[members]
    lines = program.lines(rows, accesses.mode[members], accesses.space[members], accesses.pipe[members])
    found = 0
    for are_queries, are_targets in sides:
        searches = [(np.flatnonzero(are_queries & program.wanted[rows]), np.flatnonzero(are_targets), [NONE])]
        for queries, all_targets, known in searches:
            is_near = np.zeros(pairs.cluster[-1] + 1, np.bool_)
            is_near[pairs.cluster[queries]] = True
            program.budget.spend(len(all_targets) // 8, int(rows[0]))
            targets = all_targets[is_near[pairs.cluster[all_targets]]]
            partners = pairs.partners(queries, targets[~np.isin(lines[targets], known)], racing=racing)
            queries, partners = queries[partners != NONE], partners[partners != NONE]
            new: dict[int, list[int]] = {}
            for later, earlier, repeats in _earliest_of_each(pairs, lines, queries, partners):
                if (found := found + 1) > MOST_FINDINGS:
                    program.unlisted.add(kind)
                    return
                new.setdefault(int(lines[later]), []).append(int(lines[earlier]))
                yield later, earlier, repeats
            searches += [(queries[lines[queries] == line], all_targets, known + more) for line, more in new.items()]


def _earliest_of_each(
    pairs: Pairs, lines: Integers, queries: Integers, partners: Integers
) -> Iterator[tuple[int, int, int]]:
    order = np.argsort(pairs.issued[queries], kind="stable")
    faults = number_distinct(lines[queries[order]], lines[partners[order]])
    firsts = order[first_of_each(faults)]
    return zip(queries[firsts].tolist(), partners[firsts].tolist(), np.bincount(faults).tolist(), strict=True)
