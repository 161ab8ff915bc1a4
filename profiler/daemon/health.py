"""How the daemon is doing. Only the daemon writes it, and any thread may read it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from optap.monitor.families import FAMILIES, Point


@dataclass
class Health:
    connected: bool = False
    sessions_open: int = 0
    producers: int = 0  # that are running, in those sessions
    backlog_records: int = 0  # taken in, and not yet on disk
    store_bytes: int = 0

    # Totals since the daemon started.
    packets: int = 0
    packet_bytes: int = 0
    rejected_packets: int = 0
    refused_sessions: int = 0  # each attempt to open one
    stored_records: int = 0
    commits: int = 0
    commit_errors: int = 0
    removed_sessions: int = 0
    broker_restarts: int = 0
    missed_records: dict[str, int] = field(default_factory=dict)  # by the sink that was too slow for them


def health_points(health: Health, since_ns: int) -> Iterator[Point]:
    for family in FAMILIES:
        if family.startswith("daemon_"):
            yield Point.of(family, getattr(health, family.removeprefix("daemon_")), since_ns)
    for sink, records in dict(health.missed_records).items():
        yield Point.of("sink_missed_records", records, since_ns, sink=sink)
