"""The producer's half of delivery: keep each packet until the consumer has it on disk.

Brokers lose messages at every QoS, so this uses QoS 0 and its own acknowledgements. It resends only
when an echoed ping shows a gap; resending on a timer would pile copies into a slow consumer's broker.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import aiomqtt

from optap.transport.address import BrokerAddress, Topics
from optap.transport.backlog import PacketBacklog
from optap.transport.client import publish, stay_connected
from optap.transport.clock import ClockEstimator
from optap.transport.fragments import fragments
from optap.transport.packets import Ack, Outgoing, PacketError, Ping, Skip, decode_ack, encode_message
from optap.transport.size_limit import SizeLimit
from optap.util.text import format_bytes

CREDIT_BYTES = 64 << 20

# What a stalled consumer can leave in the broker. Mosquitto queues 1,000 messages for a client.
_IN_FLIGHT_BYTES = 24 << 20
_FIRST_CREDIT_BYTES = 128 << 10
_IN_FLIGHT_PACKETS = 512

_HANDSHAKE_INTERVAL_S, _PING_INTERVAL_S = 0.1, 1.0
_MAX_ERROR_LENGTH = 500


class Publisher:
    def __init__(
        self,
        address: BrokerAddress,
        topics: Topics,
        producer: str,
        backlog: PacketBacklog | None = None,
        *,
        started_ns: int = 0,
        ended_ns: int = 0,
        slot: str = "",
        measure_clock: bool = False,
    ) -> None:
        self._address, self._topics, self._producer, self._started_ns = address, topics, producer, started_ns
        self._ended_ns, self._slot = ended_ns, slot
        self.backlog = backlog or PacketBacklog()
        self.trouble: str | None = None  # why nothing is getting through, when that is known
        self.last_progress = time.monotonic()
        self.last_ack = Ack(stored=0, received=0, dropped=0)
        self.forgotten = range(0)  # sequences that were acknowledged, and that the consumer has since lost
        self._clock = ClockEstimator() if measure_clock else None
        self._limit = SizeLimit()
        self._credit = self._flushed = self._flush_wanted = 0
        self._attempt = 0  # changes with each resend, so that older echoes cannot cause another
        self._answered = self._echoed = self._ping_now = False
        self._skip: Skip | None = None
        self.ping_interval_s = _PING_INTERVAL_S
        self._wake_sender = asyncio.Event()
        self._progressed = asyncio.Event()

    @property
    def has_room(self) -> bool:
        return self.backlog.memory_bytes < CREDIT_BYTES or not self.backlog.has_fresh

    @property
    def idle(self) -> bool:
        return self.backlog.stored == self.backlog.last

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self.last_progress

    @property
    def remark(self) -> str | None:
        """What is worth saying, although packets get through."""
        if not self._limit.lowered:
            return None
        return (
            f"the broker at {self._address} kept losing large messages, so they are cut to "
            f"{format_bytes(self._limit.bytes)}: let it pass 1 MB (max_packet_size in Mosquitto)"
        )

    def publish(self, packet: Outgoing) -> None:
        if self.idle:
            self.last_progress = time.monotonic()
        self.backlog.add(packet)
        self._wake_sender.set()

    def flush(self) -> None:
        """Asks for everything published so far to be stored without the usual delay."""
        self._flush_wanted = self.backlog.last
        self._wake_sender.set()

    async def wait_until(self, condition: Callable[[], bool], timeout_s: float) -> bool:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while not condition():
                    self._progressed.clear()
                    await self._progressed.wait()
        return condition()

    async def run(self) -> NoReturn:
        await stay_connected(self._address, self._topics.acks(self._producer), self._converse, self._on_lost)

    def _on_lost(self, cause: str) -> None:
        self.trouble = f"no connection to the broker at {self._address} ({cause})"
        self._progressed.set()

    async def _converse(self, client: aiomqtt.Client) -> None:
        self.trouble, self._answered, self._echoed = None, False, False
        self._attempt += 1
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._send(client))
            async for message in client.messages:
                with suppress(PacketError):
                    self._on_ack(decode_ack(message.payload))

    async def _send(self, client: aiomqtt.Client) -> None:
        backlog, topic = self.backlog, self._topics.packets(self._producer)
        last_ping, handshake_interval = float("-inf"), _HANDSHAKE_INTERVAL_S
        while True:
            self._wake_sender.clear()
            while self._answered and backlog.sent < backlog.last and not self._flight_is_full():
                for message in fragments(backlog.next_to_send().payload, self._limit.bytes):
                    await publish(client, topic, message)
                self._progressed.set()
            flush = self._flushed < backlog.sent and (self._flushed < self._flush_wanted or self._flight_is_full())
            interval = self.ping_interval_s if self._answered else handshake_interval
            overdue = time.monotonic() - last_ping >= interval
            if flush or overdue or self._ping_now:
                last_ping, handshake_interval = time.monotonic(), min(2 * handshake_interval, _PING_INTERVAL_S)
                if flush:
                    self._flushed = backlog.sent
                unheard, ping = overdue and not self._echoed, self._ping(flush)
                self._echoed = self._ping_now = False
                await publish(client, topic, ping)
                if unheard and self._topics.owner == "daemon":
                    await publish(client, self._topics.hello(self._producer), ping)
            with suppress(TimeoutError):
                async with asyncio.timeout(interval):
                    await self._wake_sender.wait()

    def _ping(self, flush: bool) -> bytes:
        clock, now_ns = self._clock.estimate() if self._clock else None, time.time_ns()
        ping = Ping(
            session=self._topics.session,
            producer=self._producer,
            attempt=self._attempt,
            sent=self.backlog.sent,
            flush=flush,
            time_ns=now_ns,
            age_ns=max(0, now_ns - self._started_ns),
            ended_ns=self._ended_ns,
            slot=self._slot,
            clock=clock,
            skip=self._skip,
        )
        return encode_message(ping)

    def _flight_is_full(self) -> bool:
        backlog, limit = self.backlog, self._limit
        most_bytes = min(self._credit, _IN_FLIGHT_PACKETS * limit.bytes)  # a broker counts each fragment
        most_packets = 0 if limit.is_hopeless else 1 if limit.is_searching else _IN_FLIGHT_PACKETS
        return backlog.in_flight_bytes >= most_bytes or backlog.in_flight >= most_packets

    def _on_ack(self, ack: Ack) -> None:
        self.last_ack, self.trouble = ack, ack.error and ack.error[:_MAX_ERROR_LENGTH]
        self._limit.note_received(ack.received)
        if not ack.credit:
            self._credit = _IN_FLIGHT_BYTES
        elif not self._answered:  # all the producers may be arriving at once, and the daemon has yet to count them
            self._credit = min(ack.credit, _FIRST_CREDIT_BYTES)
        else:
            self._credit = min(
                ack.credit, _IN_FLIGHT_BYTES, self._credit * (4 if ack.stored > self.backlog.stored else 1)
            )
        if ack.echo:
            self._echoed = True
            if self._clock:
                self._clock.add(ack.echo.time_ns, ack.time_ns or ack.echo.time_ns, time.time_ns())
            # A consumer that cannot store takes nothing, so resending has to wait.
            if ack.echo.attempt == self._attempt and not ack.error:
                self._on_echo(ack.echo, ack.received)
        if min(ack.stored, self.backlog.last) > self.backlog.stored:
            self.backlog.release_through(ack.stored)
            self.last_progress = time.monotonic()
        if self._limit.is_hopeless:
            self.trouble = (
                f"packets do not get through the broker at {self._address}: check its limits and access rules"
            )
        self._wake_sender.set()
        self._progressed.set()

    def _on_echo(self, echo: Ping, received: int) -> None:
        backlog = self.backlog
        if received < backlog.stored:
            if not echo.skip:  # or else it has been told, and asking again at once would be a busy loop
                self._attempt += 1
                self._ping_now = True
                self.forgotten = range(received + 1, backlog.stored + 1)
            self._answered, self._skip = False, Skip(backlog.stored, backlog.stored_rows)
        elif self._clock and not echo.clock and not self._answered:
            self._ping_now = True  # the consumer must know the offset before the first row
        elif not self._answered or received < echo.sent:
            self._answered, self._skip = True, None
            self._attempt += 1
            if size := backlog.size_in_flight(received + 1):
                self._limit.note_lost(received + 1, size)
            backlog.rewind_to(received)
            self._flushed = min(self._flushed, backlog.sent)
