"""Estimates how much of the program's waiting for a core is optap's own doing."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import NamedTuple

_LEAST_INTERVAL_NS = 500_000_000  # the kernel's totals are in ticks of 10 ms
_BUSY_FIELDS, _IDLE_FIELDS = (1, 2, 3), (4, 5)  # user, nice and system; idle and iowait


class Usage(NamedTuple):
    """Running totals, in nanoseconds."""

    elapsed: int
    own: int  # optap's time on cores
    busy: int  # of the cores that optap may use
    idle: int
    program: int
    waited: int  # by the program, for a core


def own_percent(before: Usage, now: Usage) -> int:
    """No more than optap ran while no core was spare, and only its part of all that ran beside the program."""
    elapsed, own, busy, idle, program, waited = (after - earlier for earlier, after in zip(before, now, strict=True))
    crowded = max(0, 1 - (idle + own) / elapsed)  # at least this much of the time, had optap not run
    return round(100 * min(own * crowded / max(waited, 1), own / max(busy - program, own, 1)))


class OwnLoad:
    def __init__(self) -> None:
        self._usage, self._percent = _usage(0, 0), 0

    def percent(self, program_ns: int, waited_ns: int) -> int:
        """Of the latest waits, given the program's totals."""
        if (before := self._usage) and time.monotonic_ns() - before.elapsed >= _LEAST_INTERVAL_NS:
            self._usage = _usage(program_ns, waited_ns)
            self._percent = own_percent(before, self._usage) if self._usage else 0
        return self._percent


def _usage(program_ns: int, waited_ns: int) -> Usage | None:
    try:
        lines = Path("/proc/stat").read_text().splitlines()
    except OSError:  # systemd's ProcSubset hides it
        return None
    allowed, tick_ns = {f"cpu{core}" for core in os.sched_getaffinity(0)}, 10**9 // os.sysconf("SC_CLK_TCK")
    cores = [line.split() for line in lines if line.partition(" ")[0] in allowed]
    busy, idle = (
        sum(int(it[at]) for it in cores for at in fields) * tick_ns for fields in (_BUSY_FIELDS, _IDLE_FIELDS)
    )
    return Usage(time.monotonic_ns(), time.process_time_ns(), busy, idle, program_ns, waited_ns) if cores else None
