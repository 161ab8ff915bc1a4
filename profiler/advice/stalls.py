"""The rule for long pauses that no other rule explains. It can only say where they were."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from optap.advice.findings import LEAST_REPEATS, Finding, kernel_label, label, sentences, took
from optap.advice.stretches import either, without
from optap.advice.timeline import LONG_GAP_NS, Timeline
from optap.frameworks.framework import Role
from optap.frameworks.ops import has_role, matcher, unnumbered
from optap.query.grouping import matches, pick
from optap.query.intervals import Intervals, bounds
from optap.util.arrays import Integers
from optap.util.text import plural

_LIKE_LENGTH = 10  # times as long, at most
_LONGER_THAN_SCHEDULING_NS = 250_000_000
_MOST_PAUSES = 20_000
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
    "python": "See what runs there with a Python profiler such as py-spy, or mark the suspects with optap.range. Move "
    "loading, logging and checkpoints to another thread or process, or do them less often.",
    "native": "See what the host runs there with a CPU profiler, and queue device work before it rather than after.",
    "unrecorded": "Record the host as well, as optap run does, to see what it was doing.",
}
_BUSY_WITH = {
    "buffers": "packs buffers to broadcast",
    "allocation": "allocates or frees memory",
    "call": "is in the runtime",
    "op": "is busy in ops",
}


def host_stall(timeline: Timeline) -> Iterator[Finding]:
    if not (timeline.on_device or (timeline.on_cpu and len(timeline.ops))):
        return
    idle = timeline.held_up_by_host()
    if timeline.on_cpu:
        idle = without(idle, either(timeline.in_ops, timeline.busy))
    # What is left of a pause beside a known cause is a pause of its own, if it is long enough.
    known = either(_long(timeline.ops, matcher(Role.BUFFER_PACKING)), _long(timeline.calls, _ALLOCATING.match))
    others = _pauses_in(without(idle, known))
    pauses = pd.concat([others, _pauses_in(without(idle, Intervals.of(others)))], ignore_index=True)
    pauses = pauses.nlargest(_MOST_PAUSES, "duration_ns")
    if pauses.empty:
        return
    pauses = _with_places(timeline, pauses)
    if not len(timeline.steps):
        pauses = _repeated(pauses)
    if timeline.on_cpu or timeline.is_projected:
        # A busy machine scatters pauses all over a program. The program's own come in most steps, or are long.
        at_place = pauses.groupby("place")["duration_ns"]
        is_habit = at_place.transform("size") * 2 >= len(timeline.steps)
        is_large = at_place.transform("sum") >= 0.05 * timeline.length_ns
        pauses = pauses[is_large & (is_habit | (pauses["duration_ns"] > _LONGER_THAN_SCHEDULING_NS))]
    # A remedy claims only the pauses that it would remove.
    for cause, own in pauses.groupby("cause"):
        yield _finding(timeline, str(cause), own)


def _pauses_in(idle: Intervals) -> pd.DataFrame:
    pauses = pd.DataFrame({"start_ns": idle.starts, "duration_ns": idle.ends - idle.starts})
    return pauses[pauses["duration_ns"] >= LONG_GAP_NS]


def _long(rows: pd.DataFrame, test: Callable[[str], object]) -> Intervals:
    return Intervals.of(rows[matches(rows["name"], test) & (rows["duration_ns"] * 2 >= LONG_GAP_NS)])


def _finding(timeline: Timeline, cause: str, pauses: pd.DataFrame) -> Finding:
    totals = pauses.groupby("place")["duration_ns"].sum().nlargest(_PLACES_SHOWN)
    totals = totals[totals >= totals.iloc[0] // 5]
    longest = pauses.drop_duplicates("place").set_index("place")["middle_ns"]
    places = [f"{took(ns)} {place}{_range_at(timeline, longest[place])}" for place, ns in totals.items()]
    worst = pauses[pauses["place"] == totals.index[0]]
    sees_host = len(timeline.ops) or len(timeline.calls)
    busy = f"while the host {_BUSY_WITH.get(cause, 'is busy')}"
    return Finding(
        "host_stall",
        f"Time passes outside any op, {totals.index[0]}"
        if timeline.on_cpu
        else f"The device sits idle {busy if sees_host else 'for long stretches'}",
        sentences(
            f"{plural(len(pauses), 'pause')} of 1 ms or more took {took(pauses['duration_ns'].sum())}: "
            f"{'; '.join(places)}.",
            not sees_host and "A busy host is the usual cause, but this session has no record of the host.",
        ),
        _REMEDIES[cause],
        Intervals.of(pauses),
        cause,
        source=timeline.source(worst["op"], worst["duration_ns"]),
        least_share=0.05 if timeline.on_device and sees_host and len(timeline.steps) else 0.1,
    )


def _repeated(pauses: pd.DataFrame) -> pd.DataFrame:
    """Those with others of like length at the same place. The pauses come longest first."""
    at_place = pauses.groupby("place")
    third_ns = at_place.nth(LEAST_REPEATS - 1).set_index("place")["duration_ns"]
    return pauses[pauses["duration_ns"] <= _LIKE_LENGTH * pauses["place"].map(third_ns)]


def _with_places(timeline: Timeline, pauses: pd.DataFrame) -> pd.DataFrame:
    """Adds `place`, in words, its `cause`, and the `op` that was running or came next."""
    starts, ends = bounds(pauses)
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

    return pauses.assign(
        cause=[cause(at) for at in range(len(pauses))],
        place=[place(at) for at in range(len(pauses))],
        op=pick(ops.index, np.where(in_op >= 0, in_op, next_op)),
        middle_ns=middles,
    )


def _next(rows: pd.DataFrame, moments: Integers) -> Integers:
    following = np.searchsorted(rows["start_ns"].to_numpy(), moments)
    return np.where(following < len(rows), following, -1)


def _covering(rows: pd.DataFrame, starts: Integers, ends: Integers) -> Integers:
    """The row that takes up most of each pause, or -1."""
    long_rows = np.flatnonzero(rows["duration_ns"] * 2 >= LONG_GAP_NS)
    begun, ended = (moments[long_rows] for moments in bounds(rows))
    last = np.searchsorted(begun, starts + (ends - starts) // 2, "right") - 1
    covered = np.minimum(pick(ended, last), ends) - np.maximum(pick(begun, last), starts)
    return np.where((last >= 0) & (covered > (ends - starts) // 2), pick(long_rows, last), -1)


def _range_at(timeline: Timeline, moment: int) -> str:
    starts, ends = bounds(timeline.ranges)
    names = [unnumbered(name) for name in timeline.ranges["name"][(starts <= moment) & (moment < ends)]]
    names = [name for name in names if not has_role(name, Role.STEP)]
    return f', within "{label(names[-1])}"' if names else ""
