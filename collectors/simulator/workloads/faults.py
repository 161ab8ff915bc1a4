"""What a workload's injected faults, and its device's capacity, do to each step and rank."""

from __future__ import annotations

import bisect
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from optap.collectors.simulator.workloads.files import ClockDrift, HungCollective, Leak, SlowRank, Workload
from optap.collectors.simulator.workloads.program import StepProgram
from optap.errors import OptapError
from optap.util.arrays import Integers
from optap.util.text import format_bytes, plural


class Stop(NamedTuple):
    """The job gets no further than this op of this step."""

    step: int
    op: int
    message: str
    hang: HungCollective | None = None


class Leaking(NamedTuple):
    rank: int
    first_step: int
    op: int
    bytes: int


class Faults:
    def __init__(self, workload: Workload, program: StepProgram) -> None:
        self._workload, self._program = workload, program
        for fault in workload.faults:
            kind = fault.__struct_config__.tag
            if fault.rank >= workload.ranks:
                raise OptapError(
                    f"the {kind} is on rank {fault.rank}, but the run has {plural(workload.ranks, 'rank')}"
                )
            if (step := getattr(fault, "step", 0)) >= workload.steps:
                raise OptapError(f"the {kind} is in step {step}, but the run has {plural(workload.steps, 'step')}")
        self.leaks = [self._leaking(fault) for fault in workload.faults if isinstance(fault, Leak)]
        self.drifts = [fault for fault in workload.faults if isinstance(fault, ClockDrift)]
        stops = [self._hang(fault) for fault in workload.faults if isinstance(fault, HungCollective)]
        stops += filter(None, map(self._exhaustion, sorted({0, *(leak.rank for leak in self.leaks)})))
        self.stop = min(stops, key=lambda stop: (stop.step, stop.op), default=None)

    def slowness(self, steps: Integers) -> npt.NDArray[np.float64]:
        factors = np.ones((len(steps), self._workload.ranks))
        for fault in self._workload.faults:
            if isinstance(fault, SlowRank):
                factors[steps >= fault.step, fault.rank] *= fault.factor
        return factors

    def _leaking(self, fault: Leak) -> Leaking:
        ops = self._program.ops
        allocating = [allocation.op for allocation in self._program.allocations]
        found = next(
            (at for at in (*allocating, *range(len(ops))) if ops[at].name and fault.op in (None, ops[at].name)), -1
        )
        if found < 0:
            raise OptapError(f"the leak is in {fault.op or 'an op'}, which the step does not have")
        return Leaking(fault.rank, fault.step, found, round(fault.mib_per_step * 2**20))

    def _hang(self, fault: HungCollective) -> Stop:
        op = next((task.op for task in self._program.tasks if task.kernel.communication), None)
        if op is None:
            raise OptapError("a hung_collective needs a collective in the step, and at least 2 ranks")
        name = self._program.ops[op].name
        message = f"the simulated job hung in step {fault.step}: rank {fault.rank} never joined {name}"
        return Stop(fault.step, op, message, fault)

    def _exhaustion(self, rank: int) -> Stop | None:
        """The first allocation that does not fit. Leaks only add, so the step can be found by halving."""
        program, capacity = self._program, self._program.device.memory_gib << 30
        if program.resident_bytes > capacity:
            return self._out_of_memory(rank, 0, 0, "the resident tensors", program.resident_bytes, 0)
        asked, freed = np.zeros((2, len(program.ops)), object)
        for op, freed_by, size in program.allocations:
            asked[op] += size
            freed[freed_by] += size

        def asks_and_levels(step: int) -> tuple[npt.NDArray[np.object_], npt.NDArray[np.object_]]:
            asks, held = asked.copy(), program.resident_bytes
            for leak in self.leaks:
                if leak.rank == rank and step >= leak.first_step:
                    asks[leak.op] += leak.bytes
                    held += leak.bytes * (step - leak.first_step)
            return asks, held + np.cumsum(asks - freed) + freed

        steps = range(self._workload.steps)
        step = bisect.bisect_left(steps, True, key=lambda step: asks_and_levels(step)[1].max() > capacity)
        if step == len(steps):
            return None
        asks, levels = asks_and_levels(step)
        op = int(np.argmax(levels > capacity))
        return self._out_of_memory(rank, step, op, str(program.ops[op].name), asks[op], levels[op] - asks[op])

    def _out_of_memory(self, rank: int, step: int, op: int, asker: str, size: int, used: int) -> Stop:
        device = self._program.device
        detail = f"{asker} needed {format_bytes(size)}, with {format_bytes(used)} of {device.memory_gib} GiB in use"
        return Stop(step, op, f"rank {rank}'s simulated {device.name} ran out of memory in step {step}: {detail}")
