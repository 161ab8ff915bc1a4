"""Keeps a producer's health up to date from what its sources harvest."""

from __future__ import annotations

import time
from collections.abc import Sequence

from optap.plugins import Harvest
from optap.recording.device_health import DeviceTracker
from optap.recording.rank_health import RankTracker
from optap.recording.thread_stacks import StackTracker
from optap.records import DEVICES, SAMPLES
from optap.transport.health import MAX_MEMBERS, JobHealth, ProcessReading
from optap.transport.status import LONGEST_INTERVAL_NS

# A longer one means that optap itself was stopped, as by Ctrl-Z, and the program probably with it.
_LONGEST_TICK_NS = 5 * 10**9


class HealthTracker:
    """Its clock stops while recording is paused, so that a gap is neither a stall nor idle time."""

    def __init__(self) -> None:
        self._ranks, self._devices, self._stacks = RankTracker(), DeviceTracker(), StackTracker()
        self._records = self._clock_ns = 0
        self._looked_ns: int | None = None
        self._processes: list[ProcessReading] = []

    def take(self, harvests: Sequence[Harvest], monotonic_ns: int, *, paused: bool = False) -> None:
        if paused:
            self._devices.interrupt()
        elif self._looked_ns is not None:
            self._clock_ns += min(
                monotonic_ns - self._looked_ns, _LONGEST_TICK_NS + LONGEST_INTERVAL_NS * self._stacks.misses_ops
            )
        self._looked_ns = None if paused else monotonic_ns
        self._stacks.misses_ops |= any(harvest.budget for harvest in harvests)
        batches = [batch for harvest in harvests for batch in harvest.batches if batch.table.num_rows]
        for frame, table in sorted(batches, key=lambda batch: batch.frame is not DEVICES):
            for rows in table.to_batches():
                if len(rows):
                    self._ranks.add(frame, rows, self._clock_ns)
                    self._devices.add(frame, rows, self._clock_ns)
            self._records += table.num_rows
        samples = (rows for frame, table in batches if frame is SAMPLES for rows in table.to_batches())
        self._stacks.add([rows for rows in samples if len(rows)], self._clock_ns)
        self._ranks.note_open([batch for harvest in harvests for batch in harvest.stuck], self._clock_ns)
        processes = [process for harvest in harvests for process in harvest.processes]
        self._ranks.note_processes(processes, self._clock_ns)
        self._stacks.note_processes(processes, self._clock_ns)
        self._processes = [reading for harvest in harvests for reading in harvest.process_readings]
        self._devices.readings = {device: it for harvest in harvests for device, it in harvest.gpu_readings.items()}

    def health(self, *, has_ended: bool = False) -> JobHealth:
        ranks, steps_ns = self._ranks.health(self._clock_ns)
        return JobHealth(
            at_ns=time.time_ns(),
            records=self._records,
            ranks=self._stacks.complete(ranks, self._clock_ns, has_ended)[:MAX_MEMBERS],
            devices=self._devices.health(self._clock_ns)[:MAX_MEMBERS],
            processes=self._processes[:MAX_MEMBERS],
            steps_ns=steps_ns,
        )
