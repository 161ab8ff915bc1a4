import ctypes
import os
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from optap.collectors.ring.shared import OPEN_SCOPES, SLOT_BYTES, TEXT_LIFETIME, RingHeader
from probe.probe_library import attached_probe
from support import wait_until

# An op with a name of this length, which takes one to eight slots to define, or None to collect.
actions = st.lists(st.none() | st.tuples(st.integers(0, 400), st.integers(1, 40)), max_size=40)


def allocated(ring):
    return os.fstat(ring._file.fileno()).st_blocks * 512


@pytest.mark.slow
@settings(max_examples=60)
@given(slots=st.sampled_from([64, 128, 256]), actions=actions)
def test_wrapping_keeps_order_and_counts_every_drop(slots, actions):
    made = []
    with attached_probe(slots) as probe:
        for action in actions:
            if action is None:
                probe.collect()
                continue
            for repeat in range(action[1]):
                made.append(f"{len(made) if repeat % 3 else 0}:" + "x" * action[0])
                probe.op(made[-1])
    stored = [row["name"] for row in probe.rows()]
    assert len(stored) + probe.dropped == len(made)
    remaining = iter(made)
    assert all(name in remaining for name in stored)
    assert len({row["id"] for row in probe.rows()}) == len(stored)


def test_a_ring_that_is_drained_in_time_loses_nothing_over_many_laps():
    with attached_probe(64) as probe:
        for number in range(2000):
            probe.op(f"op {number % 7}" * (1 + number % 7 * 5))
            if number % 20 == 0:
                probe.collect()
    assert [row["name"] for row in probe.rows()] == [f"op {n % 7}" * (1 + n % 7 * 5) for n in range(2000)]


@pytest.mark.slow
@settings(max_examples=25)
@given(pool=st.sampled_from([0, 4096, 1 << 15]), actions=actions)
def test_a_ring_that_cannot_grow_wraps_early_and_keeps_order(pool, actions):
    made = []
    with attached_probe() as probe:
        control = probe.folder.control
        control.pool_slots = control.spare_slots = pool
        for length, count in filter(None, actions):
            for _ in range(count * 20):
                made.append(f"{len(made)}:" + "x" * length)
                probe.op(made[-1])
                if len(made) % 50 == 0:
                    probe.collect()
            assert all(allocated(ring) <= (2048 + pool) * SLOT_BYTES + (16 << 10) for ring in probe.drain._rings)
    stored = [row["name"] for row in probe.rows()]
    assert len(stored) + probe.dropped == len(made)
    remaining = iter(made)
    assert all(name in remaining for name in stored)
    assert len(stored) >= 0.9 * len(made)
    assert control.spare_slots == pool


def test_a_record_whose_writer_died_halfway_is_counted_and_later_ones_are_kept():
    with attached_probe(64) as probe:
        for _ in range(3):
            probe.op("op")
        [ring] = wait_until(lambda: probe.folder.inbox._rings, "the ring")
        second_op = ctypes.sizeof(RingHeader) + (OPEN_SCOPES + 2) * SLOT_BYTES
        ring.mapping[second_op : second_op + 2] = b"\0\0"
        probe.collect()
        assert len(probe.rows()) == 1
    assert (len(probe.rows()), probe.dropped) == (2, 1)


def test_ops_may_end_out_of_order_or_on_another_thread():
    with attached_probe() as probe:
        outer, inner = probe.begin("outer"), probe.begin("inner")
        probe.end(outer)
        probe.op("under inner")
        other = threading.Thread(target=probe.end, args=[inner])
        other.start()
        other.join()
        probe.op("on its own")
    rows = {row["name"]: row for row in probe.rows()}
    assert rows["under inner"]["parent"] == rows["inner"]["id"]
    assert rows["on its own"]["parent"] is None
    assert rows["inner"]["tid"] == threading.get_native_id()


def test_nesting_has_no_depth_limit():
    with attached_probe() as probe:
        for scope in reversed([probe.begin("deep") for _ in range(1000)]):
            probe.end(scope)
    rows = probe.rows()
    assert [row["parent"] for row in rows] == [*(row["id"] for row in rows[1:]), None]
    assert sum(row["self_ns"] for row in rows) == rows[-1]["duration_ns"]


@pytest.mark.slow
def test_endless_new_names_are_forgotten_but_an_open_op_keeps_its_own():
    names = 8 * TEXT_LIFETIME // 20
    with attached_probe() as probe:
        outer = probe.begin("open throughout")
        for number in range(names):
            probe.op(f"{number:1100}")
            if number % 1000 == 0:
                probe.op("recurring")
                probe.collect()
                probe.tables["ops"] = probe.tables["ops"][-1:]
        [decoder] = probe.drain._rings.values()
        assert len(decoder.texts._raw) < 0.6 * names
        probe.op("recurring")
        probe.end(outer)
    assert [row["name"] for row in probe.rows()[-3:]] == [f"{names - 1:1100}", "recurring", "open throughout"]
    assert probe.dropped == 0


@pytest.mark.parametrize(("at_work", "bursts"), [(True, 1), (False, 1), (True, 4)])
def test_a_ring_that_the_pool_keeps_small_waits_for_what_a_full_one_would_hold(at_work, bursts):
    with attached_probe(8192) as probe:
        control, made = probe.folder.control, 6000 * bursts
        control.pool_slots = control.spare_slots = 0
        control.patience_ns = 1 if bursts == 1 else 500_000_000
        control.at_work_until_ns = at_work << 62
        probe.folder.show_progress = lambda: None
        writer = threading.Thread(target=lambda: [probe.op("op") for _ in range(made)])
        writer.start()
        while at_work and writer.is_alive() and len(probe.rows()) < 12_000:
            writer.join(0.02)
            probe.collect()
        writer.join()
    assert len(probe.rows()) + probe.dropped == made
    assert (probe.dropped == 0) == (at_work and bursts == 1)
