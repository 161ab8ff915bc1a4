"""Runs the profiled program so that it, and whoever started optap, cannot tell that optap is between them."""

from __future__ import annotations

import os
import resource
import shutil
import signal
import subprocess
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from optap.errors import OptapError, describe
from optap.recording import LAUNCHER_VARIABLE
from optap.recording.signals import SIGNALS, Relay, take_pending

_STOPPING = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
_HARMLESS = {signal.SIGCHLD, signal.SIGCONT, signal.SIGURG, signal.SIGWINCH, *_STOPPING}
_IGNORED_BY_PYTHON = {signal.SIGPIPE, signal.SIGXFSZ}


def check_command(command: list[str]) -> None:
    name = command[0]
    if shutil.which(name) is None:
        problem = "is not executable" if "/" in name and Path(name).exists() else "was not found"
        raise OptapError(f"the command {name!r} {problem}")


def inherited_environment() -> dict[str, str]:
    """Without the launcher's note, and the LC_CTYPE that Python gives itself in the C locale."""
    environment = dict(os.environ)
    environment.pop(LAUNCHER_VARIABLE, None)
    with suppress(OSError):
        if b"\0LC_CTYPE=" not in b"\0" + Path("/proc/self/environ").read_bytes():
            environment.pop("LC_CTYPE", None)
    return environment


def let_go_of_inherited_files() -> None:
    """So that whoever is at the other end of a pipe sees it close when the program closes it."""
    with suppress(OSError), open(os.devnull, "r+b") as nothing:  # noqa: PTH123
        for descriptor in [int(entry.name) for entry in Path("/proc/self/fd").iterdir()]:
            with suppress(OSError):
                if descriptor != 2 and os.get_inheritable(descriptor):
                    os.dup2(nothing.fileno(), descriptor)


class Program:
    def __init__(self, command: list[str], environment: Mapping[str, str]) -> None:
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        ignored = {number for number in SIGNALS - _IGNORED_BY_PYTHON if signal.getsignal(number) == signal.SIG_IGN}
        ignored |= set(map(int, os.environ.get(LAUNCHER_VARIABLE, "").split()))
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # while it is ignored the kernel throws exit statuses away

        def restore_signals() -> None:
            for number in (signal.SIGINT, signal.SIGCHLD, *_IGNORED_BY_PYTHON):
                signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)
            self._relay.catch_up()
            signal.pthread_sigmask(signal.SIG_SETMASK, blocked)

        self._ignored, self._relay = ignored, Relay(command)
        try:
            self._process = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=restore_signals)
        except OSError as error:
            self._relay.close()
            raise OptapError(f"the command {command[0]!r} cannot be run: {describe(error)}") from None
        let_go_of_inherited_files()

    def wait(self, on_continue: Callable[[], None]) -> int:
        """The exit status, or minus the signal that killed it."""
        stop: int | None = None
        while self._process.poll() is None:
            if stop and os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if self._process.poll() is None and signal.SIGCONT not in signal.sigpending():
                    _take_default_action(stop)  # a shell sees its job stop, and only once the program has
                stop = None
                continue
            received = self._relay.pass_on_next(self._process.pid)
            if signal.SIGCONT in received:
                stop = None
                on_continue()
            stop = min(received & _STOPPING, default=stop)
        self._relay.close()
        return self._process.returncode

    def has_late_signal(self) -> bool:
        """Whether, now that the program has ended, someone has asked optap to."""
        return bool({info.si_signo for info in take_pending()} - _HARMLESS - self._ignored)


def _take_default_action(number: int) -> None:
    with suppress(OSError):  # SIGKILL has no other
        signal.signal(number, signal.SIG_DFL)
    blocked = signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def exit_like(status: int) -> NoReturn:
    """Dies of the same signal, if it was one: a shell loop stops at Ctrl-C only then."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # the core dump worth having is the program's
        _take_default_action(-status)
    os._exit(128 - status if status < 0 else status)
