"""Turns a timeline's events into rows, and ties each device task to the op and call that launched it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from optap.collectors.importers.ascend import vocabulary
from optap.collectors.importers.ascend.events import COLLECTIVES, HARDWARE, Events
from optap.collectors.importers.parsing.host_ops import HostEvents, HostOps, profiler_steps, slices
from optap.collectors.importers.parsing.nesting import NONE, Nesting, Numbers, pick, pick_texts
from optap.collectors.importers.parsing.runs import Lookup, Run, communicates, optional
from optap.frameworks.framework import Role
from optap.frameworks.ops import matcher
from optap.records import KERNELS, RANGES, RUNTIME_CALLS, TRANSFERS, Batch
from optap.util.arrays import Flags, Integers

NO_STREAM = -1  # a collective spans several
_ROUNDING_NS = 2  # the tables and the timeline round a start differently


class Timeline:
    """With no files it is empty, and ties nothing."""

    def __init__(self, run: Run, paths: Sequence[Path]) -> None:
        self._run = run
        self._events = events = Events(paths, run.context)
        intervals, calls = events.intervals("op"), events.intervals("call")
        # CANN's track has a made-up process id, but real thread ids.
        self.pid = int(intervals.pids[0]) if len(intervals.pids) else 0
        self.ordinals = set(events.track_ordinals.values())
        self._is_op = ~self._named(intervals, matcher(Role.ANNOTATION))
        self._ops = HostOps(run, events.texts, intervals.take(self._is_op))
        self._steps = list(profiler_steps(run, events.texts, intervals.take(~self._is_op)))
        self.has_steps = bool(self._steps)
        self._call_ids = run.new_ids(len(calls.starts))

        self._ops_by_start = self._follow("op arrow", self._ops_around(events.intervals("op arrow tail")))
        tails = events.intervals("call arrow tail")
        callers = Nesting(calls.tids, calls.starts, calls.durations).enclosing(tails.tids, tails.starts)
        self._calls_by_start = self._follow("call arrow", pick(self._call_ids, callers))
        self._bytes_by_start = Lookup.of(events.column("task", "starts"), events.column("task", "bytes"))

    def host_rows(self) -> Iterator[Batch]:
        events = self._events
        details = {name: events.column("op", name)[self._is_op] for name in ("input_shapes", "input_dtypes")}
        yield from self._ops.batches(events.column("op", "sequence")[self._is_op], details)
        yield from self._steps
        ranges = events.intervals("op").take(~self._is_op)
        for rows in slices(len(ranges.starts)):
            some = ranges.take(rows)
            yield from self._run.rows(RANGES, some.starts, some.durations, **self._on_thread(some))
        calls = events.intervals("call")
        ops = self._ops_of_calls(calls)
        for rows in slices(len(calls.starts)):
            some = calls.take(rows)
            columns = {"id": self._call_ids[rows], "op": self._ops.ids(ops[rows]), **self._on_thread(some)}
            yield from self._run.rows(RUNTIME_CALLS, some.starts, some.durations, **columns)

    def device_rows(self, default_ordinal: int, with_kernels: bool) -> Iterator[Batch]:
        events, tasks = self._events, self._events.intervals("task")
        on_hardware = self._on_track(tasks, HARDWARE)
        is_copy = on_hardware & self._named(tasks, lambda name: name.upper().startswith("MEMCPY"))
        is_collective = self._on_track(tasks, *COLLECTIVES) & self._named(tasks, lambda name: name.startswith("hcom"))
        # A collective that runs as a kernel is on both tracks.
        repeated = self._named(tasks, lambda name: name.startswith("hcom")) & on_hardware & is_collective.any()
        is_kernel = (is_collective | (on_hardware & ~is_copy & ~repeated)) & with_kernels
        for frame, chosen in ((TRANSFERS, np.flatnonzero(is_copy)), (KERNELS, np.flatnonzero(is_kernel))):
            for rows in (chosen[part] for part in slices(len(chosen))):
                some = tasks.take(rows)
                ordinals = [events.track_ordinals.get(track, default_ordinal) for track in some.pids.tolist()]
                columns = {
                    "device": self._run.devices(self.pid, np.array(ordinals, np.int64)),
                    "stream": np.where(is_collective[rows], NO_STREAM, some.tids),
                    "timing": "device",
                    "pid": self.pid,
                    **self.origin(some.starts),
                }
                if frame is KERNELS:
                    columns |= self._kernel_columns(some, events.column("task", "engine")[rows], is_collective[rows])
                else:
                    columns["direction"] = pick_texts(events.column("task", "direction")[rows], events.texts)
                yield from self._run.rows(frame, some.starts, some.durations, **columns)

    def origin(self, starts: Integers) -> dict[str, Any]:
        """For the tasks that start at these times, which is how Huawei's own flow arrows identify them."""
        return {
            **self._ops.origin(self._ops_by_start.get(starts, _ROUNDING_NS)),
            "call": optional(self._calls_by_start.get(starts, _ROUNDING_NS)),
            "bytes": optional(self._bytes_by_start.get(starts, _ROUNDING_NS)),
        }

    def _follow(self, arrow: str, sources: Numbers) -> Lookup:
        """From the start of the task that each arrow points at, to what is at its tail."""
        column = self._events.column
        by_arrow = Lookup.of(column(f"{arrow} tail", "flow"), sources.astype(np.int64))
        return Lookup.of(column(f"{arrow} head", "starts"), by_arrow.get(column(f"{arrow} head", "flow")))

    def _kernel_columns(self, tasks: HostEvents, engines: Integers, is_collective: Flags) -> dict[str, Any]:
        texts = self._events.texts
        names = pick_texts(tasks.names, texts)
        return {
            "name": names,
            "engine": ["link" if link else texts[code] for code, link in zip(engines, is_collective, strict=True)],
            "communication": is_collective | communicates(names),
            **vocabulary.collective_columns(names.to_pylist()),
        }

    def _ops_of_calls(self, calls: HostEvents) -> Integers:
        """torch_npu queues most of an op's calls for a thread of its own."""
        events, dequeues = self._events, self._events.intervals("dequeue")
        enqueuers = Lookup.of(events.column("enqueue", "correlation"), self._ops_around(events.intervals("enqueue")))
        nesting = Nesting(dequeues.tids, dequeues.starts, dequeues.durations)
        queued = pick(enqueuers.get(events.column("dequeue", "correlation")), nesting.enclosing(*_middles(calls)))
        direct = self._ops.around(np.full(len(calls.tids), self.pid), *_middles(calls))
        return np.where(direct == NONE, queued, direct)

    def _ops_around(self, intervals: HostEvents) -> Integers:
        return self._ops.around(intervals.pids, intervals.tids, intervals.starts)

    def _on_thread(self, intervals: HostEvents) -> dict[str, Any]:
        names = pick_texts(intervals.names, self._events.texts)
        return {"name": names, "finished": True, "pid": self.pid, "tid": intervals.tids}

    def _on_track(self, intervals: HostEvents, *names: str) -> Flags:
        return np.isin(intervals.pids, [track for track, name in self._events.track_names.items() if name in names])

    def _named(self, intervals: HostEvents, test: Callable[[str], object]) -> Flags:
        texts = self._events.texts
        return np.isin(intervals.names, [code for code in np.unique(intervals.names).tolist() if test(texts[code])])


def _middles(calls: HostEvents) -> tuple[Integers, Integers]:
    """CANN and the framework read different clocks, so a call's ends may poke out of its op."""
    return calls.tids, calls.starts + calls.durations // 2
