"""The owner of a session: takes each packet once and in order, and commits them to the sinks."""

from __future__ import annotations

import copy
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
import pyarrow as pa

from optap.errors import describe
from optap.ingest.clocks import choose_shift, has_drifted, shift_rows, shift_status
from optap.ingest.renumber import renumber
from optap.ingest.side_sinks import Feed, SideSink
from optap.ingest.storage import MAX_COUNT, Lease, Storage
from optap.ingest.totals import RowCounts
from optap.plugins import discovery
from optap.records import FRAMES, Batch
from optap.store.metadata import ProducerInfo, SessionInfo
from optap.transport.packets import BadContentError, Packet, PacketError, Ping, abridge, decode_from_producer
from optap.transport.status import Clock, Status
from optap.util.text import plural, valid

COMMIT_INTERVAL_S = 0.9
COMMIT_ROWS = 1 << 19
MAX_PRODUCERS = 4096
_COMMIT_PACKETS = 256
_COMMIT_BYTES = 64 << 20
_STATUS_BYTES = 32 << 20  # of all producers together, since each commit writes them
_VALUE_BYTES = {"int": 8, "float": 8, "text": 4, "bool": 1}
_MAX_WARNINGS = 20
_UNKNOWN_NAMED = 4
_SINK_PATIENCE_S = 10


@dataclass
class Pending:
    """Packets that have been taken in but are not on disk."""

    tables: dict[str, list[pa.Table]] = field(default_factory=dict)
    rows: int = 0
    packets: int = 0
    bytes: int = 0  # about
    since: float = 0.0

    def add(self, batch: Batch) -> None:
        if batch.table.num_rows:
            self.tables.setdefault(batch.frame.name, []).append(batch.table)
            self.rows += batch.table.num_rows
            self.bytes += batch.table.num_rows * _bytes_per_row(batch)

    def batches(self) -> list[Batch]:
        return [
            Batch(frame, pa.concat_tables(self.tables[name]).unify_dictionaries())
            for name, frame in FRAMES.items()
            if name in self.tables
        ]


class Consumer:
    """Goes on from what the session's folder holds. `write` may run on another thread, one call at a time."""

    def __init__(
        self,
        session: str,
        directory: Path,
        warn: Callable[[str], None],
        shared_sinks: Sequence[SideSink] | None = None,
        lease: Lease | None = None,
        *,
        leave_room: bool = True,
        totals: RowCounts | None = None,
    ) -> None:
        """`shared_sinks` and `lease` are a daemon's. Without `leave_room`, as for an import, it may fill the disk."""
        self._storage = Storage(session, directory, warn, lease, totals or RowCounts(), leave_room=leave_room)
        self.info = msgspec.structs.replace(self._storage.first_info, name=session)
        self.stored_sequences = _sequences(self.info)
        self.error: str | None = None  # why the last commit failed
        self.has_failed = False  # whether any did
        self.pending = Pending()
        self._warn = warn
        self._early_clocks: dict[str, Clock] = {}  # of producers that have sent no packet yet
        self._status_bytes: dict[str, int] = {}
        self._own_sinks = [SideSink(*named) for named in discovery.sinks().items()] if shared_sinks is None else []
        self._feeds = [Feed(sink, self.directory, self.warn) for sink in shared_sinks or self._own_sinks]

    @property
    def directory(self) -> Path:
        """Where the session is now. It changes if the program takes the folder away, and again on `close`."""
        return self._storage.directory

    @property
    def totals(self) -> RowCounts:
        """Of what is in that folder."""
        return self._storage.totals

    @property
    def stored_rows(self) -> dict[str, int]:
        return self._storage.sink.stored_rows

    @property
    def held_bytes(self) -> int:
        return self._storage.sink.held_bytes

    def accept(
        self, payload: bytes, *, allow_gap: bool = False, sender: str | None = None, only_pings: bool = False
    ) -> Ping | None:
        """Takes one message, and returns it if it is a ping, which wants an answer."""
        try:
            message = decode_from_producer(payload)
        except BadContentError as error:
            message = error.packet
            self._reject(error)
        except PacketError as error:
            self._reject(error)
            return None
        if message.session != self.info.name:
            self._reject(PacketError(f"a packet belongs to another session, {message.session}"))
        elif sender not in (None, message.producer):
            self._reject(PacketError("a packet came on another producer's topic"))
        elif refusal := self.refusal(message.producer):
            self.warn(refusal)
            return message if isinstance(message, Ping) else None
        elif isinstance(message, Ping):
            self._hear(message)
            return message
        elif only_pings:
            pass
        elif (gap := message.sequence - self.received(message.producer) - 1) == 0 or (gap > 0 and allow_gap):
            if gap:
                self.warn("some packets are missing here: a daemon acknowledged them, or they were damaged")
            self._take(message, len(payload))
        return None

    def received(self, producer: str) -> int:
        known = self.info.producers.get(producer)
        return known.sequence if known else 0

    def unwritten(self, producer: str) -> int:
        """Of its rows. Files that were lost and commits that failed may have held anyone's, so those count for each."""
        if not self.info.unwritten or (own := self.info.producers.get(producer)) is None:
            return 0
        of_others = sum(each.unwritten for each in self.info.producers.values() if each is not own)
        return max(0, min(self.info.unwritten - of_others, own.rows))

    def refusal(self, producer: str) -> str | None:
        if len(self.info.producers) >= MAX_PRODUCERS and producer not in self.info.producers:
            return f"session {self.info.name} has reached the limit of {plural(MAX_PRODUCERS, 'producer')}"
        return None

    def seconds_until_due(self) -> float | None:
        """None when there is nothing to commit."""
        if not self.pending.packets:
            return None
        if not self.error and self.is_full():
            return 0
        return max(0, self.pending.since + COMMIT_INTERVAL_S - time.monotonic())

    def is_full(self) -> bool:
        pending = self.pending
        many_packets = pending.packets >= max(_COMMIT_PACKETS, 16 * len(self.info.producers))
        return pending.rows >= COMMIT_ROWS or pending.bytes >= _COMMIT_BYTES or many_packets

    def begin_commit(self) -> tuple[Pending, SessionInfo]:
        pending, self.pending = self.pending, Pending()
        info = copy.copy(self.info)  # a status is replaced and never changed, so it needs no copy
        info.warnings = list(info.warnings)
        info.producers = {
            name: msgspec.structs.replace(each, id_blocks=dict(each.id_blocks), devices=dict(each.devices))
            for name, each in info.producers.items()
        }
        return pending, info

    def write(self, pending: Pending, info: SessionInfo) -> Exception | None:
        try:
            batches = pending.batches()
            self._storage.commit(batches, info)
        except (OSError, pa.ArrowException) as error:
            return error
        for feed in self._feeds:
            feed.commit(batches, info, pending.bytes)
        return None

    def end_commit(self, pending: Pending, info: SessionInfo, error: Exception | None) -> None:
        for loss in self._storage.take_losses():
            self._count_unwritten(loss.rows)
            self.warn(loss.warning, beyond_limit=True)
        if error is None:
            self.stored_sequences, self.error = _sequences(info), None
            return
        self.error = valid(f"cannot write to {self.directory}: {describe(error)[:200]}")
        self.has_failed = True
        self.warn(self.error)
        if not isinstance(error, OSError | MemoryError):  # it is the rows, so trying them again would not help
            self._count_unwritten(pending.rows)
            pending = Pending(packets=pending.packets)
        for name, tables in self.pending.tables.items():
            pending.tables.setdefault(name, []).extend(tables)
        pending.rows += self.pending.rows
        pending.bytes += self.pending.bytes
        pending.packets += self.pending.packets
        pending.since = time.monotonic()
        self.pending = pending

    def commit_or_discard(self) -> None:
        """For when no producer is left to resend: what cannot be written is counted as dropped."""
        work = self.begin_commit()
        self.end_commit(*work, self.write(*work))
        self._count_unwritten(self.pending.rows)
        self.pending = Pending()

    def accept_directly(self, payload: bytes) -> None:
        """Takes a packet that comes without a bus, and so without a second chance."""
        self.accept(payload, allow_gap=True)
        if self.pending.rows >= COMMIT_ROWS or self.seconds_until_due() == 0:
            self.commit_or_discard()

    def close(self) -> None:
        self.commit_or_discard()
        stored_warnings = len(self.info.warnings)
        self._close_feeds()
        if self.error or len(self.info.warnings) > stored_warnings:
            self.commit_or_discard()  # with no rows left, to store the count of those lost
        self._storage.close()

    def release(self) -> None:
        """Closes without a commit. What is not on disk was not acknowledged either, so its producers still have it."""
        self._close_feeds()
        self._storage.close()

    def warn(self, warning: str, *, beyond_limit: bool = False) -> None:
        warning = valid(warning)
        if warning not in self.info.warnings and (beyond_limit or len(self.info.warnings) < _MAX_WARNINGS):
            self.info.warnings.append(warning)
            self._warn(warning)

    def _close_feeds(self) -> None:
        while self._feeds:
            self._feeds.pop().close()
        for sink in self._own_sinks:
            if not sink.stop(_SINK_PATIENCE_S):
                self.warn(f"the {sink.name} sink had not finished when the session ended")

    def _reject(self, error: PacketError) -> None:
        self.info.rejected_packets += 1
        self.warn(f"rejected: {error}")

    def _count_unwritten(self, rows: int, producer: ProducerInfo | None = None) -> None:
        self.info.unwritten = min(self.info.unwritten + rows, MAX_COUNT)
        if producer:
            producer.unwritten = min(producer.unwritten + rows, MAX_COUNT)

    def _hear(self, ping: Ping) -> None:
        known = self.info.producers.get(ping.producer)
        if ping.clock and known:
            known.clock = ping.clock
            if has_drifted(known, self.info):
                self.warn(f"the clock of {known.status.host[:255]} has drifted from the others' during the session")
        elif ping.clock:
            if len(self._early_clocks) >= MAX_PRODUCERS:
                self._early_clocks.clear()
            self._early_clocks[ping.producer] = ping.clock
        if ping.skip and ping.skip.through > self.received(ping.producer):
            self.warn("records that a daemon once acknowledged are not in this store, and are counted as dropped")
            producer = self._advance(ping.producer, ping.skip.through)
            self._count_unwritten(max(0, ping.skip.rows - producer.rows), producer)
            producer.rows = max(producer.rows, ping.skip.rows)

    def _take(self, packet: Packet, size: int) -> None:
        producer, content = self._advance(packet.producer, packet.sequence), packet.content
        if isinstance(content, Status):
            if not content.command:  # it is sent once
                content.command, content.full_command = producer.status.command, producer.status.full_command
                size += sum(map(len, content.command))
            self._status_bytes[packet.producer] = size
            if size * MAX_PRODUCERS > _STATUS_BYTES and sum(self._status_bytes.values()) > _STATUS_BYTES:
                content, self._status_bytes[packet.producer] = abridge(content), 0
            shift_status(content, producer.shift_ns)
            producer.status = content
        elif content:
            try:
                table = shift_rows(renumber(content, producer, self.info), producer.shift_ns)
                self.pending.add(Batch(content.frame, table))
                self.pending.bytes += size  # for its texts
            except PacketError as error:
                self._count_unwritten(packet.rows, producer)
                self._reject(error)
        else:
            self._count_unwritten(packet.rows, producer)
        producer.rows = min(producer.rows + packet.rows, MAX_COUNT)
        self.info.skipped += packet.skipped
        if packet.unknown:
            what = ", ".join(packet.unknown[:_UNKNOWN_NAMED]) + ", ..." * (packet.skipped > _UNKNOWN_NAMED)
            self.warn(f"dropped what a newer optap sent: {what}. Upgrade the optap that stores the session")

    def _advance(self, name: str, sequence: int) -> ProducerInfo:
        if name not in self.info.producers:
            clock = self._early_clocks.pop(name, None)
            self.info.producers[name] = ProducerInfo(
                clock=clock, shift_ns=choose_shift(clock, self.info) if clock else 0
            )
        if not self.pending.packets:
            self.pending.since = time.monotonic()
        self.pending.packets += 1
        self.info.producers[name].sequence = sequence
        return self.info.producers[name]


def _bytes_per_row(batch: Batch) -> int:
    """Empty columns share their memory."""
    columns = zip(batch.frame.columns, batch.table.columns, strict=True)
    return sum(_VALUE_BYTES[column.type] for column, values in columns if values.null_count < len(values))


def _sequences(info: SessionInfo) -> dict[str, int]:
    return {name: producer.sequence for name, producer in info.producers.items()}
