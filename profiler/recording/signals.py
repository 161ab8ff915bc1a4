"""Passes each signal that optap gets on to the program, unless the program has had it too."""

from __future__ import annotations

import ctypes
import os
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path

SIGNALS = {int(number) for number in signal.valid_signals()} - {signal.SIGKILL, signal.SIGSTOP}

# systemd and Slurm signal a job's processes one after another.
_SENDER_GRACE_S = 0.03
_SENT_WITH_A_VALUE = -1  # SI_QUEUE
WITNESS = ("cat", "--", "-")  # how its command begins
_LONGEST_ARGUMENT = 4096


class _Witness:
    """An idle member of our process group, which shows whether a signal was sent to all of it.

    Ctrl-C and `kill -- -PGID` reach the program by themselves, and relaying would deliver them twice.
    A signal sent to optap alone must be relayed. Nothing in the signal tells the two apart.
    It has the program's command among its arguments, so that `pkill -f` finds both or neither.
    """

    def __init__(self, command: list[str]) -> None:
        reader, self._writer = os.pipe()  # it ends when this closes, also if optap is killed
        actions = [
            (os.POSIX_SPAWN_DUP2, reader, 0),
            (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ]
        arguments = [*WITNESS, f"{' '.join(command)[:_LONGEST_ARGUMENT]} "]  # no such file
        self._pid: int | None = None
        with suppress(OSError):
            cat = shutil.which("cat", path=os.defpath) or "cat"
            self._pid = os.posix_spawnp(cat, arguments, {}, file_actions=actions, setsigmask=SIGNALS)
        os.close(reader)

    def pending(self) -> set[int]:
        with suppress(OSError, IndexError):
            mask = int(Path(f"/proc/{self._pid}/status").read_text().split("ShdPnd:")[1].split()[0], 16)
            return {number for number in SIGNALS if mask >> (number - 1) & 1}
        return set()

    def dismiss(self) -> None:
        os.close(self._writer)
        if self._pid:
            os.kill(self._pid, signal.SIGKILL)  # it may be stopped
            os.waitpid(self._pid, 0)


class Relay:
    """For a process with one thread, which has blocked all of SIGNALS."""

    def __init__(self, command: list[str]) -> None:
        self._command, self._witness = command, _Witness(command)

    def catch_up(self) -> None:
        """Called in the program's process before exec: it takes what the group was sent before it was there."""
        for number in self._witness.pending() - signal.sigpending():
            os.kill(os.getpid(), number)

    def pass_on_next(self, program: int) -> set[int]:
        """Waits for any signal, a child's news included. Returns those that others sent."""
        first = signal.sigwaitinfo(SIGNALS)
        received = [first] * _is_from_outside(first) + take_pending()
        if not {info.si_signo for info in received} <= self._witness.pending():
            time.sleep(_SENDER_GRACE_S)
        reached_group: set[int] = set()
        while witnessed := self._take_witnessed():
            reached_group |= witnessed
            received += take_pending()
        has_own_group = os.getpgid(program) == program  # as `timeout` makes, where it would have led ours
        for info in received:
            if info.si_signo not in reached_group:
                _send(program, info)
            elif has_own_group and os.getpgrp() == os.getpid():
                with suppress(OSError):
                    os.killpg(program, info.si_signo)
        return {info.si_signo for info in received}

    def close(self) -> None:
        self._witness.dismiss()

    def _take_witnessed(self) -> set[int]:
        if not self._witness.pending():
            return set()
        used, self._witness = self._witness, _Witness(self._command)  # a pending signal cannot be cleared
        witnessed = used.pending()
        used.dismiss()
        return witnessed


def take_pending() -> list[signal.struct_siginfo]:
    return [info for info in iter(lambda: signal.sigtimedwait(SIGNALS, 0), None) if _is_from_outside(info)]


def _is_from_outside(info: signal.struct_siginfo) -> bool:
    if info.si_signo == signal.SIGCHLD:
        return info.si_code <= 0
    return not (info.si_signo in (signal.SIGPIPE, signal.SIGXFSZ) and info.si_pid == os.getpid())


def _send(program: int, info: signal.struct_siginfo) -> None:
    if info.si_code == _SENT_WITH_A_VALUE:  # which lies where a child's status would
        ctypes.CDLL(None).sigqueue(program, info.si_signo, ctypes.c_long(info.si_status))
    else:
        with suppress(OSError):
            os.kill(program, info.si_signo)
