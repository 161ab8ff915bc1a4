"""A trace's steps: the profiler's own, or else those that its optimizer ends, as in a live run."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from optap.collectors.importers.host_ops import PROFILER_STEP
from optap.collectors.importers.kineto.events import Gathered


class Step(NamedTuple):
    number: int
    start_ns: int
    duration_ns: int
    pid: int


def profiler_steps(trace: Gathered) -> list[Step]:
    numbers = {code: int(found[1]) for name, code in trace.names.items() if (found := PROFILER_STEP.fullmatch(name))}
    return [Step(numbers[name], start, end - start, pid) for pid, start, end, name in _scopes(trace, list(numbers))]


def optimizer_steps(trace: Gathered, first_number: int) -> list[Step]:
    steps: list[Step] = []
    names = [code for name, code in trace.names.items() if name.startswith("Optimizer.step#")]
    for pid, start, end, _ in _scopes(trace, names):
        number, begin = first_number, trace.outline.first_ns
        if steps and steps[-1].pid == pid:
            number, begin = steps[-1].number + 1, steps[-1].start_ns + steps[-1].duration_ns
        if start >= begin:  # or else it is inside an optimizer that wraps it
            steps.append(Step(number, begin, end - begin, pid))
    return steps


def _scopes(trace: Gathered, names: list[int]) -> list[tuple[int, int, int, int]]:
    """Pid, start, end and name of each, outermost first. Before PyTorch 1.13, annotations were written as ops."""
    pids = [pid for pid, _ in trace.threads]
    found = [
        (pids[thread], start, start + duration, name)
        for spool in ((trace.ranges, trace.ops) if names else ())
        for _, rows in spool.pieces()
        for thread, start, duration, name in rows[np.isin(rows["name"], names)][
            ["thread", "start", "duration", "name"]
        ].tolist()
    ]
    return sorted(found, key=lambda scope: (scope[0], scope[1], -scope[2]))
