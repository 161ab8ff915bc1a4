"""The embedded broker: amqtt behind sockets of our own, which decide who gets in and how much may pile up."""

from __future__ import annotations

import asyncio
import hmac
import logging
import os
import socket
import ssl
import struct
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from amqtt.adapters import BufferReader, StreamReaderAdapter
from amqtt.broker import Broker
from amqtt.mqtt.connect import ConnectPacket

from optap.transport.address import BrokerAddress
from optap.transport.relay import ClientWriter, read_frame, relay

_MAX_SOCKET_FOLDER = 60  # a socket's whole path must fit in 108 bytes
_READ_BUFFER_BYTES = 1 << 20
_HANG_UP_GRACE_S = 0.05
_GREETING_TIMEOUT_S, _MAX_GREETING_BYTES = 10, 4096
_NOT_AUTHORIZED = b"\x20\x02\x00\x05"

# An external listener binds nothing. amqtt's default would be 0.0.0.0:1883, open to all.
_CONFIG = {
    "listeners": {"default": {"type": "external"}},
    "plugins": {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}},
}


@dataclass(frozen=True)
class ListeningSocket:
    """A bound socket, and who may use it."""

    socket: socket.socket
    owner_only: bool = False
    credentials: tuple[str, str] | None = field(default=None, repr=False)
    tls: ssl.SSLContext | None = None


@asynccontextmanager
async def embedded_broker() -> AsyncIterator[BrokerAddress]:
    """A broker for one command, on a Unix socket that only its owner can use."""
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _MAX_SOCKET_FOLDER else "/tmp"
    with (
        tempfile.TemporaryDirectory(prefix="optap-bus-", dir=parent) as folder,  # mode 0700
        socket.socket(socket.AF_UNIX) as private,
    ):
        private.bind(path := f"{folder}/broker.sock")
        async with serve([ListeningSocket(private, owner_only=True)]):
            yield BrokerAddress("unix", path)


@asynccontextmanager
async def serve(listeners: Sequence[ListeningSocket]) -> AsyncIterator[None]:
    for name in ("amqtt", "transitions"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    broker = Broker(dict(_CONFIG))
    connections: dict[asyncio.Task[None], asyncio.StreamWriter] = {}
    closing = asyncio.Event()

    async def converse(listener: ListeningSocket, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            with suppress(Exception):  # whatever a peer makes amqtt raise ends only that peer's connection
                await _converse(broker, listener, reader, writer)
        finally:
            writer.close()

    def admit(listener: ListeningSocket, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if closing.is_set():
            writer.close()
            return
        connections[task := asyncio.create_task(converse(listener, reader, writer))] = writer
        task.add_done_callback(connections.pop)

    await broker.start()
    async with AsyncExitStack() as stack:
        stack.push_async_callback(broker.shutdown)
        stack.push_async_callback(_hang_up, connections)
        stack.callback(closing.set)
        for listener in listeners:
            server = await asyncio.start_server(
                partial(admit, listener), sock=listener.socket, ssl=listener.tls, limit=_READ_BUFFER_BYTES, backlog=1024
            )
            stack.callback(server.close)
        yield


async def _converse(
    broker: Broker, listener: ListeningSocket, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    if listener.owner_only and _peer_uid(writer) != os.geteuid():
        return
    async with asyncio.timeout(_GREETING_TIMEOUT_S):  # until it is known, a peer gets little memory and little time
        greeting = b"".join(await read_frame(reader, _MAX_GREETING_BYTES))
    connect = await ConnectPacket.from_stream(BufferReader(greeting))
    if listener.credentials and not _presents(connect, listener.credentials):
        writer.write(_NOT_AUTHORIZED)
        return
    rest = asyncio.StreamReader()
    rest.feed_data(greeting)
    relaying = asyncio.create_task(relay(broker, reader, rest, connect.keep_alive))
    try:
        await broker.external_connected(StreamReaderAdapter(rest), ClientWriter(writer), "default")
    finally:
        relaying.cancel()


def _presents(connect: ConnectPacket, credentials: tuple[str, str]) -> bool:
    given = (connect.username or "", connect.password or "")
    return hmac.compare_digest(repr(given).encode(), repr(credentials).encode())


async def _hang_up(connections: dict[asyncio.Task[None], asyncio.StreamWriter]) -> None:
    for writer in connections.values():
        writer.transport.abort()
    # That ends most handlers. amqtt swallows a cancellation at some points, so the rest may need several.
    while connections:
        _, unfinished = await asyncio.wait(connections, timeout=_HANG_UP_GRACE_S)
        for task in unfinished:
            task.cancel()


def _peer_uid(writer: asyncio.StreamWriter) -> int:
    credentials = writer.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    uid: int = struct.unpack("iII", credentials)[1]
    return uid
