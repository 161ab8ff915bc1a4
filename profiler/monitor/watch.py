"""Live frames for `async for`."""

from __future__ import annotations

import asyncio
import os
import threading
import time
import warnings
from collections import Counter, deque
from collections.abc import AsyncGenerator, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from optap.errors import OptapError, OptapWarning
from optap.monitor.hangs import JobDiagnosis, diagnose, diagnose_stored
from optap.monitor.listener import BusListener, Heard
from optap.monitor.tail import Tail
from optap.monitor.wording import in_words
from optap.query.counters import spread_counters
from optap.query.derived import with_unknown_columns
from optap.query.frames import to_pandas
from optap.records import FRAMES, KERNELS, Batch, Frame
from optap.transport.address import BrokerAddress
from optap.transport.packets import PacketError
from optap.transport.status import Status
from optap.util.text import printable

BACKLOG_BYTES = 32 << 20  # of packets as they came, which are compressed

_PACKET_OVERHEAD_BYTES = 1024
_MAX_MISSED_COUNTS = 4096
_BUS_POLL_S, _FOLDER_POLL_S = 0.02, 0.1
_FOLDER_LATE_S, _FOLDER_AWAITED_S = 10, 180
_ABANDONED_NS = 60 * 10**9
_MOST_PRODUCERS = 4096
_HANG_CHECK_NS = 10**9


@dataclass(frozen=True, eq=False)
class Update:
    """Some new rows of one frame."""

    session: str
    frame: str
    rows: pd.DataFrame
    missed: int = 0
    """Rows of this session and frame that were passed over since its last update, because the reader was slow."""
    producer: str | None = None
    """Set for rows from a broker, where ids and device numbers are unique only within a producer."""


def watch(
    source: str | os.PathLike[str] | None = None,
    *,
    frames: str | Iterable[str] | None = None,
    session: str | None = None,
) -> AsyncGenerator[Update, None]:
    """Yields rows as they are recorded: ``async for update in optap.watch("run1", frames="steps")``.

    A session folder is read from its first row until the session ends. A broker's URL, or "local", is heard from now
    on, for all sessions or the one named. The default is OPTAP_BROKER, or else "local". A hang gives an OptapWarning.
    """
    names = list(FRAMES) if frames is None else [frames] if isinstance(frames, str) else list(frames)
    if unknown := [name for name in names if name not in FRAMES]:
        raise OptapError(f"there is no frame {unknown[0]!r}: choose from {', '.join(FRAMES)}")
    chosen = [frame for name, frame in FRAMES.items() if name in names]
    if source is None:
        return _from_bus(BrokerAddress.parse(os.environ.get("OPTAP_BROKER") or "local"), chosen, session)
    if isinstance(source, str) and (source == "local" or "://" in source):
        return _from_bus(BrokerAddress.parse(source), chosen, session)
    if session is not None:
        raise OptapError("session= chooses among the jobs on a broker, and a folder holds only one")
    return _from_folder(Path(source), chosen)


class UnreadPackets:
    """Packets that the reader has not asked for yet. When it is full, the oldest go and their rows are counted."""

    def __init__(self, frames: list[Frame]) -> None:
        self._kinds = {frame.packet_kind for frame in frames}
        self._lock = threading.Lock()
        self._packets: deque[Heard] = deque()
        self._bytes = 0
        self.has_gaps = False
        self._missed: Counter[tuple[str, str]] = Counter()

    def __bool__(self) -> bool:
        return bool(self._packets)

    def put(self, heard: Heard) -> None:
        self.has_gaps |= bool(heard.lost)
        if heard.head.kind not in self._kinds or not heard.head.rows:
            return
        with self._lock:
            self._packets.append(heard)
            self._bytes += len(heard.payload) + _PACKET_OVERHEAD_BYTES
            while self._bytes > BACKLOG_BYTES and len(self._packets) > 1:
                self._miss(self._pop())

    def take(self) -> Update | None:
        """None for a packet that is malformed."""
        with self._lock:
            heard = self._pop()
            head = heard.head
            missed = self._missed.pop((head.session, head.kind), 0)
        try:
            batch = heard.content()
        except PacketError:
            batch = None
        if isinstance(batch, Batch):
            return Update(head.session, batch.frame.name, _rows(batch), missed, head.producer)
        with self._lock:
            self._miss(heard, missed)
        return None

    def _pop(self) -> Heard:
        heard = self._packets.popleft()
        self._bytes -= len(heard.payload) + _PACKET_OVERHEAD_BYTES
        return heard

    def _miss(self, heard: Heard, earlier: int = 0) -> None:
        self._missed[heard.head.session, heard.head.kind] += heard.head.rows + earlier
        if len(self._missed) > _MAX_MISSED_COUNTS:
            del self._missed[next(iter(self._missed))]


async def _from_bus(address: BrokerAddress, frames: list[Frame], session: str | None) -> AsyncGenerator[Update, None]:
    backlog, hangs = UnreadPackets(frames), HangWarnings()

    def hear(heard: Heard) -> None:
        backlog.put(heard)
        with suppress(PacketError):
            if heard.is_latest and not heard.head.rows and isinstance(status := heard.content(), Status):
                hangs.hear(heard.head.session, heard.head.producer, status)

    listener = BusListener(address, hear, session)
    try:
        await asyncio.to_thread(listener.__enter__)
        while True:
            hangs.check_heard()
            if backlog.has_gaps:
                backlog.has_gaps = False
                warnings.warn("the broker left out some packets, whose rows `missed` cannot count", OptapWarning, 2)
            if not backlog:
                listener.check()
                await asyncio.sleep(_BUS_POLL_S)
            elif update := await asyncio.to_thread(backlog.take):
                yield update
    finally:
        listener.stop()


async def _from_folder(directory: Path, frames: list[Frame]) -> AsyncGenerator[Update, None]:
    tail = await _open_when_there(directory)
    began_at, hangs = time.monotonic_ns(), HangWarnings()
    while True:
        info = tail.snapshot.info
        for frame in frames:
            tables = tail.unread(frame)
            while (table := await asyncio.to_thread(next, tables, None)) is not None:
                yield Update(info.name, frame.name, await asyncio.to_thread(_rows, Batch(frame, table)))
        hangs.check(info.name, diagnose_stored(info))
        running = [name for name, producer in info.producers.items() if producer.status.state == "running"]
        if info.producers and not running:
            return
        await asyncio.sleep(_FOLDER_POLL_S)
        await asyncio.to_thread(tail.refresh)
        if time.monotonic_ns() - max(map(tail.silences.heard_at, running), default=began_at) > _ABANDONED_NS:
            return  # optap was killed


async def _open_when_there(directory: Path) -> Tail:
    """The run that makes the folder may just have been started, and a first run builds its probes before that."""
    began, has_warned = time.monotonic(), False
    while _may_yet_come(directory) and (waited_s := time.monotonic() - began) < _FOLDER_AWAITED_S:
        if waited_s > _FOLDER_LATE_S and not has_warned:
            has_warned = True
            warnings.warn(f"still waiting for a session to begin in {directory}", OptapWarning, 3)
        await asyncio.sleep(_FOLDER_POLL_S)
    return await asyncio.to_thread(Tail, directory)


def _may_yet_come(directory: Path) -> bool:
    """A session begins in a folder that is new, or empty but for the draft of its manifest."""
    if not directory.is_dir():
        return not directory.exists()
    return all(path.name.startswith(".") for path in directory.iterdir())


def _rows(batch: Batch) -> pd.DataFrame:
    rows = to_pandas(with_unknown_columns(*batch))
    return spread_counters(rows) if batch.frame is KERNELS else rows


class HangWarnings:
    """Warns the reader, for whom a hang would only be rows that stop coming, once for each."""

    def __init__(self) -> None:
        self._statuses: dict[tuple[str, str], tuple[Status, int]] = {}  # by session and producer, with when it came
        self._hung: set[str] = set()
        self._checked_at = 0

    def hear(self, session: str, producer: str, status: Status) -> None:
        """Any thread may call it."""
        self._statuses.pop((session, producer), None)
        self._statuses[session, producer] = status, time.monotonic_ns()
        if len(self._statuses) > _MOST_PRODUCERS:
            del self._statuses[next(iter(self._statuses))]

    def check_heard(self) -> None:
        if (now := time.monotonic_ns()) - self._checked_at < _HANG_CHECK_NS:
            return
        self._checked_at = now
        jobs: dict[str, list[tuple[Status, int]]] = {}
        for (session, _), (status, heard_at) in self._statuses.copy().items():
            jobs.setdefault(session, []).append((status, now - heard_at))
        self._hung &= jobs.keys()
        for session, producers in jobs.items():
            self.check(session, diagnose(producers))

    def check(self, session: str, diagnosis: JobDiagnosis) -> None:
        if not diagnosis.hung:
            self._hung.discard(session)
        elif session not in self._hung:
            self._hung.add(session)
            warnings.warn(f"{session}: " + "\n".join(map(printable, in_words(diagnosis))), OptapWarning, 2)
