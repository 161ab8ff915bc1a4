"""When a job that pauses was recording. Nothing is known of the time between its windows."""

from __future__ import annotations

from functools import partial

import numpy as np
import numpy.typing as npt
import pandas as pd
import pyarrow as pa

from optap.analysis.launches import launch_moments
from optap.query.columns import read_tasks
from optap.query.intervals import Intervals, bounds
from optap.query.partitions import LAUNCHERS_BY_ID, TimeSlice
from optap.query.query import Query
from optap.records import KERNELS, TRANSFERS, WINDOWS
from optap.util.arrays import Integers

Observed = dict[tuple[object, ...], Intervals] | None


class Windows:
    """False for a session that was recorded throughout, whose rows are all in window 0."""

    def __init__(self, query: Query) -> None:
        self.table = query.windows()
        self.frame: pd.DataFrame = self.table.to_pandas()
        self._by_rank = {rank: Intervals.of(own) for rank, own in self.frame.groupby("rank_id")}

    def __bool__(self) -> bool:
        return bool(self._by_rank)

    def number(self, rows: pd.DataFrame, moments: npt.ArrayLike) -> Integers:
        """The last window of each row's rank that had opened by its moment."""
        numbers, times = np.zeros(len(rows), np.int64), np.asarray(moments)
        for rank, members in rows.groupby("rank_id").indices.items() if self else ():
            if rank in self._by_rank:
                numbers[members] = np.searchsorted(self._by_rank[rank].starts[1:], times[members], "right")
        return numbers

    def since(self, moment_ns: int) -> pa.Table:
        """The windows, cut off before a moment."""
        starts, ends = bounds(self.frame)
        starts = np.maximum(starts, moment_ns)
        process = {name: self.table[name].combine_chunks() for name in ("rank_id", "pid")}
        return WINDOWS.table(len(starts), start_ns=starts, duration_ns=ends - starts, **process).filter(ends >= starts)

    def recorded_ns(self, rank: int) -> int | None:
        return self._by_rank[rank].total_ns if rank in self._by_rank else None


def observed(query: Query, keys: list[str]) -> Observed:
    """When each device's work is known: from the first task of each window to the end of its last. None if always."""
    if not (windows := Windows(query)):
        return None
    work, merge = partial(_task_spans_in, windows, keys), partial(_widest, keys)
    spans = query.map_time_slices([KERNELS, TRANSFERS], work, merge, LAUNCHERS_BY_ID)
    return {key: Intervals.union(own["first"].to_numpy(), own["last"].to_numpy()) for key, own in spans.groupby(keys)}


def _task_spans_in(windows: Windows, keys: list[str], time_slice: TimeSlice) -> pd.DataFrame:
    """Device work runs behind the host, so it belongs to the window that launched it."""
    tasks = read_tasks(time_slice.own, "device", "rank_id", "start_ns", "duration_ns", "op", "call")
    starts, ends = bounds(tasks)
    numbers = windows.number(tasks, launch_moments(time_slice, tasks))
    return _widest(keys, tasks.assign(window=numbers, first=starts, last=ends))


def _widest(keys: list[str], *parts: pd.DataFrame) -> pd.DataFrame:
    return pd.concat(parts).groupby([*keys, "window"], as_index=False).agg({"first": "min", "last": "max"})
