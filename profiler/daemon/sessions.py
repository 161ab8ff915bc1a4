"""The sessions that a daemon has open: letting them in, bounding their memory, and closing them."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from optap.daemon.admission import Admission
from optap.daemon.health import Health
from optap.daemon.inventory import CLOSED_AFTER_S
from optap.daemon.settings import Settings
from optap.daemon.store import FolderClaim, claim_session, is_daemons
from optap.errors import OptapError, describe
from optap.ingest.consumer import Consumer, Pending
from optap.ingest.intake import AckQueue, Intake, Writers
from optap.ingest.side_sinks import SideSink
from optap.ingest.storage import Lease
from optap.transport.address import Topics
from optap.transport.packets import Ack, PacketError, Ping, decode_from_producer
from optap.util.room import SHARE, room_left
from optap.util.text import plural

_BACKLOG_BYTES = 80 << 20  # of decoded rows, in all sessions together
_GATHER_S = 0.3  # with many producers one is always asking for a commit, and small parts cost more merging
_LINGER_S = 5.0
_LONG_AFTER_NS = 2**63  # as a start, it leaves no session recent enough to be joined
_WRITER_THREADS = 8  # they mostly wait for fsync, and a file system serves several of those at once


@dataclass
class OpenSession:
    claim: FolderClaim
    intake: Intake
    admission: Admission = field(default_factory=lambda: Admission(time.monotonic()))
    heard: float = field(default_factory=time.monotonic)
    backlog_bytes: int = 0
    backlog_rows: int = 0
    held_bytes: int = 0  # what the store's size counts of it
    closing: bool = False


class OpenSessions:
    def __init__(
        self,
        settings: Settings,
        answers: AckQueue,
        sinks: Sequence[SideSink],
        health: Health,
        say: Callable[[str], None],
    ) -> None:
        self._settings, self._answers, self._sinks, self._health, self._say = settings, answers, sinks, health, say
        self.by_name: dict[str, OpenSession] = {}
        self._superseded: set[str] = set()  # closed for a second run, whose next ping starts the name afresh
        self._tasks: set[asyncio.Task[Any]] = set()
        self.writers = Writers(_WRITER_THREADS)
        self._backlog_bytes = 0
        self._committed = asyncio.Event()

    async def open(self, name: str, producer: str, started_ns: int) -> OpenSession:
        if len(self.by_name) >= (limit := self._settings.store.max_open_sessions):
            raise OptapError(f"the daemon is at its limit of {plural(limit, 'open session')}")
        if name in self._superseded:
            self._superseded.remove(name)
            started_ns = _LONG_AFTER_NS
        task = asyncio.create_task(self._open(name, producer, started_ns))
        self._track(task)
        return await asyncio.shield(task)  # a connection that ends now must not leave the lock without an owner

    async def take(self, session: OpenSession, producer: str, payload: bytes) -> None:
        consumer, health = session.intake.consumer, self._health
        while self._backlog_bytes > _BACKLOG_BYTES and self._hurry_commits():
            self._committed.clear()
            await self._committed.wait()
        if session.closing:
            return
        session.heard = time.monotonic()
        if not self._admits(session, producer, payload):
            return
        pending, rejected = consumer.pending, consumer.info.rejected_packets
        size, rows = pending.bytes, pending.rows
        # While it cannot write it takes no more rows, which wait in the producers' spools.
        session.intake.taken(consumer.accept(payload, sender=producer, only_pings=consumer.error is not None))
        self._add_backlog(session, pending.bytes - size, pending.rows - rows)
        if pending.bytes > _BACKLOG_BYTES // 2:  # so that one half fills while the other is written
            session.intake.flush()
        elif pending.rows > rows and self._backlog_bytes > _BACKLOG_BYTES * 7 // 8:
            self._flush_largest()
        health.rejected_packets += consumer.info.rejected_packets - rejected

    def tidy(self) -> None:
        """Closes sessions that have ended or gone silent. A later packet opens one again."""
        now, producers = time.monotonic(), 0
        for session in self.by_name.values():
            consumer = session.intake.consumer
            running = sum(each.status.state == "running" for each in consumer.info.producers.values())
            producers += running
            has_ended = not running and not consumer.error
            is_lost = consumer.error is not None and not session.claim.is_intact()
            if is_lost or now - session.heard > (_LINGER_S if has_ended else CLOSED_AFTER_S):
                self._close(session)
        self._health.producers = producers

    async def close(self) -> None:
        while self._tasks:
            for session in self.by_name.values():
                self._close(session)
            await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
        self.writers.threads.shutdown()

    def _admits(self, session: OpenSession, producer: str, payload: bytes) -> bool:
        info = session.intake.consumer.info
        ping = None if producer in info.producers else _as_ping(payload, info.name, producer)
        verdict = session.admission.judge(producer, ping, info, session.heard)
        if verdict == "start afresh":
            self._say(f"session {info.name} is run again, so what it holds is kept as {info.name}~DATE-TIME")
            self._superseded.add(info.name)
            self._close(session)
        elif verdict == "refuse":
            error = f"a later run is being stored as session {info.name}"
            ack = Ack(stored=0, received=0, echo=ping, error=error)
            self._answers.owe(Topics("daemon", info.name).acks(producer), ack)
        return verdict == "join"

    async def _open(self, name: str, producer: str, started_ns: int) -> OpenSession:
        claim, consumer = await asyncio.to_thread(self._claim, name, producer, started_ns)
        session = OpenSession(claim, Intake(Topics("daemon", name), consumer, self._answers, self.writers))
        session.held_bytes = consumer.held_bytes if consumer.info.producers else 0
        session.intake.gather_s = _GATHER_S
        session.intake.on_commit = partial(self._on_commit, session)
        self.by_name[name] = session
        self._health.sessions_open = len(self.by_name)
        self._say(f"session {name} {'resumed' if consumer.info.producers else 'opened'}")
        self._track(asyncio.create_task(self._keep(name, session)))
        return session

    def _claim(self, name: str, producer: str, started_ns: int) -> tuple[FolderClaim, Consumer]:
        settings = self._settings
        claim = claim_session(settings.store_path, name, producer, started_ns, settings.store.abandoned_after_seconds)
        try:
            lease = Lease(partial(self._room, claim.directory), claim.is_intact)
            return claim, Consumer(
                name, claim.directory, lambda text: self._say(f"session {name}: {text}"), self._sinks, lease
            )
        except BaseException:
            claim.release()
            raise

    def _room(self, directory: Path, held: int) -> int:
        share = 1 if self._settings.store.max_size_gib else SHARE  # then the user has said what the store may take
        return room_left(directory, held, share=share, held_nearby=max(0, self._health.store_bytes - held))

    async def _keep(self, name: str, session: OpenSession) -> None:
        consumer = session.intake.consumer
        try:
            await session.intake.run()
            if consumer.pending.packets and session.claim.is_intact():
                await session.intake.commit()
        except Exception as error:  # the other sessions go on, and this one resumes from its last commit
            self._say(f"session {name} failed: {type(error).__name__}: {describe(error)}")
        session.closing = True
        self._add_backlog(session, -session.backlog_bytes, -session.backlog_rows)
        self._committed.set()
        await asyncio.to_thread(self._release, session)
        del self.by_name[name]
        self._health.sessions_open = len(self.by_name)
        info = consumer.info
        state = info.outcome if info.has_ended else "closed"
        self._say(f"session {name} {state}" + (f", {plural(info.dropped, 'record')} dropped" if info.dropped else ""))

    def _release(self, session: OpenSession) -> None:
        consumer = session.intake.consumer
        consumer.release()
        if consumer.stored_sequences or not session.claim.is_intact() or not is_daemons(session.claim.directory):
            session.claim.release()
        else:
            with suppress(OSError):  # it got only pings
                session.claim.remove()

    def _close(self, session: OpenSession) -> None:
        session.closing = True
        session.intake.stop()

    def _hurry_commits(self) -> bool:
        """Returns whether a commit will make room. Sessions that cannot write must not hold the others up."""
        if sum(session.backlog_bytes for session in self._able_to_write()) <= _BACKLOG_BYTES:
            return False
        self._flush_largest()
        return True

    def _flush_largest(self) -> None:
        """Each commit has a fixed cost, so the largest makes the most room for it."""
        if able := self._able_to_write():
            max(able, key=lambda session: session.intake.consumer.pending.bytes).intake.flush()

    def _able_to_write(self) -> list[OpenSession]:
        return [session for session in self.by_name.values() if not session.intake.consumer.error]

    def _on_commit(self, session: OpenSession, pending: Pending, succeeded: bool) -> None:
        left = session.intake.consumer.pending
        self._add_backlog(session, left.bytes - session.backlog_bytes, left.rows - session.backlog_rows)
        if succeeded:
            before, session.held_bytes = session.held_bytes, session.intake.consumer.held_bytes
            self._health.store_bytes += session.held_bytes - before  # until the next sweep measures it
            self._health.commits += 1
            self._health.stored_records += pending.rows
        else:
            self._health.commit_errors += 1
        self._committed.set()

    def _add_backlog(self, session: OpenSession, size: int, rows: int) -> None:
        session.backlog_bytes += size
        session.backlog_rows += rows
        self._backlog_bytes += size
        self._health.backlog_records += rows

    def _track(self, task: asyncio.Task[Any]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


def _as_ping(payload: bytes, session: str, producer: str) -> Ping | None:
    """Anything else is the consumer's to take or reject."""
    try:
        message = decode_from_producer(payload)
    except PacketError:
        return None
    return message if isinstance(message, Ping) and (message.session, message.producer) == (session, producer) else None
