"""The time in each named range, and the device work launched inside it."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from optap.analysis.launches import with_launches
from optap.frameworks.framework import Role
from optap.frameworks.ops import matcher, unnumbered
from optap.query.columns import read, read_tasks
from optap.query.filters import PROCESS, THREAD
from optap.query.grouping import Groups, distinct, largest_first, locate_rows
from optap.query.limits import limited
from optap.query.partitions import LAUNCHERS_BY_ID, TimeSlice
from optap.query.query import Query, Rewritten
from optap.query.rows import Scannable
from optap.query.totals import Totals
from optap.records import KERNELS, RANGES, TRANSFERS
from optap.util.arrays import Integers, map_texts


class _Found(NamedTuple):
    totals: Totals
    launching: pd.DataFrame  # the threads seen to launch a task
    passed_over: pd.DataFrame  # the threads whose ranges were taken to have launched none


def with_few_range_names(query: Query) -> Query:
    names = {RANGES: ["name"]}
    return limited(Rewritten(query, names, _without_serial_numbers), names, "range names")


def range_summary(query: Query) -> pd.DataFrame:
    query = Rewritten(
        with_few_range_names(query), {KERNELS: ["op_stack"], TRANSFERS: ["op_stack"]}, _only_whether_backward
    )
    annotated = query.map_partitions([RANGES], _threads_with_ranges, distinct)

    def search(launching: pd.DataFrame) -> _Found:
        work = partial(_found_in, annotated, launching)
        return query.map_time_slices([RANGES, KERNELS, TRANSFERS], work, _merged, LAUNCHERS_BY_ID)

    found = search(annotated[:0])
    if (locate_rows(found.launching, found.passed_over) >= 0).any():  # rare: it launches only in other time slices
        found = search(found.launching)
    summary = found.totals.frame()[["name", "calls", "total_ns", "p50_ns", "p99_ns", "kernels", "device_ns"]]
    return largest_first(summary, summary["total_ns"])


def _without_serial_numbers(ranges: pa.Table) -> dict[str, pa.Array]:
    return {"name": map_texts(ranges["name"], unnumbered)}


def _only_whether_backward(tasks: pa.Table) -> dict[str, pa.Array]:
    return {"op_stack": map_texts(tasks["op_stack"], lambda stack: "backward" if _is_backward(stack) else None)}


def _is_backward(op_stack: str) -> bool:
    return any(map(matcher(Role.BACKWARD_TASK), op_stack.split('"')))


def _threads_with_ranges(rows: Scannable) -> pd.DataFrame:
    return distinct(read(rows, RANGES, *THREAD, "finished", only="finished")[THREAD])


def _found_in(annotated: pd.DataFrame, launching: pd.DataFrame, time_slice: TimeSlice) -> _Found:
    totals, ranges = Totals(["name"], ["kernels", "device_ns"]), _read_ranges(time_slice.own)
    totals.add_durations(totals.codes(ranges), ranges["duration_ns"])
    tasks = with_launches(time_slice, read_tasks(time_slice.own, "op", "call", *PROCESS, "duration_ns", "op_stack"))
    tasks = tasks[tasks["launched"]].sort_values("launch_start_ns")
    if tasks.empty:
        return _Found(totals, launching, launching[:0])
    ranges = _read_ranges(time_slice.between(tasks["launch_start_ns"].min(), tasks["launch_start_ns"].max()))
    # The backward pass runs on threads of its own, for the thread that opened the range and now waits.
    threads = Groups(tasks, THREAD)
    has_no_ranges = (locate_rows(annotated, threads.keys) < 0)[threads.codes]
    for_others = tasks["op_stack"].notna().to_numpy() | has_no_ranges
    launched = _launched_inside(ranges, tasks[~for_others], THREAD)
    # A thread that launches nothing, such as a data loader's, did not ask for that work.
    launching = distinct(launching, threads.keys)
    asking = locate_rows(launching, ranges) >= 0
    launched[:, asking] += _launched_inside(ranges[asking], tasks[for_others], PROCESS)
    totals.add_sums(totals.codes(ranges), kernels=launched[0], device_ns=launched[1])
    beside_that_work = locate_rows(threads.keys[PROCESS], ranges) >= 0
    return _Found(totals, launching, distinct(ranges.loc[~asking & beside_that_work, THREAD]))


def _merged(first: _Found, second: _Found) -> _Found:
    launching = distinct(first.launching, second.launching)
    return _Found(first.totals + second.totals, launching, distinct(first.passed_over, second.passed_over))


def _read_ranges(rows: Scannable) -> pd.DataFrame:
    return read(rows, RANGES, "name", "start_ns", "duration_ns", "finished", *THREAD, only="finished")


def _launched_inside(ranges: pd.DataFrame, tasks: pd.DataFrame, scope: list[str]) -> Integers:
    """Each range's kernel count and device time. Ranges of one name that overlap count a task once."""
    starts, ends = Groups(ranges, ["name", *scope]).first_covered(ranges)
    ranges_by_scope = ranges.groupby(scope).indices
    launched = np.zeros((2, len(ranges)), np.int64)
    for key, own in tasks.groupby(scope):
        if (rows := ranges_by_scope.get(key)) is not None:
            first, last = (np.searchsorted(own["launch_start_ns"], edge[rows]) for edge in (starts, ends))
            for totals, column in zip(launched, ("is_kernel", "duration_ns"), strict=True):
                running = np.r_[0, np.cumsum(own[column].to_numpy(np.int64))]
                totals[rows] = running[last] - running[first]
    return launched
