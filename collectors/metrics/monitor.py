"""Adds the readings to a collector's harvests: the latest for live views, and all of them as rows of `metrics`."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import msgspec

from optap.collectors.metrics.gpus import Gpu, Gpus
from optap.collectors.metrics.poller import Poller, Reading
from optap.collectors.metrics.processes import Followed, Processes
from optap.plugins import Harvest
from optap.transport.health import GpuReading, ProcessReading

if TYPE_CHECKING:
    from optap.records import Batch

_ROWS_EVERY_S = 10.0  # a file for each reading would cost far more than the reading
_HUNG_AFTER_S = 10.0
_THRIFTY_SLOWNESS = 3


class Monitor:
    def __init__(
        self, find_pids: Callable[[], Iterable[int]], epoch_offset_ns: int, began_s: float, is_thrifty: bool = False
    ) -> None:
        """`began_s` is when the session began, in seconds since boot."""
        self._epoch_offset_ns, self._slowness = epoch_offset_ns, _THRIFTY_SLOWNESS if is_thrifty else 1
        self._processes, self._gpus = Processes(find_pids, round(began_s * 1e9)), Gpus()
        self._of_processes = Poller("optap-processes", self._processes.read, self._slowness)
        self._pythons: set[int] = set()
        self._taken: list[Reading[Followed, ProcessReading]] = []
        self._of_gpus: Poller[Gpu, GpuReading] | None = None
        self._rows_due_s = time.monotonic() + self._slowness * _ROWS_EVERY_S
        self._dropped, self._has_hung, self._has_ended = 0, False, False

    def collect(self, harvest: Harvest, pythons: Mapping[int, tuple[int, int]], *, final: bool) -> None:
        """`pythons` gives their own pid and their rank, by the pid that optap sees."""
        if self._has_ended:
            return
        if final:
            self.stop()
            self._of_processes.look()
        self._follow_gpus(harvest)
        if arrived := pythons.keys() - self._pythons:
            self._processes.add(arrived)
        self._pythons = {*pythons}
        ranks = {process.pid: process.rank_id for process in harvest.processes}
        self._taken += (news := self._of_processes.take())
        for process in {reading.of for reading in news}.union([*self._processes.followed.values()]):
            known = (process.pid, ranks.get(process.pid, process.rank))
            process.pid, process.rank = pythons.get(process.outer_pid, known)
        if final or time.monotonic() >= self._rows_due_s:
            self._hand_over(harvest)
        if not final:
            harvest.process_readings = [
                msgspec.structs.replace(figures, rank_id=process.best_rank, pid=process.pid)
                for _, process, figures in self._of_processes.latest()
            ]
            latest = self._of_gpus.latest() if self._of_gpus else []
            harvest.gpu_readings = {gpu.device: figures for _, gpu, figures in latest}

    def stop(self) -> None:
        self._has_ended = True
        self._of_processes.stop()
        if self._of_gpus:
            self._of_gpus.stop()

    def _follow_gpus(self, harvest: Harvest) -> None:
        gpus = self._gpus
        for device in (row for frame, table in harvest.batches if frame.name == "devices" for row in table.to_pylist()):
            gpus.add(device)
        gpus.remove({pid for pid, life in {it.pid: it.life for it in harvest.processes}.items() if life != "alive"})
        if gpus.in_use and not self._of_gpus and not self._has_ended:
            self._of_gpus = Poller("optap-gpus", gpus.read, self._slowness)
        while gpus.troubles:
            harvest.warnings.append(gpus.troubles.popleft())
        if self._of_gpus and self._of_gpus.stuck_s > _HUNG_AFTER_S and not self._has_hung:
            self._has_hung = True
            harvest.warnings.append(f"GPU metrics are missing: the driver has not answered for {_HUNG_AFTER_S:.0f} s")

    def _hand_over(self, harvest: Harvest) -> None:
        def row(monotonic_ns: int, figures: msgspec.Struct, **place: int) -> dict[str, Any]:
            return {**msgspec.structs.asdict(figures), "start_ns": monotonic_ns + self._epoch_offset_ns, **place}

        rows = [row(at, figures, rank_id=it.best_rank, pid=it.pid) for at, it, figures in self._taken]
        self._taken = []
        for at, gpu, reading in self._of_gpus.take() if self._of_gpus else ():
            rows.append(row(at, reading, device=gpu.device, rank_id=gpu.rank_id, pid=gpu.pid))
        if rows:
            harvest.batches.append(_batch(sorted(rows, key=lambda row: row["start_ns"])))
        dropped = sum(poller.dropped for poller in (self._of_processes, self._of_gpus) if poller)
        harvest.dropped += dropped - self._dropped
        self._dropped, self._rows_due_s = dropped, time.monotonic() + self._slowness * _ROWS_EVERY_S


def _batch(rows: list[dict[str, Any]]) -> Batch:
    """Not through pa.array, which would have a short run wait for pandas."""
    import numpy as np

    from optap.records import METRICS, int_array, text_array

    columns: dict[str, Any] = {}
    for column in METRICS.columns:
        values: list[Any] = [row.get(column.name) for row in rows]
        if column.type == "text":
            columns[column.name] = text_array(np.arange(len(values)), values)
        elif values.count(None) < len(values):
            present = np.array([value is not None for value in values]) if None in values else None
            columns[column.name] = int_array(np.array([value or 0 for value in values]), present)
    return METRICS.batch(len(rows), **columns)
