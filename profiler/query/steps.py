"""Which step each row belongs to."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import numpy.typing as npt
import pandas as pd

from optap.query.columns import MISSING, read
from optap.query.filters import PROCESS, THREAD, rows_by_place
from optap.query.grouping import pick
from optap.query.intervals import bounds
from optap.query.query import Query
from optap.records import STEPS
from optap.util.arrays import Integers


def read_steps(query: Query, *more: str) -> pd.DataFrame:
    steps = read(query, STEPS, "step", *THREAD, "start_ns", "duration_ns", *more)
    return steps.sort_values(["step", *PROCESS, "start_ns"], ignore_index=True)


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
        own_times = times[members]
        last_begun = np.searchsorted(starts[positions], own_times, "right") - 1
        for choices in [positions] if np.array_equal(longest, positions) else [longest, positions]:
            candidates = pick(choices, last_begun)
            inside = (candidates >= 0) & (own_times < ends[candidates])
            found[members[inside]] = candidates[inside]

    for process, members in rows_by_place(rows, PROCESS):
        for positions in reversed(by_process.get(process) or by_rank[process[0]]):
            place(members, positions)
    of_threads = in_order[in_order["tid"] != MISSING]
    if len(of_threads) and "tid" in rows:
        by_thread, positions = rows.groupby(THREAD).indices, of_threads["position"].to_numpy()
        for thread, steps_of_thread in of_threads.groupby(THREAD).indices.items():
            members = np.asarray(by_thread.get(thread, []), np.int64)
            found[members] = -1
            place(members, positions[steps_of_thread])
    return found
