"""The session's Python processes. Each announces itself as it starts: watcher/python.c is the other end."""

from __future__ import annotations

import ctypes
import os
import resource
import struct
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from optap.collectors.hijack.watcher.carrying import build_watcher
from optap.collectors.probe.messages import RINGS_VARIABLE
from optap.collectors.ring.folder import is_locked
from optap.collectors.ring.inbox import Inbox, Message

HEADER = struct.Struct("ii3BxIQ")  # how `struct python_file` begins
_DESCRIPTORS_EACH = 8  # it takes three, and rings and the pipeline need theirs


class PythonProcess:
    """Its descriptors stay open for as long as anything holds it."""

    def __init__(self, announcement: Message, files: list[int]) -> None:
        # Opened anew, because the descriptor that was sent shares the lock which shows that the process lives.
        self.shared_file = self._own(os.open(f"/proc/self/fd/{files[0]}", os.O_RDWR))
        self.memory = self._own(os.dup(files[1])) if len(files) > 1 else None
        pid, rank, major, minor, micro, capacity, runtime = HEADER.unpack(os.pread(self.shared_file, HEADER.size, 0))
        self.pid: int = pid  # as it knows itself, and as its rows have it
        self.outer_pid = announcement.pid  # in optap's pid namespace
        self.rank: int = rank
        self.version: tuple[int, int, int] = (major, minor, micro)
        self.runtime_address: int = runtime  # of _PyRuntime
        self.capacity: int = capacity

    def is_alive(self) -> bool:
        """Not after it has called exec, or left its `optap.profile()` block."""
        return is_locked(self.shared_file)

    def _own(self, descriptor: int) -> int:
        weakref.finalize(self, os.close, descriptor).atexit = False
        return descriptor


class PythonProcesses:
    """Any thread may use it."""

    def __init__(self, inbox: Inbox) -> None:
        self._lock = threading.Lock()
        self._processes: list[PythonProcess] = []
        self.has_any, self.has_had_any = threading.Event(), False
        self.turned_away = 0  # for want of descriptors
        self.on_arrival: Callable[[PythonProcess], None] = lambda _process: None  # called under the inbox's lock
        inbox.on_python = self._add

    def live(self) -> list[PythonProcess]:
        """With any that have ended since `remove_ended`."""
        return self._processes

    def remove_ended(self) -> set[PythonProcess]:
        ended = {process for process in self._processes if not process.is_alive()}
        with self._lock:
            self._processes = [process for process in self._processes if process not in ended]
            if not self._processes:
                self.has_any.clear()
        return ended

    def follows(self, outer_pid: int) -> bool:
        return any(process.outer_pid == outer_pid for process in self._processes)

    def set_rank(self, pid: int, rank: int) -> None:
        """A process may learn its rank late, and its ring then has it."""
        for process in self._processes:
            if process.pid == pid:
                process.rank = rank

    def _add(self, announcement: Message, files: list[int]) -> None:
        with self._lock:
            if len(self._processes) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _DESCRIPTORS_EACH:
                self._processes = [*self._processes, PythonProcess(announcement, files)]
                self.on_arrival(self._processes[-1])
                self.has_had_any = True
                self.has_any.set()
            else:
                self.turned_away += 1


@contextmanager
def announced() -> Iterator[None]:
    """For the calling process, which the watcher was not in from the start."""
    watcher = ctypes.PyDLL(str(build_watcher()), os.RTLD_GLOBAL)
    watcher.optap_join_python(os.fsencode(os.environ[RINGS_VARIABLE]))
    try:
        yield
    finally:
        watcher.optap_leave_python()
