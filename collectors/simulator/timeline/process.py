"""Goes through one process's launches and waits in their recorded order, and finds when each would happen."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from optap.analysis.idle import BLOCKING
from optap.collectors.simulator.timeline import host
from optap.collectors.simulator.timeline.clock import Clock, is_unseen_wait
from optap.collectors.simulator.timeline.loader import Prefetched, WorkerBatch
from optap.collectors.simulator.timeline.queues import Meeting, Queues
from optap.hardware.catalog import DeviceModel
from optap.query.grouping import locate, matches, pick
from optap.query.intervals import Intervals, bounds
from optap.records import OFF_CPU, Batch
from optap.util.arrays import Integers

_RECORDS_EVENT = re.compile("EventRecord|RecordEvent")
_AWAITS_DEVICE = re.compile("(Device|Ctx)Synchronize|SynchronizeDevice")


class _Do(IntEnum):
    """At one moment, in this order."""

    BATCH = 0
    LAUNCH = 1
    EVENT = 2
    SYNC = 3
    UNSTATED_SYNC = 4
    FETCH = 5


class Rows(NamedTuple):
    """One process's rows in a window of time."""

    ops: pd.DataFrame
    calls: pd.DataFrame
    tasks: pd.DataFrame
    syncs: pd.DataFrame
    fetches: pd.DataFrame
    preempted: pd.DataFrame
    batches: list[WorkerBatch]


class Launches:
    """The tasks of all processes in a window, and their predicted times once those are known."""

    def __init__(self, count: int) -> None:
        self.starts, self.ends = [0] * count, [0] * count
        self.processes = 0  # that have yet to go through theirs
        self.waits: list[Batch] = []


class ProcessTimeline:
    def __init__(self, device: DeviceModel, is_emulated: bool) -> None:
        self.clock, self.prefetched = Clock(), Prefetched()
        self.awaits: Meeting | None = None
        self._device, self._is_emulated = device, is_emulated
        self._queues = Queues()
        self._planned_ns = 0
        self._windows: deque[Iterator[Meeting]] = deque()

    @property
    def is_behind(self) -> bool:
        return bool(self._windows)

    def add(self, rows: Rows, launches: Launches, until_ns: int) -> None:
        actions = [*self._device_actions(rows), *((batch.start_ns, _Do.BATCH, batch) for batch in rows.batches)]
        waits = np.isin(rows.calls["id"], rows.syncs.loc[rows.syncs["kind"] != "stream_wait", "call"])
        if self._is_emulated:
            replaced = host.emulated(rows.ops, rows.calls, self._device)
        else:
            replaced = host.recorded(rows.calls, waits | _blocks(rows), self._device)
        fetches = list(self._fetches(rows.fetches))
        actions += [(end_ns, _Do.FETCH, wait) for _, end_ns, wait in fetches]
        starts, ends = np.array([fetch[:2] for fetch in fetches], np.int64).reshape(-1, 2).T
        moments = np.array([action[0] for action in actions], np.int64)
        if not len(edges := np.r_[replaced.edges, starts, moments]):
            return
        threads = np.r_[rows.calls["tid"], rows.fetches["tid"]]
        preemption = host.Preemption(rows.preempted[rows.preempted["tid"].isin(np.unique(threads))])
        edges = np.r_[edges, preemption.edges_between(self._planned_ns, max(until_ns, int(edges.max())))]
        # What was recorded before the last window ended, and came late, happens now.
        first_ns = self._planned_ns or int(edges.min()) - 1
        knots = np.unique(np.r_[first_ns, np.maximum(edges, first_ns + 1)])
        self._planned_ns = int(knots[-1])
        lengths = preemption.left_of(knots) * ~(replaced.time | Intervals.between(starts, ends)).contains(knots[:-1])
        np.add.at(lengths, np.clip(np.searchsorted(knots, replaced.moments), 0, len(lengths) - 1), replaced.costs)
        places = np.maximum(np.searchsorted(knots, moments), 1).tolist()
        order = np.lexsort((np.array([action[1] for action in actions]), moments)).tolist()
        steps = [(places[at], *actions[at][1:]) for at in order]
        launches.processes += 1
        self._windows.append(self._run(knots, lengths, steps, launches))

    def advance(self) -> bool:
        """Goes on until it must wait for other ranks. False if it could not move."""
        moved = False
        while self._windows and (self.awaits is None or self.awaits.is_over):
            moved, self.awaits = True, next(self._windows[0], None)
            if self.awaits is None:
                self._windows.popleft()
        return moved

    def _device_actions(self, rows: Rows) -> Iterator[tuple[int, _Do, Any]]:
        calls, tasks, syncs = rows.calls, rows.tasks, rows.syncs
        self._queues.states_waits |= bool((syncs["kind"] == "stream_wait").any())
        columns = ("row", "device", "stream", "engine", "duration_ns", "in_backward", "meeting")
        for moment, *task in _values(tasks.sort_values("start_ns", kind="stable"), "launched_ns", *columns):
            yield moment, _Do.LAUNCH, task
        calls = calls.assign(end_ns=bounds(calls)[1])
        for moment, call in _values(calls[matches(calls["name"], _RECORDS_EVENT.search)], "end_ns", "id"):
            yield moment, _Do.EVENT, call
        syncs = syncs.assign(end_ns=pick(calls["end_ns"], locate(calls["id"], syncs["call"])))
        described = ("kind", "device", "stream", "awaited_device", "awaited_stream", "awaited_call")
        for moment, *sync in _values(syncs[syncs["end_ns"] >= 0], "end_ns", *described):
            yield moment, _Do.SYNC, sync
        # Where nothing says what a call waited for, that is the last task to have begun before it returned.
        unstated = calls[_blocks(rows) & ~calls["id"].isin(syncs["call"])]
        begun = tasks.sort_values("start_ns")
        awaited = pick(begun["row"], np.searchsorted(begun["start_ns"], unstated["end_ns"], "right") - 1)
        awaited[matches(unstated["name"], _AWAITS_DEVICE.search)] = -1
        own = pick(tasks["row"], locate(tasks["call"], unstated["id"]))
        for moment, row in _values(unstated.assign(row=np.where(own >= 0, own, awaited)), "end_ns", "row"):
            yield moment, _Do.UNSTATED_SYNC, row

    def _fetches(self, fetches: pd.DataFrame) -> Iterator[tuple[int, int, tuple[Any, ...]]]:
        """The part of each that waited for its batch. A new worker's start-up stays as measured."""
        for start_ns, length_ns, *thread in _values(fetches, "start_ns", "duration_ns", "rank_id", "pid", "tid"):
            if batch := self.prefetched.take(start_ns + length_ns):
                since_ns = max(start_ns, batch.start_ns * batch.is_first)
                until_ns = max(since_ns + 1, batch.end_ns)
                yield since_ns, until_ns, (batch, thread)

    def _run(
        self, knots: Integers, lengths: Integers, steps: list[tuple[int, _Do, Any]], launches: Launches
    ) -> Iterator[Meeting]:
        queues, delays, delay_ns = self._queues, np.zeros(len(knots), np.int64), 0
        unhindered = self.clock.predict(knots[:1]) + np.r_[0, np.cumsum(lengths)]
        moments = unhindered.tolist()
        for place, action, subject in steps:
            now_ns = until_ns = moments[place] + delay_ns
            if action == _Do.LAUNCH:
                until_ns = max(now_ns, queues.room_ns())
                yield from self._launch(until_ns, launches, *subject)
            elif action == _Do.EVENT:
                queues.record_event(subject)
            elif action == _Do.SYNC:
                until_ns = self._sync(*subject)
            elif action == _Do.UNSTATED_SYNC:
                until_ns = launches.ends[subject] if subject >= 0 else queues.idle_ns()
            elif action == _Do.BATCH:
                subject.make(now_ns)
            else:
                batch, (rank, pid, tid) = subject
                until_ns = batch.ready_ns
                if is_unseen_wait(knots[place] - knots[place - 1], wait_ns := until_ns - now_ns):
                    wait = {"start_ns": now_ns, "duration_ns": wait_ns, "off_cpu_ns": wait_ns, "source": "simulated"}
                    launches.waits.append(OFF_CPU.batch(1, state="blocked", rank_id=rank, pid=pid, tid=tid, **wait))
            if until_ns > now_ns:
                delays[place] += until_ns - now_ns
                delay_ns += until_ns - now_ns
        self.clock.extend(knots, unhindered + np.cumsum(delays))
        launches.processes -= 1

    def _launch(
        self,
        now_ns: int,
        launches: Launches,
        row: int,
        device: int,
        stream: int,
        engine: str,
        duration_ns: int,
        in_backward: bool,
        meeting: Meeting | None,
    ) -> Iterator[Meeting]:
        queues = self._queues
        if not queues.states_waits:
            queues.imply_waits((device, stream), engine, in_backward)
        launches.starts[row] = start_ns = queues.start((device, stream), engine, now_ns)
        if meeting and not meeting.is_over:
            meeting.arrived, meeting.last_ns = meeting.arrived + 1, max(meeting.last_ns, start_ns)
            yield meeting
            start_ns = meeting.last_ns
        launches.ends[row] = start_ns + duration_ns
        queues.finish((device, stream), engine, start_ns + duration_ns)

    def _sync(self, kind: str, device: int, stream: int, awaited_device: int, awaited_stream: int, call: int) -> int:
        """Until when the host waits."""
        queues, awaited = self._queues, (awaited_device, awaited_stream)
        if kind == "stream_wait":
            queues.wait((device, stream), queues.event_ns(call, awaited))
            return 0
        if kind == "event":
            return queues.event_ns(call, awaited)
        return queues.streams[awaited] if kind == "stream" else queues.idle_ns(device)


def _blocks(rows: Rows) -> Any:
    """Which calls wait for the device by their nature. A copy to pageable memory always does."""
    reading = rows.tasks.loc[(rows.tasks["engine"] == "device_to_host") & rows.tasks["is_pageable"], "call"]
    return matches(rows.calls["name"], BLOCKING.search) | np.isin(rows.calls["id"], reading)


def _values(rows: pd.DataFrame, *columns: str) -> Iterator[tuple[Any, ...]]:
    return zip(*(rows[name].tolist() for name in columns), strict=True)
