"""A process's tasks on their streams: what each waited for, and which of them the host waited for."""

from __future__ import annotations

import re
from collections.abc import Callable
from itertools import compress

import numpy as np
import pandas as pd

from optap.analysis.activity import ProcessActivity
from optap.analysis.explain.pieces import NONE, covering
from optap.analysis.idle import read_syncs
from optap.analysis.path.lanes import Kind, Lane, Lanes
from optap.query.columns import MISSING, read
from optap.query.filters import LATEST
from optap.query.grouping import Groups, locate, matches, pick
from optap.query.intervals import Intervals, bounds
from optap.records import SYNCS
from optap.util.arrays import Flags, Integers

_QUEUE = ["device", "context", "stream"]
_SHORTEST_NS = 4  # a task has room for a node at each end, and for the wait of a collective
_PROMPTLY_NS = 20_000  # a task that begins later than this after it could have, waited for something more
_WAKES_NS = 100_000  # a thread goes on within this time of what it waited for
_BLOCKED_CALL_NS = 200_000
_FULL_QUEUE = 500
_MOST_LEVELS = 32
_WAITS_FOR_EVENT = re.compile("StreamWaitEvent")

OnHost = Callable[[Integers, Integers], Integers]  # from threads and moments to positions


class Streams:
    """`tasks` has the positions `begin` and `end`, and is in their order."""

    def __init__(self, lanes: Lanes, activity: ProcessActivity, on_host: OnHost, first_ns: int) -> None:
        self._lanes, self._activity, self._on_host = lanes, activity, on_host
        self.tasks = tasks = _on_lanes(lanes, activity, first_ns)
        self._begins, self._ends = tasks["begin"].to_numpy(), tasks["end"].to_numpy()
        self._starts_ns, self._ends_ns = bounds(tasks)
        self._launches_ns = np.where(tasks["launched"], tasks["launch_start_ns"], self._starts_ns)
        self._queues: dict[object, Integers] = {
            key: np.asarray(rows)[np.argsort(self._launches_ns[rows], kind="stable")]
            for key, rows in tasks.groupby(_QUEUE).indices.items()
        }
        is_first = np.diff(self._begins // lanes.stride, prepend=NONE) != 0
        self._free = np.where(is_first, np.minimum(tasks["entry"], self._begins - 1), np.roll(self._ends, 1))
        self.exits = self._ends[np.roll(is_first, -1)]
        lanes.wait(Kind.LAUNCH, self._free, self._begins)
        lanes.wrap(self.exits, self._free[is_first])
        lanes.marks.append(self._ends)

    def link_launches(self) -> None:
        """A task whose launch is unknown is taken to have been launched as it began, if others' launches are known."""
        tasks, launched = self.tasks, self.tasks["launched"].to_numpy()
        queued_ns = np.where(launched, tasks["launch_end_ns"], self._starts_ns)
        # Unless it followed the task before at once, as work that was queued before the recording does.
        known = launched | (self._activity.knows_launches & (self._begins - self._free > _PROMPTLY_NS))
        tids = tasks["tid"].to_numpy()
        self._lanes.link(Kind.LAUNCH, self._on_host(tids, queued_ns)[known], self._begins[known])
        origins = self._on_host(tids, self._launches_ns)
        self._lanes.hand_over(origins[launched], self._begins[launched], self._ends[launched] + 1)

    def link_waits(self, has_host: bool) -> None:
        calls = self._activity.calls
        records = read(
            self._activity.query,
            SYNCS,
            *("kind", "start_ns", "duration_ns", "pid", "call", "awaited_call", *_QUEUE),
            *(f"awaited_{name}" for name in _QUEUE),
        )
        records = records[(records["pid"] == self._activity.pid) & (records["awaited_device"] != MISSING)]
        asked = locate(calls["id"], records["awaited_call"])
        is_event = records["kind"].isin(["event", "stream_wait"]).to_numpy()
        records = records.assign(until_ns=np.where(is_event, pick(calls["start_ns"], asked), records["start_ns"]))
        # An event from before these steps has no task here. One whose recording was not seen is left to be guessed.
        records = records[~is_event | (records["awaited_call"] != MISSING)]
        of_streams = records["kind"] == "stream_wait"
        self._link_events(records[of_streams])
        self._guess_events(calls[matches(calls["name"], _WAITS_FOR_EVENT.search) & ~calls["id"].isin(records["call"])])
        if has_host:
            self._link_host(records[~of_streams])

    def _last_launched(self, rows: Integers, moments: Integers) -> Integers:
        """Of some tasks in the order of their launches, the last that was launched by each moment, or NONE."""
        return pick(rows, np.searchsorted(self._launches_ns[rows], moments, "right") - 1)

    def _awaited(self, records: pd.DataFrame) -> tuple[Integers, Integers]:
        """Pairs of a record and a task."""
        pairs = [np.empty((2, 0), np.int64)]
        for wanted, own in records.groupby([f"awaited_{name}" for name in _QUEUE]).indices.items():
            for rows in self._matching(wanted):
                pairs.append(np.stack([own, self._last_launched(rows, records["until_ns"].to_numpy()[own])]))
        found, tasks = np.concatenate(pairs, axis=1)
        return found[tasks >= 0], tasks[tasks >= 0]

    def _matching(self, wanted: object) -> list[Integers]:
        """The queues with that device, context and stream. What a record leaves out matches any."""
        known, asked = np.array([*self._queues]), np.asarray(wanted)
        fits = (known == asked) | (asked == MISSING) | ((known == MISSING) & [False, True, False])
        return list(compress(self._queues.values(), fits.all(axis=1)))

    def _link_events(self, records: pd.DataFrame) -> None:
        waiting = np.full(len(records), NONE)
        for wanted, own in records.groupby(_QUEUE).indices.items():
            for rows in self._matching(wanted):
                following = np.searchsorted(self._launches_ns[rows], records["start_ns"].to_numpy()[own])
                waiting[own] = np.append(rows, NONE)[following]
        found, awaited = self._awaited(records)
        self._link_tasks(awaited, waiting[found])

    def _guess_events(self, unrecorded: pd.DataFrame) -> None:
        """For waits between streams that have no record. Only what had in fact ended can have been waited for."""
        everything, stride = np.arange(len(self.tasks)), self._lanes.stride
        if len(self.exits) < 2:
            return
        queued = np.where(self.tasks["launched"], self.tasks["launch_end_ns"], 0)
        idle_ns = np.minimum(self._begins - self._free, self._starts_ns - queued)
        latest = self._last_ended(self._starts_ns + 1)
        after_ns = self._starts_ns - pick(self._ends_ns, latest)
        is_late = (idle_ns > _PROMPTLY_NS) & (after_ns < np.clip(idle_ns // 10, _WAKES_NS, idle_ns))
        if not self._activity.knows_launches:  # a stream's idle time then has to follow the others'
            is_late = idle_ns > _PROMPTLY_NS
        is_late &= pick(self._begins // stride, latest) != self._begins // stride
        self._link_tasks(latest[is_late], everything[is_late])
        # A collective's stream waits for what was computed before it, and the stream that computes for the result.
        by_launch = np.argsort(self._launches_ns, kind="stable")
        communicates = self.tasks["communication"].to_numpy()[by_launch]
        following = np.searchsorted(self._launches_ns[by_launch], unrecorded["start_ns"].to_numpy())
        waiting = np.unique(following[following < len(by_launch)])
        for side in (communicates, ~communicates):
            own = by_launch[waiting[side[waiting]]]
            self._link_tasks(self._last_launched(by_launch[~side], self._launches_ns[own]), own)

    def _last_ended(self, moments: Integers) -> Integers:
        order = np.argsort(self._ends_ns, kind="stable")
        return pick(order, np.searchsorted(self._ends_ns[order], moments, "right") - 1)

    def _link_tasks(self, awaited: Integers, waiting: Integers) -> None:
        known = (awaited >= 0) & (waiting >= 0) & (awaited != waiting)
        known &= pick(self._ends_ns, awaited) <= pick(self._starts_ns, waiting) + _PROMPTLY_NS
        self._lanes.link(Kind.EVENT, self._ends[awaited[known]], self._begins[waiting[known]])

    def _link_host(self, records: pd.DataFrame) -> None:
        activity, tasks = self._activity, self.tasks
        calls = activity.calls
        starts, ends = bounds(calls)

        def link(kind: Kind, waiting: Integers, awaited: Integers, slack_ns: int = _WAKES_NS) -> None:
            known = (waiting >= 0) & (awaited >= 0) & (pick(self._ends_ns, awaited) <= pick(ends, waiting) + slack_ns)
            waiting, tids = waiting[known], calls["tid"].to_numpy()[waiting[known]]
            self._wait_on_host(kind, tids, starts[waiting], ends[waiting], awaited[known])

        found, awaited = self._awaited(records)
        link(Kind.SYNC, locate(calls["id"], records["call"])[found], awaited)

        # A blocking copy waits for its own transfer.
        own_call = locate(calls["id"], tasks["call"])
        blocks = calls["id"].isin(read_syncs(activity.query, "id")["id"]).to_numpy()
        is_long = ends - starts >= _BLOCKED_CALL_NS
        may_block = blocks | is_long | matches(calls["name"], lambda name: name.startswith("clEnqueue"))
        is_copy = ~tasks["is_kernel"] & ((pick(may_block, own_call, 0) > 0) | (tasks["host_memory"] == "pageable"))
        copies = np.flatnonzero(is_copy & (self._ends_ns <= pick(ends, own_call)))
        link(Kind.SYNC, own_call[copies], copies)

        # With no record of what a call waited for, it is every stream that had in fact caught up.
        is_unknown = ~calls["id"].isin(records["call"]).to_numpy() & ~np.isin(np.arange(len(calls)), own_call[copies])
        waiting = np.flatnonzero(blocks & is_unknown)
        for rows in self._queues.values() if len(waiting) else ():
            awaited = self._last_launched(rows, starts[waiting] - 1)
            is_new = np.diff(np.where(pick(self._ends_ns, awaited) <= ends[waiting], awaited, NONE), prepend=NONE) != 0
            link(Kind.SYNC, waiting[is_new], awaited[is_new], _PROMPTLY_NS)

        # Any other call is held up by a full queue, or else by a wait for a task that ends just before it does.
        waiting = np.flatnonzero(~blocks & is_unknown & (ends - starts >= _PROMPTLY_NS))
        awaited = self._last_ended(ends[waiting])
        in_time = (pick(self._ends_ns, awaited) > starts[waiting]) & self._is_queue_full(calls.iloc[waiting])
        link(Kind.QUEUE, waiting[in_time], awaited[in_time])
        drains = self._drains(starts[waiting], ends[waiting], awaited) & is_long[waiting] & ~in_time
        link(Kind.SYNC, waiting[drains], awaited[drains])
        if not blocks.any():
            self._guess_syncs()

        # Where the device is behind, the first waits are for earlier steps' work, which its stream's pace stands for.
        is_earlier = calls["id"].isin(records["call"][records["until_ns"] == MISSING]).to_numpy()
        is_behind = (starts > self._launches_ns.min()) & (ends < self._starts_ns.min())
        may_wait = (blocks | calls["id"].isin(tasks["call"]).to_numpy()) & (ends - starts >= _PROMPTLY_NS)
        earlier = np.flatnonzero(may_wait & (is_earlier | is_behind) & (not activity.begins_with_run))
        self._wait_on_host(Kind.OUTSIDE, calls["tid"].to_numpy()[earlier], starts[earlier], ends[earlier])

    def _is_queue_full(self, calls: pd.DataFrame) -> Flags:
        starts, ends = bounds(calls)
        launches = self.tasks[self.tasks["launched"]].drop_duplicates("call", keep="last")  # a graph takes one place
        queued = np.searchsorted(np.sort(launches["launch_start_ns"]), starts)
        depth = queued - np.searchsorted(np.sort(bounds(launches)[1]), starts)
        # Tasks from before these steps are in the queue too, and are not known.
        is_behind = starts < self._starts_ns.min()
        overheads = self._activity.overheads
        stated = Intervals.of(overheads[overheads["cause"] == "launch"]).within(starts, ends) > 0
        full: Flags = stated | is_behind | (depth >= max(_FULL_QUEUE, 0.9 * depth.max(initial=0)))
        return full

    def _drains(self, starts: Integers, ends: Integers, awaited: Integers) -> Flags:
        """Whether each time on the host began with that task queued, and ended just after it, with the device idle."""
        done_ns = pick(self._ends_ns, awaited)
        waited_ns = done_ns - starts
        drains: Flags = (ends - done_ns < np.maximum(_WAKES_NS, waited_ns // 20)) & (waited_ns >= _BLOCKED_CALL_NS)
        return drains & (pick(self._launches_ns, awaited) < starts) & ~self._activity.busy.contains(ends)

    def _guess_syncs(self) -> None:
        """Some traces are stripped of their syncs, and keep only the op around each, or nothing at all."""
        activity = self._activity
        for tid in activity.launching_threads:
            own = (rows[rows["tid"] == tid] for rows in (activity.ops, activity.calls))
            marks = np.sort(np.concatenate([edge for rows in own for edge in bounds(rows)]))
            is_long = np.diff(marks) >= _BLOCKED_CALL_NS
            starts, ends = marks[:-1][is_long], marks[1:][is_long]
            awaited = self._last_ended(ends)
            waits = self._drains(starts, ends, awaited) & (covering(activity.calls, starts) == NONE)
            self._wait_on_host(Kind.SYNC, np.full(waits.sum(), tid), starts[waits], ends[waits], awaited[waits])

    def _wait_on_host(
        self, kind: Kind, tids: Integers, starts: Integers, ends: Integers, awaited: Integers | None = None
    ) -> None:
        """A thread that has no lane holds the step up only if the step's own thread did nothing meanwhile."""
        begun, ended, activity = self._on_host(tids, starts), self._on_host(tids, ends), self._activity
        lanes = [*self._lanes.numbers]
        owners = np.array([lane.tid for lane in lanes])[ended // self._lanes.stride]
        counts = owners == tids
        for owner in np.unique(owners[~counts]):
            at_work = [rows.loc[rows["tid"] == owner, "start_ns"].to_numpy() for rows in (activity.ops, activity.calls)]
            before, through = np.searchsorted(np.sort(np.r_[at_work[0], at_work[1], LATEST]), [starts, ends])
            counts |= (owners == owner) & (before == through)
        self._lanes.wait(kind, begun[counts], ended[counts])
        if awaited is not None:
            self._lanes.link(kind, self._ends[awaited[counts]], ended[counts])


def _on_lanes(lanes: Lanes, activity: ProcessActivity, first_ns: int) -> pd.DataFrame:
    tasks = activity.tasks.assign(level=_levels(activity.tasks), task=np.arange(len(activity.tasks)))
    places = Groups(tasks, [*_QUEUE, "level"])
    starts, ends = bounds(tasks)
    positions = np.zeros((3, len(tasks)), np.int64)
    for code, own in pd.Series(places.codes).groupby(places.codes).indices.items():
        device, context, stream, level = places.keys.iloc[np.asarray(code).item()].tolist()
        lane = Lane("stream", activity.rank, activity.pid, MISSING, device, stream, context, level)
        positions[:, own] = lanes.at(lane, [starts[own], ends[own], np.full(len(own), first_ns)])
    order = np.argsort(positions[0], kind="stable")
    begins, ends, entries = positions[:, order]
    # A GPU may begin a kernel while the last is ending. Each is counted from the end of the one before.
    begins = np.maximum(begins, np.maximum.accumulate(np.r_[0, ends[:-1]]))
    room = _SHORTEST_NS * np.arange(len(begins))
    begins = np.maximum.accumulate(begins - room) + room
    ends = np.clip(ends, begins + _SHORTEST_NS - 1, np.append(begins[1:], LATEST) - 1)
    return tasks.take(order).assign(begin=begins, end=ends, entry=entries).reset_index(drop=True)


def _levels(tasks: pd.DataFrame) -> Integers:
    """Gloo's threads, an unordered queue and a graph's branches run several tasks at once under one `stream`."""
    levels, (starts, ends) = np.zeros(len(tasks), np.int64), bounds(tasks)
    free_by = np.where((tasks["engine"] == "gpu") & (tasks["stream"] != MISSING), ends, starts + _PROMPTLY_NS)
    for own in tasks.groupby(_QUEUE).indices.values():
        if (np.maximum.accumulate(ends[own])[:-1] <= free_by[own][1:]).all():
            continue
        busy_until = [0] * _MOST_LEVELS
        for row, moment, end in zip(np.asarray(own), free_by[own].tolist(), ends[own].tolist(), strict=True):
            level = next((at for at, until in enumerate(busy_until) if until <= moment), _MOST_LEVELS - 1)
            levels[row], busy_until[level] = level, end
    return levels
