"""The rule for long stalls in ops, in the runtime, or where there are no samples. It can only say where they were."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from optap.advice import host_causes
from optap.advice.findings import LEAST_REPEATS, Finding, kernel_label, label, sentences, took
from optap.advice.timeline import ProcessTimeline
from optap.analysis.activity import LONG_GAP_NS
from optap.frameworks.framework import Role
from optap.frameworks.ops import has_role, matcher, unnumbered
from optap.query.grouping import matches, pick
from optap.query.intervals import Intervals, bounds
from optap.util.arrays import Integers
from optap.util.text import plural

_SIMILAR_LENGTH = 10  # times as long, at most
_LONGER_THAN_SCHEDULING_NS = 250_000_000
_MOST_STALLS = 20_000
_PLACES_SHOWN = 3
_BROADCAST = re.compile(r"[bB]roadcast(?!_t)")
_ALLOCATING = re.compile(r"\w*(Malloc|MemAlloc|HostAlloc|Free)")
_REMEDIES = {
    "buffers": "That is DistributedDataParallel sending the model's buffers to every rank before each forward pass. "
    "Pass broadcast_buffers=False, unless the ranks must share them.",
    "allocation": "Allocate once and reuse the buffers. In PyTorch, keep shapes the same from step to step, and keep "
    "empty_cache() out of the loop.",
    "call": "The time is inside the device's runtime. Look for a first use that loads or compiles code, for another "
    "thread that holds the runtime's lock, and for the profiler's own cost.",
    "op": "Check whether those ops run on CPU tensors, or go through long lists of tensors. Move that work to the "
    "device, or out of the loop.",
    "python": "Record the program with optap run, whose stack samples name the line. Move "
    "loading, logging and checkpoints to another thread or process, or do them less often.",
    "native": "Queue device work before the host's own rather than after. optap run names the line, if it is Python.",
    "unrecorded": "Record the host as well, as optap run does, to see what it was doing.",
}
_BUSY_WITH = {
    "buffers": "packs buffers to broadcast",
    "allocation": "allocates or frees memory",
    "call": "is in the runtime",
    "op": "is busy in ops",
}


def host_stall(timeline: ProcessTimeline) -> Iterator[Finding]:
    if not (timeline.on_device or (timeline.on_cpu and len(timeline.ops) and not timeline.explanation.is_sampled)):
        return
    idle = timeline.waiting_for_host() - timeline.explanation.during(*host_causes.CAUSES, "preempted")
    if timeline.on_cpu:
        idle -= timeline.in_ops | timeline.busy
    # What is left of a stall beside a known cause is a stall of its own, if it is long enough.
    known = _long(timeline.ops, matcher(Role.BUFFER_PACKING)) | _long(timeline.calls, _ALLOCATING.match)
    others = _stalls_in(idle - known)
    stalls = pd.concat([others, _stalls_in(idle - Intervals.of(others))], ignore_index=True)
    stalls = stalls.nlargest(_MOST_STALLS, "duration_ns")
    if stalls.empty:
        return
    stalls = _with_places(timeline, stalls)
    if not len(timeline.steps):
        stalls = _repeated(stalls)
    if timeline.on_cpu or timeline.is_projected:
        # A busy machine scatters stalls all over a program. The program's own come in most steps, or are long.
        at_place = stalls.groupby("place")["duration_ns"]
        is_regular = at_place.transform("size") * 2 >= len(timeline.steps)
        is_large = at_place.transform("sum") >= 0.05 * timeline.length_ns
        stalls = stalls[is_large & (is_regular | (stalls["duration_ns"] > _LONGER_THAN_SCHEDULING_NS))]
    # A remedy claims only the stalls that it would remove.
    for cause, own in stalls.groupby("cause"):
        yield _finding(timeline, str(cause), own)


def _stalls_in(idle: Intervals) -> pd.DataFrame:
    stalls = pd.DataFrame({"start_ns": idle.starts, "duration_ns": idle.ends - idle.starts})
    return stalls[stalls["duration_ns"] >= LONG_GAP_NS]


def _long(rows: pd.DataFrame, test: Callable[[str], object]) -> Intervals:
    return Intervals.of(rows[matches(rows["name"], test) & (rows["duration_ns"] * 2 >= LONG_GAP_NS)])


def _finding(timeline: ProcessTimeline, cause: str, stalls: pd.DataFrame) -> Finding:
    totals = stalls.groupby("place")["duration_ns"].sum().nlargest(_PLACES_SHOWN)
    totals = totals[totals >= totals.iloc[0] // 5]
    longest = stalls.drop_duplicates("place").set_index("place")["middle_ns"]
    places = [f"{took(ns)} {place}{_range_at(timeline, longest[place])}" for place, ns in totals.items()]
    worst = stalls[stalls["place"] == totals.index[0]]
    sees_host = len(timeline.ops) or len(timeline.calls)
    busy = f"while the host {_BUSY_WITH.get(cause, 'is busy')}"
    return Finding(
        "host_stall",
        f"Time is spent outside any op, {totals.index[0]}"
        if timeline.on_cpu
        else f"The device sits idle {busy if sees_host else 'for long periods'}",
        sentences(
            f"{plural(len(stalls), 'stall')} of 1 ms or more took {took(stalls['duration_ns'].sum())}: "
            f"{'; '.join(places)}.",
            not sees_host and "A busy host is the usual cause, but this session has no record of the host.",
        ),
        _REMEDIES[cause],
        Intervals.of(stalls),
        cause,
        source=timeline.source(worst["op"], worst["duration_ns"]),
        least_share=0.05 if timeline.on_device and sees_host and len(timeline.steps) else 0.1,
        causes=("host", "launch", "other"),
    )


def _repeated(stalls: pd.DataFrame) -> pd.DataFrame:
    """Those with others of similar length at the same place. The stalls come longest first."""
    at_place = stalls.groupby("place")
    third_ns = at_place.nth(LEAST_REPEATS - 1).set_index("place")["duration_ns"]
    return stalls[stalls["duration_ns"] <= _SIMILAR_LENGTH * stalls["place"].map(third_ns)]


def _with_places(timeline: ProcessTimeline, stalls: pd.DataFrame) -> pd.DataFrame:
    """Adds `place`, in words, its `cause`, and the `op` that was running or came next."""
    starts, ends = bounds(stalls)
    middles = starts + (ends - starts) // 2
    ops, calls, tasks = timeline.top_ops, timeline.calls, timeline.tasks
    in_call, in_op = _covering(calls, starts, ends), _covering(ops, starts, ends)
    among_ops = timeline.in_ops.within(starts, ends) * 2 > ends - starts
    next_op, next_task = _next(ops, middles), _next(tasks, middles)
    call_names, op_names, task_names = (rows["name"].array for rows in (calls, ops, tasks))

    def place(at: int) -> str:
        if in_call[at] >= 0:
            return f"in {label(call_names[in_call[at]])}"
        if in_op[at] >= 0:
            return f"in {label(op_names[in_op[at]])}"
        if among_ops[at]:
            return "in ops that launch nothing"
        if next_op[at] >= 0:
            return f"{'outside ops, ' if timeline.on_device else ''}before {label(op_names[next_op[at]])}"
        return f"before {kernel_label(task_names[next_task[at]])}" if next_task[at] >= 0 else "after the last op"

    # Other libraries flatten tensors too.
    broadcasts = any(
        matches(rows["name"], lambda name: _BROADCAST.search(name) or has_role(name, Role.DATA_PARALLEL)).any()
        for rows in (timeline.ops, timeline.ranges, tasks)
    )

    def cause(at: int) -> str:
        if in_call[at] >= 0:
            return "allocation" if _ALLOCATING.match(call_names[in_call[at]]) else "call"
        if in_op[at] >= 0 and broadcasts and has_role(op_names[in_op[at]], Role.BUFFER_PACKING):
            return "buffers"
        if in_op[at] >= 0 or among_ops[at]:
            return "op"
        return "python" if len(ops) else "native" if len(calls) else "unrecorded"

    return stalls.assign(
        cause=[cause(at) for at in range(len(stalls))],
        place=[place(at) for at in range(len(stalls))],
        op=pick(ops.index, np.where(in_op >= 0, in_op, next_op)),
        middle_ns=middles,
    )


def _next(rows: pd.DataFrame, moments: Integers) -> Integers:
    following = np.searchsorted(rows["start_ns"].to_numpy(), moments)
    return np.where(following < len(rows), following, -1)


def _covering(rows: pd.DataFrame, starts: Integers, ends: Integers) -> Integers:
    """The row that takes up most of each stall, or -1."""
    long_rows = np.flatnonzero(rows["duration_ns"] * 2 >= LONG_GAP_NS)
    begun, ended = (moments[long_rows] for moments in bounds(rows))
    last = np.searchsorted(begun, starts + (ends - starts) // 2, "right") - 1
    covered = np.minimum(pick(ended, last), ends) - np.maximum(pick(begun, last), starts)
    return np.where((last >= 0) & (covered > (ends - starts) // 2), pick(long_rows, last), -1)


def _range_at(timeline: ProcessTimeline, moment: int) -> str:
    starts, ends = bounds(timeline.ranges)
    names = [unnumbered(name) for name in timeline.ranges["name"][(starts <= moment) & (moment < ends)]]
    names = [name for name in names if not has_role(name, Role.STEP)]
    return f', within "{label(names[-1])}"' if names else ""
