"""Estimates how much of the program's waiting for a core is optap's own doing."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import NamedTuple

_LEAST_INTERVAL_NS = 500_000_000  # the machine's totals are in ticks of 10 ms
_BUSY_FIELDS = (1, 2, 3)  # user, nice and system


class Usage(NamedTuple):
    """Running totals, in nanoseconds."""

    own: int  # optap's time on cores
    machine: int
    program: int
    waited: int  # by the program, for a core


def own_percent(before: Usage, now: Usage) -> int:
    """No more than the time that optap ran, and only its part of all that ran beside the program."""
    own, machine, program, waited = (after - earlier for earlier, after in zip(before, now, strict=True))
    return round(100 * own / max(machine - program, own, waited, 1))


class OwnLoad:
    def __init__(self) -> None:
        self._since_ns, self._usage, self._percent = time.monotonic_ns(), _usage(0, 0), 0

    def percent(self, program_ns: int, waited_ns: int) -> int:
        """Of the latest waits, given the program's totals."""
        if (now_ns := time.monotonic_ns()) - self._since_ns >= _LEAST_INTERVAL_NS:
            before, self._usage, self._since_ns = self._usage, _usage(program_ns, waited_ns), now_ns
            self._percent = own_percent(before, self._usage) if before and self._usage else 0
        return self._percent


def _usage(program_ns: int, waited_ns: int) -> Usage | None:
    try:
        with Path("/proc/stat").open("rb") as file:
            ticks = file.readline().split()
    except OSError:  # systemd's ProcSubset hides it
        return None
    machine_ns = sum(int(ticks[field]) for field in _BUSY_FIELDS) * 10**9 // os.sysconf("SC_CLK_TCK")
    return Usage(time.process_time_ns(), machine_ns, program_ns, waited_ns)
