"""The discrete-event model: when each op, call and task of a step begins and ends.

The host makes its calls in order. A task starts once it has been launched and its stream and its engine are free, and
a collective ends on all ranks together. Streams are queues, so going through the events in the host's order finds the
same times as a priority queue would. Ranks begin each step together, so many steps and ranks are worked out at once.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from optap.collectors.simulator.model.costing import durations_of
from optap.collectors.simulator.timeline.queues import QUEUE_DEPTH, TASK_GAP_NS, engine_of
from optap.collectors.simulator.workloads.program import StepProgram
from optap.util.arrays import Integers

_DISPATCH_NS = 3000  # an op's own time on the host
_EVENT_CALL_NS = 1500
_HOST_NOISE, _DEVICE_NOISE = 0.1, 0.02


class ScheduledTimes(NamedTuple):
    """Indexed by item, step and rank, in nanoseconds from the start of the step."""

    starts: Integers
    ends: Integers


class StepSchedule(NamedTuple):
    ops: ScheduledTimes
    calls: ScheduledTimes
    tasks: ScheduledTimes


def schedule(program: StepProgram, random: np.random.Generator, slowness: npt.NDArray[np.float64]) -> StepSchedule:
    """`slowness` multiplies the durations of each step's and rank's kernels."""
    lanes = slowness.shape

    def varied(usual_ns: npt.ArrayLike, count: int, noise: float) -> npt.NDArray[np.float64]:
        factors = np.exp(noise * random.standard_normal((count, *lanes), np.float32))
        return np.asarray(np.reshape(usual_ns, (-1, 1, 1)) * factors, np.float64)

    kernels = [task.kernel for task in program.tasks]
    computes = np.array([not kernel.communication and kernel.engine != "copy" for kernel in kernels], np.bool_)
    varied_ns = varied(durations_of(kernels), len(kernels), _DEVICE_NOISE)
    varied_ns[computes] *= slowness
    task_ns = varied_ns.astype(np.int64)
    dispatch_ns = varied(_DISPATCH_NS, len(program.ops), _HOST_NOISE).astype(np.int64)
    usual_ns = [program.device.launch_call_ns if call.task >= 0 else _EVENT_CALL_NS for call in program.calls]
    call_ns = varied(usual_ns, len(usual_ns), _HOST_NOISE).astype(np.int64)

    ops, calls, tasks = (
        ScheduledTimes(np.empty_like(each), np.empty_like(each)) for each in (dispatch_ns, call_ns, task_ns)
    )
    zero = host = event = np.zeros(lanes, np.int64)
    streams: defaultdict[int, Integers] = defaultdict(lambda: zero)
    engines: defaultdict[str, Integers] = defaultdict(lambda: zero)
    for number, op in enumerate(program.ops):
        ops.starts[number] = host
        host = host + dispatch_ns[number]
        for at in op.calls:
            verb, _, stream, task = program.calls[at]
            calls.starts[at] = host
            host = host + call_ns[at]
            if task >= 0:
                if task >= QUEUE_DEPTH:
                    host = np.maximum(host, tasks.starts[task - QUEUE_DEPTH])
                engine = engine_of(kernels[task].name, kernels[task].engine, kernels[task].communication)
                start = np.maximum(np.maximum(host, streams[stream]), engines[engine]) + TASK_GAP_NS
                tasks.starts[task] = start
                if engine == "link":
                    tasks.ends[task] = start.max(axis=1, keepdims=True) + task_ns[task][:, :1]
                else:
                    tasks.ends[task] = start + task_ns[task]
                streams[stream] = engines[engine] = tasks.ends[task]
            elif verb == "EventRecord":
                event = streams[stream]
            elif verb == "StreamWaitEvent":
                streams[stream] = np.maximum(streams[stream], event)
            else:
                awaited = [streams[stream]] if verb == "StreamSynchronize" else streams.values()
                host = np.maximum.reduce([host, *awaited])
            calls.ends[at] = host
        ops.ends[number] = host
    return StepSchedule(ops, calls, tasks)
