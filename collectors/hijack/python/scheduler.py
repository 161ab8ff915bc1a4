"""Follows every thread of some processes through the kernel's scheduler, from outside."""

from __future__ import annotations

import os
import resource
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from optap.collectors.hijack import processes
from optap.collectors.hijack.python.processes import PythonProcess
from optap.collectors.hijack.python.switches import MAPPED_BYTES, SwitchRecords
from optap.collectors.hijack.python.waits import Span, Totals, WaitsFromSwitches, WaitsFromTotals

if TYPE_CHECKING:
    from optap.records import Batch

MOST_SWITCHES_PER_S = 2000  # recorded in one process, whose threads pay for each
_MOST_SWITCHES_PER_S_IN_ALL = 4000  # each takes optap's time, and up to two rows
_FEW_SWITCHES_PER_S = 80  # in all, under a budget
_MOST_BUFFERS, _SHARE_OF_LOCKED_MEMORY = 128, 0.25
_RETRY_NS = 10**9
_TRIAL_NS, _LEAST_SHARE_OFF_CPU = 250_000_000, 0.05
_IDLE_NS, _IDLE_INTERVAL_NS = 2 * 10**9, 500_000_000
_DESCRIPTORS_SHARE = 8  # one in so many of optap's may be kept open


class Wait(NamedTuple):
    process: PythonProcess
    tid: int
    source: str
    span: Span


@dataclass(slots=True)
class Demand:
    """The totals of all the threads, since each was first followed."""

    running_ns: int = 0
    ready_ns: int = 0


def is_supported() -> bool:
    """gVisor has no schedstat, and some kernels show only zeros."""
    with suppress(OSError):
        return Path("/proc/self/schedstat").read_bytes().split() != [b"0"] * 3
    return False


class _Thread:
    def __init__(self, process: PythonProcess, outer_tid: int, demand: Demand, *, keeps_file: bool) -> None:
        self._process, self._outer_tid, self._demand = process, outer_tid, demand
        self._path = f"/proc/{process.outer_pid}/task/{outer_tid}/schedstat"
        self._tid = outer_tid if process.pid == process.outer_pid else _inner_tid(outer_tid)
        self._file: int | None = None
        self._totals = self._trial_start = self._read()
        self._file = os.open(self._path, os.O_RDONLY) if keeps_file else None
        self._waits: WaitsFromSwitches | WaitsFromTotals = WaitsFromTotals()
        self._ran_ns, self._retry_ns = self._totals.time_ns, 0
        self.is_main = outer_tid == process.outer_pid
        self.records: SwitchRecords | None = None
        self.switches_per_s = 0.0
        self.needs_records = False

    @property
    def is_idle(self) -> bool:
        return self._totals.time_ns - self._ran_ns > _IDLE_NS

    def look(self, found: list[Wait]) -> None:
        """Raises OSError once it has ended."""
        before, now_ns = self._totals, time.monotonic_ns()
        if not self.records and now_ns - self._ran_ns > _IDLE_NS and now_ns - before.time_ns < _IDLE_INTERVAL_NS:
            return
        now = self._read()
        self._demand.running_ns += now.running_ns - before.running_ns
        self._demand.ready_ns += now.ready_ns - before.ready_ns
        turns = now.turns - before.turns
        self.switches_per_s = turns * 1e9 / (now.time_ns - before.time_ns)
        if has_run := now.running_ns != before.running_ns:
            self._ran_ns = now.time_ns
        if now.time_ns - self._trial_start.time_ns >= _TRIAL_NS:
            self.needs_records, self._trial_start = _needs_records(self._trial_start, now), now
        if self.records and isinstance(self._waits, WaitsFromSwitches):
            switches = self.records.take(now.time_ns)
            # The records also stop, without a sign, when a process changes its user.
            if switches is not None and (switches or turns < 2):
                self._note(self._waits.add(switches, now.ready_ns - before.ready_ns, has_run=has_run), found)
            else:
                self.stop_records(found)
        if isinstance(self._waits, WaitsFromTotals):
            self._note(self._waits.add(before, now), found)
        self._totals = now

    def start_records(self, found: list[Wait]) -> None:
        if time.monotonic_ns() < self._retry_ns:
            return
        try:
            records = SwitchRecords(self._outer_tid)
        except OSError:
            self._retry_ns = time.monotonic_ns() + 10 * _RETRY_NS
            return
        self._ran_ns = time.monotonic_ns()
        with suppress(OSError):
            self.look(found)  # opening may have taken a while
        self._note(self._waits.finish(self._totals.time_ns), found)
        self.records, self._waits = records, WaitsFromSwitches(self._totals.time_ns)

    def stop_records(self, found: list[Wait]) -> None:
        if self.records:
            self.records.close()
            self._note(self._waits.finish(self._totals.time_ns), found)
            self.records, self._waits = None, WaitsFromTotals()
            self._retry_ns = time.monotonic_ns() + _RETRY_NS

    def finish(self, found: list[Wait]) -> None:
        try:
            self._ran_ns = time.monotonic_ns()
            self.look(found)
        except OSError:  # its totals have gone with it, and only the preemptions are certain
            if self.records and isinstance(self._waits, WaitsFromSwitches):
                self._note(self._waits.add(self.records.take(time.monotonic_ns()) or [], 0), found)
        self.stop_records(found)
        self._note(self._waits.finish(self._totals.time_ns), found)
        if self._file is not None:
            os.close(self._file)

    def _read(self) -> Totals:
        file = os.open(self._path, os.O_RDONLY) if self._file is None else self._file
        try:
            return Totals(time.monotonic_ns(), *map(int, os.pread(file, 80, 0).split()))
        finally:
            if self._file is None:
                os.close(file)

    def _note(self, spans: list[Span], found: list[Wait]) -> None:
        found += (Wait(self._process, self._tid, self._waits.source, span) for span in spans)


class Scheduler:
    """Totals are read for every thread. Switches are recorded too for as many as can be afforded."""

    def __init__(self, *, is_thrifty: bool = False) -> None:
        self._most_switches_per_s = _FEW_SWITCHES_PER_S if is_thrifty else _MOST_SWITCHES_PER_S_IN_ALL
        self._threads: dict[PythonProcess, dict[int, _Thread]] = {}
        self.demand = Demand()

    def look_at_main_threads(self, live: list[PythonProcess]) -> list[Wait]:
        """Lets go of the processes that are not among `live`."""
        found: list[Wait] = []
        for process in self._threads.keys() - set(live):
            for thread in self._threads.pop(process).values():
                thread.finish(found)
        for process, threads in self._threads.items():
            _look_at(threads, threads.keys() & {process.outer_pid}, found)
        self._follow([(process, process.outer_pid) for process in live if process not in self._threads])
        return found

    def look_at_the_rest(self, live: list[PythonProcess]) -> list[Wait]:
        """Also finds new threads, and chooses whose switches to record."""
        found: list[Wait] = []
        new: list[tuple[PythonProcess, int]] = []
        for process in live:
            threads = self._threads.setdefault(process, {})
            _look_at(threads, threads.keys() - {process.outer_pid}, found)
            new += ((process, tid) for tid in sorted(_tids(process) - threads.keys()))
        self._follow(new)
        _share_out_records(
            [list(threads.values()) for threads in self._threads.values()], found, self._most_switches_per_s
        )
        return found

    def _follow(self, new: list[tuple[PythonProcess, int]]) -> None:
        if not new:
            return
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTORS_SHARE
        files -= sum(map(len, self._threads.values()))
        for process, tid in new:
            threads = self._threads.setdefault(process, {})
            with suppress(OSError):
                threads[tid] = _Thread(process, tid, self.demand, keeps_file=(files := files - 1) > 0)


def _needs_records(before: Totals, now: Totals) -> bool:
    """A thread that has once had records pays a little at every switch for the rest of its life, since the kernel keeps
    its perf context. So it must first show that it has waits to place, and not too many."""
    elapsed_ns, turns = now.time_ns - before.time_ns, now.turns - before.turns
    has_waits = now.running_ns - before.running_ns < (1 - _LEAST_SHARE_OFF_CPU) * elapsed_ns
    return has_waits and 2 <= turns < MOST_SWITCHES_PER_S / 2 * elapsed_ns / 1e9


def _look_at(threads: dict[int, _Thread], tids: set[int], found: list[Wait]) -> None:
    for tid in tids:
        try:
            threads[tid].look(found)
        except OSError:
            threads.pop(tid).finish(found)


def _share_out_records(
    by_process: list[list[_Thread]], found: list[Wait], left_in_all: float = _MOST_SWITCHES_PER_S_IN_ALL
) -> None:
    """Main threads come first, and half of the buffers are kept for them."""
    most_buffers, allowances = _most_buffers(), [float(MOST_SWITCHES_PER_S)] * len(by_process)
    threads = [(thread, process) for process, own in enumerate(by_process) for thread in own]
    buffers = most_buffers - sum(thread.records is not None for thread, _ in threads)
    for thread, process in sorted(threads, key=lambda each: not each[0].is_main):
        allowance, kept_back = min(allowances[process], left_in_all), 0 if thread.is_main else most_buffers // 2
        if thread.records and ((thread.is_idle and not thread.is_main) or thread.switches_per_s > allowance):
            thread.stop_records(found)
        elif (
            not thread.records
            and thread.needs_records
            and thread.switches_per_s < allowance / 2
            and buffers > kept_back
        ):
            thread.start_records(found)
            buffers -= thread.records is not None
        if thread.records:
            allowances[process] -= thread.switches_per_s
            left_in_all -= thread.switches_per_s


def _most_buffers() -> int:
    """The kernel charges them to the user's locked memory, which the program may need for io_uring or perf."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY or os.geteuid() == 0:
        return _MOST_BUFFERS
    return min(_MOST_BUFFERS, int(limit * _SHARE_OF_LOCKED_MEMORY) // MAPPED_BYTES)


def _tids(process: PythonProcess) -> set[int]:
    with suppress(OSError):
        return set(map(int, os.listdir(f"/proc/{process.outer_pid}/task")))  # noqa: PTH208
    return set()


def _inner_tid(outer_tid: int) -> int:
    ids = processes.read(outer_tid, "status").partition(b"\nNSpid:")[2].partition(b"\n")[0].split()
    return int(ids[-1]) if ids else outer_tid


def until(waits: list[Wait], closed_ns: int) -> Iterator[Wait]:
    """Cuts them off where a window closed."""
    for wait in waits:
        span = wait.span
        if span.start_ns < closed_ns < span.end_ns:
            kept_ns, whole_ns = closed_ns - span.start_ns, span.duration_ns
            amounts = (amount * kept_ns // whole_ns for amount in (span.preempted_ns, span.blocked_ns))
            yield wait._replace(span=Span(span.start_ns, closed_ns, *amounts))
        elif span.start_ns < closed_ns:
            yield wait


def off_cpu_rows(waits: list[Wait], epoch_offset_ns: int, profiler_percent: int) -> Batch:
    import numpy as np

    from optap.records import OFF_CPU
    from optap.util.arrays import text_array

    states, sources = ("preempted", "blocked"), (WaitsFromSwitches.source, WaitsFromTotals.source)
    rows = [
        (state, sources.index(source), span.start_ns, span.duration_ns, amount, process.rank, process.pid, tid)
        for process, tid, source, span in waits
        for state, amount in enumerate((span.preempted_ns, span.blocked_ns))
        if amount
    ]
    state_codes, source_codes, start_ns, *others = np.array(rows, np.int64).reshape(-1, 8).T.copy()
    return OFF_CPU.batch(
        len(rows),
        state=text_array(state_codes, states),
        source=text_array(source_codes, sources),
        profiler_percent=profiler_percent * (state_codes == 0),
        start_ns=start_ns + epoch_offset_ns,
        **dict(zip(("duration_ns", "off_cpu_ns", "rank_id", "pid", "tid"), others, strict=True)),
    )
