"""An MQTT connection that comes back by itself."""

from __future__ import annotations

import asyncio
import logging
import secrets
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NoReturn

import aiomqtt

from optap.errors import OptapError, describe
from optap.transport.address import BrokerAddress
from optap.transport.fragments import Reassembler

_TIMEOUT_S = 5
_PUBLISH_TIMEOUT_S = 120  # a large packet on a slow link; a dead link shows by the keepalive
_KEEPALIVE_S = 15
_INBOX_BYTES = 48 << 20
_MESSAGE_OVERHEAD_BYTES = 512
_REFUSED = 0x80
_FIRST_RETRY_S, _LAST_RETRY_S = 0.05, 1.0

# Failures reach the user through on_lost, once, and must not land on the program's terminal as logs.
_QUIET = logging.Logger("optap.mqtt", logging.CRITICAL + 1)


class _MessageQueue(asyncio.Queue[aiomqtt.Message]):
    """Bounded in bytes. aiomqtt discards what arrives while it is full, and producers then send that again."""

    _bytes = 0

    def full(self) -> bool:
        return self._bytes >= _INBOX_BYTES

    def put_nowait(self, item: aiomqtt.Message) -> None:
        super().put_nowait(item)
        self._bytes += len(item.payload) + _MESSAGE_OVERHEAD_BYTES

    def get_nowait(self) -> aiomqtt.Message:
        item = super().get_nowait()
        self._bytes -= len(item.payload) + _MESSAGE_OVERHEAD_BYTES
        return item


class RefusedError(OptapError):
    """The broker will not let this client read a topic."""


async def stay_connected(
    address: BrokerAddress,
    topic: str,
    converse: Callable[[aiomqtt.Client], Awaitable[None]],
    on_lost: Callable[[str], None],
    on_refused: Callable[[str], None] | None = None,
) -> NoReturn:
    """Subscribes to `topic` and runs `converse`, on one connection after another, until cancelled.

    `on_refused` is for a caller that passes over outages in silence, and hears only of the first refusal.
    """
    delay = _FIRST_RETRY_S
    while True:
        try:
            async with _client(address) as client:
                await subscribe(client, topic)
                delay = _FIRST_RETRY_S
                await converse(client)
        except* (aiomqtt.MqttError, OSError, OptapError) as errors:
            on_lost(describe(error := errors.exceptions[0]))
            if on_refused and isinstance(error, RefusedError):
                on_refused(str(error))
                on_refused = None
        _honour_cancellation()
        await asyncio.sleep(delay)
        delay = min(2 * delay, _LAST_RETRY_S)


async def subscribe(client: aiomqtt.Client, topic: str) -> None:
    """aiomqtt returns a refusal as it does a grant."""
    codes = await client.subscribe(topic)
    _honour_cancellation()
    if any((code if isinstance(code, int) else code.value) >= _REFUSED for code in codes):
        raise RefusedError(f"the broker refused the subscription to {topic}: check its access rules")


async def unsubscribe(client: aiomqtt.Client, topic: str) -> None:
    await client.unsubscribe(topic)
    _honour_cancellation()


async def whole_messages(client: aiomqtt.Client) -> AsyncIterator[tuple[str, bytes]]:
    """Topics and payloads, with fragments put together."""
    reassembler = Reassembler()
    async for message in client.messages:
        if (payload := reassembler.take(message.topic.value, message.payload)) is not None:
            yield message.topic.value, payload


async def publish(client: aiomqtt.Client, topic: str, payload: bytes) -> None:
    await client.publish(topic, payload, timeout=_PUBLISH_TIMEOUT_S)
    _honour_cancellation()


def _honour_cancellation() -> None:
    """aiomqtt can lose one: to a failure while disconnecting, and on Python 3.11 to a wait that ends just then."""
    if (task := asyncio.current_task()) and task.cancelling():
        raise asyncio.CancelledError


def _client(address: BrokerAddress) -> aiomqtt.Client:
    is_unix = address.scheme == "unix"
    return aiomqtt.Client(
        address.host,
        address.port or 1883,
        identifier=f"optap-{secrets.token_hex(8)}",
        username=address.username,
        password=address.password(),
        transport="unix" if is_unix else "tcp",
        tls_context=address.tls(),
        # Nagle's delay would hold pings back, and blur the clock estimate.
        socket_options=None if is_unix else [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)],
        timeout=_TIMEOUT_S,
        keepalive=_KEEPALIVE_S,
        queue_type=_MessageQueue,
        logger=_QUIET,
    )
