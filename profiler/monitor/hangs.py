"""Tells from a job's statuses whether it advances, and if not, which ranks hold it up and which only wait."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from optap.frameworks.framework import Role
from optap.frameworks.ops import matcher
from optap.store.metadata import ProducerInfo, SessionInfo
from optap.transport.health import RankHealth
from optap.transport.status import LONGEST_INTERVAL_NS, Status

HANG_AFTER_S = 10.0
SILENT_AFTER_NS = 5 * 10**9  # a producer sends a status at least once a second
ENDED = ("finished", "failed", "interrupted")

_HANG_STEPS = 3
_NOTICE_AFTER_NS, _NOTICE_STEPS = 2 * 10**9, 1.5
_SAME_MOMENT_NS = 50_000_000
_LONGEST_COMPILATION_NS = 3600 * 10**9

Activity = Literal["running", "idle", "slow", "stalled", "waiting"]
RankState = Activity | Literal["paused", "silent", "exited", "died"]
JobState = Literal[
    "starting", "running", "idle", "paused", "slow", "hung", "failing", "silent", "finished", "failed", "interrupted"
]


@dataclass
class RankDiagnosis:
    health: RankHealth
    host: str
    state: RankState
    activity: Activity  # for a rank that has ended or gone silent, the last that was known
    as_of_ns: int  # when that was, by its host's clock
    silent_ns: int = 0
    role: Literal["culprit", "victim", ""] = ""

    @property
    def since_ns(self) -> int:
        return max(0, self.as_of_ns - self.health.idle_ns)


@dataclass
class JobDiagnosis:
    state: JobState
    ranks: list[RankDiagnosis]
    hung: bool = False  # also true of a job that hung and then ended or went silent
    silent_ns: int = 0  # if no producer is heard any more; the rest then describes the last that was

    @property
    def was_held_up(self) -> bool:
        return self.hung or bool(self.with_role("victim"))

    def with_role(self, role: str) -> list[RankDiagnosis]:
        return [rank for rank in self.ranks if rank.role == role]


class Silences:
    """How long each producer has said nothing, by this host's clock alone once a status of it has arrived."""

    def __init__(self, *, fresh: bool) -> None:
        self._fresh = fresh  # whether a producer's first status is known to be new
        self._heard: dict[str, tuple[int, int]] = {}  # its last sequence, and when that came

    def update(self, info: SessionInfo) -> None:
        now = time.monotonic_ns()
        self._heard = {name: heard for name, heard in self._heard.items() if name in info.producers}
        for name, producer in info.producers.items():
            if name not in self._heard:
                self._heard[name] = producer.sequence, now - (0 if self._fresh else _age_ns(producer))
            elif self._heard[name][0] != producer.sequence:
                self._heard[name] = producer.sequence, now

    def heard_at(self, producer: str) -> int:
        return self._heard[producer][1]


def diagnose_stored(info: SessionInfo, hang_after_s: float = HANG_AFTER_S) -> JobDiagnosis:
    return diagnose([(each.status, _age_ns(each)) for each in info.producers.values()], hang_after_s)


def sent_ns(status: Status) -> int:
    return status.health.at_ns or status.collected_until_ns


def _age_ns(producer: ProducerInfo) -> int:
    """For a reader that did not see the status arrive."""
    offset_ns = producer.clock.offset_ns if producer.clock else 0
    return max(0, time.time_ns() - sent_ns(producer.status) - offset_ns)


def diagnose(producers: Iterable[tuple[Status, int]], hang_after_s: float = HANG_AFTER_S) -> JobDiagnosis:
    """Takes each producer's last status, and the nanoseconds since it came."""
    current = _not_restarted([(status, _overdue_ns(status, age)) for status, age in producers])
    statuses = [status for status, _ in current]
    ending = _ending(statuses)
    # When all go silent together, what they said last still tells what the job was doing.
    quietest_ns = min((age for status, age in current if status.state == "running"), default=0)
    silent_ns = quietest_ns if quietest_ns > SILENT_AFTER_NS else 0
    timeouts = _Timeouts([rank for status in statuses for rank in status.health.ranks], hang_after_s)
    ranks = [
        _rank(health, status, age if age - silent_ns > SILENT_AFTER_NS else 0, timeouts)
        for status, age in current
        for health in status.health.ranks
    ]
    ranks.sort(key=lambda rank: rank.health.rank_id)
    hung = ending != "finished" and _assign_roles(ranks, timeouts)
    state = ending or ("silent" if silent_ns else "hung" if hung else _state_of(ranks, statuses))
    return JobDiagnosis(state, ranks, hung, silent_ns)


def _overdue_ns(status: Status, age_ns: int) -> int:
    """Under a budget, a status may be this old with nothing wrong."""
    return 0 if status.budget and age_ns < LONGEST_INTERVAL_NS + SILENT_AFTER_NS else age_ns


class _Timeouts:
    """A job whose steps are long is given longer."""

    def __init__(self, ranks: list[RankHealth], hang_after_s: float) -> None:
        usual_ns = statistics.median_low([rank.usual_step_ns for rank in ranks if rank.usual_step_ns] or [0])
        self.hang_ns = max(hang_after_s * 1e9, _HANG_STEPS * usual_ns)
        self.notice_ns = min(self.hang_ns, max(_NOTICE_AFTER_NS, _NOTICE_STEPS * usual_ns))

    def activity(self, rank: RankHealth) -> Activity:
        if rank.awaiting and rank.awaiting_ns >= self.notice_ns:
            return "waiting"
        is_compiling = any(map(matcher(Role.COMPILING), [*rank.inside.split(" > "), rank.region or ""]))
        if rank.idle_ns < self.notice_ns or (is_compiling and rank.idle_ns < _LONGEST_COMPILATION_NS):
            return "running"
        # A server or a notebook may have nothing to do. A rank that others wait for is caught by its role.
        return "idle" if rank.step is None and not (rank.inside or rank.locked) else self.delay(rank)

    def delay(self, rank: RankHealth) -> Activity:
        return "stalled" if rank.idle_ns >= self.hang_ns else "slow"


def _not_restarted(producers: list[tuple[Status, int]]) -> list[tuple[Status, int]]:
    """A job that is started again under its session's name leaves its earlier producers behind."""
    started: dict[int, int] = {}
    for status, _ in producers:
        for rank in status.health.ranks:
            started[rank.rank_id] = max(started.get(rank.rank_id, 0), status.started_ns)

    def is_replaced(status: Status, age: int) -> bool:
        is_gone = status.state != "running" or age > SILENT_AFTER_NS
        later_ns = max(status.health.at_ns, status.started_ns)
        return is_gone and any(started[rank.rank_id] > later_ns for rank in status.health.ranks)

    return [producer for producer in producers if not is_replaced(*producer)]


def _ending(statuses: list[Status]) -> JobState | None:
    states = {status.state for status in statuses}
    if "running" in states or not states:
        return None
    if "interrupted" in states:
        return "interrupted"
    return "finished" if all(map(_ended_well, statuses)) else "failed"


def _ended_well(status: Status) -> bool:
    """A launcher may exit with zero after it has given up on its ranks."""
    was_cut_off = any(rank.life == "died" and rank.awaiting_ns >= HANG_AFTER_S * 1e9 for rank in status.health.ranks)
    return status.state == "finished" and not status.exit_status and not was_cut_off


def _rank(health: RankHealth, status: Status, silent_ns: int, timeouts: _Timeouts) -> RankDiagnosis:
    activity = timeouts.activity(health)
    state: RankState = activity
    ended_well = _ended_well(status)
    # Helper processes leave by os._exit all the time.
    matters = status.state != "running" or health.step is not None or health.inside or health.awaiting
    if health.life == "died" and matters and not ended_well:
        state = "died"
    elif health.life != "alive" or ended_well:
        state = "exited"
    elif status.state == "running" and silent_ns:
        state = "silent"
    elif status.paused:
        state = "paused"
    return RankDiagnosis(
        health, status.host, state, activity, max(0, status.health.at_ns - health.ended_ago_ns), silent_ns
    )


def _assign_roles(ranks: list[RankDiagnosis], timeouts: _Timeouts) -> bool:
    """Returns whether it is a hang."""
    known = [rank for rank in ranks if rank.state not in ("silent", "paused", "exited")]
    victims = [rank for rank in known if rank.activity == "waiting"]
    for rank in known if victims else ():
        if rank.activity == "idle":
            rank.activity = timeouts.delay(rank.health)
            rank.state = rank.activity if rank.state == "idle" else rank.state

    def in_state(*states: str) -> list[RankDiagnosis]:
        return [rank for rank in ranks if rank.state in states and rank.role != "victim"]

    stalled = [rank for rank in known if rank.activity == "stalled"]
    if stalled:  # those that gave up on it
        victims += [rank for rank in in_state("exited") if rank.activity == "waiting"]
    for rank in victims:
        rank.role = "victim"
    died = in_state("died")
    first_death_ns = min((rank.as_of_ns for rank in died), default=0)
    gone = [rank for rank in died if rank.as_of_ns <= first_death_ns + _SAME_MOMENT_NS and rank.activity != "stalled"]
    if victims:
        gone += in_state("silent")
    culprits = stalled + gone or (in_state("exited") if victims else [])
    late = [] if culprits else in_state("slow") or (in_state("running", "paused") if victims else [])
    for rank in culprits + late:
        rank.role = "culprit"
    return bool(stalled) or (not late and any(rank.health.idle_ns >= timeouts.hang_ns for rank in victims))


def _state_of(ranks: list[RankDiagnosis], statuses: list[Status]) -> JobState:
    states = {rank.state for rank in ranks}
    signs: Mapping[RankState, JobState] = {"died": "failing", "silent": "silent", "waiting": "slow", "slow": "slow"}
    for sign, state in signs.items():
        if sign in states:
            return state
    if all(status.paused for status in statuses if status.state == "running") and statuses:
        return "paused"
    # A capture that finds nothing at work does not mean that the job has just begun.
    was_paused = any(status.switched_ns for status in statuses)
    return "running" if "running" in states else "idle" if states or was_paused else "starting"
