"""Estimates the consumer's clock from echoed pings."""

from __future__ import annotations

from collections import deque

from optap.transport.status import Clock

_ENOUGH, _REMEMBERED = 6, 32
_MAX_OFFSET_NS = 2**61


class ClockEstimator:
    """An answer was stamped after its ping left and before it came back, which brackets the offset.

    The estimate is the middle of what the latest brackets have in common, so a slow answer cannot spoil it.
    """

    def __init__(self) -> None:
        self._brackets: deque[tuple[int, int]] = deque(maxlen=_REMEMBERED)

    def add(self, left_ns: int, stamped_ns: int, returned_ns: int) -> None:
        left_ns = min(left_ns, returned_ns)  # the clock may have been set back in between
        self._brackets.appendleft((stamped_ns - returned_ns, stamped_ns - left_ns))

    def estimate(self) -> Clock | None:
        if len(self._brackets) < _ENOUGH:
            return None
        low, high = self._brackets[0]
        for older_low, older_high in self._brackets:
            if older_low > high or older_high < low:  # from before a clock was set, or had drifted
                break
            low, high = max(low, older_low), min(high, older_high)
        return Clock(max(-_MAX_OFFSET_NS, min((low + high) // 2, _MAX_OFFSET_NS)), (high - low + 1) // 2)
