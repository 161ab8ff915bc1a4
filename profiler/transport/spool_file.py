"""A file of packets that no consumer acknowledged, each behind its length."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path

from optap.errors import OptapError
from optap.transport.packets import MAX_PACKET_BYTES, PacketError

MAGIC = b"optap spool 1\n"
LENGTH = struct.Struct("<I")


def is_spool(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)).startswith(b"optap spool ")


def read_spool(path: Path) -> Iterator[bytes]:
    """Yields every whole packet, then raises PacketError if the file does not end there."""
    with path.open("rb") as file:
        if file.read(len(MAGIC)) != MAGIC:
            raise OptapError(f"{path} is not a spool that this optap can read")
        while header := file.read(LENGTH.size):
            length = LENGTH.unpack(header)[0] if len(header) == LENGTH.size else MAX_PACKET_BYTES + 1
            if length > MAX_PACKET_BYTES or len(payload := file.read(length)) < length:
                raise PacketError(f"{path} is cut off or damaged in the middle of a packet")
            yield payload
