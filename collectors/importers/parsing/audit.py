"""Checks that need a whole trace, in any format: tasks that cannot have lasted so long, and launches with no task."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from optap.collectors.importers.format import ImportContext
from optap.collectors.importers.parsing.runs import ABSENT, Lookup
from optap.records import KERNELS, MAX_TIME, RUNTIME_CALLS, TRANSFERS, Batch, Frame
from optap.util.arrays import Flags, Integers
from optap.util.text import format_duration, plural

_LAUNCH, _DEVICE_SYNC, _OTHER_SYNC, _CAPTURE_BEGIN, _CAPTURE_END = range(5)
_CALLS = {
    _LAUNCH: re.compile(r"^(cuda|cu|hip)\w*Launch\w*Kernel|^(cuda|cu|hip)GraphLaunch"),
    _DEVICE_SYNC: re.compile(r"(Device|Ctx)Synchronize|SynchronizeDevice"),
    _OTHER_SYNC: re.compile(r"Synchronize"),
    _CAPTURE_BEGIN: re.compile(r"StreamBeginCapture"),
    _CAPTURE_END: re.compile(r"StreamEndCapture"),
}
_CALL = np.dtype([*((name, "i8") for name in ("process", "id", "start", "end")), ("kind", "i1")])
_TASK = np.dtype(
    [
        *((name, "i8") for name in ("process", "call", "start", "end", "device", "stream")),
        *((name, "?") for name in ("is_kernel", "measured", "communication")),
    ]
)
_Rows = npt.NDArray[np.void]

_OVERLAP_NS = 100_000  # a kernel may start a little before the one ahead of it has ended
_CLOCK_SKEW_NS = 10_000_000  # between host and device
_MANY_TASKS = 8
_LOST_SHARE, _LEAST_LOST = 0.1, 10  # a trace's last launches may not have run by its end


class Audit:
    """Tasks wait in a temporary file until all are known. A few numbers for each stay in memory."""

    def __init__(self, context: ImportContext) -> None:
        self._context = context
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._held: list[tuple[Frame, int]] = []  # and its size in the file
        self._calls, self._tasks = [np.empty(0, _CALL)], [np.empty(0, _TASK)]

    def close(self) -> None:
        self._file.close()

    def holds_back(self, batch: Batch) -> bool:
        table = batch.table
        if batch.frame is RUNTIME_CALLS:
            self._calls += map(_calls_in, table.to_batches())
        if batch.frame not in (KERNELS, TRANSFERS) or not len(table):
            return False
        self._tasks.append(_tasks_in(batch))
        stream = pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, table.schema) as writer:
            writer.write_table(table)
        self._held.append((batch.frame, self._file.write(stream.getvalue())))
        return True

    def released(self) -> Iterator[Batch]:
        """The tasks that were held back, less the impossible ones."""
        calls, tasks = np.concatenate(self._calls), np.concatenate(self._tasks)
        self._calls, self._tasks = [], []
        calls = calls[np.lexsort((calls["start"], calls["process"]))]
        order = np.argsort(tasks["process"], kind="stable")
        impossible, lost = np.zeros(len(tasks), np.bool_), {}
        for process in np.union1d(calls["process"], tasks["process"]).tolist():
            own_calls = calls[slice(*np.searchsorted(calls["process"], [process, process + 1]))]
            rows = order[slice(*np.searchsorted(tasks["process"], [process, process + 1], sorter=order))]
            impossible[rows] = _overruns(tasks[rows], own_calls)
            lost[process] = _lost_launches(tasks[rows], own_calls)
        self._warn_of_launches(lost)
        self._warn_of_overruns((tasks["end"] - tasks["start"])[impossible])
        self._file.seek(0)
        first = 0
        for frame, size in self._held:
            table = pa.ipc.open_stream(self._file.read(size)).read_all()
            left_out = impossible[first : (first := first + len(table))]
            yield Batch(frame, table.filter(~left_out) if left_out.any() else table)

    def _warn_of_launches(self, lost: dict[int, int]) -> None:
        if count := sum(lost.values()):
            ranks = sorted({process >> 32 for process, own in lost.items() if own})
            several = len({process >> 32 for process in lost}) > 1
            where = f" (rank {', '.join(map(str, ranks[:8]))}{', ...' * (len(ranks) > 8)})" * several
            self._context.warn(
                f"{count:,} {'launch has' if count == 1 else 'launches have'} no kernel in the trace{where}, so device "
                "time is missing: the profiler could not trace the device, or lost its records"
            )

    def _warn_of_overruns(self, durations: Integers) -> None:
        if len(durations):
            self._context.invalid += len(durations)
            self._context.warn(
                f"left out {plural(len(durations), 'device task')} whose duration, of up to "
                f"{format_duration(int(durations.max()))}, runs past later work on its stream or the sync after it"
            )


def _process(rows: pa.Table | pa.RecordBatch) -> Integers:
    processes: Integers = rows["rank_id"].to_numpy() << 32 | rows["pid"].to_numpy() & 0xFFFFFFFF
    return processes


def _calls_in(rows: pa.RecordBatch) -> _Rows:
    names = rows["name"].dictionary.to_pylist()
    kinds = [next((kind for kind, known in _CALLS.items() if known.search(name[:200])), ABSENT) for name in names]
    calls = np.empty(len(rows), _CALL)
    calls["process"], calls["id"], calls["start"] = _process(rows), rows["id"], rows["start_ns"]
    calls["end"] = calls["start"] + rows["duration_ns"].to_numpy()
    calls["kind"] = np.array(kinds, np.int8)[rows["name"].indices.to_numpy()]
    succeeded = np.asarray(rows["finished"]) & (rows["status"].fill_null(0).to_numpy() == 0)
    return np.compress((calls["kind"] != ABSENT) & succeeded, calls)


def _tasks_in(batch: Batch) -> _Rows:
    rows = batch.table
    tasks = np.empty(len(rows), _TASK)
    tasks["process"], tasks["call"], tasks["start"] = _process(rows), rows["call"].fill_null(ABSENT), rows["start_ns"]
    tasks["end"] = tasks["start"] + rows["duration_ns"].to_numpy()
    tasks["device"], tasks["stream"], tasks["is_kernel"] = rows["device"], rows["stream"], batch.frame is KERNELS
    tasks["measured"] = pc.equal(rows["timing"], "device")
    tasks["communication"] = rows["communication"] if batch.frame is KERNELS else False
    return tasks


def _overruns(tasks: _Rows, calls: _Rows) -> Flags:
    """Of one process's tasks. Either sign alone has innocent causes, so it must then be glaring.

    A file's stream may stand for several, or for a graph's branches, and the host's clock is not quite the device's.
    """
    starts, ends = tasks["start"], tasks["end"]
    if not (ends - starts > _OVERLAP_NS).any():
        return np.zeros(len(tasks), np.bool_)
    issued = Lookup.of(calls["id"], calls["start"]).get(tasks["call"])
    issued = np.where(issued == ABSENT, starts, issued)

    def overrun_ns(*kinds: int) -> Integers:
        """How long after the return of a sync that began once it was queued, and did not return before it began."""
        syncs = calls[np.isin(calls["kind"], kinds)]
        returned = _least_from(syncs["end"])[np.searchsorted(syncs["start"], issued, "right")]
        return np.where(returned > starts, ends - returned, 0)

    # A sync may be for another stream, or another of the process's devices.
    past_any_sync = overrun_ns(_DEVICE_SYNC, _OTHER_SYNC) > _OVERLAP_NS
    past_device_ns = overrun_ns(_DEVICE_SYNC) * (len(np.unique(tasks["device"])) == 1)
    overtaken_by, by_later_launch = _overtakers(tasks)
    others_end = max(ends[overtaken_by == 0].max(initial=0), calls["end"].max(initial=0))
    outlasts_trace = ends - others_end > max(others_end - starts.min(), _CLOCK_SKEW_NS)
    impossible: Flags = tasks["measured"] & (
        (by_later_launch & past_any_sync)
        | ((overtaken_by > 0) & (past_device_ns > np.maximum(_OVERLAP_NS, (ends - starts) // 2)))
        | (past_device_ns > np.maximum(_CLOCK_SKEW_NS, (ends - starts) // 2))
        | ((overtaken_by >= _MANY_TASKS) & outlasts_trace & ~tasks["communication"])  # which may well hang
    )
    return impossible


def _overtakers(tasks: _Rows) -> tuple[Integers, Flags]:
    """If a task outlasts later ones on its stream: how many began meanwhile, and whether one is a later launch's."""
    order = np.lexsort((tasks["start"], tasks["stream"], tasks["device"]))
    counts, by_later_launch = np.zeros(len(tasks), np.int64), np.zeros(len(tasks), np.bool_)
    changes = (np.diff(tasks["device"][order]) != 0) | (np.diff(tasks["stream"][order]) != 0)
    for rows in np.split(order, np.flatnonzero(changes) + 1):
        starts, ends, calls = (tasks[name][rows] for name in ("start", "end", "call"))
        if tasks["stream"][rows[0]] >= 0:
            # Neighbours with no known launch may be one graph.
            firsts = np.r_[np.flatnonzero(calls[1:] != calls[:-1]) + 1, len(rows)]
            nexts, least_ends = np.arange(1, len(rows) + 1), _least_from(ends)
            by_later_launch[rows] = least_ends[firsts[np.searchsorted(firsts, nexts)]] < ends - _OVERLAP_NS
            counts[rows] = np.where(least_ends[nexts] < ends - _OVERLAP_NS, np.searchsorted(starts, ends) - nexts, 0)
    return counts, by_later_launch


def _least_from(times: Integers) -> Integers:
    """From each position on, and from the one past the end."""
    return np.minimum.accumulate(np.r_[times, MAX_TIME][::-1])[::-1]


def _lost_launches(tasks: _Rows, calls: _Rows) -> int:
    """Of one process's calls, which come in order. Zero for the few that any trace may have."""
    is_captured = np.cumsum(calls["kind"] == _CAPTURE_BEGIN) > np.cumsum(calls["kind"] == _CAPTURE_END)
    launches = calls[(calls["kind"] == _LAUNCH) & ~is_captured]
    if not len(launches):
        return 0
    # A runtime's launch and the driver's inside it are one.
    is_outer = np.r_[True, launches["end"][1:] > np.maximum.accumulate(launches["end"])[:-1]]
    has_task = np.logical_or.reduceat(np.isin(launches["id"], tasks["call"]), np.flatnonzero(is_outer))
    lost = int(np.count_nonzero(~has_task) - np.count_nonzero(tasks["is_kernel"] & (tasks["call"] == ABSENT)))
    return lost if lost >= max(_LEAST_LOST, _LOST_SHARE * len(has_task)) or not tasks["is_kernel"].any() else 0
