"""Puts the graph of a job's examined steps together, from each process's lanes and the collectives between them."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import pandas as pd

from optap.analysis.activity import ProcessActivity
from optap.analysis.explain.examined import examined_time
from optap.analysis.explain.explanation import Explanation, explain_process
from optap.analysis.explain.subject import driving_thread
from optap.analysis.path.graph import UNCHANGED, Graph, Replay, Scaling
from optap.analysis.path.lanes import Kind, Lane, Lanes
from optap.analysis.path.loaders import link_loader
from optap.analysis.path.streams import Streams
from optap.analysis.path.threads import helpers_among, link_backward, link_collectives, link_helpers
from optap.analysis.ranks import collective_calls
from optap.analysis.scope import MOST_EXAMINED, ExaminedProcess, Scope, find_processes
from optap.errors import OptapWarning
from optap.query.columns import MISSING
from optap.query.filters import PROCESS, Filter
from optap.query.grouping import locate_rows, pick
from optap.query.intervals import NEVER, Intervals, bounds
from optap.query.steps import read_steps
from optap.records import SAMPLES
from optap.util.arrays import Integers

MOST_RANKS = 8

_APART_NS = 10  # room for the nodes between two moments


class Member:
    """One process. `steps` has the time that `explain` divides, by `step`."""

    def __init__(self, activity: ProcessActivity, explanation: Explanation | None = None) -> None:
        self.activity, self._explanation = activity, explanation
        self.driver = Lane("driver", activity.rank, activity.pid, driving_thread(activity))
        self.steps = examined_time(activity, self.driver.tid)
        self.worked: dict[Lane, Intervals] = {}  # by thread
        self.tasks = activity.tasks[:0].assign(begin=0, end=0, task=0)

    @property
    def explanation(self) -> Explanation:
        self._explanation = self._explanation or explain_process(self.activity)
        return self._explanation

    def with_all_devices(self) -> Member:
        """The steps and the explanation are of one device, but the host may wait for any that it uses."""
        activity, scope = self.activity, self.activity.scope
        if activity.device is None:
            return self
        own = ExaminedProcess(activity.rank, activity.pid, activity.device)
        scope = scope if scope.asked.devices is None else _without_filter(scope, "devices")
        devices = {it.device["device"] for it in _processes(scope, own.rank, own.pid) if it.device is not None}
        if others := devices - {activity.device["device"]}:
            self._explanation, self.activity = self.explanation, ProcessActivity(scope, own, [*others])
        return self

    @cached_property
    def on_host(self) -> Intervals:
        activity = self.activity
        if not activity.on_device:
            return Intervals.of(self.steps)
        if len(activity.steps):
            return activity.examined
        seen = activity.in_ops | Intervals.of(activity.calls) | Intervals.of(activity.ranges)
        whole = activity.examined & Intervals.between(seen.starts[:1], seen.ends[-1:])
        return whole & Intervals.of(self.steps) if activity.begins_with_run else whole

    @property
    def has_host(self) -> bool:
        """Where launches are unknown, nothing ties the host to the device, and the device's gaps stay as they were."""
        activity = self.activity
        is_tied = not activity.on_device or (activity.knows_launches and not activity.has_only_tasks)
        return is_tied and self.on_host.total_ns > 0

    def join(self, lanes: Lanes) -> None:
        activity, driver, on_host = self.activity, self.driver, self.on_host
        if self.has_host:
            edges = lanes.at(driver, [on_host.starts[0], on_host.ends[-1]])
            lanes.wrap(edges[1:], edges[:1])
            lanes.exits.append(edges[1:])
            lanes.marks += [lanes.at(driver, bounds(rows)[1]) for rows in (activity.steps, self.steps)]
            self.worked = {driver: on_host, **link_backward(lanes, activity, driver)}
            if self._has_other_threads():
                self.worked |= link_helpers(lanes, self.explanation, driver, on_host)
            for (pid, tid), batches in link_loader(lanes, activity, driver, on_host).groupby(["pid", "tid"]):
                self.worked[Lane("worker", activity.rank, *np.array([pid, tid]).tolist())] = Intervals.of(batches)
        if activity.tasks.empty:
            return
        first_ns = int(on_host.starts.min(initial=self.steps["start_ns"].min()))
        streams = Streams(lanes, activity, partial(self.positions, lanes), first_ns)
        self.tasks = streams.tasks
        lanes.exits.append(streams.exits)
        if self.has_host:
            streams.link_launches()
        if activity.on_device:
            streams.link_waits(self.has_host)
        else:
            link_collectives(lanes, self.explanation, driver, self.tasks)

    def _has_other_threads(self) -> bool:
        """Asked first, since to follow them takes an explanation."""
        activity = self.activity
        if self._explanation:
            samples = self._explanation.samples
        else:
            samples = activity.scope.overlapping(SAMPLES, activity.rank, self.on_host, "pid", "tid", "file")
        return len(helpers_among(samples, activity, [lane.tid for lane in self.worked])) > 0

    def positions(self, lanes: Lanes, tids: Integers, moments: Integers) -> Integers:
        """A thread that has no lane is taken to keep pace with the driver."""
        found = lanes.at(self.driver, moments)
        for lane in self.worked:
            found = np.where(tids == lane.tid, lanes.at(lane, moments), found)
        return found


class Job:
    """The first member is the one whose steps are measured."""

    def __init__(self, members: Sequence[Member], collectives: pd.DataFrame | None = None) -> None:
        self.members, self.subject = members, members[0]
        self.lanes = lanes = Lanes(Intervals.of(self.subject.steps) | self.subject.on_host)
        self.collectives = collectives
        self.unfollowed: set[int] = set()  # ranks that share the collectives, and have no lanes
        if collectives is not None:
            lanes.skews = _skews(collectives, self.subject.activity.rank)
        for member in members:
            member.join(lanes)
            if member is self.subject:
                self.exits = np.concatenate(lanes.exits)
        if collectives is not None:
            self._link_ranks(collectives)
        self.graph = Graph(lanes)
        self.step_count = int(self.subject.steps.loc[self.subject.steps["step"] != MISSING, "step"].nunique())
        self.repeats = self.step_count > 0 or not self.subject.activity.begins_with_run  # as a part of a run would
        self.examined_ns = int(self.subject.steps["duration_ns"].sum())

    def _link_ranks(self, calls: pd.DataFrame) -> None:
        """No member's transfer begins before every member has arrived."""
        stride = self.lanes.stride
        tasks = pd.concat(member.tasks[member.tasks["communication"]] for member in self.members)
        found = locate_rows(tasks[["device", "start_ns"]], calls)
        calls = calls[["collective"]].assign(**{it: pick(tasks[it], found) for it in ("begin", "end")})[found >= 0]
        pairs = calls.merge(calls, on="collective", suffixes=("", "_other"))
        # One that ended before another began, as the root of a broadcast may, did not wait for it.
        in_time = pairs["begin_other"] % stride < pairs["end"] % stride - 2
        pairs = pairs[in_time & (pairs["begin"] != pairs["begin_other"])]
        late_ns = (pairs["begin_other"] % stride - pairs["begin"] % stride).clip(lower=0)
        ends = (pairs["begin"] + late_ns.groupby(pairs["begin"]).transform("max") + 1).to_numpy()
        self.lanes.wait(Kind.RANK, pairs["begin"].to_numpy(), ends)
        self.lanes.link(Kind.RANK, pairs["begin_other"].to_numpy(), ends)

    @cached_property
    def left_out(self) -> Scaling:
        """What is not examined takes no time: a driver's between steps, and a stream's with earlier steps' work."""
        gaps = NEVER
        for member in self.members:
            gaps |= self.lanes.during(member.driver, member.on_host.gaps())
            busy = member.activity.busy
            idle = Intervals.between([0], [busy.ends.max(initial=0)]) - busy - Intervals.of(member.steps)
            for lane in self.lanes.numbers:
                if lane.role == "stream" and lane.process == member.driver.process:
                    gaps |= self.lanes.during(lane, idle)
        return Scaling.of(gaps, 0)

    def replay(self, scaling: Scaling = UNCHANGED, holds: Mapping[Kind, float] | None = None) -> Replay:
        return self.graph.replay(self.exits, self.left_out.times(scaling), repeats=self.repeats, holds=holds)

    @cached_property
    def unchanged(self) -> Replay:
        return self.replay()

    def predicted_ns(self, replay: Replay) -> int:
        """The time examined, as it would be. What the replay does not reproduce of it is kept, or else scaled away."""
        before_ns = max(self.unchanged.length_ns, 1)
        if before_ns < self.examined_ns:
            return round(replay.length_ns + self.examined_ns - before_ns)
        return round(replay.length_ns * self.examined_ns / before_ns)


def whole_job(first: Member) -> Job:
    """With the ranks that share its collectives, whichever were asked for. Of many, those that arrive latest."""
    activity = first.with_all_devices().activity
    scope = activity.scope
    if not activity.tasks["communication"].any():
        return Job([first])
    if scope.asked.ranks is not None or scope.asked.devices is not None:
        scope = _without_filter(scope, "ranks", "devices")
    with warnings.catch_warnings(action="ignore", category=OptapWarning):  # the scope cuts through some collectives
        calls = collective_calls(scope.query, read_steps(scope.query))
    calls = calls[calls["matched"]]
    is_own = (calls["rank_id"] == activity.rank) & (calls["pid"] == activity.pid)
    others = calls[~is_own & calls["collective"].isin(calls.loc[is_own, "collective"])]
    lateness = others.groupby(PROCESS).agg({"caused_ns": "sum", "wait_ns": "mean"})
    peers = lateness.sort_values(["caused_ns", "wait_ns"], ascending=[False, True]).index.tolist()
    # Where one rank was asked for, it may have all the events that fit in memory to itself.
    room = np.clip(MOST_EXAMINED // (len(activity.ops) + len(activity.calls) + len(activity.tasks)), 1, MOST_RANKS - 1)
    members = (Member(ProcessActivity(scope, it)) for peer in peers[:room] for it in _processes(scope, *peer)[:1])
    job = Job([first, *(it.with_all_devices() for it in members if len(it.steps))], calls)
    job.unfollowed = {rank for rank, _ in peers} - {it.activity.rank for it in job.members}
    return job


def _without_filter(scope: Scope, *fields: Literal["ranks", "devices"]) -> Scope:
    unset: dict[str, Any] = dict.fromkeys(fields)
    source = scope.source.with_filter(dataclasses.replace(scope.source.row_filter, **unset))
    return dataclasses.replace(scope, query=source, source=source, asked=dataclasses.replace(scope.asked, **unset))


def _processes(scope: Scope, rank: int, pid: int) -> list[ExaminedProcess]:
    """One for each of its devices."""
    found = find_processes(dataclasses.replace(scope, query=scope.query.within(Filter(ranks=(rank,)))))
    return [process for process in found if process.pid == pid]


def _skews(calls: pd.DataFrame, rank: int) -> dict[int, int]:
    """The members of a collective finish together, so the usual difference between their ends is their clocks'.

    On a busy host some finish late, so it is kept to where no member ends before another has begun, if it can be.
    """
    times = calls.assign(end_ns=bounds(calls)[1])[["collective", "rank_id", "start_ns", "end_ns"]]
    pairs = times[times["rank_id"] != rank].merge(
        times[times["rank_id"] == rank], on="collective", suffixes=("", "_own")
    )
    skews = {}
    for other, both in pairs.groupby("rank_id"):
        usual = int((both["end_ns"] - both["end_ns_own"]).quantile(0.5, interpolation="lower"))
        least = int((both["start_ns"] - both["end_ns_own"]).max()) + _APART_NS
        most = int((both["end_ns"] - both["start_ns_own"]).min()) - _APART_NS
        skews[np.asarray(other).item()] = min(max(usual, least), most) if least <= most else usual
    return skews
