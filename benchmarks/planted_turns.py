"""Switches a planted cause on and off every few steps, so that a machine's drift falls on both kinds of step alike."""

import multiprocessing
import time


class Turns:
    """True while the cause is planted, in a loader's workers too.

    A turn has `settle` steps that do not count, in which queues fill or drain, and `length` that do. A warm-up turn is
    followed by `pairs` of a turn without the cause and one with it.
    """

    def __init__(self, length=5, pairs=10, settle=1):
        self._length, self._settle, self._turns = length, settle, 1 + 2 * pairs
        self._is_on, self._ends = multiprocessing.RawValue("b"), []
        self.on_switch = None

    def __bool__(self):
        return bool(self._is_on.value)

    def step(self):
        """To be called as each step ends. False after the last."""
        self._ends.append(time.time_ns())
        turn, within = divmod(len(self._ends), self._settle + self._length)
        if not within:
            self._is_on.value = turn > 0 and turn % 2 == 0
            if self.on_switch:
                self.on_switch()
        return turn < self._turns

    def times(self):
        """When the steps that count began and ended, in each turn but the warm-up."""
        whole = self._settle + self._length
        lasts = range(2 * whole - 1, len(self._ends), whole)
        spans = [(self._ends[last - self._length], self._ends[last]) for last in lasts]
        return {"without": spans[::2], "with": spans[1::2], "length": self._length}
