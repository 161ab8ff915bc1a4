"""Turns one producer's batches into numbered packets that a broker will take."""

from __future__ import annotations

import msgspec
import pyarrow as pa

from optap.records import DEVICES, FRAMES, Batch
from optap.transport.packets import (
    MAX_PACKET_BYTES,
    MAX_ROWS,
    USUAL_PACKET_BYTES,
    Outgoing,
    decode_from_producer,
    encode_packet,
    has_too_much_text,
)
from optap.transport.status import Status

_AIM_BYTES = USUAL_PACKET_BYTES * 7 // 8  # with some to spare, as rows differ


class Packer:
    def __init__(self, session: str, producer: str, status: Status) -> None:
        """Rows that cannot be sent are counted in `status`."""
        self.preamble: list[Outgoing] = []  # devices and the command, which a spool needs even once acknowledged
        self._session, self._producer, self._status = session, producer, status
        self._sequence = 0
        self._has_told_command = False
        self._rows_that_fit = dict.fromkeys(FRAMES, MAX_ROWS)

    def pack(self, batches: list[Batch]) -> list[Outgoing]:
        packets = []
        for frame in FRAMES.values():  # devices come first
            tables = [batch.table for batch in batches if batch.frame is frame and batch.table.num_rows]
            if tables:
                packets += self._split(Batch(frame, pa.concat_tables(tables)))
            if frame is DEVICES:
                self.preamble += packets
        return packets

    def pack_status(self) -> Outgoing:
        if self._has_told_command or not self._status.command:
            return self._packet(msgspec.structs.replace(self._status, command=[]))
        self._has_told_command = True
        self.preamble.append(packet := self._packet(self._status))
        return packet

    def take_back(self, packets: list[Outgoing]) -> list[Outgoing]:
        """Drops and counts the latest packets, which were never sent. Returns the preamble among them, renumbered."""
        self._sequence -= len(packets)
        kept = self._withdraw(range(self._sequence + 1, self._sequence + len(packets) + 1))
        self._status.dropped += sum(packet.rows for packet in packets) - sum(packet.rows for packet in kept)
        return self._pack_again(kept)

    def repeat_preamble(self, sequences: range) -> list[Outgoing]:
        """For a consumer that has lost those packets, and would not know what later rows refer to."""
        return self._pack_again(self._withdraw(sequences))

    def _withdraw(self, sequences: range) -> list[Outgoing]:
        packets = [packet for packet in self.preamble if packet.sequence in sequences]
        self.preamble[:] = [packet for packet in self.preamble if packet.sequence not in sequences]
        return packets

    def _pack_again(self, packets: list[Outgoing]) -> list[Outgoing]:
        contents = [getattr(decode_from_producer(packet.payload), "content", None) for packet in packets]
        again = self.pack([content for content in contents if isinstance(content, Batch)])
        if any(isinstance(content, Status) for content in contents):
            self._has_told_command = False
            again.append(self.pack_status())
        return again

    def _split(self, batch: Batch) -> list[Outgoing]:
        (frame, table), packets, start = batch, [], 0
        while start < table.num_rows:
            part = Batch(frame, table[start : start + self._rows_that_fit[frame.name]])
            if packet := self._packet_if_it_fits(part):
                packets.append(packet)
            elif part.table.num_rows == 1:
                self._status.dropped += 1
            else:
                continue
            start += part.table.num_rows
        return packets

    def _packet_if_it_fits(self, batch: Batch) -> Outgoing | None:
        """Also learns how many rows fit, so that few are encoded twice."""
        name, rows = batch.frame.name, batch.table.num_rows
        if has_too_much_text(batch):
            self._rows_that_fit[name] = max(1, rows // 2)
            return None
        packet = self._packet(batch)
        size = len(packet.payload)
        # A small packet is mostly overhead, and says only that more may fit.
        estimate = rows * _AIM_BYTES // size if size > _AIM_BYTES // 8 else 8 * self._rows_that_fit[name]
        self._rows_that_fit[name] = max(1, min(estimate, MAX_ROWS))
        # One row cannot be split here. It crosses the bus in fragments.
        if size <= (USUAL_PACKET_BYTES if rows > 1 else MAX_PACKET_BYTES):
            return packet
        self._sequence -= 1
        return None

    def _packet(self, content: Batch | Status) -> Outgoing:
        self._sequence += 1
        rows = content.table.num_rows if isinstance(content, Batch) else 0
        return Outgoing(self._sequence, encode_packet(self._session, self._producer, self._sequence, content), rows)
