"""What a spool holds, found without decoding its rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from optap.errors import OptapError
from optap.transport.packets import Outgoing, Packet, PacketError, as_outgoing, decode_from_producer
from optap.transport.spool_file import read_spool
from optap.transport.status import Status


@dataclass
class Contents:
    first: Packet
    unbroken_from: int = 0  # a gap is where a daemon acknowledged, so all before it is stored
    last: int = 0
    status: Status = field(default_factory=Status)


def survey(spool: Path, warn: Callable[[str], None]) -> Contents:
    contents = None
    for packet in whole_packets(spool, warn):
        # Only statuses have no rows, and they are cheap to decode.
        if (contents is None or not packet.rows) and (decoded := decode_if_sound(packet)):
            contents = contents or Contents(decoded, packet.sequence, packet.sequence - 1)
            if isinstance(decoded.content, Status):
                contents.status = decoded.content
        if contents:
            if packet.sequence != contents.last + 1:
                contents.unbroken_from = packet.sequence
            contents.last = packet.sequence
    if contents is None:
        raise OptapError(f"{spool} holds no whole packet")
    return contents


def decode_if_sound(packet: Outgoing) -> Packet | None:
    try:
        decoded = decode_from_producer(packet.payload)
    except PacketError:  # the daemon will count it
        return None
    return decoded if isinstance(decoded, Packet) else None


def whole_packets(spool: Path, warn: Callable[[str], None]) -> Iterator[Outgoing]:
    try:
        yield from map(as_outgoing, read_spool(spool))
    except PacketError as error:
        warn(f"{error}; the packets before that are sent")
