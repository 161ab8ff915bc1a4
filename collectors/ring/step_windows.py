"""The windows that a process opens for its own steps under a budget, and which steps lie wholly in one."""

from __future__ import annotations

from collections import deque

import numpy as np

from optap.collectors.ring.reader import Records
from optap.util.arrays import Flags, Integers

WINDOW_EDGE = 15  # see probe/step.h

_REMEMBERED = 256  # besides the latest batch's, since a step's end may show some turns later


class StepWindows:
    def __init__(self) -> None:
        self._closed: deque[tuple[int, int]] = deque()
        self._opened_ns: int | None = None

    def follow(self, edges: Records) -> list[tuple[int, int]]:
        """Returns the start and length of each window that closes."""
        while len(self._closed) > _REMEMBERED:
            self._closed.popleft()
        closed = []
        for start_ns, duration_ns, opens in edges[["start_ns", "duration_ns", "value"]].tolist():
            self._opened_ns = start_ns if opens else None
            closed += [(start_ns, duration_ns)] * (not opens)
        self._closed += closed
        return closed

    def finish(self, now_ns: int) -> list[tuple[int, int]]:
        return [] if self._opened_ns is None else [(self._opened_ns, now_ns - self._opened_ns)]

    def contain(self, starts: Integers, durations: Integers) -> Flags:
        begins, lengths = np.array([(0, 0), *self._closed, *self.finish(2**62)]).T
        found: Flags = starts + durations <= (begins + lengths)[np.searchsorted(begins, starts, "right") - 1]
        return found
