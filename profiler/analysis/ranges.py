"""The time in each named range, and the device work launched inside it."""

from __future__ import annotations

import operator
from functools import partial

import numpy as np
import pandas as pd

from optap.analysis.columns import read, read_tasks
from optap.analysis.grouping import Groups, distinct, largest_first, locate_rows, matches, pick_text
from optap.analysis.launches import with_launches
from optap.analysis.narrowing import PROCESS, THREAD, unnumbered
from optap.analysis.pieces import LAUNCHERS_BY_ID, Stretch, over_runs, over_stretches
from optap.analysis.totals import Totals
from optap.analysis.view import AUTOGRAD, Rows, View
from optap.records import KERNELS, RANGES, TRANSFERS, Integers


def range_summary(view: View) -> pd.DataFrame:
    annotated = over_runs(view, [RANGES], _threads_with_ranges, distinct)
    launching = over_stretches(view, [KERNELS, TRANSFERS], _launching_threads, distinct, LAUNCHERS_BY_ID)
    work = partial(_totals, annotated, launching)
    summary = over_stretches(view, [RANGES, KERNELS, TRANSFERS], work, operator.add, LAUNCHERS_BY_ID).frame()
    summary = summary[["name", "calls", "total_ns", "p50_ns", "p99_ns", "kernels", "device_ns"]]
    return largest_first(summary, summary["total_ns"])


def _threads_with_ranges(rows: Rows) -> pd.DataFrame:
    return distinct(read(rows, RANGES, *THREAD, "finished", only="finished")[THREAD])


def _launching_threads(stretch: Stretch) -> pd.DataFrame:
    return distinct(_read_launched(stretch)[THREAD])


def _totals(annotated: pd.DataFrame, launching: pd.DataFrame, stretch: Stretch) -> Totals:
    totals, ranges = Totals(["name"], ["kernels", "device_ns"]), _read_ranges(stretch.own)
    totals.add(ranges, ranges["duration_ns"])
    tasks = _read_launched(stretch, "duration_ns", "op_stack").sort_values("launch_start_ns")
    if tasks.empty:
        return totals
    ranges = _read_ranges(stretch.between(tasks["launch_start_ns"].min(), tasks["launch_start_ns"].max()))
    # The backward pass runs on threads of its own, for the thread that opened the range and now waits.
    for_others = matches(tasks["op_stack"], lambda stack: AUTOGRAD in stack) | (locate_rows(annotated, tasks) < 0)
    launched = _launched_inside(ranges, tasks[~for_others], THREAD)
    # A thread that launches nothing, such as a data loader's, did not ask for that work.
    asking = locate_rows(launching, ranges) >= 0
    launched[:, asking] += _launched_inside(ranges[asking], tasks[for_others], PROCESS)
    totals.add_sums(totals.codes(ranges), kernels=launched[0], device_ns=launched[1])
    return totals


def _read_ranges(rows: Rows) -> pd.DataFrame:
    ranges = read(rows, RANGES, "name", "start_ns", "duration_ns", "finished", *THREAD, only="finished")
    names = ranges["name"].cat
    return ranges.assign(name=pick_text(pd.Series([*map(unnumbered, names.categories)], dtype="category"), names.codes))


def _read_launched(stretch: Stretch, *columns: str) -> pd.DataFrame:
    tasks = with_launches(stretch, read_tasks(stretch.own, "op", "call", *PROCESS, *columns))
    return tasks[tasks["launched"]]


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
