"""The jobs that `optap top` shows: all those on a bus, or the one in a folder."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa

from optap.monitor.costs import COST_COLUMNS, RECENT_S
from optap.monitor.jobs import JobSummary, LiveJob
from optap.monitor.listener import BusListener, Heard
from optap.monitor.tail import Tail
from optap.recording.batch_rows import groups
from optap.records import Batch, Frame
from optap.transport.address import BrokerAddress
from optap.transport.status import Status
from optap.util.text import plural

MAX_JOBS = 128
MAX_ENTRIES = 1 << 14  # producers, ranks, devices and processes, of all jobs together

_KINDS_COUNTED = {frame.packet_kind for frame in COST_COLUMNS}
_ENDED_SHOWN_NS, _SILENT_SHOWN_NS = 120 * 10**9, 3600 * 10**9
_EVICTABLE_NS = 10 * 10**9
_LOOK_UP_AGAIN_NS = 10 * 10**9
_DECODING_SHARE, _DECODING_BURST_S = 0.5, 0.5  # of one core
_FOLDER_ROWS = 1 << 20  # for each frame and look


class JobSource(Protocol):
    def summaries(self) -> list[JobSummary]: ...

    def remarks(self) -> list[str]:
        """Why jobs or rows may be missing."""

    def has_news(self) -> bool:
        """Whether to draw again before the usual time."""


class BusJobs:
    """Always reads statuses. Reads rows for as long as that takes under half a core, and beyond that samples them."""

    def __init__(
        self,
        address: BrokerAddress,
        hang_after_s: float,
        session: str | None = None,
        commands_of: Callable[[str], Mapping[str, list[str]]] = lambda _session: {},
    ) -> None:
        """A command is sent once. `commands_of` gives a session's by producer, for a job that began earlier."""
        self._commands_of = commands_of
        self.listener = BusListener(address, self._hear, session)
        self._hang_after_s = hang_after_s
        self._lock = threading.Lock()
        self._jobs: dict[str, LiveJob] = {}
        self._entries: dict[str, dict[str, int]] = {}  # by session and producer
        self._entry_count = 0
        self._is_full = False
        self._credit_s, self._credited_at = _DECODING_BURST_S, time.monotonic()

    def summaries(self) -> list[JobSummary]:
        self.listener.check()
        now = time.monotonic_ns()
        self._look_up_commands(now)
        with self._lock:
            for job in list(self._jobs.values()):
                kept_ns = _ENDED_SHOWN_NS if job.is_over else _SILENT_SHOWN_NS
                if now - job.heard_at > (kept_ns if self._entries[job.session] else _EVICTABLE_NS):
                    self._forget(job)
            return [self._summary(self._jobs[session]) for session in sorted(self._jobs)]

    def remarks(self) -> list[str]:
        rejected = self.listener.rejected
        remarks = [
            self.listener.trouble,
            "there are more jobs or ranks than fit: choose one with --session" if self._is_full else None,
            f"{plural(rejected, 'malformed packet')} ignored" if rejected else None,
        ]
        return [remark for remark in remarks if remark]

    def has_news(self) -> bool:
        return False  # packets come all the time

    def _look_up_commands(self, now: int) -> None:
        with self._lock:
            jobs = [job for job in self._jobs.values() if job.lacks_command]
        for job in jobs:
            if job.looked_up_at is None or now - job.looked_up_at > _LOOK_UP_AGAIN_NS:
                job.looked_up_at, commands = now, self._commands_of(job.session)  # without the lock, as it reads a file
                with self._lock:
                    job.learn_commands(commands)

    def _summary(self, job: LiveJob) -> JobSummary:
        summary = job.summary(self._hang_after_s)
        if summary.diagnosis.silent_ns and (self.listener.trouble or job.heard_at < self.listener.connected_at):
            summary.findings.insert(
                1, "(the connection to the broker was lost, so optap top may have missed the job's end)"
            )
        return summary

    def _hear(self, heard: Heard) -> None:
        head, now, began_s = heard.head, time.monotonic_ns(), time.thread_time()
        has_costs = head.kind in _KINDS_COUNTED
        is_read = (head.kind == "status" and heard.is_latest) or (has_costs and self._can_afford_rows())
        try:
            content = heard.content() if is_read else None
            with self._lock:
                if (job := self._job(head.session, now)) is None:
                    return
                if isinstance(content, Status) and job.is_repeated_by(head.producer, content, now):
                    self._forget(job)
                    job = self._add(head.session)
                job.heard_at = now
                if head.kind == "probe":  # a ping's name on the wire
                    job.pinged_at = now
                elif heard.lost or (has_costs and not is_read):
                    job.skipped_at = now
                if isinstance(content, Batch):
                    job.costs[content.frame].add(content.table, now // 10**9)
                elif isinstance(content, Status) and self._has_room_for(head.session, head.producer, content):
                    job.hear(head.producer, content, now)
        finally:
            self._credit_s -= time.thread_time() - began_s

    def _can_afford_rows(self) -> bool:
        now = time.monotonic()
        earned_s = (now - self._credited_at) * _DECODING_SHARE
        self._credit_s = min(_DECODING_BURST_S, max(-_DECODING_BURST_S, self._credit_s) + earned_s)
        self._credited_at = now
        return self._credit_s > 0

    def _job(self, session: str, now: int) -> LiveJob | None:
        if session not in self._jobs:
            if len(self._jobs) >= MAX_JOBS:
                stalest = min(self._jobs.values(), key=lambda job: (not job.is_over, job.heard_at))
                if not stalest.is_over and now - stalest.heard_at < _EVICTABLE_NS:
                    self._is_full = True
                    return None
                self._forget(stalest)
            self._add(session)
        return self._jobs[session]

    def _add(self, session: str) -> LiveJob:
        self._jobs[session], self._entries[session] = LiveJob(session), {}
        return self._jobs[session]

    def _has_room_for(self, session: str, producer: str, status: Status) -> bool:
        entries = 1 + len(status.health.ranks) + len(status.health.devices) + len(status.health.processes)
        count = self._entry_count + entries - self._entries[session].get(producer, 0)
        if count > MAX_ENTRIES:
            self._is_full = True
            return False
        self._entry_count, self._entries[session][producer] = count, entries
        return True

    def _forget(self, job: LiveJob) -> None:
        del self._jobs[job.session]
        self._entry_count -= sum(self._entries.pop(job.session).values())
        self._is_full = False


class FolderJobs:
    def __init__(self, directory: Path, hang_after_s: float) -> None:
        self._tail, self._hang_after_s = Tail(directory), hang_after_s
        self._job = LiveJob(self._tail.snapshot.info.name)

    def summaries(self) -> list[JobSummary]:
        tail, job = self._tail, self._job
        tail.refresh()
        info = tail.snapshot.info
        job.unwritten = info.unwritten
        for name, producer in info.producers.items():
            job.hear(name, producer.status, tail.silences.heard_at(name))
        for frame, cost in COST_COLUMNS.items():
            skipped = tail.skip(frame, _FOLDER_ROWS)
            wanted = {"name", "start_ns", "duration_ns", "finished", "id", "parent", "repeated", cost}
            if tables := list(tail.unread(frame, [name for name in frame.schema.names if name in wanted])):
                job.heard_at = time.monotonic_ns()
                if self._add_recent(frame, pa.concat_tables(tables)) and skipped:
                    job.skipped_at = job.heard_at
        return [job.summary(self._hang_after_s)]

    def remarks(self) -> list[str]:
        return self._tail.snapshot.info.warnings[-2:]

    def has_news(self) -> bool:
        return self._tail.has_news()

    def _add_recent(self, frame: Frame, table: pa.Table) -> bool:
        """Returns whether all of the rows were recent."""
        if "finished" in table.column_names:
            table = table.filter(table["finished"])
        seconds = (table["start_ns"].to_numpy() + table["duration_ns"].to_numpy()) // 10**9
        recent = np.flatnonzero(seconds > seconds.max(initial=0) - RECENT_S)
        for second, places in groups(seconds[recent]):
            self._job.costs[frame].add(table.take(recent[places]), second)
        return len(recent) == len(seconds)
