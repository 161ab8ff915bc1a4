"""Packets, and the two small messages that acknowledge them. Everything decoded here is untrusted."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, NamedTuple, TypeVar

import msgpack
import msgspec

from optap.errors import OptapError, describe
from optap.records import FRAMES, MAX_TIME, Batch, Frame
from optap.transport.codec import MAX_ROWS as MAX_ROWS
from optap.transport.codec import EncodedColumn, decode_column, encode_column, spells_out_more_than
from optap.transport.health import JobHealth
from optap.transport.status import Clock, Count, Name, Slot, Status

WIRE_VERSION = 1
USUAL_PACKET_BYTES = 960 << 10  # with its topic, under the 1 MB that brokers commonly allow
MAX_PACKET_BYTES = 64 << 20  # larger than usual are only a single huge row, and what older spools hold
MAX_TEXT_BYTES = 128 << 20  # in one column, with every row's text spelled out
MAX_STATUS_BYTES = 2 << 20
_MOST_FRAMES_IN_ALL = 1024  # of the stacks in a status that is too large

_CLIPPED_TEXT = 200
_FRAMES_BY_KIND = {frame.packet_kind: frame for frame in FRAMES.values()}

T = TypeVar("T")


class PacketError(OptapError):
    """A message that cannot be understood."""


@dataclass(frozen=True)
class Packet:
    session: str
    producer: str
    sequence: int
    content: Batch | Status | None  # None if its rows were dropped, or are of a kind this version does not know
    rows: int = 0  # as its envelope says, whether or not they could be read
    unknown: tuple[str, ...] = ()  # what this version has no place for, such as "frame samples" or "column ops.foo"

    @property
    def skipped(self) -> int:
        return len(self.unknown)


class BadContentError(PacketError):
    """A well-addressed packet whose rows cannot be used. Sending it again would not help."""

    def __init__(self, message: str, packet: Packet, rows: int) -> None:
        super().__init__(message)
        self.packet, self.rows = packet, rows


class Outgoing(NamedTuple):
    """An encoded packet, with what its keeper must know of it."""

    sequence: int
    payload: bytes
    rows: int


class Skip(msgspec.Struct, frozen=True):
    """Packets that were acknowledged once, and that the producer therefore no longer has."""

    through: Count
    rows: Count


class Ping(msgspec.Struct, tag="probe", tag_field="kind", kw_only=True):
    """Asks the consumer how far it has got. It follows packet `sent` down the same connection."""

    version: int = WIRE_VERSION
    session: Name
    producer: Name
    attempt: Count
    sent: Count
    flush: bool = False
    time_ns: Count = 0  # on the producer's clock
    age_ns: Count = 0  # of the recording
    ended_ns: Count = 0  # set for a recording that is sent on from its spool
    slot: Slot = ""
    clock: Clock | None = None
    skip: Skip | None = None


class Ack(msgspec.Struct, tag="ack", tag_field="kind", kw_only=True):
    version: int = WIRE_VERSION
    stored: Count
    received: Count
    echo: Ping | None = None
    error: str | None = None  # why storing is held up
    time_ns: Count = 0  # on the consumer's clock
    # How many bytes the producer may have in flight, if the consumer has others to serve.
    credit: Count = msgspec.field(default=0, name="window")
    members: Count = 1  # how many producers the session has
    folder: str = ""
    dropped: Count | None = None  # of this producer's records, by the consumer. The first release does not say
    rows: dict[str, Count] | None = None  # what the session holds by frame, once anything has been dropped


class _PacketHead(msgspec.Struct):
    version: int
    kind: str = ""


class _Envelope(msgspec.Struct, kw_only=True):
    """Columns and status stay raw, so that only what is known and within its limit is ever built."""

    kind: Annotated[str, msgspec.Meta(max_length=64)]
    session: Name
    producer: Name
    sequence: Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]
    rows: Annotated[int, msgspec.Meta(ge=0, le=MAX_ROWS)] = 0
    columns: Annotated[dict[str, msgspec.Raw], msgspec.Meta(max_length=1024)] = {}
    status: msgspec.Raw = msgspec.Raw()


def encode_packet(session: str, producer: str, sequence: int, content: Batch | Status) -> bytes:
    fields = {"version": WIRE_VERSION, "kind": "status", "session": session, "producer": producer, "sequence": sequence}
    if isinstance(content, Status):
        payload = encode_message({**fields, "status": content})
        for shorten in (_clip_texts, _thin_stacks, abridge):
            if len(payload) > USUAL_PACKET_BYTES:
                payload = encode_message({**fields, "status": shorten(content)})
        return payload
    table = content.table
    columns = {
        column.name: encode_column(column, array.chunk(0) if array.num_chunks == 1 else array.combine_chunks())
        for column, array in zip(content.frame.columns, table.columns, strict=True)
        if array.null_count < table.num_rows
    }
    return encode_message({**fields, "kind": content.frame.packet_kind, "rows": table.num_rows, "columns": columns})


def encode_message(message: object) -> bytes:
    payload: bytes = msgpack.packb(msgspec.to_builtins(message, builtin_types=(bytes,)))
    return payload


def encode_dropped(packet: Outgoing) -> Outgoing:
    """Keeps a packet's place and its count of rows, for where there is no room for the rows themselves."""
    envelope = _decode(packet.payload, _Envelope)
    address = {"session": envelope.session, "producer": envelope.producer, "sequence": packet.sequence}
    fields = {"version": WIRE_VERSION, "kind": "dropped", **address, "rows": packet.rows}
    return packet._replace(payload=encode_message(fields))


def abridge(status: Status) -> Status:
    """Keeps the counts and the state, and cuts what can be of any length."""
    return msgspec.structs.replace(
        status,
        host=status.host[:255],
        command=_clipped(status.command, 10),
        checks=_clipped(status.checks, 32),
        warnings=_clipped(status.warnings, 10),
        stuck={},
        health=JobHealth(),
    )


def _clip_texts(status: Status) -> Status:
    """Keeps the health and every open row, which are the evidence of a hang."""
    stuck = {
        name: [_clipped_row(FRAMES[name], row) for row in rows] for name, rows in status.stuck.items() if name in FRAMES
    }
    command, warnings = _clipped(status.command, 256), _clipped(status.warnings, 100)
    return msgspec.structs.replace(status, command=command, warnings=warnings, stuck=stuck)


def _thin_stacks(status: Status) -> Status:
    """Stacks must not cost a large job its health. Each rank keeps the end of its first."""
    replace, frames = msgspec.structs.replace, _MOST_FRAMES_IN_ALL // max(1, len(status.health.ranks))
    ranks = [
        replace(rank, stacks=[replace(stack, frames=stack.frames[-frames:]) for stack in rank.stacks[:1] if frames])
        for rank in status.health.ranks
    ]
    return replace(_clip_texts(status), health=replace(status.health, ranks=ranks))


def _clipped(texts: list[str], most: int) -> list[str]:
    return [text[:_CLIPPED_TEXT] for text in texts[:most]]


def _clipped_row(frame: Frame, row: dict[str, int | str | None]) -> dict[str, int | str | None]:
    """Half of a list of shapes would be a wrong one, so a long text is left unknown where it can be."""
    long = (
        (column, text)
        for column in frame.columns
        if isinstance(text := row.get(column.name), str) and len(text) > _CLIPPED_TEXT
    )
    return row | {column.name: None if column.nullable else text[:_CLIPPED_TEXT] for column, text in long}


def has_too_much_text(batch: Batch) -> bool:
    texts = (batch.table[column.name] for column in batch.frame.columns if column.type == "text")
    return any(spells_out_more_than(MAX_TEXT_BYTES, column.chunks) for column in texts)


def decode_from_producer(payload: bytes) -> Packet | Ping:
    if _read_head(payload).kind == "probe":
        return _decode(payload, Ping)
    envelope = _decode(payload, _Envelope)
    address = (envelope.session, envelope.producer, envelope.sequence)
    frame = _FRAMES_BY_KIND.get(envelope.kind)
    try:
        if envelope.kind == "status":
            return Packet(*address, _decode_status(envelope.status))
        if envelope.kind == "dropped":
            return Packet(*address, None, envelope.rows)
        if frame is None:
            return Packet(*address, None, envelope.rows, (f"frame {envelope.kind}",))
        batch = _decode_batch(frame, envelope)
    except PacketError as error:
        raise BadContentError(str(error), Packet(*address, None, envelope.rows), envelope.rows) from None
    unknown = sorted(envelope.columns.keys() - {column.name for column in frame.columns})
    return Packet(*address, batch, envelope.rows, tuple(f"column {frame.name}.{name[:64]}" for name in unknown))


def decode_ack(payload: bytes) -> Ack:
    _read_head(payload)
    return _decode(payload, Ack)


def as_outgoing(payload: bytes) -> Outgoing:
    """Reads only the envelope."""
    envelope = _decode(payload, _Envelope)
    return Outgoing(envelope.sequence, payload, envelope.rows)


def _decode_status(raw: msgspec.Raw) -> Status:
    if not raw:
        raise PacketError("a status packet has no status")
    if len(raw) > MAX_STATUS_BYTES:
        raise PacketError(f"a status of {len(raw):,} bytes is over the limit of {MAX_STATUS_BYTES:,}")
    status = _decode(raw, Status)
    for frame in FRAMES.values():
        # A status goes into the manifest, where rows that fit no table would make the session unreadable.
        if rows := status.stuck.get(frame.name):
            try:
                table = frame.table(len(rows), **{name: [row.get(name) for row in rows] for name in frame.schema.names})
                if not all(0 <= start_ns < MAX_TIME for start_ns in table["start_ns"].to_pylist()):
                    raise ValueError
            except (ValueError, TypeError, OverflowError, KeyError, NotImplementedError):
                raise PacketError(f"a status has a malformed list of open {frame.name}") from None
    return status


def _decode_batch(frame: Frame, envelope: _Envelope) -> Batch:
    arrays = {}
    for column in frame.columns:
        if (raw := envelope.columns.get(column.name)) is None:
            continue
        try:
            array = decode_column(column, _decode(raw, EncodedColumn), envelope.rows, column.limit)
            if column.type == "text" and spells_out_more_than(MAX_TEXT_BYTES, [array]):
                raise ValueError(f"spells out more than {MAX_TEXT_BYTES:,} bytes")
        except ValueError as error:
            raise PacketError(f"column {column.name} of a {frame.packet_kind} packet {error}") from None
        if array.null_count < envelope.rows:  # or it takes no memory, just as if it had been left out
            arrays[column.name] = array
    try:
        return frame.batch(envelope.rows, **arrays)
    except ValueError as error:
        raise PacketError(f"in a {frame.packet_kind} packet, {error}") from None


def _read_head(payload: bytes) -> _PacketHead:
    """Also walks the whole message, so no length in it that is read later can be a lie."""
    if len(payload) > MAX_PACKET_BYTES:
        raise PacketError(f"a packet of {len(payload):,} bytes is over the limit of {MAX_PACKET_BYTES:,}")
    try:
        head = msgspec.msgpack.decode(payload, type=_PacketHead)
    except msgspec.ValidationError:
        raise PacketError("a packet is not a map with a version") from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise PacketError(f"a packet is truncated or is not msgpack ({describe(error)[:100]})") from None
    if head.version != WIRE_VERSION:
        raise PacketError(f"a packet has wire version {head.version}, and this optap speaks {WIRE_VERSION}")
    return head


def _decode(raw: bytes | msgspec.Raw, shape: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(raw, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise PacketError(f"a packet is malformed ({describe(error)[:200]})") from None
