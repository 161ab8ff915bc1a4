"""Reads the CPU time, memory and I/O of the program's processes from /proc."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from optap.transport.health import ProcessReading
from optap.util import text

_IO = {"read_bytes": 1, "written_bytes": 3, "disk_read_bytes": 9, "disk_written_bytes": 11}  # words of /proc/PID/io
_TICK_NS, _PAGE_BYTES = 10**9 // os.sysconf("SC_CLK_TCK"), os.sysconf("SC_PAGE_SIZE")
_LEAST_INTERVAL_NS = 10 * _TICK_NS  # CPU time comes in ticks


class _Totals(NamedTuple):
    at_ns: int
    cpu_ns: int
    io: dict[str, int]  # empty for another user's process


@dataclass(eq=False)
class Followed:
    outer_pid: int
    started_ns: int
    pid: int  # as it knows itself, and as its rows have it
    parent: Followed | None = None
    totals: _Totals | None = None  # at its last reading
    rank: int | None = None
    reaped: dict[str, int] = field(default_factory=dict)  # I/O that is in its ended children's rows

    @property
    def best_rank(self) -> int:
        """One that has none of its own, such as a shell, works for its parent's."""
        process = self
        while process.rank is None and process.parent:
            process = process.parent
        return -1 if process.rank is None else process.rank


class Processes:
    def __init__(self, find: Callable[[], Iterable[int]], began_ns: int) -> None:
        self.followed: dict[int, Followed] = {}
        self._find, self._began_ns, self._lock = find, began_ns, threading.Lock()

    def add(self, pids: Iterable[int]) -> None:
        with self._lock:
            for pid in {*pids} - self.followed.keys():
                if fields := _stat(pid)[1]:
                    started_ns = int(fields[19]) * _TICK_NS
                    self.followed[pid] = process = Followed(pid, started_ns, pid)
                    if started_ns + _TICK_NS >= self._began_ns:
                        process.totals = _Totals(started_ns, 0, dict.fromkeys(_IO, 0))
                    else:  # its past is not the session's
                        self._read(process)

    def read(self) -> list[tuple[Followed, ProcessReading]]:
        self.add(self._find())
        with self._lock:
            children_first = sorted(self.followed.values(), key=lambda it: (it.started_ns, it.outer_pid), reverse=True)
            return [(process, reading) for process in children_first if (reading := self._read(process))]

    def _read(self, process: Followed) -> ProcessReading | None:
        name, fields = _stat(process.outer_pid)
        if not fields or int(fields[19]) * _TICK_NS != process.started_ns:
            self._forget(process)
            return None
        process.parent = self.followed.get(int(fields[1]), process.parent)
        before, now_ns, is_zombie = process.totals, _now_ns(), fields[0] in b"ZX" and int(fields[17]) <= 1
        if is_zombie or (before and now_ns - before.at_ns < _LEAST_INTERVAL_NS):
            return None
        words = _contents(process.outer_pid, "io").split()
        io = {column: int(words[at]) for column, at in _IO.items() if at < len(words)}
        process.totals = now = _Totals(now_ns, (int(fields[11]) + int(fields[12])) * _TICK_NS, io)
        reaped, process.reaped = process.reaped, {}
        if before is None:
            return None
        interval_ns, cpu_ns = now_ns - before.at_ns, max(0, now.cpu_ns - before.cpu_ns)
        return ProcessReading(
            process=text.from_bytes(name),
            interval_ns=interval_ns,
            cpu_ns=cpu_ns,
            cpu_percent=round(100 * cpu_ns / interval_ns),
            resident_bytes=int(fields[21]) * _PAGE_BYTES or None,  # zero once its main thread has ended
            **{it: max(0, io[it] - before.io[it] - reaped.get(it, 0)) for it in io.keys() & before.io.keys()},
        )

    def _forget(self, process: Followed) -> None:
        """The kernel adds all of a child's I/O to its parent's, which must not count it again."""
        del self.followed[process.outer_pid]
        if (parent := process.parent) and process.totals:
            for column, amount in process.totals.io.items():
                parent.reaped[column] = parent.reaped.get(column, 0) + amount + process.reaped.get(column, 0)
        process.rank, process.parent = process.best_rank, None


def _now_ns() -> int:
    return time.clock_gettime_ns(time.CLOCK_BOOTTIME)


def _stat(pid: int) -> tuple[bytes, list[bytes]]:
    head, _, tail = _contents(pid, "stat").rpartition(b") ")
    return head.partition(b"(")[2], tail.split()


def _contents(pid: int, name: str) -> bytes:
    """Empty if it cannot be read. Python's file objects would double the cost."""
    try:
        file = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
        try:
            return os.read(file, 4096)
        finally:
            os.close(file)
    except OSError:
        return b""
