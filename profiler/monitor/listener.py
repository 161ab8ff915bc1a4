"""Subscribes to the jobs' packets. It publishes nothing, so no producer ever waits for it."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Annotated, Literal, NamedTuple, Self

import aiomqtt
import msgspec

from optap.errors import OptapError, describe
from optap.records import Batch
from optap.transport.address import BrokerAddress, Topics
from optap.transport.client import stay_connected, whole_messages
from optap.transport.packets import MAX_PACKET_BYTES, MAX_ROWS, Packet, PacketError, decode_from_producer
from optap.transport.status import NAME_PATTERN, Count, Name, Status

_STOP_CHECK_S = 0.1
_MAX_PRODUCERS = 1 << 14
_REMEMBERED = 4096  # packets; a producer resends only what is in flight, which is far fewer


class Head(msgspec.Struct):
    """What a message says of itself, which can be read without touching its rows."""

    version: Literal[1]
    kind: str
    session: Name
    producer: Name
    sequence: Count = 0
    rows: Annotated[int, msgspec.Meta(ge=0, le=MAX_ROWS)] = 0


class Heard(NamedTuple):
    head: Head
    payload: bytes
    lost: int  # packets that the broker left out just before this one
    is_latest: bool

    def content(self) -> Batch | Status | None:
        """Raises PacketError."""
        packet = decode_from_producer(self.payload)
        return packet.content if isinstance(packet, Packet) else None


class Seen:
    """Which of a producer's recent packets have been heard."""

    def __init__(self) -> None:
        self.latest = 0
        self._bits = 0  # the lowest is the latest packet

    def admit(self, sequence: int) -> int | None:
        """Returns None for a repeat, and otherwise how many packets this one has jumped over."""
        ahead = sequence - self.latest
        if not self._bits or ahead <= -_REMEMBERED:  # so one wild number cannot shut a producer out
            self.latest, self._bits = sequence, 1
            return 0
        if ahead > 0:
            self._bits = (self._bits << min(ahead, _REMEMBERED) | 1) & ((1 << _REMEMBERED) - 1)
            self.latest = sequence
            return ahead - 1
        if self._bits >> -ahead & 1:
            return None
        self._bits |= 1 << -ahead
        return 0


class BusListener:
    """Calls `hear` once for each packet and ping, on a thread of its own, so that a busy caller holds up no broker."""

    def __init__(self, address: BrokerAddress, hear: Callable[[Heard], None], session: str | None = None) -> None:
        if session is not None and not (isinstance(session, str) and NAME_PATTERN.match(session)):
            raise OptapError(f"{session!r} is not the name of a session")
        self.address = address
        self.rejected = self.connected_at = 0
        self.trouble: str | None = None  # why there is no connection now
        self._hear, self._topic = hear, Topics("+", session or "+").packets("+")
        self._seen: dict[tuple[str, str], Seen] = {}
        self._decoder = msgspec.msgpack.Decoder(Head)
        self._stopping = threading.Event()
        self._failure: Exception | None = None
        self._thread = threading.Thread(target=self._run, name="optap-listener", daemon=True)
        self._first_attempt: Future[None] = Future()

    def __enter__(self) -> Self:
        """Returns once subscribed. The first connection must succeed; later ones are retried for ever."""
        self._thread.start()
        try:
            self._first_attempt.result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
        self._thread.join()

    def stop(self) -> None:
        self._stopping.set()

    def check(self) -> None:
        """Raises whatever has ended the listening."""
        if self._failure:
            raise self._failure

    def take(self, topic: str, payload: bytes) -> None:
        try:
            if len(payload) > MAX_PACKET_BYTES:
                raise PacketError
            head = self._decoder.decode(payload)
            # A broker's access rules go by topic, so a packet may not speak for another.
            if topic.split("/")[-2:] != [head.session, head.producer]:
                raise PacketError
            if head.kind == "probe":
                self._hear(Heard(head, payload, 0, False))
                return
            seen = self._seen_of(head)
            if (lost := seen.admit(head.sequence)) is not None:
                self._hear(Heard(head, payload, lost, head.sequence == seen.latest))
        except (PacketError, msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            self.rejected += 1

    def _seen_of(self, head: Head) -> Seen:
        key = head.session, head.producer
        self._seen[key] = seen = self._seen.pop(key, None) or Seen()
        if len(self._seen) > _MAX_PRODUCERS:
            del self._seen[next(iter(self._seen))]
        return seen

    def _run(self) -> None:
        try:
            asyncio.run(self._listen())
        except Exception as error:
            self._failure = error
        self._on_lost(describe(self._failure) if self._failure else "stopped")

    async def _listen(self) -> None:
        connection = asyncio.create_task(stay_connected(self.address, self._topic, self._converse, self._on_lost))
        while not self._stopping.is_set():
            for ended in (await asyncio.wait([connection], timeout=_STOP_CHECK_S))[0]:
                ended.result()

    async def _converse(self, client: aiomqtt.Client) -> None:
        self.trouble, self.connected_at = None, time.monotonic_ns()
        if not self._first_attempt.done():
            self._first_attempt.set_result(None)
        async for topic, payload in whole_messages(client):
            self.take(topic, payload)

    def _on_lost(self, cause: str) -> None:
        self.trouble = f"no connection to the broker at {self.address} ({cause})"
        if not self._first_attempt.done():
            self._first_attempt.set_exception(OptapError(self.trouble))
