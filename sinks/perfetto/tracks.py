"""Gives each process, device, thread and stream a track of its own, and remembers what to call it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import numpy as np
import pyarrow as pa

from optap.hardware.device_names import device_names
from optap.query.filters import THREAD, rows_by_place
from optap.query.intervals import bounds
from optap.sinks.perfetto.lanes import LaneAssigner
from optap.util.arrays import Integers

# Linux's ids are below this, so a number made by adding it takes no real thread's place.
_STRIDE = 1 << 22


class Tracks:
    """Tracks keep their real numbers where those are free: ranks on different hosts may share a pid.

    Rows that share tracks must come together, and later ones only after earlier ones.
    """

    def __init__(self, devices: list[dict[str, Any]]) -> None:
        self._devices = {row["device"]: row for row in devices}
        self._device_names = device_names(devices, with_rank=False)
        self._numbers: dict[Hashable, int] = {}
        self._first_contexts: dict[tuple[int, int], int] = {}  # two contexts may number a stream alike
        self._taken: set[tuple[int | None, int]] = set()
        self._lanes: dict[tuple[int, str], LaneAssigner] = defaultdict(LaneAssigner)
        self._names: list[dict[str, Any]] = []

    def threads(self, rows: pa.Table) -> tuple[Integers, Integers]:
        pids, tids = np.empty((2, rows.num_rows), np.int64)
        for (rank, pid, tid), chosen in rows_by_place(rows, THREAD):
            pids[chosen] = process = self._host(rank, pid)
            tids[chosen] = self._in_lanes(process, f"thread {tid}", tid, rows, chosen)
        return pids, tids

    def beside_threads(self, label: str, rows: pa.Table) -> tuple[Integers, Integers]:
        """For ranges, steps and memory events, which need not nest with a thread's ops."""
        pids, tids = np.empty((2, rows.num_rows), np.int64)
        keys = [name for name in THREAD if name in rows.column_names]
        for (rank, pid, *tid), chosen in rows_by_place(rows, keys):
            pids[chosen] = process = self._host(rank, pid)
            name = f"{label} of thread {tid[0]}" if tid else label
            tids[chosen] = self._in_lanes(process, name, (tid or [pid])[0] % _STRIDE + _STRIDE, rows, chosen)
        return pids, tids

    def beside_thread(self, label: str, rank: int, pid: int, tid: int) -> tuple[int, int]:
        """For slices that are known to nest."""
        process = self._host(rank, pid)
        return process, self._track(process, f"{label} of thread {tid}", tid % _STRIDE + _STRIDE)

    def streams(self, rows: pa.Table) -> tuple[Integers, Integers]:
        pids, tids = np.empty((2, rows.num_rows), np.int64)
        for (device, context, stream), chosen in rows_by_place(rows, ["device", "context", "stream"]):
            pids[chosen] = process = self._device(device)
            is_first = self._first_contexts.setdefault((device, stream), context) == context
            name = f"stream {stream}" if is_first else f"stream {stream} of context {context}"
            tids[chosen] = self._in_lanes(process, name, stream, rows, chosen)
        return pids, tids

    def devices(self, rows: pa.Table) -> Integers:
        pids = np.empty(rows.num_rows, np.int64)
        for (device,), chosen in rows_by_place(rows, ["device"]):
            pids[chosen] = self._device(device)
        return pids

    def metadata_events(self) -> list[dict[str, Any]]:
        return self._names

    def _host(self, rank: int, pid: int) -> int:
        return self._track(None, f"{f'rank {rank}' if rank >= 0 else 'no rank'}, process {pid}", pid, order=2 * rank)

    def _device(self, device: int) -> int:
        row = self._devices.get(device, {"rank_id": 0, "name": "unknown", "simulated": False})
        known_as = self._device_names.get(device, f"device {device}")
        name = f"rank {row['rank_id']}, {known_as}: {row['name']}{' (simulated)' * row['simulated']}"
        return self._track(None, name, device % _STRIDE + _STRIDE, order=2 * row["rank_id"] + 1)

    def _in_lanes(self, process: int, name: str, wanted: int, rows: pa.Table, chosen: Integers) -> Integers:
        lanes = self._lanes[process, name].place(*bounds(rows.select(["start_ns", "duration_ns"]).take(chosen)))
        names = [name, *(f"{name}, overlapping ({lane})" for lane in range(1, lanes.max() + 1))]
        return np.array([self._track(process, name, wanted) for name in names], np.int64)[lanes]

    def _track(self, process: int | None, name: str, wanted: int, order: int | None = None) -> int:
        """A thread of `process`, or a process if that is None."""
        if (process, name) not in self._numbers:
            number = wanted if 0 < wanted < 2**30 else wanted % _STRIDE + _STRIDE  # 0 is the idle thread to Perfetto
            while (process, number) in self._taken:
                number = number + 1 if number >= _STRIDE else number + _STRIDE
            self._taken.add((process, number))
            self._numbers[process, name] = number
            kind, pid, tid = ("process", number, 0) if process is None else ("thread", process, number)
            for what, args in (("name", name), ("sort_index", wanted % _STRIDE if order is None else order)):
                self._names.append(
                    {"ph": "M", "name": f"{kind}_{what}", "pid": pid, "tid": tid, "ts": 0, "args": {what: args}}
                )
        return self._numbers[process, name]
