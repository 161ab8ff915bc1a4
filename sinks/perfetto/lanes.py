"""Perfetto drops a slice that overlaps another on its track without nesting, so such a one moves to a further lane."""

from __future__ import annotations

import numpy as np

from optap.util.arrays import Integers

_MOST_LANES = 256


class LaneAssigner:
    """Those of one track. No slice may start before one of an earlier call."""

    def __init__(self) -> None:
        self._open: list[list[int]] = [[]]  # in each lane, the ends of the slices still open, outermost first

    def place(self, starts: Integers, ends: Integers) -> Integers:
        order = np.lexsort((-ends, starts))
        starts, ends, lanes = starts[order], ends[order], np.zeros(len(order), np.int64)
        outer = np.array(self._open[0], np.int64)
        all_starts, all_ends = np.r_[np.full(len(outer), starts[0] - 1), starts], np.r_[outer, ends]
        if _nest(all_starts, all_ends):
            self._open[0] = all_ends[all_ends > starts[-1]].tolist()
        else:
            lanes[order] = [*map(self._first_that_fits, starts.tolist(), ends.tolist())]
        return lanes

    def _first_that_fits(self, start: int, end: int) -> int:
        for lane, stack in enumerate(self._open):
            while stack and stack[-1] <= start:
                stack.pop()
            if not stack or end <= stack[-1]:
                stack.append(end)
                return lane
        if len(self._open) < _MOST_LANES:
            self._open.append([end])
        return len(self._open) - 1


def _nest(starts: Integers, ends: Integers) -> bool:
    """Slices in order, outermost first, nest if each has as many around it at its end as at its start."""
    starts, ends = starts[ends > starts], ends[ends > starts]
    count = np.arange(len(starts))
    closing = np.lexsort((-count, ends))
    at_start = count - np.searchsorted(ends[closing], starts, "right")
    at_end = np.searchsorted(starts, ends[closing]) - count - 1
    return np.array_equal(at_start[closing], at_end)
