"""Predicts the timeline of all processes, a window of recorded time after another."""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from optap.analysis.launches import with_launches
from optap.analysis.op_tree import OpTree
from optap.collectors.simulator.timeline import host
from optap.collectors.simulator.timeline.clock import Clock, with_columns
from optap.collectors.simulator.timeline.loader import Worker, WorkerBatch
from optap.collectors.simulator.timeline.process import Launches, ProcessTimeline, Rows
from optap.collectors.simulator.timeline.queues import Meeting, engine_of
from optap.collectors.simulator.timeline.window import Window
from optap.frameworks.framework import Role
from optap.frameworks.ops import has_role, matcher
from optap.hardware.catalog import DeviceModel
from optap.query.columns import MISSING, read, read_tasks, to_frame
from optap.query.filters import LATEST, PROCESS, THREAD
from optap.query.grouping import Groups, locate, matches, pick, sum_by
from optap.query.intervals import bounds
from optap.records import KERNELS, OFF_CPU, RANGES, RUNTIME_CALLS, SYNCS, TRANSFERS, Batch
from optap.util.arrays import Integers, trimmed

_TIMES = ("start_ns", "duration_ns")
_PATIENCE_NS = 10 * 10**9  # of recorded time, for further members of a collective that not all ranks have launched
_MOST_PROCESSES = 4096

_Key = tuple[int, ...]


class Timeline:
    """`is_emulated`: the CPU did the device's work. `keys` are the columns that tell processes apart."""

    def __init__(self, device: DeviceModel, *, is_emulated: bool, keys: Sequence[str] = PROCESS) -> None:
        self.ranks: set[int] = set()
        self._device, self._is_emulated, self._keys = device, is_emulated, list(keys)
        self._processes: dict[_Key, ProcessTimeline] = {}
        self._workers: dict[_Key, Worker] = {}
        self._leaders: dict[int, ProcessTimeline] = {}  # by rank: the process that its helpers follow
        self._meetings: dict[tuple[str, int], Meeting] = {}
        self._launched: deque[tuple[Window, Launches]] = deque()
        self._until_ns = 0
        self._preempted = Window()

    def take_preemption(self, window: Window) -> None:
        """Emulation takes the cores that the program's threads would have had, so their waits for one go."""
        if self._is_emulated:
            self._preempted.add(
                window.take(OFF_CPU, (read(window, OFF_CPU, "state")["state"] == "preempted").to_numpy())
            )

    def add(self, window: Window, until_ns: int, launched_ns: Integers | None = None) -> None:
        """Takes the simulated tasks out of the window, which have their durations, and reads the host's rows.

        `launched_ns` is for tasks whose launch was not recorded. By default it is their start.
        """
        self._until_ns = until_ns
        on_host = [
            window.take(frame, (read(window, frame, "timing")["timing"] != "simulated").to_numpy())
            for frame in (KERNELS, TRANSFERS)
        ]
        tree = OpTree(window, *_TIMES, "finished", *PROCESS)
        tasks = self._tasks(window, launched_ns)
        calls = read(window, RUNTIME_CALLS, "id", "name", "op", *_TIMES, "finished", *THREAD, only="finished")
        calls["tasks"] = sum_by(locate(calls["id"], tasks["call"]), 1, len(calls))
        ops = tree.ops.assign(cost_ns=host.op_costs(tree, calls) if self._is_emulated else MISSING)
        awaited = ("awaited_device", "awaited_stream", "awaited_call")
        syncs = read(window, SYNCS, "kind", "call", "device", "stream", *awaited, *PROCESS)
        ranges = read(window, RANGES, "name", *_TIMES, "finished", *THREAD, only="finished")
        ranges = ranges.sort_values("start_ns")
        fetches = ranges[matches(ranges["name"], matcher(Role.FETCH_FROM_WORKERS))]
        for rows in (calls, tasks, fetches):
            for rank, key in zip(rows.drop_duplicates(PROCESS)["rank_id"], self._distinct(rows), strict=True):
                self._leaders[rank] = self._process(key)
        preempted = read(self._preempted, OFF_CPU, *_TIMES, "off_cpu_ns", *THREAD)
        self._preempted.take(OFF_CPU, bounds(preempted)[1] <= until_ns)
        batches = self._batches(ranges[matches(ranges["name"], matcher(Role.WORKER_BATCH))], preempted)
        launches, frames = Launches(len(tasks)), (ops, calls, tasks, syncs, fetches, preempted)
        places = [self._places(rows) for rows in frames]
        for key, process in self._processes.items():
            if process in batches or any(key in found for found in places[1:-1]):
                own = [rows.iloc[found.get(key, [])] for rows, found in zip(frames, places, strict=True)]
                process.add(Rows(*own, batches.get(process, [])), launches, until_ns)  # type: ignore[call-arg,arg-type]
        self._launched.append((Window(map(window.take, (KERNELS, TRANSFERS))), launches))
        for batch in on_host:
            window.add(batch)
        window.take(RUNTIME_CALLS, (read(window, RUNTIME_CALLS, "name")["name"] == host.EMULATION).to_numpy())

    def advance(self, *, final: bool) -> Iterator[Batch]:
        """The tasks whose times are now known. With `final`, no rank waits for one that has not come."""
        while self._step(final):
            pass
        self._meetings = {key: meeting for key, meeting in self._meetings.items() if not meeting.is_over}
        while self._launched and not self._launched[0][1].processes:
            tasks, launches = self._launched.popleft()
            starts, ends, count = np.array(launches.starts, np.int64), np.array(launches.ends, np.int64), 0
            for frame in (KERNELS, TRANSFERS):
                own, count = slice(count, count + len(tasks[frame])), len(tasks[frame])
                yield Batch(frame, with_columns(tasks[frame], start_ns=starts[own], duration_ns=(ends - starts)[own]))
            yield from Window(launches.waits)

    def retime(self, window: Window, *, final: bool) -> Iterator[Batch]:
        """Takes out the host's rows whose predicted times are known, and gives them those."""
        for frame, table in window:
            if not frame.is_timed:
                yield window.take(frame)
                continue
            rows = to_frame(table.select([name for name in (*_TIMES, *PROCESS) if name in table.column_names]))
            ends = rows["start_ns"].to_numpy() + np.asarray(rows.get("duration_ns", 0))
            done, retimed = np.zeros(len(table), np.bool_), Window()
            for key, own in self._places(rows).items():
                clock, known_ns = self._clock(key, int(rows["rank_id"].iloc[own[0]]))
                if len(own := own[ends[own] <= (LATEST if final else known_ns)]):
                    done[own] = True
                    retimed.add(Batch(frame, clock.retime(frame, trimmed(table.take(own)))))
            window.take(frame, done)
            yield from retimed

    def note_end(self, key: _Key) -> None:
        if worker := self._workers.get(key):
            worker.has_ended = True
            for process in self._processes.values():
                process.prefetched.forget(worker)

    def _step(self, final: bool) -> bool:
        if any([process.advance() for process in self._processes.values()]):  # noqa: C419 - each must move
            return True
        stalled = [process.awaits for process in self._processes.values() if process.awaits]
        due = [
            meeting
            for meeting in stalled
            if final or meeting.members >= len(self.ranks) or meeting.launched_ns < self._until_ns - _PATIENCE_NS
        ]
        ended = [meeting for meeting in due if meeting.arrived >= meeting.members]
        if not ended and len(due) == len(stalled):  # ranks have launched their collectives in different orders
            ended = sorted(due, key=lambda meeting: meeting.launched_ns)[:1]
        for meeting in ended:
            meeting.is_over = True
        return bool(ended)

    def _tasks(self, window: Window, launched_ns: Integers | None) -> pd.DataFrame:
        described = ("name", "engine", "communication", "group", "sequence", "op_stack")
        tasks = read_tasks(window, *described, *_TIMES, "device", "stream", "op", "call", *PROCESS)
        tasks = with_launches(window, tasks)  # type: ignore[arg-type]
        self.ranks.update(tasks["rank_id"].unique().tolist())
        kinds = Groups(tasks, ["name", "engine", "communication", "is_kernel"])
        engines = [
            engine_of(name, engine if is_kernel else "copy", it) for name, engine, it, is_kernel in kinds.tuples()
        ]
        is_pageable = (read(window, TRANSFERS, "host_memory")["host_memory"] == "pageable").to_numpy()
        unknown = tasks["start_ns"] if launched_ns is None else launched_ns
        # Without its call, a task is ready as its op begins, since the op may go on to wait for it.
        has_call = locate(window[RUNTIME_CALLS]["id"], tasks["call"]) >= 0
        known = np.where(has_call, tasks["launch_end_ns"], tasks["launch_start_ns"])
        tasks = tasks.assign(
            row=np.arange(len(tasks)),
            engine=np.array(engines, object)[kinds.codes],
            is_pageable=pick(is_pageable, np.maximum(np.arange(len(tasks)) - len(window[KERNELS]), -1), 0) > 0,
            in_backward=matches(tasks["op_stack"], _is_in_backward),
            launched_ns=np.where(tasks["launched"], known, unknown),
        )
        meetings = np.full(len(tasks), None, object)
        shared = tasks[tasks["communication"] & (tasks["sequence"] != MISSING)]
        shared = shared.drop_duplicates(["group", "sequence", "rank_id"])
        for row, group, sequence, moment in shared[["row", "group", "sequence", "launched_ns"]].to_numpy().tolist():
            meetings[row] = self._meetings.setdefault((str(group), sequence), Meeting(moment))
            meetings[row].members += 1
        return tasks.assign(meeting=meetings)

    def _batches(self, ranges: pd.DataFrame, preempted: pd.DataFrame) -> dict[ProcessTimeline, list[WorkerBatch]]:
        found: dict[ProcessTimeline, list[WorkerBatch]] = {}
        keys = map(tuple, ranges[self._keys].to_numpy().tolist())
        waits = {tid: host.Preemption(preempted[preempted["tid"] == tid]) for tid in ranges["tid"].unique()}
        for key, rank, tid, *span in zip(keys, ranges["rank_id"], ranges["tid"], *bounds(ranges), strict=True):
            if leader := self._leaders.get(rank):
                worker = self._workers[key] = self._workers.pop(key) if key in self._workers else Worker()
                knots = np.unique(np.r_[span, waits[tid].edges_between(*span)])
                found.setdefault(leader, []).append(leader.prefetched.add(worker, knots, waits[tid].left_of(knots)))
        for key in list(self._workers)[:-_MOST_PROCESSES]:
            del self._workers[key]
        return found

    def _process(self, key: _Key) -> ProcessTimeline:
        if key not in self._processes and len(self._processes) >= _MOST_PROCESSES:
            ages = {other: (it.is_behind, it.clock.last_ns) for other, it in self._processes.items()}
            del self._processes[min(ages, key=ages.__getitem__)]
        if key not in self._processes:
            self._processes[key] = ProcessTimeline(self._device, self._is_emulated)
        return self._processes[key]

    def _clock(self, key: _Key, rank: int) -> tuple[Clock, int]:
        """With the recorded time up to which it will not change."""
        process = self._processes.get(key) or self._leaders.get(rank)
        known_ns = process.clock.last_ns if process and process.is_behind else self._until_ns
        if key not in self._processes and (worker := self._workers.get(key)):
            is_done = worker.has_ended and not (process and process.is_behind)
            return worker.clock, known_ns if is_done else worker.clock.last_ns
        return process.clock if process else Clock(), known_ns

    def _distinct(self, rows: pd.DataFrame) -> list[_Key]:
        return list(map(tuple, rows.drop_duplicates(PROCESS)[self._keys].to_numpy().tolist()))

    def _places(self, rows: pd.DataFrame) -> dict[_Key, Integers]:
        processes = Groups(rows, self._keys)
        return {key: np.flatnonzero(processes.codes == code) for code, key in enumerate(processes.tuples())}


def _is_in_backward(stack: str) -> bool:
    return any(has_role(name, Role.BACKWARD) for name in json.loads(stack) if name)
