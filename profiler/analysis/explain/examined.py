"""Which time is explained, and the step that each part of it belongs to."""

from __future__ import annotations

import numpy as np
import pandas as pd

from optap.analysis.activity import LONG_GAP_NS, ProcessActivity
from optap.analysis.explain.pieces import cut, rows_of
from optap.analysis.step_times import timed_steps
from optap.query.columns import MISSING, read
from optap.query.excerpts import HOST_FRAMES
from optap.query.grouping import matches
from optap.query.intervals import NEVER, Intervals, bounds
from optap.records import KERNELS, SAMPLES, TRANSFERS
from optap.util.stacks import is_importing

_MOSTLY, _LITTLE = 0.8, 0.1


def examined_time(activity: ProcessActivity, tid: int) -> pd.DataFrame:
    """Pieces with `step`, which is MISSING if there are none."""
    steps = activity.steps[activity.steps["tid"].isin([tid, MISSING])]
    if steps.empty:
        return rows_of(_with_device_work(activity) if activity.on_device else _whole_run(activity, tid)).assign(
            step=MISSING
        )
    asked, whole = activity.scope.asked, activity.examined & Intervals.of(steps)
    if activity.on_device:
        # As in a comparison, a step lasts until its device work is done, and begins when that of the last one was.
        timed = timed_steps(activity.query)
        steps = timed[(timed["pid"] == activity.pid) & timed["tid"].isin([tid, MISSING])].sort_values("done_ns")
        steps = steps.assign(start_ns=steps["done_ns"] - steps["time_ns"], duration_ns=steps["time_ns"])
        is_partial = asked.ranges or asked.span or activity.examined.total_ns < Intervals.of(activity.steps).total_ns
        whole = _with_device_work(activity) if is_partial else Intervals.of(steps)
    pieces = cut(rows_of(whole), steps)
    ends = np.maximum.accumulate(bounds(steps)[1])[:-1]
    return pieces.assign(step=steps["step"].to_numpy()[np.searchsorted(ends, pieces["start_ns"].to_numpy(), "right")])


def _with_device_work(activity: ProcessActivity) -> Intervals:
    """The host's time and the work launched in it, less the time in which the device was busy with other work."""
    assert activity.device is not None
    whole, first = activity.examined, activity.tasks.iloc[0]
    if first["launched"] and first["start_ns"] - first["launch_end_ns"] >= LONG_GAP_NS:  # launched before any record
        whole -= Intervals.between(whole.starts[:1], activity.busy.starts[:1])
    for frame in () if activity.begins_with_run else (KERNELS, TRANSFERS):
        tasks = activity.scope.overlapping(frame, activity.rank, whole, "device")
        whole -= Intervals.of(tasks[tasks["device"] == activity.device["device"]])
    return whole | activity.busy


def _whole_run(activity: ProcessActivity, tid: int) -> Intervals:
    """Samples say what a thread did between its ops, so with them no wait needs to be left out."""
    period = activity.scope.period
    for frame in HOST_FRAMES[: 1 if len(activity.ops) else None]:
        rows = activity.scope.overlapping(frame, activity.rank, period, "pid", "tid")
        if len(own := rows[(rows["pid"] == activity.pid) & (rows["tid"] == tid)]):
            seen = Intervals.of(own) | activity.in_ops
            whole = Intervals.between(seen.starts[:1], seen.ends[-1:])
            return activity.asked_for((whole & period) - first_imports(activity, tid))
    return activity.examined


def first_imports(activity: ProcessActivity, tid: int) -> Intervals:
    """The warm-up of a program with no steps. Nothing if those imports are a small part of the run, or nearly all."""
    if len(activity.steps) or activity.on_device or not activity.begins_with_run:
        return NEVER
    rows = read(activity.query, SAMPLES, "start_ns", "duration_ns", "pid", "tid", "python_stack")
    rows = rows[(rows["pid"] == activity.pid) & (rows["tid"] == tid)].sort_values("start_ns")
    lengths, imports = rows["duration_ns"].to_numpy(), matches(rows["python_stack"], is_importing)
    passed = np.cumsum(lengths)
    last = np.flatnonzero(imports & (np.cumsum(lengths * imports) >= _MOSTLY * passed))[-1:]
    if not len(last) or not _LITTLE <= passed[last[0]] / passed[-1] <= 1 - _LITTLE:
        return NEVER
    starts, ends = bounds(rows)
    return Intervals.between(starts[:1], ends[last])
