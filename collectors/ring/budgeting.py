"""The collector's part in a budget: the chance for probe/budget.c, and windows of time where there are no steps."""

from __future__ import annotations

import ctypes
import random
import threading
import time
from collections import Counter, deque
from pathlib import Path
from typing import TYPE_CHECKING

from optap.collectors.ring.folder import RingFolder
from optap.plugins import Harvest
from optap.recording.budget import Governor, Round

if TYPE_CHECKING:
    from optap.records import Batch

_PERIOD_NS = 10**9
_SHORTEST_WINDOW_NS = 10**7
_EVENT_FRAMES = ("ops", "runtime_calls", "kernels", "transfers")
_ROUNDS_OF_START_UP = 2  # in which optap loads its libraries, whatever the budget


def window_in(period: int, chance: float) -> tuple[int, int]:
    """The start and end of a window, in nanoseconds since the epoch. It may be empty.

    Each period has it at another place, but at the same on every host, and a lower chance gives part of the same time.
    """
    draws, length_ns = random.Random(period), round(chance * _PERIOD_NS)
    if length_ns < _SHORTEST_WINDOW_NS:
        length_ns = _SHORTEST_WINDOW_NS * (random.Random(-period).random() * _SHORTEST_WINDOW_NS < length_ns)
    start_ns = period * _PERIOD_NS + round(draws.random() * (_PERIOD_NS - length_ns))
    return start_ns, start_ns + length_ns


class Budgeting:
    def __init__(self, folder: RingFolder, core: Path, budget: float) -> None:
        self._folder, self._core, self._governor = folder, ctypes.CDLL(str(core)), Governor(budget)
        self._closed_windows: deque[tuple[int, int]] = deque()
        self._rounds = self._looked_ns = self._cpu_ns = 0
        self._leader: int | None = None
        self._has_events = False
        folder.control.switches = 1
        self._publish()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep_time, name="optap-budget", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def steps_have_stopped(self) -> bool:
        """Since the last round. Rounds are rare, and a hang is timed from the one that saw the last step."""
        return bool(self._looked_ns < self._folder.control.stepping_until_ns < time.monotonic_ns())

    def take_windows(self) -> list[tuple[int, int]]:
        """The start and end of each window of time that has closed since last asked."""
        return [self._closed_windows.popleft() for _ in range(len(self._closed_windows))]

    def take(self, harvest: Harvest, windows: list[tuple[int, int]]) -> None:
        """Call it before the rows of these windows of time are added."""
        now_ns, cpu_ns, self._rounds = time.monotonic_ns(), _own_cpu_ns(), self._rounds + 1
        passed = (now_ns - self._looked_ns, cpu_ns - self._cpu_ns) if self._rounds > _ROUNDS_OF_START_UP else (0, 0)
        self._looked_ns, self._cpu_ns = now_ns, cpu_ns
        events, steps = _count_rows(harvest.batches, _EVENT_FRAMES), _count_rows(harvest.batches, ("steps",))
        if self._leader not in (active := steps or events):
            self._leader = max(active, key=active.__getitem__, default=self._leader)
        self._has_events |= bool(events)
        recorded_ns = sum(end - start for start, end in windows if events or self._has_events)
        recorded_ns += sum(self._column(harvest, "windows", "duration_ns"))
        durations, flags = (self._column(harvest, "steps", name) for name in ("duration_ns", "recorded"))
        news = zip(durations, map(bool, flags), strict=True)
        self._governor.take(Round(*passed, news, recorded_ns, events[self._leader or 0], events.total()))
        self._publish()
        harvest.budget = self._governor.account

    def _column(self, harvest: Harvest, frame: str, name: str) -> list[int]:
        """Of the process that stands for all. A table is one process's."""
        tables = (table for kind, table in harvest.batches if kind.name == frame and len(table))
        return [
            value for table in tables if table["pid"][0].as_py() == self._leader for value in table[name].to_pylist()
        ]

    def _publish(self) -> None:
        self._folder.control.chance = int(self._governor.chance * 2**32)
        self._folder.control.follows_up = self._governor.can_follow_up

    def _keep_time(self) -> None:
        control, period = self._folder.control, 0
        while not self._stopped.is_set():
            if (stepping_ns := control.stepping_until_ns - time.monotonic_ns()) > 0:
                self._stopped.wait(stepping_ns / 1e9)
                continue
            self._switch(recording=False)  # the last step may have left it on
            now = time.time_ns() // _PERIOD_NS
            period = now + (period == now)
            start_ns, end_ns = window_in(period, self._governor.chance)
            if not self._stopped.wait(max(0, start_ns - time.time_ns()) / 1e9) and end_ns > time.time_ns():
                self._record_for(end_ns - time.time_ns())

    def _record_for(self, length_ns: int) -> None:
        control, opened_ns = self._folder.control, time.monotonic_ns()
        if control.stepping_until_ns > opened_ns:
            return
        self._switch(recording=True)
        self._stopped.wait(length_ns / 1e9)
        if (closed_ns := control.stepping_since_ns) < opened_ns:  # or steps have taken over meanwhile
            self._switch(recording=False)
            closed_ns = time.monotonic_ns()
        offset_ns = self._folder.epoch_offset_ns
        self._closed_windows.append((opened_ns + offset_ns, closed_ns + offset_ns))

    def _switch(self, *, recording: bool) -> None:
        self._core.optap_switch(ctypes.byref(self._folder.control), ctypes.c_bool(recording))


def _own_cpu_ns() -> int:
    """The main thread only loads what the summary will need."""
    return time.process_time_ns() - time.clock_gettime_ns(
        time.pthread_getcpuclockid(threading.main_thread().ident or 0)
    )


def _count_rows(batches: list[Batch], frames: tuple[str, ...]) -> Counter[int]:
    counts = Counter[int]()
    for frame, table in batches:
        if frame.name in frames and len(table):
            counts[table["pid"][0].as_py()] += len(table)
    return counts
