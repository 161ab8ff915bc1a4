"""Whether a producer that is new to an open session belongs in it."""

from __future__ import annotations

from typing import Literal

from optap.ingest.reruns import JobRun
from optap.store.metadata import SessionInfo
from optap.transport.packets import Ping

# Producers that are alive ping once a second, so a few seconds of silence mean that they were killed.
_SILENCE_S = 4.0
_LATECOMER_WAIT_S = 1.5
_MAX_WAITING = 4096

Verdict = Literal["join", "wait", "start afresh", "refuse"]


class Admission:
    """Times are monotonic. A producer that waits is not answered, and so keeps its packets and asks again."""

    def __init__(self, now: float) -> None:
        self._member_heard = now
        self._rerun_heard = float("-inf")
        self._first_asked: dict[str, float] = {}

    def judge(self, producer: str, ping: Ping | None, info: SessionInfo, now: float) -> Verdict:
        if producer in info.producers or ping is None or not info.producers:
            self._member_heard = now
            self._first_asked.pop(producer, None)
            return "join"
        if len(self._first_asked) > _MAX_WAITING:
            self._first_asked.clear()
        waited_s = now - self._first_asked.setdefault(producer, now)
        run, members = JobRun.asking(ping), [JobRun.of(each.status, each.shift_ns) for each in info.producers.values()]
        if run.repeats(members):
            if info.has_ended:
                return "start afresh"
            if waited_s < _SILENCE_S:  # the others may be about to end, or be dead
                self._rerun_heard = now
                return "wait"
            if now - self._member_heard >= _SILENCE_S:
                return "start afresh"
            # The job goes on: this is one of its ranks, restarted, unless it is the spool of an earlier job.
            return "refuse" if ping.ended_ns and run.until_ns < min(each.started_ns for each in members) else "join"
        # It may be the first to arrive of a rerun on more hosts, which the next one will show.
        is_late = run.slot and not any(map(run.overlaps, members))
        may_learn_more = waited_s < _LATECOMER_WAIT_S or now - self._rerun_heard < _LATECOMER_WAIT_S
        return "wait" if is_late and may_learn_more else "join"
