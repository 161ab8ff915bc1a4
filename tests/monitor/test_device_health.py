import numpy as np
import pytest

from monitor.hosts import MS, SECOND, Host
from optap.query.intervals import Intervals
from optap.records import MEMORY


def device_of(host):
    return host.pass_time(0).status().health.devices[0]


def work(host, seconds, share):
    for _ in range(seconds * 2):
        host.pass_time(0.5).kernel(0, took=int(share * SECOND / 2))


@pytest.fixture
def host():
    host = Host(ranks=[0])
    host.device(0)
    return host


def test_busy_time_is_a_union_even_when_kernels_overlap_and_come_late(host):
    random, starts, ends = np.random.default_rng(0), [], []
    for _ in range(200):
        host.pass_time(0.01)
        took = int(random.integers(1, 40 if random.random() < 0.2 else 5)) * MS
        host.kernel(0, took=took)
        starts.append(host.now - took)
        ends.append(host.now)
    assert device_of(host).busy_ns == Intervals.union(np.array(starts), np.array(ends)).total_ns


def test_the_busy_share_follows_the_last_ten_seconds_and_falls_when_nothing_runs(host):
    work(host, 20, 0.9)
    work(host, 10, 0.3)
    assert device_of(host).busy_share == pytest.approx(0.3, abs=0.01)
    assert device_of(host.pass_time(12)).busy_share == 0
    work(host, 2, 1.0)
    assert device_of(host).busy_share == pytest.approx(0.2, abs=0.01)


def test_a_pause_is_not_idle_time(host):
    work(host, 2, 0.9)
    host.pass_time(0).paused = True
    assert device_of(host.pass_time(60)).busy_share is None
    host.paused = False
    work(host, 2, 1.0)
    assert device_of(host).busy_share == 1


def test_the_time_of_a_launch_call_is_not_device_time(host):
    host.kernel(0, timing="enqueue")
    assert device_of(host).busy_share is None


def test_a_cpu_is_busy_in_its_outermost_ops_and_not_while_gloo_waits():
    host = Host(ranks=[0])
    host.device(0, "host")
    host.op(0, took=2 * MS, parent=host.op(0, took=5 * MS))
    host.kernel(0, "gloo:all_reduce", took=SECOND)
    assert device_of(host).busy_ns == 5 * MS


def test_memory_follows_allocations_until_an_allocator_is_sampled(host):
    for event, size in (("alloc", 700), ("alloc", 300), ("free", 700), ("free", None)):
        host.record(MEMORY, 0, 0, event=event, bytes=size, device=0)
    assert device_of(host).used_bytes == 300
    for event, size in (("sample", 50), ("sample", 120), ("alloc", 4096)):
        host.record(MEMORY, 0, 0, event=event, bytes=size, device=0)
    assert device_of(host).used_bytes == 120


def test_memory_does_not_flip_between_the_heap_and_the_tensors_in_it(host):
    for allocator, size in (("malloc", 9000), ("pytorch", 80), ("malloc", 7000), ("pytorch", 90)):
        host.record(MEMORY, 0, 0, event="sample", allocator=allocator, bytes=size, device=0)
    assert device_of(host).used_bytes == 7000


def test_only_explicit_steps_count_once_there_are_any(host):
    host.step(0, 7 * MS)
    host.step(0, 20 * MS, "explicit")
    assert host.pass_time(0).status().health.steps_ns == [20 * MS]
