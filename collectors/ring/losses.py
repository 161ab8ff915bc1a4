"""Keeps account of the processes that went unrecorded, or that a signal killed."""

from __future__ import annotations

import shlex
import signal
from collections import deque
from collections.abc import Sequence

from optap.collectors.ring.inbox import Message
from optap.masking import mask_command
from optap.plugins import Harvest
from optap.text import valid

_MOST_NAMED = 10  # of each kind
_MOST_REMEMBERED = 4096
_LONGEST_COMMAND = 200


def name_process(pid: int, command: Sequence[str]) -> str:
    words = " ".join(word if "*" in word else shlex.quote(word) for word in mask_command(command))
    return valid(f"process {pid} ({words[:_LONGEST_COMMAND]})" if words else f"process {pid}")


class Losses:
    def __init__(self) -> None:
        self._unrecorded: deque[int] = deque(maxlen=_MOST_REMEMBERED)
        self._named: set[tuple[str, tuple[str, ...]]] = set()
        self._died: deque[tuple[int, bool]] = deque(maxlen=_MOST_REMEMBERED)
        self._kills: deque[tuple[int, int]] = deque(maxlen=_MOST_REMEMBERED)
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
        self._kills.append((pid, number))

    def note_death(self, pid: int, *, is_helper: bool) -> None:
        """A recording process has gone without running its exit handlers, as one that calls `os._exit` does too."""
        self._died.append((pid, is_helper))

    def report_kills(self, harvest: Harvest) -> None:
        """Either news may come first."""
        died = dict(self._died) if self._kills else {}
        for pid, number in [kill for kill in self._kills if kill[0] in died]:
            self._kills.remove((pid, number))
            if died[pid] and number == signal.SIGTERM:  # which is how a pool of workers is closed
                continue
            harvest.interrupted = True
            self._kills_named += 1
            if self._kills_named <= _MOST_NAMED:
                harvest.warnings.append(f"process {pid} was killed by signal {number} ({signal.strsignal(number)})")
