"""A thread's context switches, as the kernel records them for perf_event_open."""

from __future__ import annotations

import ctypes
import errno
import functools
import mmap
import os
import struct
import subprocess
import sys
import time
from typing import NamedTuple

from optap.collectors.hijack.processes import seccomp_level

_SYSTEM_CALL = {"x86_64": 298, "aarch64": 241}.get(os.uname().machine)
_SOFTWARE, _DUMMY, _SAMPLE_TIME, _CLOSE_ON_EXEC = 1, 9, 1 << 2, 1 << 3
_EXCLUDE_KERNEL, _EXCLUDE_HYPERVISOR, _SAMPLE_ID_ALL, _USE_CLOCK, _CONTEXT_SWITCH = (1 << n for n in (5, 6, 18, 25, 26))
_FLAGS = _EXCLUDE_KERNEL | _EXCLUDE_HYPERVISOR | _SAMPLE_ID_ALL | _USE_CLOCK | _CONTEXT_SWITCH
_ATTRIBUTES = struct.pack("IIQ8xQ8xQ44xi", _SOFTWARE, 96, _DUMMY, _SAMPLE_TIME, _FLAGS, time.CLOCK_MONOTONIC)

_RECORD = struct.Struct("4xH2xq")  # flags and time; such an event writes no other kind until its buffer is full
_OUT, _PREEMPTED = 1 << 13, 1 << 14
_HEAD, _TAIL = 128, 129  # words of the first page
_BUFFER_BYTES = max(16 << 10, mmap.PAGESIZE)
MAPPED_BYTES = mmap.PAGESIZE + _BUFFER_BYTES
_libc = ctypes.CDLL(None, use_errno=True)


class Switch(NamedTuple):
    time_ns: int
    is_out: bool
    is_preemption: bool  # Linux 4.17 and later say so


class SwitchRecords:
    def __init__(self, tid: int) -> None:
        """Raises OSError if that is forbidden, or the user's share of locked memory is spent."""
        if not _is_safe_to_ask():
            raise OSError(errno.ENOSYS, "perf_event_open is not available")
        event = _libc.syscall(_SYSTEM_CALL, _ATTRIBUTES, tid, -1, -1, ctypes.c_ulong(_CLOSE_ON_EXEC))
        if event < 0:
            raise OSError(ctypes.get_errno(), "perf_event_open failed")
        try:
            self._mapping = mmap.mmap(event, MAPPED_BYTES)
        finally:
            os.close(event)
        self._words = memoryview(self._mapping).cast("Q")

    def take(self, until_ns: int) -> list[Switch] | None:
        """None if some may have been lost. It is then of no more use."""
        head, tail = self._words[_HEAD], self._words[_TAIL]
        if head == tail:
            return []
        first = mmap.PAGESIZE + tail % _BUFFER_BYTES
        records = self._mapping[first : first + head - tail]
        records += self._mapping[mmap.PAGESIZE : mmap.PAGESIZE + head - tail - len(records)]
        if self._words[_HEAD] - tail > _BUFFER_BYTES * 7 // 8:  # the rest is for what comes before the tail has moved
            return None
        switches = []
        for flags, time_ns in _RECORD.iter_unpack(records[: len(records) - len(records) % _RECORD.size]):
            if time_ns > until_ns:
                break
            switches.append(Switch(time_ns, bool(flags & _OUT), bool(flags & _PREEMPTED)))
        self._words[_TAIL] = tail + len(switches) * _RECORD.size
        return switches

    def close(self) -> None:
        self._words.release()
        self._mapping.close()


@functools.cache
def _is_safe_to_ask() -> bool:
    """A seccomp filter may kill whoever asks, as systemd's do. So under one, a child asks first."""
    if _SYSTEM_CALL is None or not seccomp_level():
        return _SYSTEM_CALL is not None
    trial = "import ctypes, resource as r; r.setrlimit(r.RLIMIT_CORE, (0, 0)); "
    trial += f"ctypes.CDLL(None).syscall({_SYSTEM_CALL}, None, 0, -1, -1, 0)"
    quiet = subprocess.DEVNULL
    return subprocess.call([sys.executable, "-IS", "-c", trial], stdin=quiet, stdout=quiet, stderr=quiet) == 0
