"""Goes on recording the processes that the program has left in the background, while `optap run` itself returns."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

_GRACE_S = 2.0  # for helpers that end because their parent has
_JUST_STARTED_S = 0.5  # it may be on its way to becoming something else
_STARTING_S = 30.0  # in which a script or Python may still get to a runtime
_MOST_NAMED = 5
_STOPPING = (signal.SIGTERM, signal.SIGINT)


class Survivor(NamedTuple):
    pid: int
    name: str
    age_s: float
    uses_runtime: bool
    is_interpreter: bool  # and so may yet start something that does


@runtime_checkable
class FollowsProcesses(Protocol):
    """A collector that knows which of the program's processes are still there."""

    def survivors(self) -> list[Survivor]: ...

    def warn(self, message: str) -> None: ...


class Survivors:
    def __init__(self, look: Callable[[], list[Survivor]]) -> None:
        self._look = look
        self._ended_at = time.monotonic()
        self._all: list[Survivor] = []

    def outlast_grace(self, is_hurried: Callable[[], bool]) -> bool:
        while self._followed():
            if is_hurried() or time.monotonic() - self._ended_at > _GRACE_S:
                return not is_hurried()
            time.sleep(0.02)
        return False

    def announcement(self) -> str:
        names = _names([each for each in self._all if self._matters(each)])
        return f"{names} outlived the program, so recording goes on in the background; `kill {os.getpid()}` ends it"

    def follow(self) -> bool:
        """Returns whether they ended before this process was told to."""
        os.setsid()
        while signal.sigtimedwait(_STOPPING, 0):  # these were meant for the program
            pass
        while self._followed():
            if not any(map(_shares_our_stderr, self._all)):  # or whoever reads it would wait for optap alone
                with Path(os.devnull).open("wb") as nothing:
                    os.dup2(nothing.fileno(), 2)
            if signal.sigtimedwait(_STOPPING, 0.2):
                return False
        return True

    def warning(self) -> str | None:
        """Of those that nobody waits for, such as an old TensorBoard or a monitoring loop."""
        left = [each for each in self._all if each.is_interpreter and not each.uses_runtime]
        return f"{_names(left)} still ran when recording ended; later work is not recorded" if left else None

    def _followed(self) -> bool:
        self._all = self._look()
        return any(map(self._matters, self._all))

    def _matters(self, survivor: Survivor) -> bool:
        since_s = time.monotonic() - self._ended_at
        if survivor.uses_runtime:
            return True
        if survivor.is_interpreter:
            return since_s < _STARTING_S and survivor.age_s - since_s < _STARTING_S
        return max(since_s, survivor.age_s) < _JUST_STARTED_S


def _names(survivors: list[Survivor]) -> str:
    more = len(survivors) - _MOST_NAMED
    names = [each.name for each in survivors[:_MOST_NAMED]]
    return ", ".join(names) + f" and {more:,} more" * (more > 0)


def _shares_our_stderr(survivor: Survivor) -> bool:
    with suppress(OSError):
        return Path(f"/proc/{survivor.pid}/fd/2").samefile("/proc/self/fd/2")
    return False
