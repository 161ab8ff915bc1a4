"""How each device spent its time."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd

from optap.analysis.windows import observed
from optap.query.columns import integer_frame, read_tasks
from optap.query.intervals import Intervals, bounds
from optap.query.partitions import TimeSlice
from optap.query.query import Query
from optap.records import KERNELS, TRANSFERS

TIMES = ["span_ns", "idle_ns", "compute_ns", "communication_ns", "overlap_ns"]

_MERGED_BY = {"first_ns": "min", "last_ns": "max", "busy_ns": "sum", **dict.fromkeys(TIMES[2:], "sum")}


def breakdown(query: Query, keys: Sequence[str] = ("device",)) -> pd.DataFrame:
    keys = list(keys)
    times: pd.DataFrame = query.map_time_slices([KERNELS, TRANSFERS], partial(_times_in, keys), partial(_merged, keys))
    if known := observed(query, keys):
        spans = np.array([known[key].total_ns for key in times[keys].itertuples(index=False, name=None)], np.int64)
    else:
        spans = (times["last_ns"] - times["first_ns"]).to_numpy()
    return times.assign(span_ns=spans, idle_ns=spans - times["busy_ns"]).reindex(columns=[*keys, *TIMES])


def runs_on_cpu(devices: pd.DataFrame) -> bool:
    """Its only kernels are then collectives, between which the CPU is not idle."""
    return set(devices["runtime"]) == {"host"}


def _times_in(keys: list[str], time_slice: TimeSlice) -> pd.DataFrame:
    tasks = read_tasks(time_slice, *keys, "start_ns", "duration_ns", "communication")
    starts, ends = (np.clip(edge, time_slice.begin, time_slice.end) for edge in bounds(tasks))
    rows = []
    for key, own in tasks.assign(start_ns=starts, duration_ns=ends - starts).groupby(keys):
        busy = Intervals.of(own)
        compute = Intervals.of(own[own["is_kernel"] & ~own["communication"]])
        communication = Intervals.of(own[own["communication"]])
        totals = (busy.total_ns, compute.total_ns, communication.total_ns, compute.overlap_ns(communication))
        rows.append((*key, busy.starts[0], busy.ends[-1], *totals))
    return integer_frame(rows, [*keys, *_MERGED_BY])


def _merged(keys: list[str], first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    return pd.concat([first, second]).groupby(keys, as_index=False).agg(_MERGED_BY)
