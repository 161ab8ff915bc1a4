"""Warns the reader of `watch`, for whom a hang would only be rows that stop coming."""

from __future__ import annotations

import time
import warnings

from optap.errors import OptapWarning
from optap.monitor.hangs import JobDiagnosis, diagnose
from optap.monitor.wording import in_words
from optap.transport.status import Status
from optap.util.text import printable

_MOST_PRODUCERS = 4096
_INTERVAL_NS = 10**9


class HangWarnings:
    """Once for each hang."""

    def __init__(self) -> None:
        self._statuses: dict[tuple[str, str], tuple[Status, int]] = {}  # by session and producer, with when it came
        self._hung: set[str] = set()
        self._checked_at = 0

    def hear(self, session: str, producer: str, status: Status) -> None:
        """Any thread may call it."""
        self._statuses.pop((session, producer), None)
        self._statuses[session, producer] = status, time.monotonic_ns()
        if len(self._statuses) > _MOST_PRODUCERS:
            del self._statuses[next(iter(self._statuses))]

    def check_heard(self) -> None:
        if (now := time.monotonic_ns()) - self._checked_at < _INTERVAL_NS:
            return
        self._checked_at = now
        jobs: dict[str, list[tuple[Status, int]]] = {}
        for (session, _), (status, heard_at) in self._statuses.copy().items():
            jobs.setdefault(session, []).append((status, now - heard_at))
        self._hung &= jobs.keys()
        for session, producers in jobs.items():
            self.check(session, diagnose(producers))

    def check(self, session: str, diagnosis: JobDiagnosis) -> None:
        if not diagnosis.hung:
            self._hung.discard(session)
        elif session not in self._hung:
            self._hung.add(session)
            warnings.warn(f"{session}: " + "\n".join(map(printable, in_words(diagnosis))), OptapWarning, 2)
