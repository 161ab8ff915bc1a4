"""When a producer collects.

A round costs milliseconds however few its records, and on a full machine those are the program's loss. So a quiet
program gets one only when a status is due, which is just often enough to keep `optap top` under a second late.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from optap.plugins import Pausable, Source
from optap.transport.health import JobHealth
from optap.transport.status import LONGEST_INTERVAL_NS

STATUS_INTERVAL_S = 0.4
_POLL_INTERVAL_S = 0.1
_STORED_STATUS_INTERVAL_S = 0.7  # with no daemon each status is committed at once, since `top` reads the folder
_AT_REST_INTERVAL_S = 1.0
# A budget pays for rounds. They are rarest while a job that stores itself advances.
_THRIFTY_INTERVAL_S, _THRIFTY_POLL_INTERVAL_S = 1.5, 0.3
_STALLED_AFTER_NS = 2 * 10**9


@runtime_checkable
class _Buffered(Protocol):
    def can_wait(self) -> bool:
        """Whether it has so few records that they can wait. Asked ten times a second, so it must be cheap."""


class PollSchedule:
    def __init__(self, sources: Sequence[Source], *, stores_itself: bool, is_thrifty: bool = False) -> None:
        self.stores_itself = stores_itself
        self._count = len(sources)
        self._pausable = [source for source in sources if isinstance(source, Pausable) and source.can_pause]
        self._buffered = [source for source in sources if isinstance(source, _Buffered)]
        self._status_interval_s = _STORED_STATUS_INTERVAL_S if stores_itself else STATUS_INTERVAL_S
        self._is_thrifty, self._next_interval_s = is_thrifty, _THRIFTY_INTERVAL_S
        self._poll_interval_s = _POLL_INTERVAL_S
        if is_thrifty:
            self._status_interval_s, self._poll_interval_s = _THRIFTY_INTERVAL_S, _THRIFTY_POLL_INTERVAL_S
        self._status_at = float("-inf")

    def wait_for_round(self, end: threading.Event) -> None:
        while not end.wait(self._poll_interval_s) and time.monotonic() - self._status_at < self._patience_s():
            pass

    def claim_status(self) -> bool:
        """Whether one is due. If so, the caller must send it."""
        if is_due := (now := time.monotonic()) - self._status_at >= self._status_interval_s:
            self._status_at = now
        return is_due

    def adapt_to(self, health: JobHealth) -> None:
        """After each status. The first few come quickly, so that a budget's first guesses are soon corrected."""
        if self._is_thrifty and self.stores_itself:
            alive = (rank for rank in health.ranks if rank.life == "alive")
            is_stalled = any(rank.idle_ns > _STALLED_AFTER_NS + rank.usual_step_ns for rank in alive)
            self._status_interval_s = _THRIFTY_INTERVAL_S if is_stalled else self._next_interval_s
            self._next_interval_s = min(2 * self._next_interval_s, LONGEST_INTERVAL_NS / 1e9)

    def _patience_s(self) -> float:
        """How long after a status the next round may be."""
        if 0 < sum(source.is_at_rest() for source in self._pausable) == self._count:
            return _AT_REST_INTERVAL_S
        can_wait = sum(source.can_wait() for source in self._buffered) == self._count
        return self._status_interval_s if can_wait else 0
