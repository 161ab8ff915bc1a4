"""What /proc says of a process. Each function raises OSError if it has ended, or is not ours to look into."""

from __future__ import annotations

import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from optap.util import text

_FORKED_WITHOUT_EXEC = 0x40
_KERNEL_THREAD = 0x200000


class Stat(NamedTuple):
    name: str
    parent: int
    started_s: float  # on the clock of `now_s`
    stack: int  # exec moves it
    is_fork: bool
    has_program: bool  # unlike a zombie or a kernel thread


def now_s() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)


def all_pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdecimal()}  # noqa: PTH208


def read(pid: int | str, file: str) -> bytes:
    return Path(f"/proc/{pid}/{file}").read_bytes()


def stat(pid: int) -> Stat:
    head, _, tail = read(pid, "stat").rpartition(b") ")
    if not (fields := tail.split()):
        raise ProcessLookupError
    flags, is_zombie = int(fields[6]), fields[0] in b"ZX" and int(fields[17]) <= 1
    return Stat(
        name=text.from_bytes(head.partition(b"(")[2]),
        parent=int(fields[1]),
        started_s=int(fields[19]) / os.sysconf("SC_CLK_TCK"),
        stack=int(fields[25]),
        is_fork=bool(flags & _FORKED_WITHOUT_EXEC),
        has_program=not (is_zombie or flags & _KERNEL_THREAD),
    )


def command(pid: int) -> tuple[str, ...]:
    return tuple(map(text.from_bytes, read(pid, "cmdline").split(b"\0")[:-1]))


def running_files(pid: int) -> set[str]:
    """The names of its program and libraries. Files that it only reads, as a linker does, are left out."""
    maps = read(pid, "maps")
    if b"[stack]" not in maps:  # it comes last, and an exit or exec cuts the text short with no error
        return set()
    rows = (line.split(maxsplit=5) for line in maps.splitlines())
    return {text.from_bytes(row[5].rpartition(b"/")[2]) for row in rows if len(row) == 6 and b"x" in row[1]}


def seccomp_level(pid: int | str = "self") -> int:
    """Its mode and its number of filters, added up. That can only rise, and children inherit it."""
    return sum(map(int, re.findall(rb"\nSeccomp\w*:\t(\d+)", read(pid, "status"))))


def library_bytes(pid: int) -> int:
    """The size of their code, which any user may ask."""
    kibibytes = read(pid, "status").partition(b"\nVmLib:")[2].split()[:1]
    return int(kibibytes[0]) << 10 if kibibytes else 0
