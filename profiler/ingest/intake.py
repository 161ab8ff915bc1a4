"""One session's place on the bus: when its consumer commits, and what its producers are told."""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress
from typing import NoReturn

import aiomqtt

from optap.ingest.consumer import Consumer, Pending
from optap.transport.address import Topics
from optap.transport.client import publish
from optap.transport.packets import Ack, Ping, encode_message
from optap.util.text import valid

_MAX_OWED = 1 << 14
_LATELY_S = 10.0
_LONGEST_WAIT_S, _LOOK_AGAIN_S = 2.5, 0.1  # producers begin to spool after 3 s
_LEAST_CREDIT_BYTES = 32 << 10


class AckQueue:
    """The acknowledgements that are owed. Only the latest to each producer is worth sending."""

    def __init__(self, shared_bytes: int = 0) -> None:
        """`shared_bytes` is what all producers together may have in flight."""
        self._shared_bytes = shared_bytes
        self._lately: OrderedDict[str, float] = OrderedDict()  # when each was last owed one
        self._owed: dict[str, Ack] = {}
        self._wake = asyncio.Event()
        self.all_sent = asyncio.Event()
        self.all_sent.set()

    def owe(self, topic: str, ack: Ack) -> None:
        earlier = self._owed.get(topic)
        if earlier or len(self._owed) < _MAX_OWED:
            ack.echo = ack.echo or (earlier.echo if earlier else None)
            self._owed[topic] = ack
            self._lately[topic] = now = time.monotonic()
            self._lately.move_to_end(topic)
            while now - next(iter(self._lately.values())) > _LATELY_S:
                self._lately.popitem(last=False)
            self.all_sent.clear()
            self._wake.set()

    async def send(self, client: aiomqtt.Client) -> NoReturn:
        while True:
            self._wake.clear()
            while self._owed:
                owed, self._owed = self._owed, {}
                # All at once: one at a time, each would wait a turn of a busy event loop.
                await asyncio.gather(*(self._send(client, topic, ack) for topic, ack in owed.items()))
            self.all_sent.set()
            await self._wake.wait()

    async def _send(self, client: aiomqtt.Client, topic: str, ack: Ack) -> None:
        ack.time_ns = time.time_ns()
        ack.credit = self._shared_bytes and max(self._shared_bytes // len(self._lately), _LEAST_CREDIT_BYTES)
        await publish(client, topic, encode_message(ack))


class Writers:
    """The threads that commits run on. A commit takes its rows only once it has one, so waiting makes it larger."""

    def __init__(self, count: int) -> None:
        self.threads = ThreadPoolExecutor(count, "optap-writer")
        self.free = asyncio.Semaphore(count)
        self.packets_waiting = 0  # received, and not yet looked at


class Intake:
    def __init__(self, topics: Topics, consumer: Consumer, answers: AckQueue, writers: Writers | None = None) -> None:
        self.consumer = consumer
        self.gather_s = 0.0  # how long rows wait for company even when a producer asks for a commit
        self.on_commit: Callable[[Pending, bool], None] = lambda _pending, _succeeded: None
        self._topics, self._answers, self._writers = topics, answers, writers
        self._folder = valid(str(consumer.directory.absolute()))
        self._flush = self._asked = self._stopping = False
        self._wake, self._changed = asyncio.Event(), asyncio.Event()

    def taken(self, ping: Ping | None) -> None:
        """Call with the consumer's reply to each message."""
        if ping:
            self._asked |= ping.flush
            self._answer(ping.producer, ping)
        if (ping and ping.flush) or self.consumer.pending.packets == 1 or self.consumer.seconds_until_due() == 0:
            self._wake.set()

    async def wait_for_room(self) -> None:
        """Until a commit has taken the rows, if there are enough for one and the disk takes them."""
        while self.consumer.is_full() and not self.consumer.error:
            self._changed.clear()
            await self._changed.wait()

    def flush(self) -> None:
        self._flush = True
        self._wake.set()

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    async def run(self) -> None:
        """Returns after `stop`, once no write is under way."""
        while not self._stopping:
            self._wake.clear()
            delay = self.consumer.seconds_until_due()
            if delay is None:
                self._flush = self._asked = False
            elif self._flush and not self.consumer.error:
                delay = 0
            elif self._asked and not self.consumer.error:
                delay = max(0, min(delay, self.consumer.pending.since + self.gather_s - time.monotonic()))
            elif delay == 0 and self._should_catch_up():
                delay = _LOOK_AGAIN_S
            if delay != 0:
                with suppress(TimeoutError):
                    async with asyncio.timeout(delay):
                        await self._wake.wait()
            else:
                await self.commit()

    async def commit(self) -> None:
        consumer, writers = self.consumer, self._writers
        async with writers.free if writers else nullcontext():
            self._flush = self._asked = False
            before, (pending, info) = consumer.stored_sequences, consumer.begin_commit()
            self._changed.set()
            threads = writers.threads if writers else None
            error = await asyncio.get_running_loop().run_in_executor(threads, consumer.write, pending, info)
        consumer.end_commit(pending, info, error)
        self._changed.set()
        self.on_commit(pending, error is None)
        for producer in info.producers:
            if error or consumer.stored_sequences.get(producer) != before.get(producer):
                self._answer(producer, None)

    def _should_catch_up(self) -> bool:
        """Or a daemon that fell behind would stay there, spending its time on commits of one packet each."""
        waited_s = time.monotonic() - self.consumer.pending.since
        is_behind = self._writers is not None and self._writers.packets_waiting > 0
        return is_behind and not self.consumer.is_full() and waited_s < _LONGEST_WAIT_S

    def _answer(self, producer: str, echo: Ping | None) -> None:
        consumer = self.consumer
        dropped, known = consumer.unwritten(producer), consumer.info.producers.get(producer)
        ack = Ack(
            stored=consumer.stored_sequences.get(producer, 0),
            received=consumer.received(producer),
            echo=echo,
            error=consumer.error or consumer.refusal(producer),
            members=len(consumer.info.producers),
            folder=self._folder,
            dropped=dropped,
            rows=consumer.stored_rows if dropped or (known and known.status.dropped) else None,
        )
        self._answers.owe(self._topics.acks(producer), ack)
