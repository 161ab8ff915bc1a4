"""Every metric that optap exports, declared once, and the span that it exports for a step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from optap.util.text import printable

STEP_BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 60.0, 300.0)


class Family(NamedTuple):
    kind: Literal["counter", "gauge", "histogram"]
    description: str


FAMILIES = {
    "sessions": Family("gauge", "Sessions in each state, also those that have no label of their own."),
    "session_state": Family("gauge", "1, labelled with the session's state."),
    "session_hung": Family("gauge", "1 while the job hangs."),
    "hang_culprit_since_seconds": Family("gauge", "The Unix time at which a rank that holds up a job last advanced."),
    "ranks": Family("gauge", "Ranks in each state."),
    "rank_idle_seconds": Family("gauge", "Recording time since the rank last finished any work."),
    "rank_step": Family("gauge", "The last step that the rank finished."),
    "step_duration_seconds": Family("histogram", "Steps of all ranks."),
    "op_calls": Family("counter", "Ops that ended."),
    "op_self_seconds": Family("counter", "Host time in ops, less that in their children."),
    "kernel_calls": Family("counter", "Kernels that ran."),
    "kernel_seconds": Family("counter", "Device time in kernels."),
    "device_busy_seconds": Family("counter", "Time with a kernel or transfer running; for a CPU, with an op running."),
    "device_memory_used_bytes": Family("gauge", "Memory that the rank has allocated on the device."),
    "device_memory_capacity_bytes": Family("gauge", "The device's memory."),
    "gpu_utilization_ratio": Family("gauge", "The share of time with some kernel running, by the driver."),
    "gpu_memory_used_bytes": Family("gauge", "The GPU's memory in use, by any program."),
    "gpu_power_watts": Family("gauge", "The card's draw."),
    "gpu_power_limit_watts": Family("gauge", "The limit in force."),
    "gpu_clock_hertz": Family("gauge", "The clock of its cores."),
    "gpu_max_clock_hertz": Family("gauge", "The highest that can be."),
    "gpu_memory_clock_hertz": Family("gauge", "The clock of its memory."),
    "gpu_temperature_celsius": Family("gauge", "The temperature of its chip."),
    "gpu_throttled": Family("gauge", "1 while the reason holds down the clock of a GPU that has work."),
    "rank_resident_bytes": Family("gauge", "The resident memory of the rank's processes, added up."),
    "rank_cpu_seconds": Family("counter", "Their time on cores."),
    "rank_read_bytes": Family("counter", "What they read, pipes and caches included."),
    "rank_written_bytes": Family("counter", "What they wrote."),
    "rank_disk_read_bytes": Family("counter", "What they had fetched from block devices."),
    "rank_disk_written_bytes": Family("counter", "What they wrote for block devices."),
    "records": Family("counter", "Records that reached this exporter."),
    "dropped_records": Family("counter", "Records that were produced and not stored."),
    "invalid_records": Family("counter", "Records with impossible times."),
    "daemon_connected": Family("gauge", "1 while the daemon is connected to its broker."),
    "daemon_sessions_open": Family("gauge", "Sessions that are being written."),
    "daemon_producers": Family("gauge", "Running producers in those sessions."),
    "daemon_backlog_records": Family("gauge", "Records taken in and not yet on disk."),
    "daemon_store_bytes": Family("gauge", "The size of the store."),
    "daemon_packets": Family("counter", "Messages received."),
    "daemon_packet_bytes": Family("counter", "Their size."),
    "daemon_rejected_packets": Family("counter", "Messages that were malformed or over a limit."),
    "daemon_refused_sessions": Family("counter", "Attempts to open a session that were refused."),
    "daemon_stored_records": Family("counter", "Records written and synced."),
    "daemon_commits": Family("counter", "Commits to the store."),
    "daemon_commit_errors": Family("counter", "Commits that failed, as on a full disk."),
    "daemon_removed_sessions": Family("counter", "Sessions removed by retention."),
    "daemon_broker_restarts": Family("counter", "Restarts of the embedded broker."),
    "sink_missed_records": Family("counter", "Records that were stored, but that a sink was too slow for."),
    "otlp_dropped_spans": Family("counter", "Step spans that were not delivered."),
}


class Distribution(NamedTuple):
    counts: list[int]  # up to each of STEP_BOUNDS_S and above the one before, and then the rest
    total: float


class Point(NamedTuple):
    family: str
    labels: dict[str, str]
    value: float | Distribution
    since_ns: int  # when counting began

    @classmethod
    def of(cls, family: str, value: float | Distribution, since_ns: int, /, **labels: object) -> Point:
        spelled = {
            key: str(each).lower() if type(each) is bool else printable(str(each)) for key, each in labels.items()
        }
        return cls(family, spelled, int(value) if isinstance(value, bool) else value, since_ns)


class StepSpan(NamedTuple):
    session: str
    step: int
    start_ns: int
    duration_ns: int
    source: str
    rank_id: int
    pid: int


def by_family(points: Iterable[Point]) -> Iterator[tuple[str, Family, list[Point]]]:
    """With their full names. Labels can coincide, as for two rank 0s on one host, and a series may appear only once."""
    series: dict[str, dict[object, Point]] = {family: {} for family in FAMILIES}
    for point in points:
        series[point.family][tuple(point.labels.values())] = point
    return ((f"optap_{name}", FAMILIES[name], list(found.values())) for name, found in series.items() if found)
