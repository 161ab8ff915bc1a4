"""When and on which thread the host asked for each device task, and how long the task then waited."""

from __future__ import annotations

import operator

import numpy as np
import pandas as pd

from optap.frameworks.kernel_names import with_short_names
from optap.query.columns import MISSING, read, warn
from optap.query.grouping import largest_first, locate, pick
from optap.query.intervals import bounds
from optap.query.limits import limited
from optap.query.partitions import TimeSlice
from optap.query.query import Query
from optap.query.rows import Scannable
from optap.query.totals import Totals
from optap.records import KERNELS, OPS, RUNTIME_CALLS, Frame
from optap.util.arrays import Flags, Integers
from optap.util.text import plural


def with_launches(source: Query | TimeSlice, tasks: pd.DataFrame) -> pd.DataFrame:
    """Adds `launched`, `tid`, `launch_start_ns` and `launch_end_ns`: of the runtime call, or else the op, or MISSING.

    A time slice needs the links LAUNCHERS_BY_ID.
    """
    launches = np.full((3, len(tasks)), MISSING)
    launched = np.zeros(len(tasks), np.bool_)
    for column, frame in (("call", RUNTIME_CALLS), ("op", OPS)):
        asked = np.flatnonzero(~launched & (tasks[column] != MISSING).to_numpy())
        if len(asked):
            codes, ids = pd.factorize(tasks[column].to_numpy()[asked])
            found, values = _look_up(source.near(ids) if isinstance(source, TimeSlice) else source, frame, ids)
            launched[asked], launches[:, asked] = found[codes], values[:, codes]
    return tasks.assign(launched=launched, tid=launches[0], launch_start_ns=launches[1], launch_end_ns=launches[2])


def launch_moments(source: Query | TimeSlice, tasks: pd.DataFrame) -> Integers:
    """With no known launch, a task's own start."""
    launches = with_launches(source, tasks)
    return np.where(launches["launched"], launches["launch_start_ns"], tasks["start_ns"])


def _look_up(rows: Scannable, frame: Frame, ids: Integers) -> tuple[Flags, Integers]:
    """Whether each id is stored, and its thread, start and end."""
    wanted, found, values = pd.Index(ids), np.zeros(len(ids), np.bool_), np.full((3, len(ids)), MISSING)
    for table in rows.scan(frame, ["id", "tid", "start_ns", "duration_ns"]):
        places = wanted.get_indexer(table["id"].to_numpy())
        hits = np.flatnonzero(places >= 0)
        found[places[hits]] = True
        values[:, places[hits]] = [column[hits] for column in (table["tid"].to_numpy(), *bounds(table))]
    return found, values


def launch_summary(query: Query) -> pd.DataFrame:
    query = limited(query, {KERNELS: ["name"]}, "kernel names")
    totals = query.map_time_slices([RUNTIME_CALLS], _launch_totals, operator.add, {KERNELS: "call"}).frame()
    if early := int(totals["early"].sum()):
        warn(f"{plural(early, 'kernel')} began before the launch, so the clocks disagree; those delays count as 0")
    delays = {f"delay_{name}": totals[name] for name in ("min_ns", "p50_ns", "p99_ns", "max_ns")}
    summary = totals[["name", "calls", "launch_ns", "device_ns"]].assign(**delays)
    return with_short_names(largest_first(summary, summary["launch_ns"]))


def _launch_totals(time_slice: TimeSlice) -> Totals:
    calls = read(time_slice.own, RUNTIME_CALLS, "id", "start_ns", "duration_ns")
    kernels = read(time_slice.having("call", calls["id"]), KERNELS, "name", "call", "start_ns", "duration_ns")
    found = locate(calls["id"], kernels["call"])
    delays = kernels["start_ns"].to_numpy() - pick(calls["start_ns"], found)
    # One graph launch starts many kernels, which share its cost.
    launch_ns = pick(calls["duration_ns"], found) // np.bincount(found)[found]
    totals = Totals(["name"], ["launch_ns", "device_ns", "early"])
    codes = totals.codes(kernels)
    totals.add_durations(codes, np.maximum(delays, 0))
    totals.add_sums(codes, launch_ns=launch_ns, device_ns=kernels["duration_ns"], early=delays < 0)
    return totals
