"""Carries a packet that is too large for a broker as several messages, and puts it together again."""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from optap.transport.packets import MAX_PACKET_BYTES
from optap.transport.status import Count

_HELD_BYTES = MAX_PACKET_BYTES  # of all producers together
_MAX_PARTIAL = 4096
_TAG = b"\xa4kind\xa8fragment"  # the map's first entry, so other messages need not be decoded to be told apart


class _Fragment(msgspec.Struct, tag="fragment", tag_field="kind"):
    version: int
    size: Annotated[int, msgspec.Meta(ge=1, le=MAX_PACKET_BYTES)]
    crc32: Count
    offset: Count
    data: bytes


@dataclass
class _Partial:
    crc32: int
    data: bytearray = field(default_factory=bytearray)


def fragments(payload: bytes, most_bytes: int) -> Iterator[bytes]:
    """The payload itself if it fits. A fragment is some 70 bytes larger than its share."""
    if len(payload) <= most_bytes:
        yield payload
        return
    crc32 = zlib.crc32(payload)
    for offset in range(0, len(payload), most_bytes):
        yield msgspec.msgpack.encode(_Fragment(1, len(payload), crc32, offset, payload[offset : offset + most_bytes]))


class Reassembler:
    """Forgets a packet that lacks a fragment. Its producer sees the gap, and sends all of it again."""

    def __init__(self) -> None:
        self._partials: dict[str, _Partial] = {}  # by topic, the stalest first
        self._held_bytes = 0

    def take(self, topic: str, message: bytes) -> bytes | None:
        """Returns a whole message, or None until there is one. A malformed one is left for its reader to reject."""
        if not message.startswith(_TAG, 1):
            return message
        try:
            fragment = msgspec.msgpack.decode(message, type=_Fragment)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            return message
        partial = self._pop(topic)
        if fragment.offset == 0:
            partial = _Partial(fragment.crc32)
        if partial is None or (partial.crc32, len(partial.data)) != (fragment.crc32, fragment.offset):
            return None
        partial.data += fragment.data
        if len(partial.data) >= fragment.size:
            return bytes(partial.data) if zlib.crc32(partial.data) == partial.crc32 else message
        self._partials[topic] = partial
        self._held_bytes += len(partial.data)
        while self._held_bytes > _HELD_BYTES or len(self._partials) > _MAX_PARTIAL:
            self._pop(next(iter(self._partials)))
        return None

    def _pop(self, topic: str) -> _Partial | None:
        if partial := self._partials.pop(topic, None):
            self._held_bytes -= len(partial.data)
        return partial
