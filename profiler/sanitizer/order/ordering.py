"""What a replay says about the accesses: which ran, and which are known to come before which."""

from __future__ import annotations

import numpy as np

from optap.sanitizer.arrays import NEVER, starts_of_runs
from optap.sanitizer.interfaces import KERNEL_BEGIN, PIPES
from optap.sanitizer.model.operands import S, V
from optap.sanitizer.model.program import KernelProgram
from optap.sanitizer.order.clocks import DELAY, SHARED
from optap.sanitizer.order.events import SyncEvents
from optap.sanitizer.order.replay import Replay
from optap.util.arrays import Flags, Integers

# A pipe may start an instruction while this many before it are still at work.
IN_FLIGHT = 16
_ORDERS_ITS_VECTOR_PIPE = "950"


class Ordering:
    """Arrays are indexed by access."""

    def __init__(self, program: KernelProgram, events: SyncEvents) -> None:
        self._program = program
        replay, rows = Replay(program, events), program.accesses.row
        self.blocked = replay.blocked
        self.tick, self.core = program.tick[rows], program.core[rows]
        self._stops = np.full((len(PIPES), len(program.row_by_core)), NEVER)
        for pipe, tick in replay.stopped:
            self._stops[pipe, program.core[program.row_by_tick[tick - 1]]] = tick
        pipes, first_ticks = program.accesses.pipe.astype(np.int64), program.first_tick_by_core[self.core]
        self.ran = self.gets_past(rows, pipes)
        full_stops = np.sort(np.array(replay.full_stops, np.int64))
        # Every access of an era comes before every access of the next.
        self.era = (np.searchsorted(full_stops, self.tick) - np.searchsorted(full_stops, first_ticks)).astype(np.int32)

        history, self.width = replay.clocks.finish(int(replay.seat_by_core.max()) + 1), replay.clocks.width
        own, issuers = history.at(pipes, self.tick, first_ticks), history.at(pipes * 0 + S, self.tick, first_ticks)
        self._shared, self._shared_at = history.shared, (own[:, SHARED].copy(), issuers[:, SHARED].copy())
        holds_begin = program.is_kind(KERNEL_BEGIN)[program.row_by_core][self.core]  # which is no instruction
        self.issue_time = self.tick - first_ticks - holds_begin + issuers[:, DELAY]
        np.maximum(own, issuers, out=own)
        self.time = self.tick - first_ticks + own[:, DELAY]  # agrees with every order that the clocks know of
        self.column = np.array([replay.clocks.columns.get(pipe, 0) for pipe in range(len(PIPES))], np.int8)[pipes]
        self._seat_column = (replay.seat_by_core[self.core] * self.width + self.column).astype(np.int32)
        self.known = np.maximum(own[:, : self.width], (first_ticks - 1).astype(np.int32)[:, None])  # of its own core
        self.known[:, 0] = np.maximum(self.known[:, 0], self.tick - 1)  # S finishes each before it issues the next
        for pipe, column in list(replay.clocks.columns.items())[1:]:
            self._retire(pipe, column)

    def gets_past(self, rows: Integers, pipes: Integers) -> Flags:
        cores = self._program.core[rows]
        passed: Flags = self._program.tick[rows] < np.minimum(self._stops[pipes, cores], self._stops[S, cores])
        return passed

    def _retire(self, pipe: int, column: int) -> None:
        """Within one pipe, an instruction comes after those that are too old to be in flight."""
        program, own = self._program, np.flatnonzero(self.column == column)
        ticks = np.sort(self.tick[own])
        ticks = np.concatenate([np.zeros(IN_FLIGHT + 1, np.int64), ticks[starts_of_runs(ticks)]])
        retired = ticks[np.searchsorted(ticks, self.tick[own]) - IN_FLIGHT - 1]
        in_order = [pipe == V and family == _ORDERS_ITS_VECTOR_PIPE for family in program.family_by_chip]
        is_in_order = np.array(in_order, np.bool_)[program.chip[program.accesses.row[own]]]
        self.known[own, column] = np.maximum(
            self.known[own, column], np.where(is_in_order, self.tick[own] - 1, retired)
        )

    def last_before(self, accesses: Integers, others: Integers) -> Integers:
        """For each access, the last tick of the other's pipe that is known to come before it. Both are of one group."""
        seats = self._seat_column[others]
        elsewhere = np.maximum(*(self._shared.take(at[accesses] + seats, mode="clip") for at in self._shared_at))
        at_home = self.known.ravel()[accesses * self.width + self.column[others]]
        return np.where(self.core[accesses] == self.core[others], at_home, elsewhere)
