"""Flags that do not pair up or do nothing, and waits that never end."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from optap.sanitizer import interfaces as mstx
from optap.sanitizer.arrays import places_in_runs, starts_of_runs
from optap.sanitizer.findings import Fault, Place
from optap.sanitizer.interfaces import CROSS_SYNCS, PIPES
from optap.sanitizer.model.program import KernelProgram
from optap.sanitizer.order.events import BARRIERS, CORE_FLAGS, PIPE_FLAGS, SETS, SIGNALS, SyncEvents
from optap.sanitizer.order.ordering import Ordering
from optap.util.arrays import Integers
from optap.util.text import plural

_BLOCKS_NAMED = 4


class SyncCheck:
    """A launch that was cut short is not blamed for what it had no time to do."""

    def __init__(self, program: KernelProgram, events: SyncEvents, ordering: Ordering) -> None:
        self._program, self._events, self._ordering = program, events, ordering
        self._ended = program.ended_by_group[program.group]
        self._is_set = program.is_kind(*SETS)
        self._blocked = np.array(sorted(ordering.blocked), np.int64)

    def findings(self) -> Iterator[Fault]:
        yield from self._deadlocks()
        yield from self._unpaired()
        yield from self._redundant()

    def _place(self, row: int) -> Place:
        program = self._program
        return program.place(row, f"{mstx.BY_ID[int(program['kind'][row])].kind} on {PIPES[self._events.pipe[row]]}")

    def _unpaired(self) -> Iterator[Fault]:
        program, events = self._program, self._events
        rows = events.rows[(program.is_kind(*PIPE_FLAGS, *CROSS_SYNCS, *CORE_FLAGS) & self._ended)[events.rows]]
        sides = events.channel[rows] * 2 + self._is_set[rows]
        order = np.argsort(sides, kind="stable")
        rows, sides = rows[order], sides[order]
        counts = np.bincount(sides, minlength=2 * program.rows)
        is_spare = (places_in_runs(counts) >= counts[sides ^ 1]) & (self._is_set | ~program["polls"])[rows]
        rows, sides = rows[is_spare], sides[is_spare]
        for place, repeats in program.repeats("unpaired_flag", rows):
            row, side = int(rows[place]), int(sides[place])
            sets, waits = plural(int(counts[side | 1]), "set"), plural(int(counts[side & ~1]), "wait")
            message = f"{events.describe(row)} has {sets} and {waits}"
            yield program.finding("unpaired_flag", "warning", row, self._place(row), message, repeats=repeats)

    def _redundant(self) -> Iterator[Fault]:
        program, events = self._program, self._events
        own = events.rows[program["kind"][events.rows] != mstx.PIPE_BARRIER.id]
        rows = np.concatenate([own, program.accesses.row])
        pipes = np.concatenate([events.pipe[own], program.accesses.pipe]).astype(np.int64)
        rows = rows[np.argsort(pipes << 32 | program.tick[rows], kind="stable")]
        differs = starts_of_runs(events.channel[rows]) | starts_of_runs(program["kind"][rows])
        seconds = np.flatnonzero(~differs & program.is_kind(*PIPE_FLAGS)[rows])
        earlier, rows = rows[seconds - 1], rows[seconds]
        for place, repeats in program.repeats("redundant_flag", rows, program["line"][earlier]):
            row = int(rows[place])
            done = "set" if self._is_set[row] else "waited for"
            message = f"{events.describe(row)} is {done} twice with nothing between on {PIPES[events.pipe[row]]}"
            at, other = self._place(row), self._place(int(earlier[place]))
            yield program.finding("redundant_flag", "warning", row, at, message, other=other, repeats=repeats)

    def _deadlocks(self) -> Iterator[Fault]:
        program, events = self._program, self._events
        blocked = self._blocked[self._ended[self._blocked]]
        unmade = events.rows[self._is_set[events.rows]] if len(blocked) else blocked
        unmade = unmade[~self._ordering.gets_past(unmade, events.pipe[unmade])]
        for place, repeats in program.repeats("deadlock", blocked):
            row = int(blocked[place])
            at_barrier = mstx.BY_ID[int(program["kind"][row])] in BARRIERS
            why, other = self._who_is_missing(row) if at_barrier else self._who_would_set(row, unmade)
            message = f"{self._pipe_of(row, row)} waits {why}"
            yield program.finding("deadlock", "error", row, self._place(row), message, other=other, repeats=repeats)

    def _block_of(self, row: int, seen_from: int) -> str:
        elsewhere = self._program.launch[row] != self._program.launch[seen_from]
        return f"block {self._program['block'][row]}{' of another device' if elsewhere else ''}"

    def _pipe_of(self, row: int, seen_from: int) -> str:
        return f"{PIPES[self._events.pipe[row]]} of {self._block_of(row, seen_from)}"

    def _stuck_at(self, row: int) -> Integers:
        """The waits that hold up a record's core, with the one on its own pipe first."""
        program, pipes = self._program, self._events.pipe
        waits = self._blocked[program.core[self._blocked] == program.core[row]]
        return np.asarray(waits[np.argsort(pipes[waits] != pipes[row], kind="stable")])

    def _who_would_set(self, row: int, unmade: Integers) -> tuple[str, Place]:
        program, events = self._program, self._events
        sets = unmade[(events.channel[unmade] == events.channel[row]) & (program.group[unmade] == program.group[row])]
        if not len(sets):
            is_signal = mstx.BY_ID[int(program["kind"][row])] in SIGNALS
            return f"for {events.describe(row)}, and {'it never is' if is_signal else 'no set is left'}", Place()
        setter = int(sets[0])
        wait = int(self._stuck_at(setter)[0])
        if wait == row:
            return f"for {events.describe(row)}, which is set only after this wait", self._place(setter)
        held_up = f"is held up by the wait for {events.describe(wait)} at line {program['line'][wait]}"
        why = f"for {events.describe(row)}, but {self._pipe_of(setter, row)}, which sets it, {held_up}"
        return why, self._place(setter)

    def _who_is_missing(self, row: int) -> tuple[str, Place]:
        program, events = self._program, self._events
        arrived = self._blocked[events.channel[self._blocked] == events.channel[row]]
        scope = program.group if program["kind"][row] == mstx.CROSS_NPU_BARRIER.id else program.launch
        cores = program.row_by_core[scope[program.row_by_core] == scope[row]]
        cubes = program["cube_cores"][program.begin_by_launch[program.launch[cores]]]
        cores = cores[program["block"][cores] >= cubes * program["vector_only"][row]]
        missing = cores[~np.isin(program.core[cores], program.core[arrived])].tolist()
        needed = program.cores_awaited(row) * max(int(program["devices"][row]), 1)
        why, other = f"at a barrier that {len(arrived):,} of {plural(needed, 'core')} reach", Place()
        for core in missing[:_BLOCKS_NAMED]:
            if len(waits := self._stuck_at(core)):
                wait = int(waits[0])
                other = other if other.what else self._place(wait)
                fate = f"waits for {events.describe(wait)} at line {program['line'][wait]}"
            else:
                fate = "has finished"
            why += f"; {self._block_of(core, row)} {fate}"
        why += f"; and {len(missing) - _BLOCKS_NAMED:,} more" if missing[_BLOCKS_NAMED:] else ""
        return why + "".join(f"; {absence}" for absence in self._absences(row, cores)), other

    def _absences(self, row: int, cores: Integers) -> Iterator[str]:
        """Those whom a barrier needs and who have no record at all. `cores` has a row of each that does."""
        program = self._program
        begin = program.begin_by_launch[program.launch[row]]
        heard = set(program["block"][cores[program.launch[cores] == program.launch[row]]].tolist())
        invited = range(int(program["cube_cores"][begin] * program["vector_only"][row]), int(program["cores"][begin]))
        if (silent := len(invited) - len(heard)) > 0:
            first = next(block for block in invited if block not in heard)
            yield f"block {first} {f'and {silent - 1:,} more have' if silent > 1 else 'has'} done nothing"
        if (launches := int(np.count_nonzero(program.group_by_launch == program.group[row]))) < program["devices"][row]:
            yield f"its group of launches is on only {plural(launches, 'device')}"
