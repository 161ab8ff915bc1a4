"""Divides a device's time: while it is busy by what it runs, and while it is idle by why the next task was late."""

from __future__ import annotations

import re

import numpy as np
import pandas as pd
import pyarrow as pa

from optap.analysis.activity import LONG_GAP_NS, ProcessActivity
from optap.analysis.explain.pieces import NONE, Cause, Details, covering, cut, has_cause, label, merged, rows_of
from optap.frameworks.framework import Role
from optap.frameworks.kernel_names import short_name
from optap.frameworks.ops import matcher
from optap.query.columns import read, to_frame
from optap.query.derived import WithDerivedColumns
from optap.query.filters import LATEST
from optap.query.grouping import first_known, locate, matches, pick
from optap.query.intervals import Intervals, bounds
from optap.query.phases import PHASES
from optap.records import KERNELS, TRANSFERS

MISSING_COLLECTIVE = "a collective that was not recorded"
QUEUED = "queued behind work that was not recorded"
NO_HOST = "idle, with no record of the host"

COMPILERS = re.compile(r"aclopCompile|cl(Build|Compile)Program|(nvrtc|hiprtc)CompileProgram")

_LAUNCHING = "the host's work between launches"
_BETWEEN_KERNELS_NS = 50_000  # with no record of the host, a longer gap could be anything
_OTHER = PHASES.index("other")


def labelled_tasks(activity: ProcessActivity, details: Details) -> pd.DataFrame:
    tasks, derived = activity.tasks, WithDerivedColumns(activity.query)
    tables = [table for frame in (KERNELS, TRANSFERS) for table in derived.scan(frame, ["phase"])]
    phases = locate(PHASES, to_frame(pa.concat_tables(tables))["phase"].astype(str))
    names = first_known(tasks["op_type"], tasks["name"])
    return tasks.assign(
        phase=phases[tasks["row"]],
        cause=np.select(
            [~tasks["is_kernel"], tasks["communication"]], [Cause.COPY, Cause.COMMUNICATION], Cause.COMPUTE
        ),
        detail=pick([details.code(short_name(name)) for name in names.cat.categories], names.cat.codes),
    )


def device_pieces(host: pd.DataFrame, activity: ProcessActivity, details: Details, sees_host: bool) -> pd.DataFrame:
    """From the host's pieces, which stand only where the device had nothing to run. Adds `busy`."""
    tasks = labelled_tasks(activity, details)
    gaps = _gaps(tasks, Intervals.of(host))
    queued = gaps.assign(start_ns=gaps["queued_ns"], duration_ns=bounds(gaps)[1] - gaps["queued_ns"])
    pieces = cut(as_delays(host, activity, details), tasks, queued)
    at = pieces["start_ns"].to_numpy()
    gap = covering(gaps, at)
    is_queued = covering(queued, at) >= 0
    pieces = _with_syncs(pieces.assign(late=(gap >= 0) & ~is_queued, gap=gap), host, activity, details)
    at, gap, is_late = (pieces[name].to_numpy() for name in ("start_ns", "gap", "late"))

    waiting, unknown = pick(gaps["task"], gap), {"op": NONE, "sample": NONE, "pid": activity.pid}
    is_queued, phases = (gap >= 0) & ~is_late, pick(tasks["phase"], waiting, _OTHER)
    is_short = pick(queued["duration_ns"], gap) < LONG_GAP_NS
    between = details.code("gaps between kernels")
    label(pieces, is_queued, cause=Cause.OTHER, detail=details.code(QUEUED), phase=phases, **unknown)
    label(pieces, is_queued & is_short, cause=Cause.LAUNCH, detail=between)
    if (is_queued & ~is_short).any():
        collective = is_queued & ~is_short & _missing_collectives(activity).contains(at + pieces["duration_ns"] // 2)
        label(pieces, collective, cause=Cause.COMMUNICATION, detail=details.code(MISSING_COLLECTIVE))
    if not sees_host:
        label(pieces, is_late, cause=Cause.OTHER, detail=details.code(NO_HOST))
        is_short = pick(gaps["duration_ns"], gap) < _BETWEEN_KERNELS_NS
        label(pieces, is_late & is_short, cause=Cause.LAUNCH, detail=between)

    for cause in (Cause.COPY, Cause.COMMUNICATION, Cause.COMPUTE):  # each hides those before it
        own = tasks[tasks["cause"] == cause]
        found = covering(own, at)
        of_task = {name: pick(own[name], found) for name in ("detail", "phase", "op")}
        label(pieces, found >= 0, cause=cause, sample=NONE, pid=activity.pid, **of_task)
    return pieces.assign(busy=gap < 0).drop(columns=["late", "gap"])


def _gaps(tasks: pd.DataFrame, whole: Intervals) -> pd.DataFrame:
    """When the device was idle, with the next `task` and the moment from which that was queued."""
    idle = whole - Intervals.of(tasks)
    following = np.searchsorted(tasks["start_ns"].to_numpy(), idle.ends)
    following = np.where(following < len(tasks), following, NONE)
    launches = pick(np.where(tasks["launched"], tasks["launch_end_ns"], LATEST), following, LATEST)
    return rows_of(idle).assign(task=following, queued_ns=np.clip(launches, idle.starts, idle.ends))


def as_delays(host: pd.DataFrame, activity: ProcessActivity, details: Details) -> pd.DataFrame:
    """Short ops, calls and the Python between them are all the work of launching. Anything long keeps its name."""
    calls, ops = activity.calls, activity.ops
    calls = calls[calls["tid"].isin(activity.launching_threads)]
    marks = merged(*bounds(calls), *bounds(ops), [0, LATEST])
    is_long = np.diff(marks) >= LONG_GAP_NS
    uneventful = pd.DataFrame({"start_ns": marks[:-1], "duration_ns": np.diff(marks)})[is_long]
    pieces = cut(host, calls, uneventful)
    call, is_long = covering(calls, pieces["start_ns"]), covering(uneventful, pieces["start_ns"]) >= 0
    is_own = (pieces["pid"] == activity.pid).to_numpy() & (covering(activity.fetches, pieces["start_ns"]) < 0)
    works = has_cause(pieces, Cause.COMPUTE, Cause.PYTHON, Cause.HOST) | (
        (call >= 0) & has_cause(pieces, Cause.BLOCKED)
    )
    label(pieces, has_cause(pieces, Cause.COMPUTE), cause=Cause.HOST)  # `compute` is the device's
    names = details.codes(calls["name"])
    label(pieces, works & (call >= 0), cause=Cause.HOST, detail=pick(names, call))
    launches = pick(calls["id"].isin(activity.tasks.loc[activity.tasks["is_kernel"], "call"]), call, 0) > 0
    label(pieces, works & is_own & ~is_long, cause=Cause.LAUNCH, detail=details.code(_LAUNCHING))
    label(pieces, works & launches & is_long, cause=Cause.LAUNCH)
    compiles = matches(calls["name"], COMPILERS.match) & (calls["duration_ns"] >= LONG_GAP_NS)
    label(pieces, works & (pick(compiles, call, 0) > 0), cause=Cause.COMPILE, detail=pick(names, call))
    return pieces


def _with_syncs(pieces: pd.DataFrame, host: pd.DataFrame, activity: ProcessActivity, details: Details) -> pd.DataFrame:
    """A host that had not waited would be ahead by the length of the wait, and its launches would not be late."""
    if (syncs := activity.syncs).empty:
        return pieces
    starts, ends = bounds(syncs)
    late = Intervals.of(pieces[pieces["late"]])  # whatever makes the host late uses up that lead
    until = np.maximum(ends, late.advance(ends, activity.busy.within(starts, ends)))
    emptied = syncs.assign(duration_ns=np.maximum(np.minimum(until, np.r_[starts[1:], until[-1]]), ends) - starts)
    pieces = cut(pieces, emptied)
    found, inside = covering(emptied, pieces["start_ns"]), covering(syncs, pieces["start_ns"]) >= 0
    ops = activity.called_op(activity.tree.locate(syncs["op"]))
    names = first_known(activity.op_names(ops), syncs["name"].reset_index(drop=True))
    samples = pick(host["sample"], covering(host, (starts + ends) // 2))
    of_sync = {"detail": details.codes(names), "op": ops, "sample": samples}
    chosen = (found >= 0) & (has_cause(pieces, Cause.LAUNCH) | (inside & has_cause(pieces, Cause.HOST)))
    label(pieces, chosen, cause=Cause.SYNC, **{name: pick(values, found) for name, values in of_sync.items()})
    return pieces


def _missing_collectives(activity: ProcessActivity) -> Intervals:
    """When a collective that has no kernel in the session can have been running. Collectives run in order.

    That is from its call until the start of the next that was recorded, and while another rank was in one.
    """
    tasks = activity.tasks
    recorded = tasks[tasks["communication"] & tasks["launched"]].sort_values("launch_start_ns")
    calls = activity.ops[matches(activity.ops["name"], matcher(Role.COLLECTIVE_CALL))]
    launches = np.append(recorded["launch_start_ns"].to_numpy(), LATEST)
    starts, ends = bounds(calls)
    following = np.searchsorted(launches, starts)
    is_missing = (launches[following] > ends) & (following < len(recorded))
    own = Intervals.between(starts[is_missing], recorded["start_ns"].to_numpy()[following[is_missing]])
    others = read(
        activity.scope.query, KERNELS, "start_ns", "duration_ns", "rank_id", "communication", only="communication"
    )
    return own | Intervals.of(others[others["rank_id"] != activity.rank])
