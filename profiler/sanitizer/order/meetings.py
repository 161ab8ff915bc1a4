"""The ways in which cores meet, during a replay.

A replay is only one of the orders that hardware might take. So where a later set overwrites an earlier one, that counts
only if the waiter is known to come after it, and a wait otherwise learns from the earliest set that could release it.
"""

from __future__ import annotations

import operator
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable

from optap.sanitizer.order.clocks import ClockMessage

Known = Callable[[int], int]  # from a core's seat to its last tick that the waiter knows of

_TESTS = (operator.eq, operator.ne, operator.gt, operator.ge, operator.lt, operator.le)


def take_flag(sets: deque[ClockMessage], known: Known) -> ClockMessage:
    """A core's flag holds one set at a time."""
    while len(sets) > 1 and sets[1].clock[0] <= known(sets[1].seat):
        sets.popleft()
    return sets.popleft()


class Signal:
    """The values of one address. It keeps the last from one launch to the next."""

    def __init__(self) -> None:
        self._sets: list[tuple[int, ClockMessage | None]] = []
        self._by_setter: dict[int, list[tuple[int, int]]] = defaultdict(list)  # ticks, with their places in _sets
        self._seen: dict[int, int] = {}

    def end_launch(self) -> None:
        self._sets = [(value, None) for value, _ in self._sets[-1:]]
        self._by_setter.clear()
        self._seen.clear()

    def set(self, value: int, message: ClockMessage) -> None:
        self._by_setter[message.seat].append((message.clock[0], len(self._sets)))
        self._sets.append((value, message))

    @property
    def setters(self) -> int:
        return len(self._by_setter)

    def wait(self, seat: int, comparison: int, wanted: int, known: Known) -> list[ClockMessage] | None:
        """What the wait learns, or None if it blocks."""
        oldest = self._seen.get(seat, 0)
        for setter, sets in self._by_setter.items():
            if before := bisect_right(sets, (known(setter) + 1,)):
                oldest = max(oldest, sets[before - 1][1])
        for place in range(oldest, len(self._sets)):
            self._seen[seat] = place
            value, message = self._sets[place]
            if _TESTS[comparison](value, wanted):
                return [message] if message else []
        return None


class Barrier:
    def __init__(self, devices: int) -> None:
        self._devices = max(devices, 1)
        self._arriving: dict[int, list[ClockMessage]] = defaultdict(list)
        self._complete: list[list[ClockMessage]] = []

    def arrive(self, launch: int, cores: int, message: ClockMessage) -> list[ClockMessage]:
        """Those whom this arrival releases."""
        self._arriving[launch].append(message)
        if len(self._arriving[launch]) >= cores:
            self._complete.append(self._arriving.pop(launch))
        if len(self._complete) < self._devices:
            return []
        complete, self._complete = self._complete, []
        return [message for messages in complete for message in messages]
