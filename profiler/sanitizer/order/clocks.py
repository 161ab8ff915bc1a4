"""Vector clocks: how far each pipe of each core is known to have got.

A clock is a tuple, since most events only touch one core: a tick for each of that core's pipes, then a delay, then the
number of an array with a tick for each pipe of each core. Those arrays are made only when cores meet, and are shared.
A record's step in its core plus the delay is a Lamport time.
"""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optap.sanitizer.arrays import Numbers
from optap.sanitizer.limits import TooTangled
from optap.util.arrays import Integers

Clock = tuple[int, ...]
DELAY, SHARED = -2, -1

_MOST_SHARED_TICKS = 1 << 27
_MOST_REMEMBERED_JOINS = 1 << 16


class ClockMessage(NamedTuple):
    """What a set, or an arrival at a barrier, tells whoever waits for it."""

    clock: Clock
    seat: int  # of its core in the group
    time: int


class Clocks:
    def __init__(self, pipes: Sequence[int]) -> None:
        """Only `pipes` get a tick. The first is S."""
        self.width = len(pipes)
        self.columns = {pipe: column for column, pipe in enumerate(pipes)}
        self.zero: Clock = (0,) * (self.width + 2)
        self._shared = [np.zeros(0, np.int32)]
        self._joins: dict[tuple[int, int], int] = {}
        self._seats = self._shared_ticks = 0
        self._changes, self._changed_to = array("q", [-1]), array("i", self.zero)
        self.row = 0  # to blame if the clocks grow too large

    def begin_group(self, seats: int) -> None:
        self._seats = seats
        self._joins.clear()

    def join(self, a: Clock, b: Clock) -> Clock:
        """Of two clocks of one core."""
        joined = tuple(map(max, a, b))
        if a[SHARED] == b[SHARED] or not (a[SHARED] and b[SHARED]):
            return joined
        return (*joined[:SHARED], self._join_shared(a[SHARED], b[SHARED]))

    def _join_shared(self, a: int, b: int) -> int:
        key = older, newer = min(a, b), max(a, b)
        if key not in self._joins:
            if len(self._joins) >= _MOST_REMEMBERED_JOINS:
                self._joins.clear()
            joined = np.maximum(self._shared[older], self._shared[newer])
            self._joins[key] = newer if joined.tobytes() == self._shared[newer].tobytes() else self._share(joined)
        return self._joins[key]

    def gather(self, messages: Sequence[ClockMessage], known: int = 0) -> int:
        """Makes the array of all that the messages, and the array `known`, tell."""
        ticks = np.zeros(self._seats * self.width, np.int32)
        for number in {known, *(message.clock[SHARED] for message in messages)} - {0}:
            np.maximum(ticks, self._shared[number], out=ticks)
        by_seat = ticks.reshape(-1, self.width)
        if len(messages) == 1:  # most often, and then numpy is the slower way
            clock, seat, _ = messages[0]
            by_seat[seat] = tuple(map(max, by_seat[seat].tolist(), clock))
        else:
            clocks, seats, _ = map(list, zip(*messages, strict=True))
            by_seat[seats] = np.maximum(by_seat[seats], np.array(clocks)[:, : self.width])
        number = self._share(ticks)
        self._joins[known, number] = number
        return number

    def learn(self, clock: Clock, seat: int, shared: int, delay: int) -> Clock:
        """`shared` must include the clock's own array."""
        own = self._shared[shared][seat * self.width : (seat + 1) * self.width].tolist()
        return (*map(max, clock, own), max(clock[DELAY], delay), shared)

    def issued_up_to(self, clock: Clock, seat: int) -> int:
        """The last tick that another core is known to have issued."""
        return int(self._shared[clock[SHARED]][seat * self.width]) if clock[SHARED] else 0

    def _share(self, ticks: Numbers) -> int:
        self._shared_ticks += len(ticks)
        if self._shared_ticks > _MOST_SHARED_TICKS:
            raise TooTangled(self.row, f"{self._seats:,} cores wait for each other too often to keep their clocks")
        self._shared.append(ticks)
        return len(self._shared) - 1

    def note(self, pipe: int, tick: int, clock: Clock) -> None:
        """Says that a pipe has this clock from this tick on."""
        self._changes.append(pipe << 32 | tick)
        self._changed_to.extend(clock)

    def finish(self, most_seats: int) -> History:
        shared, self._shared = self._shared, []
        shared[0] = np.zeros(most_seats * self.width, np.int32)
        changes = np.frombuffer(self._changes, np.int64)
        order = np.argsort(changes, kind="stable")
        clocks = np.frombuffer(self._changed_to, np.int32).reshape(-1, self.width + 2)[order]
        clocks[:, SHARED] = np.cumsum([0, *map(len, shared)])[clocks[:, SHARED]]
        return History(changes[order], clocks, np.concatenate(shared))


class History(NamedTuple):
    changes: Integers
    clocks: Numbers  # here a clock ends with where its array starts in `shared`
    shared: Numbers

    def at(self, pipes: Integers, ticks: Integers, first_ticks: Integers) -> Numbers:
        """The clock that each pipe had at each tick. `first_ticks` are those of their cores."""
        found = np.searchsorted(self.changes, pipes << 32 | ticks) - 1
        clocks: Numbers = self.clocks[np.where(self.changes[found] >= (pipes << 32 | first_ticks), found, 0)]
        return clocks
