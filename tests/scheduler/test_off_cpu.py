import errno
import json
import os
import resource
import sys
import threading
import time
from collections import namedtuple
from itertools import pairwise
from types import SimpleNamespace

import pytest

from optap.collectors.hijack.python.own_load import Usage, own_percent
from optap.collectors.hijack.python.scheduler import Scheduler, _needs_records, _share_out_records
from optap.collectors.hijack.python.switches import Switch, SwitchRecords
from optap.collectors.hijack.python.waits import Span, Totals, WaitsFromSwitches, WaitsFromTotals
from scheduler.crowding import measure
from support import ROOT, execute

MS = 10**6


@pytest.fixture
def own_switches():
    try:
        records = SwitchRecords(threading.get_native_id())
    except OSError as error:
        pytest.skip(f"this system forbids context-switch records: {error}")
    yield records
    records.close()


def away(start_ms, end_ms, *, preempted=False):
    return [Switch(int(start_ms * MS), True, preempted), Switch(int(end_ms * MS), False, False)]


def in_ms(spans):
    return [tuple(value / MS for value in (s.start_ns, s.end_ns, s.preempted_ns, s.blocked_ns)) for s in spans]


def from_totals(*readings):
    totals, waits = [Totals(at * MS, ran * MS, ready * MS, 0) for at, ran, ready in readings], WaitsFromTotals()
    spans = [span for before, now in pairwise(totals) for span in waits.add(before, now)]
    return in_ms(spans + waits.finish(totals[-1].time_ns))


def test_the_wait_after_waking_is_preempted():
    spans = WaitsFromSwitches(0).add([*away(1, 11), *away(12, 16, preempted=True), *away(20, 21)], ready_ns=9 * MS)
    assert in_ms(spans) == [(1, 7, 0, 6), (7, 11, 4, 0), (12, 16, 4, 0), (20, 21, 1, 0)]


def test_a_wait_across_two_readings_is_one_row_and_one_that_never_ends_has_a_row_too():
    waits, (out, back) = WaitsFromSwitches(0), away(1, 80, preempted=True)
    assert waits.add([out], ready_ns=20 * MS) == []  # as when it moves to another core's queue
    assert in_ms(waits.add([back, *away(81, 90), away(95, 0)[0]], 59 * MS)) == [(1, 80, 79, 0), (81, 90, 0, 9)]
    assert in_ms(waits.finish(100 * MS)) == [(95, 100, 0, 5)]


def test_a_thread_that_never_switched_was_blocked_only_if_it_did_not_run():
    for has_run, expected in ((True, []), (False, [(0, 9, 0, 9)])):
        waits = WaitsFromSwitches(0)
        assert in_ms(waits.add([], 0, has_run=has_run) + waits.finish(9 * MS)) == expected


def test_short_waits_are_summed():
    switches = [Switch(start + out * 50_000, not out, True) for start in range(MS, 31 * MS, 100_000) for out in (0, 1)]
    spans = WaitsFromSwitches(0).add(switches, ready_ns=15 * MS)
    assert spans == [Span(start * MS, (start + 10) * MS - 50_000, 5 * MS) for start in (1, 11, 21)]


def test_totals_put_a_wait_that_was_counted_late_where_it_was():
    assert from_totals((0, 0, 0), (50, 20, 0), (100, 20, 0), (150, 60, 90)) == [
        (0, 50, 30, 0),
        (50, 100, 50, 0),
        (100, 150, 10, 0),
    ]
    long_sleep = [(at, 0, 0) for at in range(0, 1001, 50)]
    assert from_totals(*long_sleep, (1050, 45, 25)) == [(0, 980, 0, 980), (980, 1000, 20, 0), (1000, 1050, 5, 0)]


def test_running_time_that_was_counted_late_is_not_blocked():
    assert from_totals((0, 0, 0), (50, 46, 0), (100, 100, 0)) == [(0, 50, 0, 0), (50, 100, 0, 0)]


@pytest.mark.parametrize(
    ("ran_ms", "turns", "expected"), [(500, 50, True), (500, 50_000, False), (990, 50, False), (0, 1, False)]
)
def test_only_a_thread_with_some_waits_gets_records(ran_ms, turns, expected):
    assert _needs_records(Totals(0, 0, 0, 0), Totals(1000 * MS, ran_ms * MS, 0, turns)) == expected


def chosen(processes, switches_per_s):
    """Whether each thread that gets records is a main one, where every process has a worker and a main thread."""

    def thread(is_main):
        it = SimpleNamespace(is_main=is_main, records=None, needs_records=True, switches_per_s=switches_per_s)
        it.start_records = lambda _found: setattr(it, "records", True)
        return it

    by_process = [[thread(False), thread(True)] for _ in range(processes)]
    _share_out_records(by_process, [])
    return [it.is_main for own in by_process for it in own if it.records]


@pytest.mark.parametrize(
    ("locked_kib", "switches_per_s", "most"),
    [(1 << 20, 500, 6), (400, 1, 5), (64, 1, 0)],
    ids=["rate", "memory", "none"],
)
def test_records_keep_to_the_hosts_totals(monkeypatch, locked_kib, switches_per_s, most):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    monkeypatch.setattr(resource, "getrlimit", lambda _kind: (locked_kib << 10,) * 2)
    monkeypatch.setattr("optap.collectors.hijack.python.scheduler.MAPPED_BYTES", 20 << 10)
    assert chosen(64, switches_per_s) == [True] * most


@pytest.mark.parametrize(
    ("neighbours", "idle", "waited", "expected"), [(0, 0, 40, 100), (150, 0, 40, 25), (0, 0, 5000, 1), (0, 950, 40, 0)]
)
def test_optaps_part_is_what_it_ran_with_no_core_spare_beside_its_neighbours(neighbours, idle, waited, expected):
    now = Usage(1000, 50, 2000 - idle, idle, 1950 - neighbours - idle, waited)
    assert own_percent(Usage(0, 0, 0, 0, 0, 0), now) == expected


def test_a_new_process_is_followed_from_the_first_look_at_main_threads():
    process, scheduler = namedtuple("Process", "pid outer_pid")(os.getpid(), os.getpid()), Scheduler()
    scheduler.look_at_main_threads([process])
    time.sleep(0.02)
    assert sum(wait.span.blocked_ns for wait in scheduler.look_at_main_threads([])) >= 10 * MS


def test_records_are_whole_or_known_to_be_lost(own_switches):
    time.sleep(0.01)
    out, back = own_switches.take(time.monotonic_ns())[-2:]
    assert (out.is_out, back.is_out) == (True, False) and out.time_ns < back.time_ns
    for _ in range(os.sysconf("SC_PAGESIZE")):
        time.sleep(1e-6)
    assert own_switches.take(time.monotonic_ns()) is None


def assert_right(shares):
    assert len(shares) == 6 and shares[2][0] > 0.3  # a rival was kept waiting
    for truth, recorded in shares:
        assert recorded == pytest.approx(truth, abs=0.1)


def test_switches_agree_with_the_kernels_totals(own_switches):
    assert_right(list(measure("switch")))


@pytest.mark.slow
@pytest.mark.parametrize("action", [0x50000 | errno.EPERM, 0x80000000], ids=["refused", "killed"])
def test_totals_stand_in_where_seccomp_forbids_records(action):
    done = execute([sys.executable, "-m", "scheduler.crowding", "schedstat", action], cwd=ROOT / "tests")
    assert (done.returncode, done.stderr) == (0, "")
    assert_right(json.loads(done.stdout))
