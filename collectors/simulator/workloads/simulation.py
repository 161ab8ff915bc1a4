"""Runs a workload on simulated devices, many steps at a time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from optap.collectors.simulator.model.devices import device_batch
from optap.collectors.simulator.workloads.faults import Faults
from optap.collectors.simulator.workloads.files import Workload
from optap.collectors.simulator.workloads.program import compile_step
from optap.collectors.simulator.workloads.rows import FIRST_PID, RowMaker, StepsOfRanks
from optap.collectors.simulator.workloads.schedule import ScheduledTimes, StepSchedule, schedule
from optap.errors import OptapError
from optap.hardware.catalog import find_device
from optap.plugins import Harvest

# A fixed start, so that the same seed gives the same frames: 2026-01-01 00:00 UTC.
FIXED_START_NS = 1_767_225_600 * 10**9
_ROWS_AT_ONCE = 1 << 18
_MOST_ROWS_PER_STEP = 1 << 25
_LONGEST_RUN_NS = 2**62


class Simulation:
    """Building one checks the workload, so that nothing fails once records are flowing."""

    def __init__(self, workload: Workload, seed: int = 0) -> None:
        self._workload, self._seed = workload, seed
        self._program = compile_step(workload, find_device(workload.device), workload.ranks)
        if self._program.records * workload.ranks > _MOST_ROWS_PER_STEP:
            raise OptapError(f"a step may have at most {_MOST_ROWS_PER_STEP:,} records on all ranks together")
        self._faults = Faults(workload, self._program)
        slowest = self._faults.slowness(np.array([workload.steps])).max()
        if sum(task.kernel.duration_ns for task in self._program.tasks) * slowest * workload.steps > _LONGEST_RUN_NS:
            raise OptapError("the run would last longer than a clock can count: use fewer steps")

    @property
    def completes(self) -> bool:
        """False if it will hang or run out of memory."""
        return self._faults.stop is None

    def harvests(self, start_ns: int = FIXED_START_NS) -> Iterator[Harvest]:
        ranks, stop = np.arange(self._workload.ranks), self._faults.stop
        rows = RowMaker(self._program, self._faults, len(ranks), start_ns)
        place = {"device": ranks, "ordinal": ranks, "rank_id": ranks, "pid": ranks + FIRST_PID}
        first = [device_batch(self._program.device, len(ranks), host="simulator", **place)]
        if self._program.resident_bytes <= self._program.device.memory_gib << 30:
            first.append(rows.resident())
        yield Harvest(first)
        for lanes in self._lanes(start_ns, stop.step + 1 if stop else self._workload.steps):
            if not stop or lanes.steps[-1] < stop.step:
                yield Harvest(list(rows.batches(lanes)))
                continue
            last = lanes.part(lanes.steps == stop.step)
            batches = [*rows.batches(lanes.part(lanes.steps < stop.step)), *rows.batches(last, stop.op)]
            yield Harvest([*batches, rows.hung(last, stop)] if stop.hang else batches)
        warnings = self._program.coverage.warnings() + ([stop.message] if stop else [])
        yield Harvest(warnings=warnings, interrupted=stop is not None)

    def _lanes(self, now_ns: int, total: int) -> Iterator[StepsOfRanks]:
        """How many steps go together depends only on the workload, so a longer run begins as a shorter one does."""
        random, ranks = np.random.default_rng(self._seed), self._workload.ranks
        lanes_at_once = max(1, _ROWS_AT_ONCE // self._program.records)
        steps_at_once = max(1, lanes_at_once // ranks)
        for first in range(0, total, steps_at_once):
            steps = np.arange(first, first + steps_at_once)
            timeline = schedule(self._program, random, self._faults.slowness(steps))
            lengths = timeline.ops.ends[-1].max(axis=1)
            starts = now_ns + np.cumsum(lengths) - lengths
            now_ns += int(lengths.sum())
            count = len(steps) * ranks
            flat = StepSchedule(*(ScheduledTimes(*(side.reshape(-1, count) for side in spans)) for spans in timeline))
            lanes = StepsOfRanks(steps.repeat(ranks), np.tile(np.arange(ranks), len(steps)), starts.repeat(ranks), flat)
            wanted = min(count, (total - first) * ranks)
            for at in range(0, wanted, lanes_at_once):
                yield lanes.part(slice(at, min(wanted, at + lanes_at_once)))
