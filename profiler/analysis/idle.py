"""Each device's idle time over a session of any length. A gap is divided by the launch of the task that ended it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from optap.analysis.launches import with_launches
from optap.analysis.windows import Observed, observed
from optap.query.columns import integer_frame, read, read_tasks
from optap.query.filters import THREAD
from optap.query.intervals import Intervals, bounds
from optap.query.partitions import LAUNCHERS_BY_ID, TimeSlice
from optap.query.query import Query
from optap.query.rows import Filtered, Scannable, named
from optap.records import KERNELS, RUNTIME_CALLS, TRANSFERS

_SUMS = ["idle_ns", "host_ns", "sync_ns", "other_ns", "after_sync_ns", "gaps"]
_MERGED_BY = {**dict.fromkeys(_SUMS, "sum"), "longest_gap_ns": "max"}

BLOCKING = re.compile(r"Synchronize|^clFinish|^clWaitForEvents|Memcpy(?!.*Async)|^(cuda|hip|cuMem)Free(_v\d+)?$")


class _Explained(NamedTuple):
    sums: pd.DataFrame  # of the gaps that lie within one time slice
    envelopes: pd.DataFrame  # each device's first task in each time slice, extended to the end of its last


def read_syncs(rows: Scannable, *columns: str) -> pd.DataFrame:
    """The runtime calls that block their thread until the device has caught up."""
    return read(Filtered(rows, ["name"], lambda calls: named(calls, BLOCKING.search)), RUNTIME_CALLS, "name", *columns)


def idle_by_launch(query: Query) -> pd.DataFrame:
    """With each device's `first_ns` and `last_ns` of work."""
    known = observed(query, ["device"])
    within = query.map_time_slices([KERNELS, TRANSFERS], partial(_in_slice, known), _merged, LAUNCHERS_BY_ID)
    # The gaps that cross from one time slice into another are those between the envelopes.
    sums = _added(within.sums, _explain(_in_order(within.envelopes), query, known))
    starts, ends = bounds(within.envelopes)
    edges = within.envelopes[["device"]].assign(first_ns=starts, last_ns=ends)
    return sums.join(edges.groupby("device").agg({"first_ns": "min", "last_ns": "max"}), on="device")


def _in_slice(known: Observed, time_slice: TimeSlice) -> _Explained:
    tasks = read_tasks(time_slice, "device", "start_ns", "duration_ns", "op", "call", "rank_id", "pid")
    tasks = _in_order(with_launches(time_slice, tasks))
    last_ns = (tasks["start_ns"] + tasks["duration_ns"]).groupby(tasks["device"]).transform("max")
    envelopes = tasks.assign(duration_ns=last_ns - tasks["start_ns"]).drop_duplicates("device")
    return _Explained(_explain(tasks, time_slice, known), envelopes)


def _in_order(tasks: pd.DataFrame) -> pd.DataFrame:
    return tasks.take(np.lexsort((tasks["launch_end_ns"], tasks["start_ns"]))).reset_index(drop=True)


def _merged(first: _Explained, second: _Explained) -> _Explained:
    return _Explained(_added(first.sums, second.sums), pd.concat([first.envelopes, second.envelopes]))


def _added(*sums: pd.DataFrame) -> pd.DataFrame:
    return pd.concat(sums).groupby("device", as_index=False).agg(_MERGED_BY)


def _explain(tasks: pd.DataFrame, calls: Scannable, known: Observed) -> pd.DataFrame:
    by_device = dict(iter(tasks.groupby(["device"])))
    gaps = {key: _gaps(own, known[key] if known else None) for key, own in by_device.items()}
    syncs = _syncs_during(calls, list(gaps.values()))
    rows = ((*key, *_causes(own, gaps[key], syncs)) for key, own in by_device.items())
    return integer_frame(rows, ["device", *_MERGED_BY])


def _gaps(tasks: pd.DataFrame, known: Intervals | None) -> Intervals:
    gaps = Intervals.of(tasks).gaps()
    kept = slice(None) if known is None else known.within(gaps.starts, gaps.ends) > 0
    return Intervals(gaps.starts[kept], gaps.ends[kept])


def _syncs_during(calls: Scannable, gaps: list[Intervals]) -> dict[object, Intervals]:
    """By thread."""
    if not any(len(own.starts) for own in gaps):
        return {}
    idle = Intervals.union(np.concatenate([own.starts for own in gaps]), np.concatenate([own.ends for own in gaps]))
    times = ["start_ns", "duration_ns"]
    syncs = read_syncs(Filtered(calls, times, lambda table: idle.within(*bounds(table)) > 0), *times, *THREAD)
    return {thread: Intervals.of(own) for thread, own in syncs.groupby(THREAD)}


def _causes(tasks: pd.DataFrame, gaps: Intervals, syncs: Mapping[object, Intervals]) -> tuple[int, ...]:
    next_tasks = tasks.take(np.searchsorted(tasks["start_ns"].to_numpy(), gaps.ends))
    # From here on the task was queued, so the host is not to blame. With no known launch, that is the whole gap.
    queued = np.where(next_tasks["launched"], np.clip(next_tasks["launch_end_ns"], gaps.starts, gaps.ends), gaps.starts)
    in_sync = np.zeros(len(queued), np.int64)
    for thread, rows in next_tasks.groupby(THREAD).indices.items():
        if thread in syncs:
            in_sync[rows] = syncs[thread].within(gaps.starts[rows], queued[rows])
    on_host = queued - gaps.starts - in_sync
    lengths = gaps.ends - gaps.starts
    parts = (lengths, on_host, in_sync, gaps.ends - queued, on_host[in_sync > 0])
    return *(int(part.sum()) for part in parts), len(lengths), int(lengths.max(initial=0))
