"""What each step of each process ran. Device work belongs to the step that launched it."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import numpy.typing as npt
import pandas as pd

from optap.analysis.launches import with_launches
from optap.query.columns import MISSING, read, read_tasks
from optap.query.filters import PROCESS, THREAD
from optap.query.grouping import Groups, locate_rows, pick, sum_by
from optap.query.intervals import Intervals, bounds
from optap.query.query import Query
from optap.records import OPS, STEPS
from optap.util.arrays import Integers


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
    return summary[locate_rows(read_steps(query), steps) >= 0].reset_index(drop=True)


def read_steps(query: Query) -> pd.DataFrame:
    steps = read(query, STEPS, "step", *THREAD, "start_ns", "duration_ns")
    return steps.sort_values(["step", *PROCESS, "start_ns"], ignore_index=True)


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


def step_of(steps: pd.DataFrame, rows: pd.DataFrame, moments: npt.ArrayLike) -> Integers:
    """The position in `steps` of each row's step, or -1.

    A process with no steps follows the others of its rank: of those that were in a step, the one with the lowest pid.
    A thread that has steps of its own is in no other's.
    """
    starts, ends = bounds(steps)
    by_process: dict[object, list[Integers]] = {}
    by_rank: dict[object, list[Integers]] = defaultdict(list)
    in_order = steps.assign(position=np.arange(len(steps))).sort_values("start_ns", kind="stable")
    for key, own in in_order.groupby(PROCESS):
        by_process[key] = [own["position"].to_numpy()]
        by_rank[key[0]] += by_process[key]
    found, times = np.full(len(rows), -1), np.asarray(moments)

    def place(members: Integers, positions: Integers) -> None:
        # Threads' steps overlap, so the last to begin need not be the last to end.
        own_ends = ends[positions]
        reaches_furthest = np.where(own_ends == np.maximum.accumulate(own_ends), np.arange(len(positions)), 0)
        longest = positions[np.maximum.accumulate(reaches_furthest)]
        last_begun = np.searchsorted(starts[positions], times[members], "right") - 1
        for candidates in (pick(longest, last_begun), pick(positions, last_begun)):
            inside = (candidates >= 0) & (times[members] < ends[candidates])
            found[members[inside]] = candidates[inside]

    for process, indices in rows.groupby(PROCESS).indices.items():
        members = np.asarray(indices)
        for positions in reversed(by_process.get(process) or by_rank[rows["rank_id"].iat[members[0]]]):
            place(members, positions)
    of_threads = in_order[in_order["tid"] != MISSING]
    if len(of_threads) and "tid" in rows:
        by_thread, positions = rows.groupby(THREAD).indices, of_threads["position"].to_numpy()
        for thread, steps_of_thread in of_threads.groupby(THREAD).indices.items():
            members = np.asarray(by_thread.get(thread, []), np.int64)
            found[members] = -1
            place(members, positions[steps_of_thread])
    return found
