"""Readings of GPUs and processes as the figures of exported metrics. Pids come and go, so processes go by rank."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

import pyarrow as pa

from optap.analysis.throttle_reasons import REASONS, throttled_by
from optap.transport.health import GpuReading
from optap.transport.status import Status

_GAUGES = {  # each family's column, and that column's unit in the family's
    "gpu_utilization_ratio": ("utilization_percent", 0.01),
    "gpu_memory_used_bytes": ("used_bytes", 1),
    "gpu_power_watts": ("power_watts", 1),
    "gpu_power_limit_watts": ("power_limit_watts", 1),
    "gpu_clock_hertz": ("clock_mhz", 1e6),
    "gpu_max_clock_hertz": ("max_clock_mhz", 1e6),
    "gpu_memory_clock_hertz": ("memory_clock_mhz", 1e6),
    "gpu_temperature_celsius": ("temperature_celsius", 1),
}
_COUNTERS = {
    "rank_cpu_seconds": ("cpu_ns", 1e-9),
    **{f"rank_{it}_bytes": (f"{it}_bytes", 1) for it in ("read", "written", "disk_read", "disk_written")},
}


class RankUsage:
    def __init__(self, most_ranks: int) -> None:
        self.totals: dict[tuple[str, int], float] = {}  # by family and rank
        self._most = most_ranks * len(_COUNTERS)

    def add(self, rows: pa.Table) -> None:
        sums = [(column, "sum") for column, _ in _COUNTERS.values()]
        for row in rows.group_by("rank_id", use_threads=False).aggregate(sums).to_pylist():
            for family, (column, unit) in _COUNTERS.items():
                key, amount = (family, row["rank_id"]), row[f"{column}_sum"]
                if amount is not None and (key in self.totals or len(self.totals) < self._most):
                    self.totals[key] = self.totals.get(key, 0) + max(0, amount) * unit


def gpu_figures(reading: GpuReading) -> Iterator[tuple[str, float, dict[str, str]]]:
    """Each with its family and its own labels. What is unknown has no series."""
    for family, (column, unit) in _GAUGES.items():
        if (figure := getattr(reading, column)) is not None:
            yield family, round(figure * unit, 2), {}
    if (reasons := throttled_by(reading)) is not None:
        yield from (("gpu_throttled", reason in reasons, {"reason": reason}) for reason in REASONS)


def resident_by_rank(statuses: Iterable[Status]) -> Counter[int]:
    sizes = Counter[int]()
    for process in (process for status in statuses for process in status.health.processes):
        if process.resident_bytes is not None:
            sizes[process.rank_id] += process.resident_bytes
    return sizes
