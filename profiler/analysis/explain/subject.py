"""Chooses the process to explain, and the thread that drives it."""

from __future__ import annotations

import warnings

import pandas as pd

from optap.analysis.activity import ProcessActivity
from optap.analysis.ranks import rank_summary
from optap.analysis.scope import ExaminedProcess, Scope, find_processes
from optap.errors import OptapWarning
from optap.frameworks.framework import Role
from optap.frameworks.ops import matcher
from optap.query.columns import MISSING, read
from optap.query.filters import THREAD
from optap.query.grouping import matches
from optap.records import GARBAGE_COLLECTIONS, OFF_CPU, SAMPLES

_WAITS_FOR_OTHERS = ["lock", "child", "poll", "pipe"]
_MOSTLY_WAITING = 0.2  # a main thread with less than this share of its time to itself has handed its work on


def choose_process(scope: Scope) -> tuple[ExaminedProcess | None, bool]:
    """And whether it is a straggler. One is preferred, since whatever holds it up holds up the job."""
    processes = find_processes(scope)
    if len({process.rank for process in processes}) > 1:
        with warnings.catch_warnings(action="ignore", category=OptapWarning):  # the scope cuts through collectives
            ranks = rank_summary(scope.query)
        for rank in ranks[ranks["straggler"]].sort_values("caused_wait_ns", ascending=False)["rank_id"]:
            if found := [process for process in processes if process.rank == rank]:
                return found[0], True
    if processes or scope.asked.devices is not None:
        return next(iter(processes), None), False
    if thread := _working_thread(_read_samples(scope)):
        return ExaminedProcess(*thread[:2], None), False
    for frame in (OFF_CPU, GARBAGE_COLLECTIONS):
        for rank, pid in read(scope.query, frame, "rank_id", "pid").value_counts().index:
            return ExaminedProcess(rank, pid, None), False
    return None, False


def driving_thread(activity: ProcessActivity) -> int:
    """The one that takes the steps, by the best sign of that."""
    steps, ops, tasks = activity.steps, activity.top_ops, activity.tasks
    signs = (
        steps[steps["tid"] != MISSING],
        activity.ranges_of(Role.OPTIMIZER_STEP),
        ops[~matches(ops["name"], matcher(Role.BACKWARD_TASK, Role.COLLECTIVE))],
        tasks[tasks["launched"]],
        activity.calls,
    )
    for rows in signs:
        if len(rows):
            return int(rows.groupby("tid")["duration_ns"].sum().nlargest(1).index[0])
    if len(steps):
        return activity.pid
    samples = _read_samples(activity.scope)
    thread = _working_thread(samples[(samples["rank_id"] == activity.rank) & (samples["pid"] == activity.pid)])
    return thread[2] if thread else activity.pid


def _read_samples(scope: Scope) -> pd.DataFrame:
    return scope.overlapping(SAMPLES, None, scope.period, *THREAD, "state", "blocked_in")


def _working_thread(samples: pd.DataFrame) -> tuple[int, int, int] | None:
    """The first main thread, unless it only waits for a thread or process that is busy, as a launcher does."""
    if samples.empty:
        return None
    is_main = samples["tid"] == samples["pid"]
    # Any background thread sleeps, but a process that does is most likely the program.
    works = ~samples["blocked_in"].isin(_WAITS_FOR_OTHERS) & (is_main | (samples["state"] == "running"))
    threads = (
        samples.assign(own_ns=samples["duration_ns"] * works, is_other=~is_main)
        .groupby(THREAD, as_index=False)
        .agg({"is_other": "first", "start_ns": "min", "duration_ns": "sum", "own_ns": "sum"})
        .sort_values(["is_other", "rank_id", "start_ns", "pid"])
    )
    first, busiest = threads.iloc[0], threads.iloc[threads["own_ns"].argmax()]
    hands_on = first["own_ns"] < _MOSTLY_WAITING * first["duration_ns"] and busiest["own_ns"] * 2 > first["duration_ns"]
    rank, pid, tid = map(int, (busiest if hands_on else first)[THREAD])
    return rank, pid, tid
