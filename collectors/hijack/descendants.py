"""Looks over the program's processes from outside, for those that the watcher did not reach or that outlive it."""

from __future__ import annotations

import os
import re
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from optap.collectors.hijack import processes
from optap.collectors.ring.folder import RingFolder
from optap.collectors.ring.inbox import Message
from optap.collectors.ring.losses import name_process
from optap.recording.signals import WITNESS
from optap.recording.survivors import Survivor

_INTERVAL_S = 0.2
_SHARE_OF_A_CORE, _SHARE_IN_A_BUDGET = 0.005, 0.00015
_SETTLING_S, _SETTLING_PASSES = 0.005, 20
_RUNTIME_SIZED_BYTES = 20 << 20  # of library code
_PYTHON = re.compile(r"(lib)?i?python[\d.]*t?(\.so.*)?")
_INTERPRETER = re.compile(f"{_PYTHON.pattern}|(ba|da|k|z)?sh|busybox|make")
_OUT_OF_REACH = "it was started in a way that optap cannot follow, as by sudo or a static launcher that drops variables"
_SANDBOXED = (
    "a Python process has no stack samples, garbage collections or time off the CPU: "
    "it began under a seccomp filter of the program's, which might kill it for calling optap"
)


@dataclass
class _Descendant:
    stat: processes.Stat
    settled: bool = False  # watched or reported, until it next calls exec
    suspicion: Message | None = None


class Descendants:
    def __init__(self, parent: int, folder: RingFolder, runtimes: Mapping[str, Sequence[str]], cache: Path | None):
        """`parent` starts the program, or is it. `runtimes` has the files of each, by its name."""
        self._parent, self._inbox, self._runtimes = parent, folder.inbox, runtimes
        self._share = _SHARE_IN_A_BUDGET if folder.control.has_budget else _SHARE_OF_A_CORE
        self._token = folder.address.name.encode()
        self._has_probes = cache is not None
        self._reaches_all_users = os.geteuid() == 0 and cache is not None and _is_public(cache)
        self.is_followed: Callable[[int], bool] = lambda _pid: True  # of a Python process
        self._seccomp_level, self._has_seen_sandbox = processes.seccomp_level(), False
        self._ours: dict[int, _Descendant] = {}
        self._others = processes.all_pids()
        self._lock, self._stopped = threading.Lock(), threading.Event()
        threading.Thread(target=self._keep_looking, name="optap-descendants", daemon=True).start()

    def pids(self) -> list[int]:
        """As of its last look."""
        return [*self._ours]

    def survivors(self) -> list[Survivor]:
        self._look_until_settled()
        found = []
        with self._lock:
            for pid, each in self._ours.items():
                with suppress(OSError):
                    found.append(self._describe(pid, each.stat))
        return found

    def finish(self) -> None:
        """Reports whatever it has left to."""
        if not self._stopped.is_set():
            self._look()
            self.stop()
            with self._lock:
                for pid in list(self._ours):
                    self._forget(pid)

    def stop(self) -> None:
        self._stopped.set()

    def _keep_looking(self) -> None:
        cost_s = 0.0
        while not self._stopped.wait(max(_INTERVAL_S, cost_s / self._share)):
            began = time.thread_time()
            self._look()
            cost_s = time.thread_time() - began

    def _look_until_settled(self) -> None:
        """A process that forks and exits can slip through one pass, and so can one in the middle of exec."""
        for _ in range(_SETTLING_PASSES):
            if self._look():
                return
            time.sleep(_SETTLING_S)

    def _look(self) -> bool:
        """Returns whether it could place every process."""
        with self._lock, suppress(OSError):
            pids = processes.all_pids()
            self._others &= pids
            placed = [self._place(pid) for pid in sorted(pids - self._others - self._ours.keys())]
            for pid in list(self._ours):
                try:
                    self._inspect(pid)
                except OSError:
                    self._forget(pid)
                    placed.append(False)
            return all(placed)
        return False

    def _place(self, pid: int) -> bool:
        try:
            stat = processes.stat(pid)
            if not stat.has_program or stat.parent == os.getpid() != self._parent:  # or it is optap's own
                is_ours = False
            elif stat.parent == self._parent or stat.parent in self._ours:
                is_ours = True
            elif processes.command(pid):  # an orphan is known by its environment, which holds the session's address
                is_ours = self._token in processes.read(pid, "environ")
            else:
                return False
        except PermissionError:
            is_ours = False
        except OSError:
            return False
        if is_ours:
            self._ours[pid] = _Descendant(stat)
        else:
            self._others.add(pid)
        return True

    def _inspect(self, pid: int) -> None:
        each, stat = self._ours[pid], processes.stat(pid)
        if not stat.has_program or stat.started_s != each.stat.started_s:
            raise ProcessLookupError
        if (stat.name, stat.stack) != (each.stat.name, each.stat.stack):
            each.settled = False
        each.stat = stat
        if each.settled:
            return
        if stat.parent == self._parent and stat.name == "cat" and processes.command(pid)[:3] == WITNESS:
            self._others.add(pid)  # optap's own
            self._forget(pid)
            return
        try:
            files = processes.running_files(pid)
        except PermissionError:
            self._suspect(pid, each)
            return
        if any(file.startswith("liboptap-watcher") for file in files):
            each.settled = True
            self._note_sandbox(pid, files)
        elif (used := self._runtimes_among(files)) and processes.stat(pid) == stat:
            each.settled = True
            reason = f"its use of {' and '.join(used)} is not recorded" + f": {_OUT_OF_REACH}" * self._has_probes
            self._inbox.put(Message("unrecorded", reason, pid, processes.command(pid)))

    def _note_sandbox(self, pid: int, files: set[str]) -> None:
        if self._has_seen_sandbox or not any(map(_PYTHON.fullmatch, files)):
            return
        if processes.seccomp_level(pid) > self._seccomp_level and not self.is_followed(pid):
            self._has_seen_sandbox = True
            self._inbox.put(Message("warning", _SANDBOXED))

    def _suspect(self, pid: int, each: _Descendant) -> None:
        """Another user's process shows only how much it has loaded."""
        if each.stat.is_fork or self._reaches_all_users or processes.library_bytes(pid) < _RUNTIME_SIZED_BYTES:
            return
        reason = "it may have used PyTorch or a device unrecorded: optap can neither reach it nor look into it"
        each.settled, each.suspicion = True, Message("unrecorded", reason, pid, processes.command(pid))

    def _forget(self, pid: int) -> None:
        if (suspicion := self._ours.pop(pid).suspicion) and not self._inbox.has_heard_from(pid):
            self._inbox.put(suspicion)

    def _runtimes_among(self, files: set[str]) -> list[str]:
        return [
            name
            for name, patterns in self._runtimes.items()
            if any(fnmatchcase(file, pattern) for pattern in patterns for file in files)
        ]

    def _describe(self, pid: int, stat: processes.Stat) -> Survivor:
        try:
            files = processes.running_files(pid)
            uses_runtime = bool(self._runtimes_among(files)) or self._inbox.has_heard_from(pid)
        except PermissionError:
            files, uses_runtime = {stat.name}, self._inbox.has_heard_from(pid)
        is_interpreter = any(map(_INTERPRETER.fullmatch, files))
        name = name_process(pid, processes.command(pid))
        return Survivor(pid, name, processes.now_s() - stat.started_s, uses_runtime, is_interpreter)


def _is_public(folder: Path) -> bool:
    return all(each.stat().st_mode & 0o001 for each in (folder, *folder.parents))
