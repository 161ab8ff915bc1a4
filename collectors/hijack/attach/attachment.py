"""Follows a running program and its descendants: invites each Python process in, and answers its agent.

An agent asks five times a second, with its thread's id and its state. The answer is an order, with all that it needs
to record, or nothing, which means leave. So the end of the recording and the death of optap are the same to it.
"""

from __future__ import annotations

import marshal
import math
import os
import secrets
import selectors
import socket
import struct
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from optap.collectors.hijack import processes
from optap.collectors.hijack.attach import access
from optap.collectors.hijack.attach.builds import FOLDER, Builds
from optap.collectors.hijack.attach.collector import AttachingCollector
from optap.collectors.hijack.attach.inside import boot
from optap.collectors.hijack.attach.interpreter import Interpreter, mappings
from optap.collectors.hijack.attach.invitation import CannotEnter, Invitation, run_ns
from optap.collectors.hijack.taps import all_taps
from optap.collectors.hijack.watcher.carrying import build_watcher
from optap.collectors.probe.compiler import CORE_VARIABLE
from optap.collectors.probe.messages import RINGS_VARIABLE
from optap.collectors.ring.losses import name_process
from optap.errors import OptapError
from optap.util.text import plural

_ROUND_S = 0.2
_SHARE_OF_A_CORE = 0.02  # for looking through /proc
_SAMPLED_AFTER_S = 1.0  # from outside, if it has not answered
_STARTING_S, _LEAVING_S = 10.0, 5.0
_BUILD_IS_LONG_S = 3.0
_IDLE_NS = 20_000_000
_RECORDED = "it is already being recorded"
_LATE_STARTS = {
    "PyTorch": "the figures for CPU memory leave out the tensors that were made before optap attached",
    "OpenCL": "OpenCL is not recorded, since its layers load at its first call: start the program with `optap run`",
    "HIP": "HIP calls through pointers that the program had already looked up, as Triton does, are not seen",
}


@dataclass
class Member:
    """One program in one process. After an exec, the process is another member."""

    pid: int
    stat: processes.Stat
    command: tuple[str, ...]
    found_s: float = field(default_factory=time.monotonic)
    is_examined: bool = False
    python: Interpreter | None = None
    listener: socket.socket | None = None  # its name also keeps a second optap out
    invitation: Invitation | None = None  # while it is unanswered
    state: str = ""  # as its agent last said
    refusal: str = ""
    is_sampled: bool = False
    run_ns: int = 0  # when it was examined
    runtimes: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return name_process(self.pid, self.command)

    @property
    def has_agent(self) -> bool:
        return self.state in ("arrived", "needs-probe", "recording")


class Attachment:
    def __init__(self, pid: int) -> None:
        """Changes nothing in the program yet. Raises OptapError if there is nothing that optap can record."""
        self._selector = selectors.DefaultSelector()
        self._members: dict[int, Member] = {}
        self._others, self._missed = {os.getpid()}, 0
        self._order: dict[str, object] = {}
        try:
            if (owner := int(access.status(pid, "Tgid")[0])) != pid:
                raise OptapError(f"{pid} is a thread: attach to its process, {owner}")
            self.root = self._members[pid] = Member(pid, processes.stat(pid), processes.command(pid))
        except OSError:
            raise OptapError(f"there is no process {pid}") from None
        if not self.root.stat.has_program:
            raise OptapError(f"process {pid} has ended, or is a thread of the kernel")
        self._find_members()
        for member in list(self._members.values()):
            self._examine(member, patience_s=2)
            if self.root.refusal and not self.root.python:
                raise OptapError(f"cannot attach to {self.root.name}: {self.root.refusal}")
        if not self.pythons:
            reasons = (f"cannot attach to {it.name}: {it.refusal}" for it in self._members.values() if it.refusal)
            raise OptapError(next(reasons, f"{self.root.name} is not CPython 3.9 or later, nor is any child of it"))

    @property
    def pythons(self) -> list[Member]:
        return [member for member in self._members.values() if member.python]

    def build(self, collector: AttachingCollector, settings: Mapping[str, str], say: Callable[[str], None]) -> None:
        """`settings` are the variables that `optap run` would have given the program."""
        self._collector, self._say = collector, say
        if CORE_VARIABLE not in settings:
            raise OptapError("the probes cannot be built: `optap doctor` says why")
        collector.find_pids = lambda: list(self._members)
        self._builds = Builds(settings)
        self._listen(home := secrets.token_hex(8))  # where agents ask. Those of an earlier optap do not know it
        self._order = _order(settings, home)
        began_s, has_said = time.monotonic(), False
        while None in [self._probes_for(member) for member in self.pythons]:
            time.sleep(0.02)
            if not has_said and (has_said := time.monotonic() - began_s > _BUILD_IS_LONG_S):
                say("building the probe for the program's PyTorch; this takes about 15 s, once")

    def record(self, seconds: float, is_interrupted: Callable[[], bool]) -> None:
        """The time counts from when recording is on, or from the start if nothing can be entered."""
        began_s, end_s, next_round_s = time.monotonic(), math.inf, 0.0
        for member in self._members.values():
            member.found_s = began_s
        while (now_s := time.monotonic()) < end_s and self._members and not is_interrupted():
            if now_s >= next_round_s:
                used_s = time.thread_time()
                self._find_members()
                next_round_s = now_s + max(_ROUND_S, (time.thread_time() - used_s) / _SHARE_OF_A_CORE)
                for member in list(self._members.values()):
                    with suppress(OSError):  # it has ended, which the next round will find
                        self._tend(member, now_s)
            self._answer_for(min(next_round_s, end_s, now_s + _ROUND_S) - time.monotonic())
            if end_s == math.inf and self._has_begun(now_s - began_s):
                end_s = time.monotonic() + seconds
                self._say(self._announcement(seconds))
        if not self._members:
            self._say(f"the program ended after {time.monotonic() - began_s:.1f} s")

    def leave(self) -> list[Member]:
        """Returns the Python processes that are still there."""
        self._order = {}
        self._collector.note_end()
        for member in self.pythons:
            if member.invitation:
                member.invitation.withdraw()
        deadline = time.monotonic() + _LEAVING_S
        while any(member.has_agent for member in self.pythons) and time.monotonic() < deadline:
            self._answer_for(_ROUND_S)
            self._drop_ended()
        for member in self._members.values():
            self._report(member)
        if self._missed:
            self._collector.warn(f"{plural(self._missed, 'Python process')} ended before optap could enter")
        return self.pythons

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            key.data.close()
        self._selector.close()

    # ---- Finding the processes ----

    def _find_members(self) -> None:
        self._drop_ended()
        pids = processes.all_pids()
        self._others &= pids
        for pid in sorted(pids - self._others - self._members.keys()):
            with suppress(OSError):
                self._place(pid)

    def _place(self, pid: int) -> Member | None:
        if pid and pid not in self._others and pid not in self._members:
            stat = processes.stat(pid)
            if stat.has_program and self._place(stat.parent):
                self._members[pid] = Member(pid, stat, processes.command(pid))
            else:
                self._others.add(pid)
        return self._members.get(pid)

    def _drop_ended(self) -> None:
        for pid, member in list(self._members.items()):
            replacement = None
            with suppress(OSError):
                stat = processes.stat(pid)
                if stat.has_program and stat.started_s == member.stat.started_s:
                    if stat.stack == member.stat.stack:
                        continue
                    replacement = Member(pid, stat, processes.command(pid))
            del self._members[pid]
            if member.is_sampled:
                self._collector.forget(pid)
            self._missed += bool(member.python and not member.state)
            if member.listener:
                self._selector.unregister(member.listener)
                member.listener.close()
            if replacement:
                self._members[pid] = replacement

    def _examine(self, member: Member, patience_s: float = 0) -> None:
        """Sets `python` if it can be sampled, and `refusal` if it cannot be entered."""
        pid, member.is_examined, member.run_ns = member.pid, True, run_ns(member.pid)
        try:
            if (python := Interpreter.find(pid)) is None or python.version < (3, 9):
                return
            if reason := access.why_apart(pid, [Path(boot.__file__)]) or self._claim(member, patience_s):
                member.refusal = reason
                return
            member.python = python
            if processes.seccomp_level(pid) > processes.seccomp_level():
                member.refusal = "it has a seccomp filter, which might kill it for calling optap"
        except PermissionError:
            with suppress(OSError):
                member.refusal = access.why_forbidden(pid)
        except OSError:  # it has ended
            pass

    def _claim(self, member: Member, patience_s: float) -> str | None:
        try:
            member.listener = self._listen(member.pid)
        except OSError:
            return f"{_RECORDED} by another `optap attach`"
        deadline = time.monotonic() + patience_s  # the agent of an optap that was killed takes a moment to leave
        while not member.state and any(file.name == "memfd:optap-python" for file in mappings(member.pid)):
            if time.monotonic() >= deadline:
                # A fork of a process that is entered has its own agent, which is about to ask.
                is_ours = member.stat.is_fork and self._order
                return None if is_ours else f"{_RECORDED}, by `optap run` or `optap.profile()`"
            time.sleep(0.05)
        return None

    # ---- Getting in ----

    def _tend(self, member: Member, now_s: float) -> None:
        if not member.is_examined:
            if now_s - member.found_s < _ROUND_S / 2:  # it may be about to call exec
                return
            self._examine(member)
        if not member.python or member.state in ("needs-probe", "recording"):
            return
        if not member.state and not member.refusal:
            member.invitation = member.invitation or Invitation(member.python)
            member.refusal = self._unreadable(member)
            try:
                if not member.refusal:
                    member.invitation.send()
            except CannotEnter as reason:
                member.refusal = str(reason)
        is_silent = not member.state and now_s - member.found_s >= _SAMPLED_AFTER_S
        if not member.is_sampled and (member.refusal or is_silent):
            member.is_sampled = True
            self._collector.sample_from_outside(member.python)

    def _unreadable(self, member: Member) -> str:
        for file in (Path(boot.__file__), Path(str(self._order["core"]))):
            if not access.can_read(member.pid, file):
                return f"its user cannot read {file.parent}: install optap, and set OPTAP_CACHE, where it can"
        return ""

    def _has_begun(self, waited_s: float) -> bool:
        pythons = self.pythons
        is_starting = any(it.state == "arrived" for it in pythons) and waited_s < _STARTING_S
        return not is_starting and any(it.state in ("needs-probe", "recording") or it.is_sampled for it in pythons)

    def _announcement(self, seconds: float) -> str:
        span = "until Ctrl-C" if seconds == math.inf else f"for {seconds:g} s"
        if any(member.has_agent for member in self.pythons):
            return f"recording {self.root.name} {span}"
        return f"sampling {self.root.name} from outside {span}, since it has not let optap in"

    def _probes_for(self, member: Member) -> dict[str, str] | None:
        with suppress(OSError):
            return self._builds.probes_for(member.python) if member.python else {}
        return {}

    # ---- Answering ----

    def _listen(self, name: int | str) -> socket.socket:
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as draft:
            draft.bind(boot.SOCKET.format(name))
            draft.listen(socket.SOMAXCONN)
            listener = draft.dup()
        self._selector.register(listener, selectors.EVENT_READ, listener)
        return listener

    def _answer_for(self, timeout_s: float) -> None:
        for key, _ in self._selector.select(max(0.0, timeout_s)):
            each: socket.socket = key.data
            if each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                line = each.accept()[0]
                self._selector.register(line, selectors.EVENT_READ, line)
                continue
            self._selector.unregister(each)
            with each, suppress(OSError, ValueError):  # its sender has gone, or is no agent
                pid = struct.unpack("iII", each.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
                thread, state, *detail = each.recv(4096).decode().split(" ", 2)
                if (member := self._place(pid)) and (order := self._hear(member, int(thread), state, "".join(detail))):
                    each.send(marshal.dumps(order, 2), socket.MSG_NOSIGNAL)

    def _hear(self, member: Member, thread: int, state: str, detail: str) -> dict[str, object] | None:
        if not (self._order or member.state):
            return None
        if member.state in ("arrived", "needs-probe") and state == "recording":
            self._collector.note_probes(member.pid, are_on=True)
        elif state in ("arrived", "needs-probe"):
            self._collector.note_probes(member.pid, are_on=False)
        member.state = state
        if member.invitation:
            member.invitation.withdraw()
            member.invitation = None
        if not member.is_examined:
            self._examine(member)
        if state == "failed":
            member.refusal = f"optap's thread in it failed with {detail}"
        if not (self._order and member.has_agent):
            return None
        if thread != member.pid:
            self._collector.own_threads.add(thread)
        if state == "arrived":
            member.runtimes = _runtimes_of(member.pid)
        built = self._probes_for(member) if state != "recording" else None
        return {**self._order, "built": built, "runtimes": [it for it in member.runtimes if it != "PyTorch"]}

    def _report(self, member: Member) -> None:
        """Names what the session lacks."""
        with suppress(OSError):
            member.runtimes = _runtimes_of(member.pid)
        if member.has_agent:
            self._say(f"{member.name} does not answer; optap's thread will leave it as soon as it can run")
        reason = member.refusal
        has_worked = run_ns(member.pid) - member.run_ns > _IDLE_NS  # unlike a launcher that waits for its ranks
        if member.runtimes and has_worked and not member.state and not reason:
            reason = "it ran no Python where optap could enter" if member.python else "it is not Python"
        if reason:
            what = "has only stack samples" if member.python else "is not recorded"
            self._collector.note_unrecorded(member.pid, member.command, f"it {what}: {reason}")
        elif member.state and "PyTorch" in member.runtimes and self._probes_for(member) is None:
            reason = "it imported PyTorch too late for the probe to be built: attach again"
            self._collector.note_unrecorded(member.pid, member.command, reason)
        for name in _LATE_STARTS.keys() & member.runtimes if member.state else ():
            self._collector.warn(_LATE_STARTS[name])


def _runtimes_of(pid: int) -> list[str]:
    files = processes.running_files(pid)
    return [tap.name for tap in all_taps() if any(fnmatchcase(file, it) for it in tap.libraries for file in files)]


def _order(settings: Mapping[str, str], home: str) -> dict[str, object]:
    entries = settings.get("OPTAP_HOOKS", "").split(":")
    names = {"hip": "HIP", "ascend": "Ascend", "cupti": "CUPTI"}
    hooks = {name: entry for entry in entries for file, name in names.items() if f"/liboptap-{file}-" in entry}
    return {
        "home": home,
        "folder": str(FOLDER),
        "core": settings[CORE_VARIABLE],
        "rings": settings[RINGS_VARIABLE],
        "watcher": str(build_watcher()),
        "hooks": ":".join(hooks.values()),
        "hook_libraries": {name: entry.partition("=")[2] for name, entry in hooks.items()},
        "settings": {name: value for name, value in settings.items() if name.startswith("OPTAP_")},
    }
