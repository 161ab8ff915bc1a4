"""Turns one producer's batches into numbered packets that a broker will take."""

from __future__ import annotations

import pyarrow as pa

from optap.info import Status
from optap.records import DEVICES, FRAMES, Batch
from optap.wire.packets import (
    MAX_PACKET_BYTES,
    MAX_ROWS,
    Outgoing,
    decode_from_producer,
    encode_packet,
    has_too_much_text,
)

_USUAL_PACKET_BYTES = 4 << 20  # a broker holds several copies of each


class Packer:
    def __init__(self, session: str, producer: str, status: Status) -> None:
        """Rows that cannot be sent are counted in `status`."""
        self.device_packets: list[Outgoing] = []  # a spool needs them even after they are acknowledged
        self._session, self._producer, self._status = session, producer, status
        self._sequence = 0

    def pack(self, batches: list[Batch]) -> list[Outgoing]:
        packets = []
        for frame in FRAMES.values():  # devices come first
            tables = [batch.table for batch in batches if batch.frame is frame and batch.table.num_rows]
            if tables:
                packets += self._split(Batch(frame, pa.concat_tables(tables)))
            if frame is DEVICES:
                self.device_packets += packets
        return packets

    def pack_status(self) -> Outgoing:
        return self._packet(self._status)

    def take_back(self, packets: list[Outgoing]) -> list[Outgoing]:
        """Drops and counts the latest packets, which were never sent. Returns the devices among them, renumbered."""
        self._sequence -= len(packets)
        devices = [packet for packet in self.device_packets if packet.sequence > self._sequence]
        del self.device_packets[len(self.device_packets) - len(devices) :]
        self._status.dropped += sum(packet.rows for packet in packets) - sum(packet.rows for packet in devices)
        return self._pack_again(devices)

    def repeat_devices(self, sequences: range) -> list[Outgoing]:
        """For a consumer that has lost those packets, and would not know what later rows refer to."""
        devices = [packet for packet in self.device_packets if packet.sequence in sequences]
        self.device_packets[:] = [packet for packet in self.device_packets if packet.sequence not in sequences]
        return self._pack_again(devices)

    def _pack_again(self, packets: list[Outgoing]) -> list[Outgoing]:
        contents = (getattr(decode_from_producer(packet.payload), "content", None) for packet in packets)
        return self.pack([content for content in contents if isinstance(content, Batch)])

    def _split(self, batch: Batch) -> list[Outgoing]:
        frame, table = batch
        if table.num_rows <= MAX_ROWS and not has_too_much_text(batch):
            packet = self._packet(batch)
            if len(packet.payload) <= (_USUAL_PACKET_BYTES if table.num_rows > 1 else MAX_PACKET_BYTES):
                return [packet]
            self._sequence -= 1
        if table.num_rows == 1:
            self._status.dropped += 1
            return []
        half = table.num_rows // 2
        return [packet for part in (table[:half], table[half:]) for packet in self._split(Batch(frame, part))]

    def _packet(self, content: Batch | Status) -> Outgoing:
        self._sequence += 1
        rows = content.table.num_rows if isinstance(content, Batch) else 0
        return Outgoing(self._sequence, encode_packet(self._session, self._producer, self._sequence, content), rows)
