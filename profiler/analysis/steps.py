"""What each step of each process ran. Device work belongs to the step that launched it."""

from __future__ import annotations

import numpy as np
import pandas as pd

from optap.analysis.launches import with_launches
from optap.query.columns import optional, read, read_tasks
from optap.query.filters import PROCESS, THREAD
from optap.query.grouping import Groups, locate_rows, sum_by
from optap.query.intervals import Intervals, bounds
from optap.query.query import Query
from optap.query.steps import read_steps, step_of
from optap.records import OPS
from optap.util.arrays import Integers

_OF_RECORDS = ("ops", "op_ns", "kernels", "busy_ns", "compute_ns", "communication_ns", "overlap_ns")
_SIZES = ("batch_size", "prompt_tokens", "new_tokens")


def step_summary(query: Query) -> pd.DataFrame:
    steps = read_steps(query.at_any_time())  # so that a row's step does not depend on which others were chosen
    ops = read(query, OPS, "start_ns", "self_ns", "finished", "repeated", *THREAD)
    ops = ops[ops["finished"]]
    op_steps = step_of(steps, ops, ops["start_ns"])
    tasks = read_tasks(query, "device", "start_ns", "duration_ns", "communication", "op", "call", *PROCESS)
    tasks["step"] = step_of_tasks(query, steps, tasks)

    def union_ns(chosen: pd.DataFrame) -> Integers:
        starts, ends = Groups(chosen, ["step", "device"]).first_covered(chosen)
        return sum_by(chosen["step"], ends - starts, len(steps))

    kernels = tasks[tasks["is_kernel"]]
    compute_ns = union_ns(kernels[~kernels["communication"]])
    communication_ns = union_ns(kernels[kernels["communication"]])
    summary = steps.drop(columns="tid").assign(
        ops=sum_by(op_steps, ~ops["repeated"], len(steps)),
        op_ns=sum_by(op_steps, ops["self_ns"], len(steps)),
        kernels=sum_by(kernels["step"], 1, len(steps)),
        busy_ns=union_ns(tasks),
        compute_ns=compute_ns,
        communication_ns=communication_ns,
        overlap_ns=compute_ns + communication_ns - union_ns(kernels),
    )
    served = read_steps(query.at_any_time(), "stage", *_SIZES)
    summary = summary.assign(stage=served["stage"], **{name: optional(served[name]) for name in _SIZES})
    if query.info.budgets:
        is_recorded = read_steps(query.at_any_time(), "recorded")["recorded"]
        summary = summary.assign(**{name: summary[name].astype("Int64").where(is_recorded) for name in _OF_RECORDS})
    return summary[locate_rows(read_steps(query), steps) >= 0].reset_index(drop=True)


def between_steps(steps: pd.DataFrame, until_ns: int) -> Intervals:
    """From each of one process's steps to the next, and from the last until a moment. Not where steps are left out."""
    steps = steps.sort_values("start_ns", kind="stable")
    starts, ends = bounds(steps)
    ends, resumes = np.maximum.accumulate(ends), np.append(starts, until_ns)[1:]
    numbers = steps["step"].to_numpy()
    kept = (resumes > ends) & (np.diff(numbers, append=numbers[-1:]) <= 1)
    return Intervals.union(ends[kept], resumes[kept])


def step_of_tasks(query: Query, steps: pd.DataFrame, tasks: pd.DataFrame) -> Integers:
    if not len(steps):
        return np.full(len(tasks), -1)
    launches = with_launches(query, tasks)
    return step_of(steps, launches, np.where(launches["launched"], launches["launch_start_ns"], tasks["start_ns"]))
