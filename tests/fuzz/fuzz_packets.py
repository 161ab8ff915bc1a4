"""Fuzzes what a daemon does with a message, from decoding it to reading its rows back. Takes libFuzzer's arguments.

    python tests/fuzz/fuzz_packets.py -max_total_time=600 [CORPUS]

Damage to bytes seldom gets past msgpack and zstd, so most mutations change a field and pack the message again.
"""

import random
import sys
import tempfile
from pathlib import Path

import atheris
import msgpack
import pyarrow as pa

with atheris.instrument_imports(include=["optap"]):
    import optap
    from optap.ingest.consumer import Consumer
    from optap.records import FRAMES
    from optap.store.manifest import create_session
    from optap.transport import packets
    from optap.transport.health import JobHealth, RankHealth
    from optap.transport.status import Clock, Status

EDGES = [0, 1, 2, 7, 8, 9, 255, 2**17, 2**31, 2**32, 2**53 - 1, 2**53, 2**62 - 1, 2**63 - 1, 2**64 - 1, -1, -(2**63)]
ODDITIES = [None, True, 1.5, float("nan"), "", "a", "\0", "../x", "int", "text", "bool", "probe", "status", b"", [], {}]
ODDITIES += [["a", "a"], [{}], msgpack.ExtType(1, b"x"), msgpack.Timestamp(1), *FRAMES]
STORED_ONE_IN = 16  # storing and reading back is a hundred times slower than decoding


def seeds():
    values = {"int": [1, 300, 70_000], "text": ["a", "b", "a"], "bool": [True, False, True]}
    for frame in FRAMES.values():
        columns = {
            each.name: [*values[each.type][:2], None] if each.nullable else values[each.type] for each in frame.columns
        }
        yield packets.encode_packet("s", "p", 1, frame.batch(3, **columns))
    stuck = {
        name: FRAMES[name].table(1, **{c.name: values[c.type][:1] for c in FRAMES[name].columns}).to_pylist()
        for name in ("ops", "runtime_calls", "ranges")
    }
    health = JobHealth(at_ns=1, ranks=[RankHealth(rank_id=0, step=1)])
    yield packets.encode_packet(
        "s", "p", 1, Status(host="h", command=["c"], warnings=["w"], stuck=stuck, health=health)
    )
    yield PROBE
    yield packets.encode_message(packets.Ping(session="s", producer="p", attempt=1, sent=1, skip=packets.Skip(1, 1)))
    yield packets.encode_message(packets.Ack(stored=1, received=1, error="e"))


PROBE = packets.encode_message(packets.Ping(session="s", producer="p", attempt=1, sent=0, clock=Clock(10**9, 1)))


def mutate(payload, max_size, seed):
    choose = random.Random(seed)
    try:
        message = msgpack.unpackb(payload)
    except (ValueError, TypeError):
        return choose.choice(SEEDS)
    if choose.random() < 0.2 or not isinstance(message, dict) or not message:
        return atheris.Mutate(payload, max_size)
    holder, key = choose.choice(list(places(message)))
    if key in ("planes", "present") and choose.random() < 0.8:
        size = choose.choice([0, 1, 2, 3, 4, 6, 9, 16, 24])
        holder[key] = pa.compress(choose.randbytes(size), "zstd", asbytes=True)
    elif choose.random() < 0.15:
        del holder[key]
    else:
        holder[key] = choose.choice(EDGES if isinstance(holder[key], int) and choose.random() < 0.8 else ODDITIES)
    return msgpack.packb(message)[:max_size]


def places(holder):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        yield holder, key
        if isinstance(value, dict | list):
            yield from places(value)


def check(payload):
    try:
        packets.decode_ack(payload)
    except packets.PacketError as error:
        assert "\n" not in str(error)
    try:
        message = packets.decode_from_producer(payload)
    except packets.PacketError as error:
        assert "\n" not in str(error)
        return
    content = getattr(message, "content", None)
    if isinstance(content, tuple):
        content.table.validate(full=True)
    if message.session == "s" and (isinstance(content, Status) or sum(payload) % STORED_ONE_IN == 0):
        store_and_read(payload)


def store_and_read(payload):
    with tempfile.TemporaryDirectory() as name:
        create_session(folder := Path(name), "s")
        consumer = Consumer("s", folder, lambda _warning: None, [])
        for message in (OTHER_PRODUCER, PROBE, payload):
            consumer.accept(message)
        consumer.close()
        assert consumer.error is None, consumer.error
        session = optap.load(folder)
        assert session.integrity.dropped >= 0 and session.op_summary() is not None


SEEDS = list(seeds())
OTHER_PRODUCER = msgpack.packb({**msgpack.unpackb(SEEDS[1]), "producer": "q"})

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as corpus:
        for index, seed in enumerate(SEEDS):
            Path(corpus, str(index)).write_bytes(seed)
        atheris.Setup([*sys.argv, "-max_len=16384", corpus], check, custom_mutator=mutate)
        atheris.Fuzz()
