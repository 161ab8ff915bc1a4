"""Rows of `metrics` as counter events."""

from __future__ import annotations

from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc

from optap.analysis.throttle_reasons import throttled_by
from optap.sinks.perfetto.spelling import joined, value
from optap.transport.health import GpuReading

_LEVELS = {  # each counter's name and unit
    "utilization_percent": ("GPU utilization", "%"),
    "used_bytes": ("GPU memory", "bytes"),
    "power_watts": ("power", "W"),
    "clock_mhz": ("clock", "MHz"),
    "memory_clock_mhz": ("memory clock", "MHz"),
    "temperature_celsius": ("temperature", "C"),
    "cpu_percent": ("CPU", "%"),
    "resident_bytes": ("resident memory", "bytes"),
}
_AMOUNTS = {
    "read_bytes": "read",
    "written_bytes": "written",
    "disk_read_bytes": "disk read",
    "disk_written_bytes": "disk written",
}


def counters(rows: pa.Table, where: pa.Array) -> Iterator[pa.Array]:
    """An unknown figure has no event."""
    figures = {counter: rows[column] for column, counter in _LEVELS.items()}
    seconds = pc.divide(rows["interval_ns"].cast(pa.float64(), safe=False), 1e9)
    for column, name in _AMOUNTS.items():
        figures[name, "bytes/s"] = pc.round(pc.divide(rows[column].cast(pa.float64(), safe=False), seconds))
    reasons = (throttled_by(GpuReading(**row)) for row in rows.select(GpuReading.__struct_fields__).to_pylist())
    figures["throttled", "flag"] = pa.array([None if it is None else int(bool(it)) for it in reasons], pa.int64())
    for (name, unit), column in figures.items():
        yield joined(f',\n{{"ph":"C","name":"{name}"', where, f',"args":{{"{unit}":', value(column), "}}").drop_null()
