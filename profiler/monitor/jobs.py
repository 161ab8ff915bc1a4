"""What a live view remembers of a job, and the summary of it that is drawn or printed."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec

from optap.ingest.reruns import JobRun
from optap.monitor.costs import COST_COLUMNS, RECENT_S, NamedCost, RecentCosts
from optap.monitor.hangs import ENDED, SILENT_AFTER_NS, JobDiagnosis, RankDiagnosis, diagnose, sent_ns
from optap.monitor.wording import in_words, place
from optap.recording.batch_rows import clipped
from optap.recording.rank_health import is_collective
from optap.records import KERNELS, OPS, RANGES
from optap.transport.health import DeviceHealth, ProcessReading
from optap.transport.status import Status

_MOST_IN_FLIGHT = 16
_MOST_WORDS = 32
_MOST_WARNINGS = 4
_RATE_OVER_NS = 3 * 10**9
_ROWS_READ = 1024
_HANDSHAKE_NS = 900_000_000


class InFlight(NamedTuple):
    name: str
    rank_id: int
    pid: int
    duration_ns: int


class JobSummary(NamedTuple):
    """A job at one moment, safe to draw while more packets come."""

    session: str
    state: str
    diagnosis: JobDiagnosis
    findings: list[str]
    command: list[str]
    hosts: list[str]
    exit_status: int | None
    simulated: bool
    running_ns: int
    step: int | None
    step_ns: int | None  # the usual one
    steps_ns: list[int]
    records: int
    records_per_s: float | None
    dropped: int
    sampled: bool
    warnings: list[str]
    devices: list[tuple[str, DeviceHealth]]  # with their hosts
    processes: list[tuple[str, ProcessReading]]
    in_flight: list[InFlight]
    ops: list[NamedCost]
    kernels: list[NamedCost]

    @property
    def is_over(self) -> bool:
        return self.state in ENDED

    def as_row(self) -> dict[str, Any]:
        row = self._asdict()
        del row["diagnosis"]
        return row | {
            "command": self.command or None,  # sent only at the start, which a view may have missed
            "hung": self.diagnosis.hung,
            "ranks": [_rank_row(rank) for rank in self.diagnosis.ranks],
            "devices": [{"host": host, **_as_dict(device)} for host, device in self.devices],
            "processes": [{"host": host, **_as_dict(process)} for host, process in self.processes],
            **{name: [each._asdict() for each in row[name]] for name in ("in_flight", "ops", "kernels")},
        }


@dataclass
class _Sender:
    """One producer."""

    status: Status
    heard_at: int
    in_flight: list[InFlight]
    counts: deque[tuple[int, int]] = field(default_factory=lambda: deque(maxlen=16))  # its clock, and its records

    def records_per_s(self, now: int) -> float | None:
        if self.status.state != "running" or now - self.heard_at > SILENT_AFTER_NS:
            return None
        last_ns, last = self.counts[-1]
        first_ns, first = next(count for count in self.counts if count[0] >= last_ns - _RATE_OVER_NS)
        return max(0, last - first) * 1e9 / (last_ns - first_ns) if last_ns > first_ns else None


class LiveJob:
    """Times named `_at` are by this host's monotonic clock."""

    def __init__(self, session: str) -> None:
        self.session = session
        self.costs = {frame: RecentCosts(frame) for frame in COST_COLUMNS}
        self.unwritten = 0
        self.heard_at = self._first_heard_at = time.monotonic_ns()
        self.pinged_at: int | None = None
        self.looked_up_at: int | None = None  # when its command was last sought
        self.skipped_at: int | None = None  # when rows last went uncounted
        self._senders: dict[str, _Sender] = {}

    @property
    def is_over(self) -> bool:
        return bool(self._senders) and all(sender.status.state != "running" for sender in self._senders.values())

    def is_repeated_by(self, producer: str, status: Status, now: int) -> bool:
        """Whether a second run has taken the name, after this one ended or was killed."""
        if producer in self._senders:
            return False
        senders = self._senders.values()
        is_live = any(each.status.state == "running" and now - each.heard_at < SILENT_AFTER_NS for each in senders)
        return not is_live and JobRun.of(status).repeats(JobRun.of(each.status) for each in senders)

    def hear(self, producer: str, status: Status, heard_at: int) -> None:
        trimmed = msgspec.structs.replace(
            status,
            host=clipped(status.host),
            command=_first_words(status.command),
            warnings=[clipped(warning) for warning in status.warnings[-_MOST_WARNINGS:]],
            stuck={},
        )
        sender = _Sender(trimmed, heard_at, _longest(_in_flight(status)))
        if earlier := self._senders.get(producer):
            sender.counts = earlier.counts
            trimmed.command = trimmed.command or earlier.status.command
        if not sender.counts or sender.counts[-1][0] != status.health.at_ns:
            sender.counts.append((status.health.at_ns, status.health.records))
        self._senders[producer] = sender

    @property
    def lacks_command(self) -> bool:
        return bool(self._senders) and not any(sender.status.command for sender in self._senders.values())

    def learn_commands(self, by_producer: Mapping[str, list[str]]) -> None:
        for producer, sender in self._senders.items():
            sender.status.command = sender.status.command or _first_words(by_producer.get(producer, []))

    def summary(self, hang_after_s: float) -> JobSummary:
        now, senders = time.monotonic_ns(), list(self._senders.values())
        statuses = [sender.status for sender in senders]
        diagnosis = diagnose([(sender.status, now - sender.heard_at) for sender in senders], hang_after_s)
        state, findings = str(diagnosis.state), in_words(diagnosis)
        # A producer that nobody acknowledges stops sending packets, but keeps asking.
        if self._is_unattended(now, diagnosis):
            state, findings = "blocked", ["the job is alive, but no daemon takes its packets, so it sends none"]
        devices = [(status.host, device) for status in statuses for device in status.health.devices]
        stepping = [rank.health for rank in diagnosis.ranks if rank.health.step is not None]
        rates = [rate for sender in senders if (rate := sender.records_per_s(now)) is not None]
        started_ns = min((status.started_ns for status in statuses), default=0)
        has_skipped = self.skipped_at is not None and self.heard_at - self.skipped_at < RECENT_S * 10**9
        return JobSummary(
            session=self.session,
            state=state,
            diagnosis=diagnosis,
            findings=findings,
            command=next((status.command for status in statuses if status.command), []),
            hosts=sorted({status.host for status in statuses}),
            exit_status=max((status.exit_status for status in statuses), key=_badness, default=None),
            simulated=any(device.simulated for _, device in devices),
            running_ns=max([0, *(sent_ns(status) - started_ns for status in statuses)]),
            step=min((rank.step or 0 for rank in stepping), default=None),
            step_ns=max((rank.usual_step_ns for rank in stepping), default=None),
            steps_ns=next((status.health.steps_ns for status in statuses if status.health.steps_ns), []),
            records=sum(status.health.records for status in statuses),
            records_per_s=round(sum(rates), 1) if rates else None,
            dropped=self.unwritten + sum(status.dropped for status in statuses),
            sampled=has_skipped or any(status.budget for status in statuses),
            warnings=list(dict.fromkeys(each for status in statuses for each in status.warnings))[-_MOST_WARNINGS:],
            devices=devices,
            processes=[(status.host, process) for status in statuses for process in status.health.processes],
            in_flight=_longest(each for sender in senders for each in sender.in_flight),
            ops=self.costs[OPS].ranked(),
            kernels=self.costs[KERNELS].ranked(),
        )

    def _is_unattended(self, now: int, diagnosis: JobDiagnosis) -> bool:
        keeps_asking = self.pinged_at is not None and now - self.pinged_at < SILENT_AFTER_NS
        never_spoke = not self._senders and self.heard_at - self._first_heard_at > _HANDSHAKE_NS
        return keeps_asking and (never_spoke or bool(diagnosis.silent_ns))


def _first_words(command: list[str]) -> list[str]:
    return [clipped(word) for word in command[:_MOST_WORDS]]


def _badness(exit_status: int | None) -> int:
    return -1 if exit_status is None else abs(exit_status)


def _as_dict(struct: msgspec.Struct) -> dict[str, Any]:
    fields = msgspec.structs.asdict(struct).items()
    return {name: _as_dict(value) if isinstance(value, msgspec.Struct) else value for name, value in fields}


def _rank_row(rank: RankDiagnosis) -> dict[str, Any]:
    verdict: dict[str, Any] = {
        "state": rank.state,
        "role": rank.role or None,
        "place": place(rank),
        "since_ns": rank.since_ns,
    }
    health = msgspec.structs.asdict(rank.health)
    kept = ("pid", "idle_ns", "inside", "awaiting", "last", "step", "step_ns")
    verdict["stacks"] = [msgspec.structs.asdict(stack) for stack in rank.health.stacks]
    return {"rank_id": rank.health.rank_id, "host": rank.host, **verdict, **{name: health[name] for name in kept}}


def _longest(candidates: Iterator[InFlight]) -> list[InFlight]:
    return sorted(candidates, key=lambda each: -each.duration_ns)[:_MOST_IN_FLIGHT]


class _OpenRow(msgspec.Struct):
    name: str
    rank_id: int
    pid: int
    duration_ns: int
    id: int | None = None
    parent: int | None = None
    op: int | None = None


def _in_flight(status: Status) -> Iterator[InFlight]:
    """The innermost of each nest, and of ranges only collectives: an epoch is meant to stay open."""
    try:
        frames = {name: msgspec.convert(rows[:_ROWS_READ], list[_OpenRow]) for name, rows in status.stuck.items()}
    except msgspec.ValidationError:
        return
    outer = {id for rows in frames.values() for row in rows for id in (row.parent, row.op) if id is not None}
    for frame, rows in frames.items():
        for row in rows:
            if row.id not in outer and (frame != RANGES.name or is_collective(row.name)):
                yield InFlight(clipped(row.name), row.rank_id, row.pid, max(0, row.duration_ns))
