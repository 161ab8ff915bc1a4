"""The packets that a producer still answers for, in memory and in its spool."""

from __future__ import annotations

from collections import deque

from optap.transport.packets import Outgoing
from optap.transport.spool import Spool


class PacketBacklog:
    """In order of sequence: those in flight, those to be sent again, the spool's unread ones, and fresh ones."""

    def __init__(self, spool: Spool | None = None, *, stored: int = 0) -> None:
        self._spool = spool
        self._in_flight: deque[Outgoing] = deque()
        self._rewound: deque[Outgoing] = deque()
        self._fresh: deque[Outgoing] = deque()
        self.memory_bytes = self.in_flight_bytes = self.stored_rows = 0
        self.stored = self.sent = self.last = stored  # sequences: acknowledged, in flight, and added

    @property
    def in_flight(self) -> int:
        return len(self._in_flight)

    @property
    def has_fresh(self) -> bool:
        return bool(self._fresh)

    @property
    def spool_failure(self) -> str | None:
        return self._spool.failure if self._spool else None

    def size_in_flight(self, sequence: int) -> int | None:
        return next((len(packet.payload) for packet in self._in_flight if packet.sequence == sequence), None)

    def add(self, packet: Outgoing) -> None:
        self._fresh.append(packet)
        self.memory_bytes += len(packet.payload)
        self.last = packet.sequence

    def next_to_send(self) -> Outgoing:
        if self._rewound:
            packet = self._rewound.popleft()
        elif self._spool and self._spool.has_unread:
            packet = self._spool.take()
            self.memory_bytes += len(packet.payload)
        else:
            packet = self._fresh.popleft()
        self._in_flight.append(packet)
        self.in_flight_bytes += len(packet.payload)
        self.sent = packet.sequence
        return packet

    def rewind_to(self, sequence: int) -> None:
        while self._in_flight and self._in_flight[-1].sequence > sequence:
            packet = self._in_flight.pop()
            self.in_flight_bytes -= len(packet.payload)
            self._rewound.appendleft(packet)
            self.sent = packet.sequence - 1

    def release_through(self, sequence: int) -> None:
        while self.stored < min(sequence, self.last):
            if not self._in_flight:  # stored on an earlier try
                self.next_to_send()
            packet = self._in_flight.popleft()
            self.in_flight_bytes -= len(packet.payload)
            self.memory_bytes -= len(packet.payload)
            self.stored = packet.sequence
            self.stored_rows += packet.rows
        if self._spool:
            self._spool.release(self.stored)

    def spill(self, *, at_last: bool = False) -> None:
        """Puts as much as fits in the spool. `at_last` is for when only what is essential is left unsent."""
        spool = self._spool
        if spool is None:
            return
        for packet in (each for each in (*self._in_flight, *self._rewound) if each.sequence > spool.last):
            if not (spool.append_sent_at_last(packet) if at_last else spool.append(packet, taken=True)):
                return
        while self._fresh and spool.append(self._fresh[0], essential=at_last):
            self.memory_bytes -= len(self._fresh.popleft().payload)

    def withdraw_unsent(self) -> list[Outgoing]:
        """Hands back the packets that were neither sent nor spooled. Their numbers are free again."""
        packets = list(self._fresh)
        self._fresh.clear()
        self.memory_bytes -= sum(len(packet.payload) for packet in packets)
        self.last -= len(packets)
        return packets

    def outside_spool(self) -> list[Outgoing]:
        spooled = self._spool.last if self._spool else 0
        return [packet for packet in (*self._in_flight, *self._rewound, *self._fresh) if packet.sequence > spooled]
