"""Keeps account of the processes that went unrecorded, or that a signal killed."""

from __future__ import annotations

import shlex
import signal
import time
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from optap.collectors.ring.inbox import Message
from optap.plugins import Harvest
from optap.util.masking import mask_command
from optap.util.text import valid

if TYPE_CHECKING:
    from optap.collectors.ring.reader import RingReader

_MOST_NAMED = 10  # of each kind
_MOST_REMEMBERED = 4096
_LONGEST_COMMAND = 200
_PARENTS_NEWS_S = 5.0


def name_process(pid: int, command: Sequence[str]) -> str:
    words = " ".join(word if "*" in word else shlex.quote(word) for word in mask_command(command))
    return valid(f"process {pid} ({words[:_LONGEST_COMMAND]})" if words else f"process {pid}")


class _Death(NamedTuple):
    pid: int
    command: tuple[str, ...]
    is_helper: bool
    seen_at: float


class Losses:
    def __init__(self) -> None:
        self._unrecorded: deque[int] = deque(maxlen=_MOST_REMEMBERED)
        self._named: set[tuple[str, tuple[str, ...]]] = set()
        self._deaths: list[_Death] = []
        self._signals: dict[int, int] = {}
        self._kills_named = 0

    def note_unrecorded(self, message: Message, harvest: Harvest) -> None:
        if message.pid not in self._unrecorded:
            self._unrecorded.append(message.pid)
            harvest.unrecorded += 1
        if (message.text, message.command) not in self._named and len(self._named) < _MOST_NAMED:
            self._named.add((message.text, message.command))
            harvest.warnings.append(f"{name_process(message.pid, message.command)}: {message.text}")

    def note_kill(self, message: Message) -> None:
        """A parent has learnt that a signal ended its child, which need not be one that recorded."""
        pid, number = map(int, message.text.split())
        self._signals[pid] = number
        if len(self._signals) > _MOST_REMEMBERED:
            del self._signals[next(iter(self._signals))]

    def note_death(self, ring: RingReader) -> None:
        """Its process has gone without running its exit handlers."""
        if ring.header.must_go_on:
            is_helper = bool(ring.header.forked) or "--multiprocessing-fork" in ring.command
            self._deaths.append(_Death(ring.pid, ring.command, is_helper, time.monotonic()))

    def report_kills(self, harvest: Harvest, *, final: bool) -> None:
        """The parent's news may come before the death is seen, after it, or never."""
        for death in list(self._deaths):
            number = self._signals.pop(death.pid, None)
            if number is None and not final and time.monotonic() - death.seen_at < _PARENTS_NEWS_S:
                continue
            self._deaths.remove(death)
            if death.is_helper and number in (signal.SIGTERM, None):  # which is how a pool of workers is closed
                continue
            harvest.interrupted = True
            self._kills_named += 1
            if self._kills_named <= _MOST_NAMED:
                cause = f"signal {number} ({signal.strsignal(number)})" if number else "a signal"
                harvest.warnings.append(f"{name_process(death.pid, death.command)} was killed by {cause}")
