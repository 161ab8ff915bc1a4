"""Passes QoS 0 messages between the embedded broker's clients as they are, and leaves the rest of MQTT to amqtt.

amqtt takes several tasks and copies for each message and formats its payload for a log, which costs about five times
as much. With 64 producers that is most of a core.
"""

from __future__ import annotations

import asyncio
import functools
from collections import deque
from contextlib import suppress

from aiomqtt import Topic
from amqtt.adapters import StreamWriterAdapter
from amqtt.broker import Broker

MAX_MESSAGE_BYTES = (64 << 20) + 1024  # the largest packet, and its topic
_MAX_QUEUED_BYTES = 26 << 20  # for one client: a little more than a producer keeps in flight
_HANDED_OVER_BYTES = 256 << 10
_MESSAGE_OVERHEAD_BYTES = 64
_MAX_TOPIC_BYTES = 512
_PUBLISH = 0x30  # as a whole first byte, it also says QoS 0 and not retained


class ClientWriter(StreamWriterAdapter):
    """Never waits for a client. One that has stopped reading loses messages, as QoS 0 allows."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        super().__init__(writer)
        # Not left in the transport, whose one buffer is copied as it grows and so takes twice the memory.
        self._queue: deque[bytes] = deque()
        self._queued_bytes = 0
        self._sending: asyncio.Task[None] | None = None

    def get_peer_info(self) -> tuple[str, int]:
        return "peer", 0  # amqtt turns away a peer with no address

    def write(self, data: bytes) -> None:
        transport = self._writer.transport
        if transport.is_closing():
            return
        if not self._queue and transport.get_write_buffer_size() < _HANDED_OVER_BYTES:
            transport.write(data)
        elif self._queued_bytes < _MAX_QUEUED_BYTES or data[0] & 0xF0 != _PUBLISH:
            self._queue.append(bytes(data))
            self._queued_bytes += len(data) + _MESSAGE_OVERHEAD_BYTES
            if len(self._queue) == 1:
                self._sending = asyncio.create_task(self._send_queue())

    async def _send_queue(self) -> None:
        with suppress(OSError):
            while self._queue:
                await self._writer.drain()
                data = self._queue.popleft()
                self._queued_bytes -= len(data) + _MESSAGE_OVERHEAD_BYTES
                self._writer.write(data)
        self._queue.clear()

    async def drain(self) -> None:
        pass

    async def close(self) -> None:
        self._writer.transport.abort()


async def read_frame(reader: asyncio.StreamReader, limit: int) -> tuple[bytes, bytes]:
    """One MQTT packet's fixed header, and the rest of it."""
    head = await reader.readexactly(2)
    while head[-1] & 0x80 and len(head) < 5:
        head += await reader.readexactly(1)
    length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(head[1:]))
    if length > limit or head[-1] & 0x80:
        raise ConnectionAbortedError
    return head, await reader.readexactly(length)


async def relay(broker: Broker, client: asyncio.StreamReader, rest: asyncio.StreamReader, keepalive_s: int) -> None:
    """Reads `client` until it ends or falls silent, which amqtt would not notice. amqtt reads `rest`."""
    try:
        while True:
            async with asyncio.timeout(4 * keepalive_s or None):
                head, body = await read_frame(client, MAX_MESSAGE_BYTES)
            if head[0] == _PUBLISH and (topic := _topic_of(body)):
                _deliver(broker, topic, head + body)
            else:
                rest.feed_data(head + body)
    except (OSError, EOFError):
        rest.feed_eof()


def _topic_of(body: bytes) -> str | None:
    """None for any that is unusual, which is amqtt's to judge."""
    length = int.from_bytes(body[:2])
    topic = body[2 : 2 + length]
    if len(topic) == length <= _MAX_TOPIC_BYTES and topic.isascii() and len(topic.translate(None, b"+#$\0")) == length:
        return topic.decode()
    return None


def _deliver(broker: Broker, topic: str, frame: bytes) -> None:
    subscriptions = broker.subscriptions
    filters = [
        each for each in subscriptions if each == topic or (("+" in each or "#" in each) and _matches(topic, each))
    ]
    for client_id in {session.client_id for each in filters for session, _qos in subscriptions[each]}:
        if (known := broker.sessions.get(client_id or "")) and known[1].writer:
            known[1].writer.write(frame)


@functools.lru_cache(maxsize=1 << 14)
def _matches(topic: str, topic_filter: str) -> bool:
    return Topic(topic).matches(topic_filter)
