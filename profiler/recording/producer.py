"""Asks the sources for records, and has them packed, with a status now and then."""

from __future__ import annotations

import os
import re
import secrets
import socket
import time
from collections.abc import Callable, Sequence

from optap.ingest.reruns import find_slot
from optap.ingest.totals import RowCounts
from optap.plugins import Harvest, Source
from optap.recording.health import HealthTracker
from optap.recording.packer import Packer
from optap.recording.plan import Ending, Plan
from optap.recording.poll_schedule import PollSchedule
from optap.records import DEVICES, METRICS
from optap.transport.packets import Outgoing
from optap.transport.status import Status
from optap.util import text

_MAX_WARNINGS = 100
_MAX_STUCK = 256


class Producer:
    def __init__(self, plan: Plan, sources: Sequence[Source], ending: Ending, warn: Callable[[str], None]) -> None:
        self.name = secrets.token_hex(8)
        host = text.valid(socket.gethostname())
        self.status = Status(
            host=host,
            slot=find_slot(host, plan.command, os.environ),
            command=plan.shown_command,
            full_command=plan.full_command,
            started_ns=plan.started_ns,
            world_size=int(size) if re.fullmatch("[0-9]{1,9}", size := os.environ.get("WORLD_SIZE", "")) else 0,
        )
        self.packer = Packer(plan.session, self.name, self.status)
        self.totals: RowCounts | None = None  # kept here only if no consumer in this process does
        self.before_status: Callable[[], None] = lambda: None
        self.done = False
        self.wants_commit = False  # of all up to its latest packets
        self._sources, self._ending, self._warn = sources, ending, warn
        self._schedule = PollSchedule(sources, stores_itself=plan.directory is not None, is_thrifty=plan.has_budget)
        self._interrupted = self._more = self._has_records = False
        self._silences: list[str] = []
        self._tracker = HealthTracker()

    def next_packets(self) -> list[Outgoing]:
        """Waits until a round is due."""
        return self._collect(keep=True)

    def shed(self) -> list[Outgoing]:
        """Drops and counts a round of records, since sources hold on to resources until they are drained."""
        return self._collect(keep=False)

    def _collect(self, keep: bool) -> list[Outgoing]:
        if not self._more:
            self._schedule.wait_for_round(self._ending.reached)
        final, began_ns = self._ending.reached.is_set() and keep, time.time_ns()
        harvests = [source.collect(final) for source in self._sources]
        self._more = any(harvest.more for harvest in harvests)
        self._note_ends(harvests, final)
        self._tracker.take(harvests, time.monotonic_ns(), paused=any(harvest.paused for harvest in harvests))
        for harvest in harvests:
            self._note_news(harvest)
        status = self.status
        batches = [batch for harvest in harvests for batch in harvest.batches if batch.table.num_rows]
        if not keep:
            status.dropped += sum(batch.table.num_rows for batch in batches if batch.frame is not DEVICES)
            return self.packer.pack([batch for batch in batches if batch.frame is DEVICES])
        packets = self.packer.pack(batches)
        if self.totals:
            self.totals.add(batches)
        if not self._more:
            if not any(harvest.holds_back for harvest in harvests):
                status.collected_until_ns = began_ns
            if final:
                self.done = True
                status.exit_status = self._ending.exit_status
                status.state = "interrupted" if self._interrupted or self._ending.interrupted else "finished"
        status_is_due = self._schedule.claim_status()
        self.wants_commit = self.done or (status_is_due and self._schedule.stores_itself)
        if self.done or status_is_due:
            self._note_health(harvests)
            self._schedule.adapt_to(status.health)
            self.before_status()
            packets.append(self.packer.pack_status())
        return packets

    def _note_ends(self, harvests: list[Harvest], final: bool) -> None:
        """A source that is through is not asked again. Its silence is worth a warning only if all were silent."""
        batches = (batch for harvest in harvests for batch in harvest.batches if batch.frame is not METRICS)
        self._has_records = self._has_records or any(len(table) for frame, table in batches if frame is not DEVICES)
        if final:
            self._sources = [source for source, harvest in zip(self._sources, harvests, strict=True) if harvest.more]
            self._silences += [harvest.silence for harvest in harvests if harvest.silence]
            if not self._more and not self._has_records:
                harvests.append(Harvest(warnings=self._silences))

    def _note_news(self, harvest: Harvest) -> None:
        status = self.status
        status.dropped += harvest.dropped
        status.invalid += harvest.invalid
        status.unrecorded += harvest.unrecorded
        if harvest.switched_ns:
            status.paused, status.switched_ns = harvest.paused, harvest.switched_ns
        status.budget = harvest.budget or status.budget
        status.checks = list(harvest.checks) or status.checks
        self._interrupted |= harvest.interrupted
        for message in harvest.notices + harvest.warnings:
            self._warn(message)
        status.warnings += harvest.warnings[: _MAX_WARNINGS - len(status.warnings)]

    def _note_health(self, harvests: list[Harvest]) -> None:
        self.status.health, self.status.stuck = self._tracker.health(has_ended=self.done), {}
        for frame, table in (batch for harvest in harvests for batch in harvest.stuck):
            rows = self.status.stuck.setdefault(frame.name, [])
            sent = [column.name for column in frame.columns if column.type != "float"]  # a status has no floats
            rows += table[: max(0, _MAX_STUCK - len(rows))].select(sent).to_pylist()
