"""How busy and how full each device is."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np
import pyarrow as pa

from optap.query.intervals import Intervals
from optap.recording.batch_rows import clipped, equals, groups
from optap.records import DEVICES, KERNELS, MEMORY, OPS, TRANSFERS, Frame
from optap.transport.health import MAX_MEMBERS, DeviceHealth, GpuReading
from optap.util.arrays import Flags, Integers, raw_values

_RECENT_NS = 10 * 10**9
_MARK_EVERY_NS = _RECENT_NS // 100
_REPORTING_DELAY_NS = 10**9  # a device's records may be this late without it having been idle
_INTERVALS_KEPT = 1 << 17  # for all devices together


def _union(starts: Integers, ends: Integers) -> Intervals:
    """The work of one thread or one stream needs no sorting."""
    return Intervals(starts, ends) if (starts[1:] >= ends[:-1]).all() else Intervals.union(starts, ends)


class _BusyTime:
    """The length of a union of intervals that arrive in roughly their order, and the share of it that is recent."""

    def __init__(self) -> None:
        self.total_ns = 0
        self._latest = Intervals(np.empty(0, np.int64), np.empty(0, np.int64))
        self._marks: deque[tuple[int, int]] = deque()  # a time, and the total by then
        self._heard_at = 0

    def add(self, starts: Integers, ends: Integers, now: int, kept: int) -> None:
        known, first_ns = self._latest, int(starts.min())
        cut = int(np.searchsorted(known.ends, first_ns))
        touched = Intervals(known.starts[cut:], known.ends[cut:])
        merged = _union(np.concatenate([touched.starts, starts]), np.concatenate([touched.ends, ends]))
        if not self._marks:
            self._marks.append((first_ns, self.total_ns))
        self.total_ns += merged.total_ns - touched.total_ns
        self._latest = Intervals(
            np.concatenate([known.starts[:cut][-kept:], merged.starts[-kept:]])[-kept:],
            np.concatenate([known.ends[:cut][-kept:], merged.ends[-kept:]])[-kept:],
        )
        self._heard_at, end_ns = now, int(merged.ends[-1])
        if first_ns - self._marks[-1][0] > _REPORTING_DELAY_NS and not len(touched.starts) and len(known.ends):
            self._marks.append((first_ns, self.total_ns - merged.total_ns))  # the end of a long gap
        if len(self._marks) > 2 and self._marks[-1][0] - self._marks[-2][0] < _MARK_EVERY_NS:
            self._marks.pop()
        self._marks.append((end_ns, self.total_ns))
        while self._marks[1][0] < end_ns - _RECENT_NS:
            self._marks.popleft()

    def interrupt(self) -> None:
        self._marks.clear()

    def share(self, now: int) -> float | None:
        if not self._marks:
            return None
        first_ns, last_ns = self._marks[0][0], self._marks[-1][0]
        # Relative to the first mark, since a float cannot hold nanoseconds since the epoch.
        end = last_ns - first_ns + max(0, now - self._heard_at - _REPORTING_DELAY_NS)
        start = max(0, end - _RECENT_NS)
        times, totals = np.array([(time - first_ns, total) for time, total in self._marks]).T
        return round(min(1.0, float(self.total_ns - np.interp(start, times, totals)) / max(1, end - start)), 4)


class _TrackedDevice:
    def __init__(self, summary: dict[str, Any]) -> None:
        self.summary = summary
        self.busy: _BusyTime | None = None
        self.sampled_bytes: dict[str, int] = {}  # the latest of each allocator
        self.allocated_bytes: int | None = None

    def health(self, now: int, reading: GpuReading | None) -> DeviceHealth:
        summary = self.summary
        return DeviceHealth(
            rank_id=summary["rank_id"],
            runtime=clipped(summary["runtime"]),
            ordinal=summary["ordinal"],
            name=clipped(summary["name"]),
            simulated=summary["simulated"],
            busy_ns=self.busy.total_ns if self.busy else None,
            busy_share=self.busy.share(now) if self.busy else None,
            # A framework's allocator hands out what it took from the runtime, so the two are not added.
            used_bytes=max(self.sampled_bytes.values(), default=self.allocated_bytes),
            memory_bytes=max(0, summary["memory_bytes"] or 0) or None,
            reading=reading,
        )


class DeviceTracker:
    """An accelerator is busy while it runs a kernel or a transfer, and a rank's CPU while it runs an op."""

    def __init__(self) -> None:
        self._devices: dict[int, _TrackedDevice] = {}
        self._cpus: dict[int, _TrackedDevice] = {}  # by rank
        self.readings: dict[int, GpuReading] = {}

    def add(self, frame: Frame, rows: pa.RecordBatch, now: int) -> None:
        if frame is DEVICES:
            self._declare(rows)
        elif frame is OPS and self._cpus:
            outermost = raw_values(rows["parent"].is_null()) & raw_values(rows["finished"])
            self._add_work(self._cpus, "rank_id", rows, outermost, now)
        elif frame in (KERNELS, TRANSFERS):
            self._add_work(self._devices, "device", rows, ~equals(rows["timing"], "enqueue"), now)
        elif frame is MEMORY:
            self._add_memory(rows)

    def interrupt(self) -> None:
        for device in self._devices.values():
            if device.busy:
                device.busy.interrupt()

    def health(self, now: int) -> list[DeviceHealth]:
        """Of several processes that have had one device as one rank, the last stands for it."""
        found = (device.health(now, self.readings.get(number)) for number, device in self._devices.items())
        return list({(each.rank_id, each.runtime, each.ordinal): each for each in found}.values())

    def _declare(self, rows: pa.RecordBatch) -> None:
        for summary in rows.to_pylist():
            self._devices[summary["device"]] = device = _TrackedDevice(summary)
            if summary["runtime"] == "host":
                self._cpus[summary["rank_id"]] = device
            if len(self._devices) > MAX_MEMBERS:
                del self._devices[next(iter(self._devices))]

    def _add_work(
        self, devices: dict[int, _TrackedDevice], key: str, rows: pa.RecordBatch, counts: Flags, now: int
    ) -> None:
        chosen = slice(None) if counts.all() else np.flatnonzero(counts)
        keys, starts, durations = (rows[name].to_numpy()[chosen] for name in (key, "start_ns", "duration_ns"))
        ends = starts + durations
        for number, places in groups(keys):
            device = devices.get(number)
            # What gloo runs on the CPU is mostly waiting.
            if device and (devices is self._cpus or device.summary["runtime"] != "host"):
                device.busy = device.busy or _BusyTime()
                device.busy.add(starts[places], ends[places], now, _INTERVALS_KEPT // max(8, len(self._devices)))

    def _add_memory(self, rows: pa.RecordBatch) -> None:
        sizes = np.maximum(rows["bytes"].fill_null(0).to_numpy(), 0)
        samples, frees = equals(rows["event"], "sample"), equals(rows["event"], "free")
        changes, allocators = np.where(frees, -sizes, sizes), rows["allocator"].indices.fill_null(-1).to_numpy()
        for number, places in groups(rows["device"].to_numpy()):
            if device := self._devices.get(number):
                sampled = samples[places]
                for code, own in groups(allocators[places][sampled]) if sampled.any() else ():
                    name = rows["allocator"].dictionary[code].as_py() if code >= 0 else ""
                    device.sampled_bytes[name] = int(sizes[places][sampled][own][-1])
                if not sampled.all():
                    change = int(changes[places][~sampled].sum())
                    device.allocated_bytes = min(max(0, (device.allocated_bytes or 0) + change), 2**62)
