"""The tables of `optap top` that show the latest readings of GPUs and processes. What is unknown is left blank."""

from __future__ import annotations

from rich.text import Text

from optap.analysis.throttle_reasons import throttled_by
from optap.monitor.jobs import JobSummary
from optap.sinks.terminal.grid import Cell, GridColumn, grid
from optap.sinks.terminal.top_panels import device_name
from optap.transport.health import DeviceHealth, GpuReading, ProcessReading
from optap.util.text import format_bytes


def gpu_rows(job: JobSummary) -> list[tuple[str, DeviceHealth, GpuReading]]:
    """Those that are throttled come first."""
    rows = [(host, device, device.reading) for host, device in job.devices if device.reading and _is_live(job)]
    return sorted(rows, key=lambda row: (not throttled_by(row[2]), row[1].rank_id))


def process_rows(job: JobSummary) -> list[tuple[str, ProcessReading]]:
    """The busiest come first."""
    return sorted(job.processes if _is_live(job) else [], key=lambda row: -row[1].cpu_percent)


def gpus_table(job: JobSummary, width: int, room: int) -> list[Text]:
    everything = gpu_rows(job)
    rows: list[list[Cell | str]] = [
        [
            device_name(device),
            str(device.rank_id),
            Cell(", ".join(throttled_by(gpu) or []).replace("_", " "), "bold red"),
            _figure(gpu.utilization_percent, "%"),
            "" if gpu.used_bytes is None else format_bytes(gpu.used_bytes),
            _figure(gpu.clock_mhz, " MHz", gpu.max_clock_mhz),
            _figure(gpu.power_watts, " W", gpu.power_limit_watts),
            _figure(gpu.temperature_celsius, " C"),
            host * (len(job.hosts) > 1),
        ]
        for host, device, gpu in everything[: room - 1]
    ]
    first = GridColumn(_heading("GPU", len(rows), len(everything)), floor=10, fills=True)
    figures = [GridColumn(heading, True) for heading in ("util", "used", "clock", "power", "temp")]
    columns = [first, GridColumn("rank", True), GridColumn("throttled", floor=9), *figures, GridColumn("host", floor=8)]
    return grid(columns, rows, width)


def processes_table(job: JobSummary, width: int, room: int) -> list[Text]:
    everything = process_rows(job)
    rows = [
        [
            it.process,
            str(it.pid),
            str(it.rank_id) if it.rank_id >= 0 else "",
            f"{it.cpu_percent}%",
            "" if it.resident_bytes is None else format_bytes(it.resident_bytes),
            *(_rate(amount, it.interval_ns) for amount in (it.read_bytes, it.written_bytes, it.disk_read_bytes)),
            host * (len(job.hosts) > 1),
        ]
        for host, it in everything[: room - 1]
    ]
    first = GridColumn(_heading("process", len(rows), len(everything)), floor=10, fills=True)
    figures = [GridColumn(it, True) for it in ("pid", "rank", "CPU", "resident", "read", "written", "from disk")]
    return grid([first, *figures, GridColumn("host", floor=8)], rows, width)


def _is_live(job: JobSummary) -> bool:
    return not job.is_over and job.state != "silent"


def _heading(noun: str, shown: int, count: int) -> str:
    return noun if shown == count else f"{noun}, {shown} of {count:,}"


def _figure(amount: int | None, unit: str, most: int | None = None) -> str:
    return "" if amount is None else f"{amount}{f'/{most}' if most else ''}{unit}"


def _rate(amount: int | None, interval_ns: int) -> str:
    return "" if amount is None else f"{format_bytes(amount * 10**9 // max(interval_ns, 1))}/s"
