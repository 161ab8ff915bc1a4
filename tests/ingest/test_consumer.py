import msgpack
import pytest

import optap
from optap.ingest.consumer import Consumer
from optap.plugins import discovery
from optap.records import KERNELS
from optap.store.manifest import create_session
from optap.transport.packets import encode_packet
from optap.transport.status import Status
from store.sessions import ops


@pytest.fixture
def warnings():
    return []


def open_consumer(folder, warnings):
    create_session(folder, "s")
    return Consumer("s", folder, warnings.append)


def test_repeats_and_packets_after_a_gap_are_not_taken(tmp_path, warnings):
    consumer = open_consumer(tmp_path, warnings)
    for sequence in (1, 1, 3, 2, 1, 3, 5):
        consumer.accept(encode_packet("s", "p", sequence, ops(sequence, 1)))
    consumer.close()
    assert list(optap.load(tmp_path).ops["id"]) == [1, 2, 3]


def test_a_bad_packet_is_counted_and_the_rest_are_stored(tmp_path, warnings):
    consumer = open_consumer(tmp_path, warnings)
    good = encode_packet("s", "p", 1, ops(1, 2))
    for payload in (good[:-5], good[:-5], encode_packet("other", "p", 1, ops(9, 1)), good):
        consumer.accept(payload)
    consumer.close()
    assert list(optap.load(tmp_path).ops["id"]) == [1, 2]
    assert consumer.info.rejected_packets == 3
    assert len(warnings) == 2 and "truncated" in warnings[0] and "another session" in warnings[1]


def test_ids_and_devices_of_two_producers_stay_apart_and_still_resolve(tmp_path, warnings):
    consumer = open_consumer(tmp_path, warnings)
    for rank, producer in enumerate("pq"):
        host = ops(0, 2, id=[1, 2**40], parent=[None, 1], rank_id=rank)
        fields = {"start_ns": 0, "duration_ns": 1, "stream": 0, "engine": "gpu", "timing": "device", "pid": 1}
        device = KERNELS.batch(2, name="k", device=0, op=[2**40, None], communication=False, rank_id=rank, **fields)
        for sequence, content in enumerate((device, host, Status(state="finished")), 1):
            consumer.accept(encode_packet("s", producer, sequence, content))
    consumer.close()
    session = optap.load(tmp_path)
    ranks = session.ops.set_index("id")["rank_id"]
    assert ranks.index.is_unique and ranks.index.max() < 2**53
    for frame, column in ((session.ops, "parent"), (session.kernels, "op")):
        linked = frame.dropna(subset=column)
        assert list(ranks[linked[column]]) == list(linked["rank_id"]) == [0, 1]
    assert list(session.kernels["device"]) == [0, 0, 1, 1]
    assert session.integrity.finished


def test_rows_of_an_unknown_frame_are_counted_and_the_frame_is_named(tmp_path, warnings):
    consumer = open_consumer(tmp_path, warnings)
    consumer.accept(msgpack.packb(msgpack.unpackb(encode_packet("s", "p", 1, ops(1, 7))) | {"kind": "weather"}))
    consumer.accept(encode_packet("s", "p", 2, ops(8, 1)))
    consumer.close()
    session = optap.load(tmp_path)
    assert (len(session.ops), session.integrity.dropped, consumer.info.producers["p"].rows) == (1, 7, 8)
    assert "frame weather" in session.integrity.warnings[0]


def test_a_status_without_a_command_keeps_the_earlier_one_even_after_a_restart(tmp_path, warnings):
    consumer = open_consumer(tmp_path, warnings)
    consumer.accept(encode_packet("s", "p", 1, Status(command=["train", "x"], full_command=True)))
    consumer.close()
    consumer = Consumer("s", tmp_path, warnings.append)
    consumer.accept(encode_packet("s", "p", 2, Status(state="finished", unrecorded=2)))
    consumer.close()
    status, integrity = consumer.info.producers["p"].status, optap.load(tmp_path).integrity
    assert (status.command, status.full_command, status.state) == (["train", "x"], True, "finished")
    assert (integrity.unrecorded, integrity.finished) == (2, False)


def test_a_failing_sink_is_switched_off_and_the_store_goes_on(tmp_path, warnings, monkeypatch):
    class Broken:
        def __init__(self, directory):
            pass

        def commit(self, batches, info):
            raise RuntimeError("no route")

    real = discovery.sinks()
    monkeypatch.setattr(discovery, "sinks", lambda: {**real, "broken": Broken})
    consumer = open_consumer(tmp_path, warnings)
    for sequence in (1, 2):
        consumer.accept(encode_packet("s", "p", sequence, ops(sequence, 1)))
        consumer.commit_or_discard()
    consumer.close()
    assert len(optap.load(tmp_path).ops) == 2
    (warning,) = warnings
    assert warning.startswith(f"the broken sink failed and is switched off: no route (RuntimeError at {__file__}:")


def test_unusable_rows_are_counted_and_do_not_block_later_packets(tmp_path, warnings):
    consumer = open_consumer(tmp_path, warnings)
    for sequence, batch in enumerate((ops(1, 3, duration_ns=-1), ops(4, 1)), 1):
        consumer.accept(encode_packet("s", "p", sequence, batch))
    consumer.warn("about \udcff")
    consumer.close()
    session = optap.load(tmp_path)
    assert (list(session.ops["id"]), session.integrity.dropped) == ([4], 3)
    assert session.integrity.warnings[-1] == "about \\xff"
