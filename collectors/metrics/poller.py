"""Takes readings on a thread of its own, which nothing ever waits for."""

from __future__ import annotations

import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import Generic, NamedTuple, TypeVar

INTERVAL_S = 1.0

_FIRST_INTERVAL_S = 0.25  # then twice that, and so on, so that a short run has readings too
_SHARE_OF_A_CORE = 0.0005
_JITTER = 0.1  # or the readings could fall on the same moment of every step
_MOST_WAITING = 1 << 16  # while the pipeline is behind
_FRESH_FOR_INTERVALS = 3

Key = TypeVar("Key")
Figures = TypeVar("Figures")


class Reading(NamedTuple, Generic[Key, Figures]):
    monotonic_ns: int
    of: Key
    figures: Figures


class Poller(Generic[Key, Figures]):
    def __init__(self, name: str, read: Callable[[], Iterable[tuple[Key, Figures]]], slowness: float = 1) -> None:
        """`slowness` multiplies the time between readings."""
        self._read, self._slowness = read, slowness
        self._waiting: deque[Reading[Key, Figures]] = deque()
        self._latest: list[Reading[Key, Figures]] = []
        self._interval_s, self._looked_s = _FIRST_INTERVAL_S, time.monotonic()
        self._began_s: float | None = None
        self.dropped = 0
        self._stopped = threading.Event()
        threading.Thread(target=self._keep_looking, name=name, daemon=True).start()

    @property
    def stuck_s(self) -> float:
        """How long the look under way has taken."""
        return 0 if (began_s := self._began_s) is None else time.monotonic() - began_s

    def latest(self) -> list[Reading[Key, Figures]]:
        """None that are too old to stand for the present."""
        is_fresh = time.monotonic() - self._looked_s < _FRESH_FOR_INTERVALS * max(self._interval_s, INTERVAL_S)
        return self._latest if is_fresh else []

    def take(self) -> list[Reading[Key, Figures]]:
        return [self._waiting.popleft() for _ in range(len(self._waiting))]

    def look(self) -> None:
        self._began_s = time.monotonic()
        readings = [Reading(time.monotonic_ns(), *each) for each in self._read()]
        self._latest, self._looked_s, self._began_s = readings, time.monotonic(), None
        if len(self._waiting) < _MOST_WAITING:
            self._waiting += readings
        else:
            self.dropped += len(readings)

    def stop(self) -> None:
        self._stopped.set()

    def _keep_looking(self) -> None:
        costs_s = deque([0.0], maxlen=3)
        while True:
            began_s = time.thread_time()
            self.look()
            costs_s.append(time.thread_time() - began_s)
            if self._stopped.wait(self._interval_s * random.uniform(1 - _JITTER, 1 + _JITTER)):
                return
            # The least, since a look that opens a driver costs far more than the next will.
            usual_s = self._slowness * max(INTERVAL_S, min(costs_s) / _SHARE_OF_A_CORE)
            self._interval_s = min(2 * self._interval_s, usual_s)
