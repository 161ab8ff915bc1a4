"""Turns scheduled steps into rows of every frame, with no Python per record."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from optap import records
from optap.collectors.simulator.model.costing import kernel_batch
from optap.collectors.simulator.timeline.host import call_name
from optap.collectors.simulator.workloads.faults import Faults, Stop
from optap.collectors.simulator.workloads.program import StepProgram
from optap.collectors.simulator.workloads.schedule import ScheduledTimes, StepSchedule
from optap.records import Batch
from optap.util.arrays import Integers, int_array, text_array

FIRST_PID = 1000
_RESIDENT_ADDRESS, _STEP_ADDRESS, _LEAK_ADDRESS = 1 << 40, 1 << 44, 1 << 48


class StepsOfRanks(NamedTuple):
    """Some ranks' parts in some steps. The timeline is indexed by item and lane."""

    steps: Integers
    ranks: Integers
    step_starts: Integers
    timeline: StepSchedule

    def part(self, which: slice | npt.NDArray[np.bool_]) -> StepsOfRanks:
        timeline = StepSchedule(
            *(ScheduledTimes(spans.starts[:, which], spans.ends[:, which]) for spans in self.timeline)
        )
        return StepsOfRanks(self.steps[which], self.ranks[which], self.step_starts[which], timeline)


class RowMaker:
    def __init__(self, program: StepProgram, faults: Faults, ranks: int, origin_ns: int) -> None:
        self._program, self._faults, self._ranks, self._origin_ns = program, faults, ranks, origin_ns
        ops, tasks = program.ops, program.tasks
        self._names = [op.name for op in ops]
        self._stacks = [json.dumps([name], ensure_ascii=False) for name in self._names]
        self._named = np.array([name is not None for name in self._names])
        self._call_names = [call_name(program.device, call.verb) for call in program.calls]
        self._call_ops = _integers([call.op for call in program.calls])
        self._task_calls = np.flatnonzero([call.task >= 0 for call in program.calls])
        self._task_ops, self._streams = (
            _integers([task.op for task in tasks]),
            _integers([task.stream for task in tasks]),
        )
        self._kernels = [task.kernel for task in tasks]
        self._is_copy = np.array([kernel.engine == "copy" for kernel in self._kernels], np.bool_)
        self._is_collective = np.array([kernel.communication for kernel in self._kernels], np.bool_)

    def resident(self) -> Batch:
        """Weights, optimizer state and caches, which are there before the first step."""
        ranks = np.arange(self._ranks if self._program.resident_bytes else 0)
        moments = self._clock(np.full(len(ranks), self._origin_ns), ranks)
        size = self._program.resident_bytes
        return self._memory_batch(ranks, start_ns=moments, event="alloc", address=_RESIDENT_ADDRESS, bytes=size)

    def batches(self, lanes: StepsOfRanks, before: int | None = None) -> Iterator[Batch]:
        """Whole steps, or else what precedes the op `before`."""
        end = len(self._program.ops) if before is None else before
        yield self._ops(lanes, np.flatnonzero(self._named[:end]), lanes.timeline.ops)
        yield self._calls(lanes, np.flatnonzero(self._call_ops < end))
        yield self._kernel_rows(lanes, np.flatnonzero(~self._is_copy & (self._task_ops < end)))
        yield self._transfers(lanes, np.flatnonzero(self._is_copy & (self._task_ops < end)))
        yield from self._memory(lanes, end)
        ranges = [each for each in self._program.ranges if each.last < end]
        times = self._between(lanes, [each.first for each in ranges], [each.last for each in ranges])
        names = text_array(np.tile(np.arange(len(ranges)), len(lanes.steps)), [each.name for each in ranges])
        yield records.RANGES.batch(len(names), name=names, finished=True, tid=times["pid"], **times)
        if before is None:
            times = self._between(lanes, [0], [end - 1])
            yield records.STEPS.batch(len(lanes.steps), step=lanes.steps, source="simulated", **times)

    def hung(self, lanes: StepsOfRanks, stop: Stop) -> Batch:
        """The collective's op, which never ends on the ranks that did join."""
        assert stop.hang
        lanes = lanes.part(lanes.ranks != stop.hang.rank)
        starts = lanes.timeline.ops.starts
        return self._ops(
            lanes, _integers([stop.op]), ScheduledTimes(starts, starts + round(stop.hang.seconds * 1e9)), False
        )

    def _ops(self, lanes: StepsOfRanks, ops: Integers, spans: ScheduledTimes, finished: bool = True) -> Batch:
        codes, times = np.tile(ops, len(lanes.steps)), self._timed(lanes, spans.starts[ops], spans.ends[ops])
        inputs = zip(
            ("shapes", "dtypes", "values"), zip(*(op.inputs for op in self._program.ops), strict=True), strict=True
        )
        return records.OPS.batch(
            len(codes),
            id=self._ids(lanes, ops),
            name=text_array(codes, self._names),
            self_ns=times["duration_ns"],
            repeated=False,
            finished=finished,
            tid=times["pid"],
            **{f"input_{part}": text_array(codes, texts) for part, texts in inputs},
            **times,
        )

    def _calls(self, lanes: StepsOfRanks, calls: Integers) -> Batch:
        codes, ops = np.tile(calls, len(lanes.steps)), self._call_ops[calls]
        times = self._timed(lanes, *(side[calls] for side in lanes.timeline.calls))
        return records.RUNTIME_CALLS.batch(
            len(codes),
            id=self._ids(lanes, calls + len(self._names)),
            name=text_array(codes, self._call_names),
            op=int_array(self._ids(lanes, ops), np.tile(self._named[ops], len(lanes.steps))),
            status=0,
            finished=True,
            tid=times["pid"],
            **times,
        )

    def _device_work(self, lanes: StepsOfRanks, tasks: Integers) -> dict[str, Any]:
        ops = np.tile(self._task_ops[tasks], len(lanes.steps))
        times = self._timed(lanes, *(side[tasks] for side in lanes.timeline.tasks))
        return times | {
            "device": times["rank_id"],
            "stream": np.tile(self._streams[tasks], len(lanes.steps)),
            "op": self._ids(lanes, self._task_ops[tasks]),
            "op_name": text_array(ops, self._names),
            "op_stack": text_array(ops, self._stacks),
            "call": self._ids(lanes, self._task_calls[tasks] + len(self._names)),
        }

    def _kernel_rows(self, lanes: StepsOfRanks, tasks: Integers) -> Batch:
        codes = np.tile(tasks, len(lanes.steps))
        collective = self._is_collective[codes]
        sequences = lanes.steps[:, None] * self._is_collective.sum() + np.cumsum(self._is_collective)[tasks] - 1
        group = text_array(np.zeros(len(codes), np.int32), ["0"], collective)
        sequence = int_array(sequences.ravel(), collective)
        return kernel_batch(self._kernels, codes, group=group, sequence=sequence, **self._device_work(lanes, tasks))

    def _transfers(self, lanes: StepsOfRanks, tasks: Integers) -> Batch:
        copies = [self._kernels[task] for task in tasks]
        codes = np.tile(np.arange(len(copies)), len(lanes.steps))
        return records.TRANSFERS.batch(
            len(codes),
            direction=text_array(codes, [copy.name for copy in copies]),
            bytes=_integers([copy.bytes or 0 for copy in copies])[codes],
            host_memory=text_array(codes, ["pinned" if "host" in copy.name else None for copy in copies]),
            timing="simulated",
            **self._device_work(lanes, tasks),
        )

    def _memory(self, lanes: StepsOfRanks, end: int) -> Iterator[Batch]:
        """A block is allocated just inside the start of one op, and freed at the end of another."""
        starts, ends = lanes.timeline.ops
        made_by, freed_by, sizes = _integers(self._program.allocations).reshape(-1, 3).T
        addresses = _STEP_ADDRESS + np.cumsum(sizes) - sizes
        for event, ops, moments in (("alloc", made_by, starts + 1), ("free", freed_by, ends)):
            done = ops < end
            blocks = {
                name: np.tile(values[done], len(lanes.steps))
                for name, values in (("address", addresses), ("bytes", sizes))
            }
            yield self._memory_events(lanes, ops[done], moments, event=event, **blocks)
        for number, leak in enumerate(self._faults.leaks):
            own = lanes.part((lanes.ranks == leak.rank) & (lanes.steps >= leak.first_step) & (leak.op < end))
            address = _LEAK_ADDRESS + (number << 42) + (own.steps - leak.first_step) * leak.bytes
            moments = own.timeline.ops.starts + 1
            yield self._memory_events(
                own, _integers([leak.op]), moments, event="alloc", address=address, bytes=leak.bytes
            )

    def _memory_events(self, lanes: StepsOfRanks, ops: Integers, moments: Integers, **columns: Any) -> Batch:
        times = self._timed(lanes, moments[ops], moments[ops])
        op = int_array(self._ids(lanes, ops), np.tile(self._named[ops], len(lanes.steps)))
        return self._memory_batch(times["rank_id"], start_ns=times["start_ns"], op=op, **columns)

    @staticmethod
    def _memory_batch(ranks: Integers, **columns: Any) -> Batch:
        place = {"device": ranks, "rank_id": ranks, "pid": ranks + FIRST_PID}
        return records.MEMORY.batch(len(ranks), allocator="device", duration_ns=0, **place, **columns)

    def _between(self, lanes: StepsOfRanks, firsts: list[int], lasts: list[int]) -> dict[str, Any]:
        return self._timed(lanes, lanes.timeline.ops.starts[firsts], lanes.timeline.ops.ends[lasts])

    def _timed(self, lanes: StepsOfRanks, starts: Integers, ends: Integers) -> dict[str, Any]:
        ranks = lanes.ranks.repeat(len(starts))
        starts, ends = (self._clock((side + lanes.step_starts).T.ravel(), ranks) for side in (starts, ends))
        return {"start_ns": starts, "duration_ns": ends - starts, "rank_id": ranks, "pid": ranks + FIRST_PID}

    def _clock(self, moments: Integers, ranks: Integers) -> Integers:
        """As each rank's own clock reads them."""
        for drift in self._faults.drifts:
            error_ns = (moments - self._origin_ns) * (drift.ppm / 1e6) + drift.offset_ms * 1e6
            moments = moments + np.floor(error_ns).astype(np.int64) * (ranks == drift.rank)
        return moments

    def _ids(self, lanes: StepsOfRanks, items: Integers) -> Integers:
        firsts = (lanes.steps * self._ranks + lanes.ranks) * (len(self._names) + len(self._call_names)) + 1
        return np.ravel(firsts[:, None] + items)


def _integers(values: Sequence[Any]) -> Integers:
    return np.array(values, np.int64)
