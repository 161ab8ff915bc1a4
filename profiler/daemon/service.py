"""The daemon: hears the bus, and hands each message to the session that it belongs to."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NoReturn

import aiomqtt

from optap import plugins
from optap.daemon.finding import announce
from optap.daemon.health import Health
from optap.daemon.retention import Retention
from optap.daemon.sessions import OpenSession, OpenSessions
from optap.daemon.settings import Settings
from optap.daemon.store import TakenError, prepare_store
from optap.daemon.supervisor import EmbeddedBroker
from optap.errors import OptapError, describe
from optap.ingest.intake import AckQueue
from optap.ingest.side_sinks import SideSink
from optap.plugins import discovery
from optap.transport.address import Topics
from optap.transport.client import RefusedError, stay_connected, subscribe, unsubscribe, whole_messages
from optap.transport.packets import Ack, BadContentError, PacketError, Ping, decode_from_producer
from optap.transport.status import NAME_PATTERN
from optap.util.text import valid

_TIDY_INTERVAL_S, _SWEEP_INTERVAL_S = 0.5, 10.0
_IN_FLIGHT_BYTES = 12 << 20  # from all producers together, which is all that the broker can be left holding
_FAREWELL_S = 2.0
_STALL_S = 10.0
_REPEAT_AFTER_S, _MAX_COMPLAINTS = 60.0, 20


class Daemon:
    def __init__(
        self,
        settings: Settings,
        say: Callable[[str], None],
        sinks: Mapping[str, Callable[[Path], plugins.Sink]] | None = None,
        health: Health | None = None,
    ) -> None:
        settings.check()
        self.health = health or Health()
        self.store = settings.store_path.absolute()
        self.ready = asyncio.Event()  # set once it has first reached the broker
        self._settings, self._say = settings, say
        self._is_one_of_several = settings.share.count > 1  # then it subscribes only to the sessions that it has open
        self._openers = {**discovery.sinks(), **(sinks or {})}
        self._answers = AckQueue(_IN_FLIGHT_BYTES)
        self._stopping = asyncio.Event()
        self._connected_at = 0.0
        self._refusals: dict[str, OptapError] = {}  # of the last half second, so that the disk is not asked each time
        self._complaints: dict[str, float] = {}

    def stop(self) -> None:
        self._stopping.set()

    async def run(self, *, findable: bool = False) -> None:
        """Returns after `stop`, once all that it has taken in is stored and acknowledged.

        If `findable`, commands on this host look for sessions in its store.
        """
        settings = self._settings
        prepare_store(self.store, private=settings.store.path is None and not settings.listen.group)
        with ExitStack() as stack:
            if external := settings.external_broker:
                embedded, self.address, urls = None, external, [str(external)]
            else:
                embedded = EmbeddedBroker(settings.listen, stack)
                self.address, urls = embedded.address, embedded.urls
            try:
                if findable:
                    announce(settings, stack)
            except (OSError, RuntimeError) as error:  # the latter, if the user has no home
                self._say(f"other commands will need the path of the store, as it cannot be noted: {describe(error)}")
            self._greeting = f"storing sessions in {self.store}; jobs report with --broker {' or '.join(urls)}"
            sinks = [SideSink(*named, self.health.missed_records) for named in self._openers.items()]
            for sink in sinks:
                stack.callback(sink.stop, _FAREWELL_S)
            self._sessions = OpenSessions(settings, self._answers, sinks, self.health, self._say)
            everyone = Topics("daemon", "+")
            topic = everyone.hello("+") if self._is_one_of_several else everyone.packets("+")
            async with asyncio.TaskGroup() as tasks:
                chores = [
                    stay_connected(self.address, topic, self._converse, self._on_lost),
                    self._tidy(),
                    self._retain(),
                ]
                chores += [embedded.keep_running(self.health, self._say)] if embedded else []
                running = [tasks.create_task(chore) for chore in chores]
                await self._stopping.wait()
                await self._sessions.close()
                if self.health.connected:
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._answers.all_sent.wait(), _FAREWELL_S)
                for task in running:
                    task.cancel()

    async def _converse(self, client: aiomqtt.Client) -> None:
        self.health.connected, self._connected_at = True, time.monotonic()
        self._say("back on the broker" if self.ready.is_set() else self._greeting)
        self.ready.set()
        followed: set[str] = set()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._answers.send(client))
            if self._is_one_of_several:
                tasks.create_task(self._unfollow_closed(client, followed))
            async for topic, payload in whole_messages(client):
                self._sessions.writers.packets_waiting = len(client.messages)
                *_, name, producer = topic.split("/")
                if self._stopping.is_set() or not self._settings.share.holds(name):
                    continue
                self.health.packets += 1
                self.health.packet_bytes += len(payload)
                try:
                    session = self._sessions.by_name.get(name) or await self._admit(name, producer, payload)
                    if session is None:
                        continue
                    if self._is_one_of_several and name not in followed:
                        await subscribe(client, Topics("daemon", name).packets("+"))
                        followed.add(name)
                    await self._sessions.take(session, producer, payload)
                except aiomqtt.MqttError:
                    raise
                except RefusedError as error:
                    self._complain(f"session {name} is not stored: {error}")
                    ack = Ack(stored=0, received=0, error=f"the daemon cannot hear this job, since {error}")
                    self._answers.owe(Topics("daemon", name).acks(producer), ack)
                except Exception as error:  # whatever a packet can cause, the other sessions go on
                    self.health.rejected_packets += 1
                    self._complain(f"rejected: {describe(error)[:300]}")

    async def _admit(self, name: str, producer: str, payload: bytes) -> OpenSession | None:
        """Only a well-formed message opens a session."""
        if not NAME_PATTERN.match(name):
            raise PacketError("a packet came on a topic that names no session")
        try:
            message = decode_from_producer(payload)
        except BadContentError as error:
            message = error.packet
        if (message.session, message.producer) != (name, producer):
            raise PacketError("a packet came on the topic of another session or producer")
        ping = message if isinstance(message, Ping) else None
        if name not in self._refusals:
            try:
                return await self._sessions.open(name, producer, time.time_ns() - ping.age_ns if ping else 0)
            except OptapError as error:
                self._refusals[name] = error
                self.health.refused_sessions += 1
                self._complain(f"session {name} is not stored: {error}")
        refusal = self._refusals.get(name)
        if ping and refusal and not isinstance(refusal, TakenError):  # then the daemon that has it answers
            ack = Ack(stored=0, received=0, echo=ping, error=valid(str(refusal)))
            self._answers.owe(Topics("daemon", name).acks(producer), ack)
        return None

    async def _unfollow_closed(self, client: aiomqtt.Client, followed: set[str]) -> NoReturn:
        while True:
            await asyncio.sleep(_TIDY_INTERVAL_S)
            while closed := followed - self._sessions.by_name.keys():
                followed.remove(name := closed.pop())
                await unsubscribe(client, Topics("daemon", name).packets("+"))

    async def _tidy(self) -> NoReturn:
        while True:
            slept_at = time.monotonic()
            await asyncio.sleep(_TIDY_INTERVAL_S)
            if time.monotonic() - slept_at > _STALL_S:  # the silence was the daemon's own
                self._connected_at = time.monotonic()
            else:
                self._sessions.tidy()
            self._refusals.clear()

    async def _retain(self) -> NoReturn:
        retention = Retention(self._settings, self.health, self._say)
        while True:
            listening_s = time.monotonic() - self._connected_at if self.health.connected else 0
            try:
                await asyncio.to_thread(retention.sweep, listening_s)
            except OSError as error:
                self._complain(f"cannot look through {self.store}: {describe(error)}")
            await asyncio.sleep(_SWEEP_INTERVAL_S)

    def _on_lost(self, cause: str) -> None:
        self.health.connected, self._sessions.writers.packets_waiting = False, 0
        self._complain(f"no connection to the broker at {self.address} ({cause}); still trying")

    def _complain(self, message: str) -> None:
        """A peer must not be able to fill the log."""
        now = time.monotonic()
        self._complaints = {text: at for text, at in self._complaints.items() if now - at < _REPEAT_AFTER_S}
        if message not in self._complaints and len(self._complaints) < _MAX_COMPLAINTS:
            self._complaints[message] = now
            self._say(message)
