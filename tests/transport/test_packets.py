import random

import msgpack
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optap.records import FRAMES, OPS, Batch
from optap.transport import packets
from optap.transport.packets import MAX_ROWS, PacketError, decode_from_producer, encode_packet
from optap.transport.status import Status
from store.sessions import ops


def values_of(column):
    if column.type != "int":
        values = st.booleans() if column.type == "bool" else st.text(max_size=8)
    elif column.refers_to or column.name.endswith("_ns"):
        values = st.integers(0, (2**53 if column.refers_to else 2**62) - 1)
    else:
        values = st.integers(-(2**63), 2**63 - 1)
    return st.none() | values if column.nullable else values


@st.composite
def batches(draw):
    frame, rows = draw(st.sampled_from(list(FRAMES.values()))), draw(st.integers(0, 12))
    columns = {c.name: draw(st.lists(values_of(c), min_size=rows, max_size=rows)) for c in frame.columns}
    table, cut = frame.table(rows, **columns), draw(st.integers(0, rows))
    return Batch(frame, pa.concat_tables([table[cut:], table[:cut]]) if draw(st.booleans()) else table[cut:])


@pytest.mark.slow
@pytest.mark.lowest
@settings(max_examples=150)
@given(batches())
def test_every_frame_survives_the_wire(batch):
    packet = decode_from_producer(encode_packet("s", "p", 7, batch))
    assert (packet.session, packet.producer, packet.sequence, packet.content.frame) == ("s", "p", 7, batch.frame)
    assert packet.content.table.schema == batch.frame.schema
    assert packet.content.table.to_pylist() == batch.table.to_pylist()


def test_a_status_survives_the_wire():
    status = Status(host="h", command=["a b"], state="interrupted", exit_status=-9, dropped=3, warnings=["w"])
    assert decode_from_producer(encode_packet("s", "p", 1, status)).content == status


def sample():
    numbers = dict.fromkeys(("id", "start_ns", "duration_ns", "self_ns", "rank_id", "pid", "tid"), (1, 300, 70000))
    batch = OPS.batch(3, name=["a", "b", "a"], parent=[None, 1, 1], finished=True, **numbers)
    return encode_packet("s", "p", 1, batch)


def edited(change):
    fields = msgpack.unpackb(sample())
    change(fields)
    return msgpack.packb(fields)


def test_every_truncation_is_rejected():
    for length in range(len(sample())):
        with pytest.raises(PacketError):
            decode_from_producer(sample()[:length])


def test_random_damage_is_rejected_or_yields_a_valid_table():
    generator, payload, rejected = random.Random(1), sample(), 0
    for _ in range(3000):
        damaged = bytearray(payload)
        for _ in range(generator.randint(1, 3)):
            damaged[generator.randrange(len(damaged))] = generator.randrange(256)
        try:
            if content := decode_from_producer(bytes(damaged)).content:
                content.table.validate(full=True)
        except PacketError as error:
            assert "\n" not in str(error)
            rejected += 1
    assert rejected > 1500


BOMB = pa.Codec("zstd").compress(bytes(100 << 20), asbytes=True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda p: p.update(version=2), "wire version 2"),
        (lambda p: p.update(session="../../etc"), "session"),
        (lambda p: p.update(producer="a/b"), "producer"),
        (lambda p: p.update(rows=MAX_ROWS + 1), "rows"),
        (lambda p: p.update(rows=4), "does not decompress"),
        (lambda p: p.update(rows=2), "does not decompress"),
        (lambda p: p.update(sequence=0), "sequence"),
        (lambda p: p.update(kind="status"), "no status"),
        (lambda p: p["columns"].pop("name"), "name needs a value"),
        (lambda p: p["columns"]["name"].update(dictionary=["a"]), "outside its dictionary"),
        (lambda p: p["columns"]["name"].update(type="int"), "is int, not text"),
        (lambda p: p["columns"]["pid"].update(planes=BOMB), "does not decompress"),
        (lambda p: p["columns"]["pid"].update(base=2**64 - 1), "beyond 64 bits"),
        (lambda p: p["columns"]["duration_ns"].update(base=-5), "out of range"),
        (lambda p: p["columns"]["id"].update(first=2**53), "out of range"),
    ],
)
def test_hostile_packets_are_rejected_with_their_cause(change, cause):
    with pytest.raises(PacketError, match=cause):
        decode_from_producer(edited(change))


@pytest.mark.parametrize("payload", [b"\x91" * 100_000, b"\xdd\xff\xff\xff\xff", b"\x81\x90\x01", b"\x01", b"{}"])
def test_other_data_is_rejected(payload):
    with pytest.raises(PacketError):
        decode_from_producer(payload)


def test_unknown_kinds_and_columns_are_skipped_with_a_count():
    future_kind = decode_from_producer(edited(lambda p: p.update(kind="thermals")))
    assert (future_kind.content, future_kind.rows, future_kind.unknown) == (None, 3, ("frame thermals",))
    future_column = decode_from_producer(edited(lambda p: p["columns"].update(joules={"type": "float"})))
    assert (future_column.content.table.num_rows, future_column.unknown) == (3, ("column ops.joules",))


def test_a_column_that_is_sent_without_a_value_takes_no_memory():
    empty = {"type": "int", "present": pa.Codec("zstd").compress(bytes(1), asbytes=True)}
    table = decode_from_producer(edited(lambda p: p["columns"].update(line=empty))).content.table
    sent, left_out = (table[name].chunk(0).buffers()[1] for name in ("line", "autograd_sequence"))
    assert sent.address == left_out.address


def test_text_that_spells_out_to_too_much_is_rejected(monkeypatch):
    batch = ops(1, 100, name="x" * 1000)
    assert not packets.has_too_much_text(batch)
    monkeypatch.setattr(packets, "MAX_TEXT_BYTES", 99_999)
    assert packets.has_too_much_text(batch) and not packets.has_too_much_text(Batch(OPS, batch.table[1:]))
    with pytest.raises(PacketError, match="spells out more than"):
        decode_from_producer(encode_packet("s", "p", 1, batch))


def test_a_status_too_large_to_send_keeps_its_counts():
    status = Status(command=["x" * (3 << 20)], state="finished", exit_status=3, dropped=7)
    sent = decode_from_producer(encode_packet("s", "p", 1, status)).content
    assert (sent.state, sent.exit_status, sent.dropped, sent.command) == ("finished", 3, 7, ["x" * 200])


@pytest.mark.parametrize("change", [{"name": 1}, {"id": None}, {"start_ns": -1}, {"pid": 2**64 - 1}, {"tid": "x"}])
def test_open_ops_that_would_make_a_session_unreadable_are_rejected(change):
    status = Status(stuck={"ops": [ops(1, 1).table.to_pylist()[0] | change]})
    with pytest.raises(packets.BadContentError):
        decode_from_producer(encode_packet("s", "p", 1, status))
