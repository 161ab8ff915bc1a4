"""Sources that hand a simulation's harvests to the pipeline: as fast as it takes them, or in real time."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from optap.plugins import Harvest
from optap.records import DEVICES, OPS, STEPS, Batch
from optap.util.arrays import Integers, int_array

_LONG_OPEN_NS = 10**9


class SimulatedSource:
    def __init__(self, harvests: Iterator[Harvest]) -> None:
        self._harvests = harvests
        self.stopped = False  # any thread may set it

    def collect(self, final: bool) -> Harvest:
        harvest = None if self.stopped else next(self._harvests, None)
        if harvest is None:
            return Harvest(interrupted=self.stopped)
        harvest.more = True
        return harvest


class RealTimeFeed(SimulatedSource):
    """Holds each row back until its end has passed, and calls `on_end` after the last. Unfinished ops are stuck."""

    def __init__(
        self, harvests: Iterator[Harvest], on_end: Callable[[], None], clock: Callable[[], int] = time.time_ns
    ) -> None:
        super().__init__(harvests)
        self._on_end, self._clock = on_end, clock
        self._held: list[tuple[Batch, Integers]] = []  # with the ends of their rows, and sorted by those
        self._outcome = Harvest()
        self._latest_step_ns = 0
        self._exhausted = False

    def collect(self, final: bool) -> Harvest:
        now_ns, harvest = self._clock(), Harvest()
        if not self._exhausted and self._latest_step_ns <= now_ns:
            self._fetch(harvest)
            harvest.more = not self._exhausted and self._latest_step_ns <= now_ns and not self.stopped
        held, self._held = self._held, []
        for (frame, table), ends in held:
            due = int(np.searchsorted(ends, now_ns, "right"))
            harvest.batches.append(Batch(frame, table[:due]))
            if due < len(ends):
                self._held.append((Batch(frame, table[due:]), ends[due:]))
        harvest.stuck = [Batch(OPS, _open_at(table, now_ns)) for (frame, table), _ in self._held if frame is OPS]
        harvest.stuck = [batch for batch in harvest.stuck if len(batch.table)]
        if self.stopped:
            self._held = []
            return Harvest(harvest.batches + harvest.stuck, interrupted=True)
        if self._exhausted and not self._held:
            harvest.warnings, harvest.interrupted = self._outcome.warnings, self._outcome.interrupted
            self._outcome = Harvest()
            self._on_end()
        return harvest

    def _fetch(self, harvest: Harvest) -> None:
        ahead = next(self._harvests, None)
        if ahead is None:
            self._exhausted = True
            return
        self._outcome.warnings += ahead.warnings
        self._outcome.interrupted |= ahead.interrupted
        for frame, table in ahead.batches:
            if frame is DEVICES:
                harvest.batches.append(Batch(frame, table))
            elif len(table):
                starts = table["start_ns"].to_numpy()
                ends = starts + table["duration_ns"].to_numpy()
                order = np.argsort(ends, kind="stable")
                self._held.append((Batch(frame, table.take(order)), ends[order]))
                if frame is STEPS:  # the slowest clock's, so that no rank's rows come late
                    numbers = table["step"].to_numpy()
                    self._latest_step_ns = int(starts[numbers == numbers.max()].min())


def _open_at(ops: pa.Table, now_ns: int) -> pa.Table:
    ops = ops.filter(~ops["finished"].to_numpy() & (ops["start_ns"].to_numpy() < now_ns - _LONG_OPEN_NS))
    open_ns = int_array(now_ns - ops["start_ns"].to_numpy())
    for name in ("duration_ns", "self_ns"):
        ops = ops.set_column(ops.schema.get_field_index(name), ops.field(name), open_ns)
    return ops
