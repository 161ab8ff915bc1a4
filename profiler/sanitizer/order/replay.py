"""Runs every core's flags and barriers as the hardware would, keeping vector clocks.

A core's S pipe issues its events in program order, and hands each to its own pipe along with S's clock. A pipe that
blocks builds up a backlog; only a wait on S itself stops the core. Accesses take no part: each has the clock that its
pipe had at the time, which is looked up afterwards for all of them at once.
"""

from __future__ import annotations

from collections import defaultdict, deque
from dataclasses import dataclass, field
from itertools import groupby, pairwise

import numpy as np

from optap.sanitizer import interfaces as mstx
from optap.sanitizer.arrays import starts_of_runs
from optap.sanitizer.limits import PYTHON_STEP
from optap.sanitizer.model.operands import S
from optap.sanitizer.model.program import KernelProgram
from optap.sanitizer.order.clocks import DELAY, SHARED, Clock, ClockMessage, Clocks
from optap.sanitizer.order.events import BARRIERS, SETS, SyncEvents
from optap.sanitizer.order.meetings import Barrier, Signal, take_flag

Event = tuple[int, int, int, int, bool, int]  # kind, tick, pipe, channel, drains, row

_SETS, _BARRIERS = ({interface.id for interface in kinds} for kinds in (SETS, BARRIERS))


@dataclass(slots=True, eq=False)
class _ReplayedCore:
    seat: int
    first_tick: int
    unissued: deque[Event]
    clocks: list[Clock]  # by pipe
    backlogs: dict[int, deque[tuple[Event, Clock]]] = field(default_factory=dict)  # each with S's clock at its issue
    draining: bool = False


class Replay:
    def __init__(self, program: KernelProgram, events: SyncEvents) -> None:
        self._program = program
        self.clocks = Clocks(sorted({S, *np.unique(program.accesses.pipe).tolist()}))
        self.blocked: list[int] = []  # the rows of the waits that nothing released
        self.stopped: list[tuple[int, int]] = []  # each pipe that got no further, with the tick
        self.full_stops: list[int] = []  # the ticks of barriers that every pipe of every core of a group stood at
        self._signals: dict[int, Signal] = defaultdict(Signal)
        groups = program.group[program.row_by_core]
        first_cores = np.flatnonzero(starts_of_runs(groups))
        seats = np.diff(first_cores, append=len(groups))
        self.seat_by_core = np.arange(len(groups)) - np.repeat(first_cores, seats)
        self._seats_by_group = dict(zip(groups[first_cores].tolist(), seats.tolist(), strict=True))
        bounds = [*np.flatnonzero(starts_of_runs(program.group[events.rows])).tolist(), len(events.rows)]
        for rows in (events.rows[first:end] for first, end in pairwise(bounds)):
            columns = (program["kind"], program.tick, events.pipe, events.channel, events.drains)
            listed = zip(*(column[rows].tolist() for column in columns), rows.tolist(), strict=True)
            self._begin_group(self._seats_by_group[int(program.group[rows[0]])])
            for core, own in groupby(zip(program.core[rows].tolist(), listed, strict=True), lambda pair: pair[0]):
                seat, first_tick = int(self.seat_by_core[core]), int(program.first_tick_by_core[core])
                clocks = [self.clocks.zero] * len(mstx.PIPES)
                self._cores[seat] = _ReplayedCore(seat, first_tick, deque(event for _, event in own), clocks)
            self._run_group()

    def _begin_group(self, seats: int) -> None:
        self.clocks.begin_group(seats)
        self._seats = seats
        self._cores: dict[int, _ReplayedCore] = {}
        self._flags: dict[int, deque[tuple[Clock, int]]] = defaultdict(deque)  # these four are by channel
        self._messages: dict[int, deque[ClockMessage]] = defaultdict(deque)
        self._barriers: dict[int, Barrier] = {}
        self._waiting: dict[int, deque[tuple[_ReplayedCore, int]]] = defaultdict(deque)
        self._signalled: set[int] = set()
        self._polling: dict[int, tuple[_ReplayedCore, int, int]] = {}  # by tick
        self._passing = 0  # the tick of a polling wait that no set is left for

    def _run_group(self) -> None:
        self._ready = deque((core, S) for core in self._cores.values())
        while self._ready or self._let_a_poll_pass():
            core, pipe = self._ready.popleft()
            self._issue(core) if pipe == S else self._catch_up(core, pipe)
        for core in self._cores.values():
            heads = [backlog[0][0] for backlog in core.backlogs.values()]
            self.blocked += [row for *_, row in heads]
            if core.unissued:
                heads.append(core.unissued[0])
                self.blocked += [] if core.draining else [core.unissued[0][-1]]
            self.stopped += [(pipe, tick) for _, tick, pipe, *_ in heads]
        for channel in self._signalled:
            self._signals[channel].end_launch()

    def _let_a_poll_pass(self) -> bool:
        if not self._polling:
            return False
        core, pipe, channel = self._polling[passing := next(iter(self._polling))]
        self._waiting[channel].remove((core, pipe))
        self._passing = passing
        self._ready.append((core, pipe))
        return True

    def _issue(self, core: _ReplayedCore) -> None:
        unissued, backlogs = core.unissued, core.backlogs
        while unissued:
            _, tick, pipe, _, drains, _ = event = unissued[0]
            if pipe == S:
                if (drains and not self._drain(core, tick)) or not self._execute(core, event, core.clocks[S]):
                    return
            elif pipe in backlogs:
                backlogs[pipe].append((event, core.clocks[S]))
            elif not self._execute(core, event, core.clocks[S]):
                backlogs[pipe] = deque([(event, core.clocks[S])])
            unissued.popleft()

    def _catch_up(self, core: _ReplayedCore, pipe: int) -> None:
        backlog = core.backlogs[pipe]
        while backlog:
            if not self._execute(core, *backlog[0]):
                return
            backlog.popleft()
        del core.backlogs[pipe]
        if core.draining and not core.backlogs:
            self._ready.append((core, S))

    def _drain(self, core: _ReplayedCore, tick: int) -> bool:
        core.draining = bool(core.backlogs)
        if not core.draining:
            zero, joined = self.clocks.zero, core.clocks[S]
            for clock in core.clocks[1:]:
                if clock is not zero:
                    joined = self.clocks.join(joined, clock)
            core.clocks = [zero] * len(core.clocks)  # S now knows it all, and hands it on
            self._change(core, S, tick, (*(tick,) * self.clocks.width, *joined[DELAY:]))
        return not core.draining

    def _change(self, core: _ReplayedCore, pipe: int, tick: int, clock: Clock) -> None:
        core.clocks[pipe] = clock
        self.clocks.note(pipe, tick, clock)

    def _execute(self, core: _ReplayedCore, event: Event, issued_with: Clock) -> bool:
        """Returns False if it blocks."""
        kind, tick, pipe, channel, _, self.clocks.row = event
        clocks, clock = self.clocks, core.clocks[pipe]
        if kind == mstx.PIPE_BARRIER.id:
            if column := clocks.columns.get(pipe):
                self._change(core, pipe, tick, (*clock[:column], tick, *clock[column + 1 :]))
            return True
        if kind == mstx.WAIT_FLAG.id:
            if not (sets := self._flags[channel]):
                return self._block(core, pipe, channel)
            told, set_tick = sets.popleft()
            if set_tick > tick:
                told = (*told[:DELAY], told[DELAY] + set_tick - tick + 1, told[SHARED])
            self._change(core, pipe, tick, clocks.join(clock, told))
            return True
        if issued_with is not clocks.zero and pipe != S:
            clock = clocks.join(clock, issued_with)
        if kind not in _SETS and kind not in _BARRIERS:
            return self._wait_for_other_core(core, event, clock)
        ticked = list(clock)
        ticked[0] = ticked[clocks.columns.get(pipe, 0)] = tick
        if kind == mstx.SET_FLAG.id:
            self._flags[channel].append((tuple(ticked), tick))
            self._wake(channel, 1)
            return True
        return self._tell_other_cores(
            event, ClockMessage(tuple(ticked), core.seat, tick - core.first_tick + clock[DELAY])
        )

    def _block(self, core: _ReplayedCore, pipe: int, channel: int) -> bool:
        self._waiting[channel].append((core, pipe))
        return False

    def _wake(self, channel: int, most: int) -> None:
        if waiting := self._waiting.get(channel):
            self._ready.extend(waiting.popleft() for _ in range(min(most, len(waiting))))

    def _tell_other_cores(self, event: Event, message: ClockMessage) -> bool:
        kind, _, _, channel, _, row = event
        if kind in _BARRIERS:
            self._arrive(channel, row, message)
            return False
        if kind == mstx.SIGNAL_SET.id:
            self._signals[channel].set(int(self._program["value"][row]), message)
            self._signalled.add(channel)
            self._wake(channel, len(self._cores))
        else:
            self._messages[channel].append(message)
            self._wake(channel, 1)
        return True

    def _wait_for_other_core(self, core: _ReplayedCore, event: Event, clock: Clock) -> bool:
        kind, tick, pipe, channel, _, row = event
        program = self._program

        def known(seat: int) -> int:
            return tick if seat == core.seat else self.clocks.issued_up_to(clock, seat)

        told: list[ClockMessage] | None = None
        self._polling.pop(tick, None)
        if kind == mstx.SIGNAL_WAIT.id:
            signal = self._signals[channel]
            program.budget.spend(PYTHON_STEP * (1 + signal.setters), row)
            told = signal.wait(core.seat, int(program["comparison"][row]), int(program["value"][row]), known)
            self._signalled.add(channel)
        elif sets := self._messages[channel]:
            told = [take_flag(sets, known) if kind == mstx.CROSS_CORE_WAIT_FLAG.id else sets.popleft()]
        elif tick == self._passing:
            told = []
        elif program["polls"][row]:
            self._polling[tick] = (core, pipe, channel)
        if told is None:
            return self._block(core, pipe, channel)
        if told:
            self._learn(core, event, clock, self.clocks.gather(told, clock[SHARED]), told[0].time)
        return True

    def _learn(self, core: _ReplayedCore, event: Event, clock: Clock, shared: int, time: int) -> None:
        _, tick, pipe, *_ = event
        self._change(core, pipe, tick, self.clocks.learn(clock, core.seat, shared, time + 1 - (tick - core.first_tick)))

    def _arrive(self, channel: int, row: int, message: ClockMessage) -> None:
        program = self._program
        if channel not in self._barriers:
            self._barriers[channel] = Barrier(int(program["devices"][row]))
        arrivals = self._barriers[channel].arrive(int(program.launch[row]), program.cores_awaited(row), message)
        if not arrivals:
            return
        shared, time = self.clocks.gather(arrivals), max(arrival.time for arrival in arrivals)
        cores = [self._cores[arrival.seat] for arrival in arrivals]
        barriers = [core.unissued.popleft() for core in cores]
        for core, event in zip(cores, barriers, strict=True):
            self._learn(core, event, core.clocks[S], shared, time)
            self._ready.append((core, S))
        if len(cores) == self._seats and all(drains for *_, drains, _ in barriers):
            self.full_stops += [tick for _, tick, *_ in barriers]
