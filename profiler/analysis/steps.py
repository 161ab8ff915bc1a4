"""What each step of each process ran. Device work belongs to the step that launched it."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import numpy.typing as npt
import pandas as pd

from optap.analysis.columns import read, read_tasks
from optap.analysis.grouping import Groups, locate_rows, pick, sum_by
from optap.analysis.intervals import bounds
from optap.analysis.launches import launch_moments
from optap.analysis.narrowing import PROCESS
from optap.analysis.view import View
from optap.arrays import Integers
from optap.records import OPS, STEPS


def step_summary(view: View) -> pd.DataFrame:
    steps = read_steps(view.at_any_time())  # so that a row's step does not depend on which others were chosen
    ops = read(view, OPS, "start_ns", "self_ns", "finished", *PROCESS)
    ops = ops[ops["finished"]]
    op_steps = step_of(steps, ops, ops["start_ns"])
    tasks = read_tasks(view, "device", "start_ns", "duration_ns", "communication", "op", "call", *PROCESS)
    tasks["step"] = step_of_tasks(view, steps, tasks)

    def union_ns(chosen: pd.DataFrame) -> Integers:
        starts, ends = Groups(chosen, ["step", "device"]).first_covered(chosen)
        return sum_by(chosen["step"], ends - starts, len(steps))

    kernels = tasks[tasks["is_kernel"]]
    compute_ns = union_ns(kernels[~kernels["communication"]])
    communication_ns = union_ns(kernels[kernels["communication"]])
    summary = steps.assign(
        ops=sum_by(op_steps, 1, len(steps)),
        op_ns=sum_by(op_steps, ops["self_ns"], len(steps)),
        kernels=sum_by(kernels["step"], 1, len(steps)),
        busy_ns=union_ns(tasks),
        compute_ns=compute_ns,
        communication_ns=communication_ns,
        overlap_ns=compute_ns + communication_ns - union_ns(kernels),
    )
    return summary[locate_rows(read_steps(view), steps) >= 0].reset_index(drop=True)


def read_steps(view: View) -> pd.DataFrame:
    steps = read(view, STEPS, "step", *PROCESS, "start_ns", "duration_ns")
    return steps.sort_values(["step", *PROCESS, "start_ns"], ignore_index=True)


def step_of_tasks(view: View, steps: pd.DataFrame, tasks: pd.DataFrame) -> Integers:
    return step_of(steps, tasks, launch_moments(view, tasks)) if len(steps) else np.full(len(tasks), -1)


def step_of(steps: pd.DataFrame, rows: pd.DataFrame, moments: npt.ArrayLike) -> Integers:
    """The position in `steps` of each row's step, or -1.

    A process with no steps follows the others of its rank: of those that were in a step, the one with the lowest pid.
    """
    starts, ends = bounds(steps)
    by_process: dict[object, list[Integers]] = {}
    by_rank: dict[object, list[Integers]] = defaultdict(list)
    in_order = steps.assign(position=np.arange(len(steps))).sort_values("start_ns", kind="stable")
    for key, own in in_order.groupby(PROCESS):
        by_process[key] = [own["position"].to_numpy()]
        by_rank[key[0]] += by_process[key]
    found, times = np.full(len(rows), -1), np.asarray(moments)
    for process, indices in rows.groupby(PROCESS).indices.items():
        members = np.asarray(indices)
        for positions in reversed(by_process.get(process) or by_rank[rows["rank_id"].iat[members[0]]]):
            last_begun = pick(positions, np.searchsorted(starts[positions], times[members], "right") - 1)
            inside = (last_begun >= 0) & (times[members] < ends[last_begun])
            found[members[inside]] = last_begun[inside]
    return found
