"""Asks the sources for records, and publishes them as packets with a status now and then."""

from __future__ import annotations

import asyncio
import secrets
import socket
import time
from collections.abc import Callable, Sequence

import pyarrow as pa

from optap import text
from optap.bus.publisher import Outgoing
from optap.info import Status
from optap.pipeline.pace import Pace
from optap.pipeline.plan import Ending, Plan
from optap.pipeline.pulse import Pulse
from optap.pipeline.totals import Totals
from optap.plugins import Harvest, Source
from optap.records import DEVICES, FRAMES, Batch
from optap.wire.packets import MAX_PACKET_BYTES, MAX_ROWS, decode_from_producer, encode_packet, has_too_much_text

_MAX_WARNINGS = 100
_MAX_STUCK = 256
_USUAL_PACKET_BYTES = 4 << 20  # a broker holds several copies of each


class Producer:
    def __init__(self, plan: Plan, sources: Sequence[Source], ending: Ending, warn: Callable[[str], None]) -> None:
        self.name = secrets.token_hex(8)
        self.status = Status(
            host=text.valid(socket.gethostname()),
            command=[text.valid(word) for word in plan.command],
            started_ns=plan.started_ns,
        )
        self.device_packets: list[Outgoing] = []  # a spool needs them even after they are acknowledged
        self.totals: Totals | None = None  # kept here only if no consumer in this process does
        self.done = False
        self.wants_commit = False  # of all up to its latest packets
        self._session, self._sources, self._ending, self._warn = plan.session, sources, ending, warn
        self._pace = Pace(sources, stores_itself=plan.directory is not None)
        self._sequence = 0
        self._interrupted = self._more = self._has_records = False
        self._silences: list[str] = []
        self._pulse = Pulse()

    async def next_packets(self) -> list[Outgoing]:
        return await asyncio.to_thread(self._collect, True)

    async def shed(self) -> list[Outgoing]:
        """Drops and counts a round of records, since sources hold on to resources until they are drained."""
        return await asyncio.to_thread(self._collect, False)

    def _collect(self, keep: bool) -> list[Outgoing]:
        if not self._more:
            self._pace.wait_for_round(self._ending.reached)
        final, began_ns = self._ending.reached.is_set() and keep, time.time_ns()
        harvests = [source.collect(final) for source in self._sources]
        self._more = any(harvest.more for harvest in harvests)
        self._note_ends(harvests, final)
        self._pulse.take(harvests, time.monotonic_ns(), paused=any(harvest.paused for harvest in harvests))
        status = self.status
        for harvest in harvests:
            status.dropped += harvest.dropped
            status.invalid += harvest.invalid
            if harvest.switched_ns:
                status.paused, status.switched_ns = harvest.paused, harvest.switched_ns
            status.checks = list(harvest.checks) or status.checks
            self._interrupted |= harvest.interrupted
            for message in harvest.notices + harvest.warnings:
                self._warn(message)
            status.warnings += harvest.warnings[: _MAX_WARNINGS - len(status.warnings)]
        batches = [batch for harvest in harvests for batch in harvest.batches if batch.table.num_rows]
        if not keep:
            status.dropped += sum(batch.table.num_rows for batch in batches if batch.frame is not DEVICES)
            return self._encode([batch for batch in batches if batch.frame is DEVICES])
        packets = self._encode(batches)
        if self.totals:
            self.totals.add(batches)
        if not self._more:
            status.collected_until_ns = began_ns
            if final:
                self.done = True
                status.exit_status = self._ending.exit_status
                status.state = "interrupted" if self._interrupted or self._ending.interrupted else "finished"
        status_is_due = self._pace.claim_status()
        self.wants_commit = self.done or (status_is_due and self._pace.stores_itself and not self._more)
        if self.done or status_is_due:
            status.vitals, status.stuck = self._pulse.vitals(), {}
            for frame, table in (batch for harvest in harvests for batch in harvest.stuck):
                rows = status.stuck.setdefault(frame.name, [])
                rows += table[: max(0, _MAX_STUCK - len(rows))].to_pylist()
            packets.append(self._packet(status))
        return packets

    def _note_ends(self, harvests: list[Harvest], final: bool) -> None:
        """A source that is through is not asked again. Its silence is worth a warning only if all were silent."""
        batches = (batch for harvest in harvests for batch in harvest.batches)
        self._has_records = self._has_records or any(len(table) for frame, table in batches if frame is not DEVICES)
        if final:
            self._sources = [source for source, harvest in zip(self._sources, harvests, strict=True) if harvest.more]
            self._silences += [harvest.silence for harvest in harvests if harvest.silence]
            if not self._more and not self._has_records:
                harvests.append(Harvest(warnings=self._silences))

    def take_back(self, packets: list[Outgoing]) -> list[Outgoing]:
        """Drops and counts the latest packets, which were never sent. Returns the devices among them, renumbered."""
        self._sequence -= len(packets)
        devices = [packet for packet in self.device_packets if packet.sequence > self._sequence]
        del self.device_packets[len(self.device_packets) - len(devices) :]
        self.status.dropped += sum(packet.rows for packet in packets) - sum(packet.rows for packet in devices)
        return self._encode_again(devices)

    def repeat_devices(self, sequences: range) -> list[Outgoing]:
        """For a consumer that has lost those packets, and would not know what later rows refer to."""
        devices = [packet for packet in self.device_packets if packet.sequence in sequences]
        self.device_packets[:] = [packet for packet in self.device_packets if packet.sequence not in sequences]
        return self._encode_again(devices)

    def status_packet(self) -> Outgoing:
        return self._packet(self.status)

    def _encode_again(self, packets: list[Outgoing]) -> list[Outgoing]:
        contents = (getattr(decode_from_producer(packet.payload), "content", None) for packet in packets)
        return self._encode([content for content in contents if isinstance(content, Batch)])

    def _encode(self, batches: list[Batch]) -> list[Outgoing]:
        packets = []
        for frame in FRAMES.values():  # devices come first
            tables = [batch.table for batch in batches if batch.frame is frame and batch.table.num_rows]
            if tables:
                packets += self._split(Batch(frame, pa.concat_tables(tables)))
            if frame is DEVICES:
                self.device_packets += packets
        return packets

    def _split(self, batch: Batch) -> list[Outgoing]:
        frame, table = batch
        if table.num_rows <= MAX_ROWS and not has_too_much_text(batch):
            packet = self._packet(batch)
            if len(packet.payload) <= (_USUAL_PACKET_BYTES if table.num_rows > 1 else MAX_PACKET_BYTES):
                return [packet]
            self._sequence -= 1
        if table.num_rows == 1:
            self.status.dropped += 1
            return []
        half = table.num_rows // 2
        return [packet for part in (table[:half], table[half:]) for packet in self._split(Batch(frame, part))]

    def _packet(self, content: Batch | Status) -> Outgoing:
        self._sequence += 1
        rows = content.table.num_rows if isinstance(content, Batch) else 0
        return Outgoing(self._sequence, encode_packet(self._session, self.name, self._sequence, content), rows)
