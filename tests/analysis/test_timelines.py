"""Steps, ranges, idle time, launches and transfers."""

import pytest

import optap
from analysis.building import EPOCH, rows


def launch(build, at, start, end, tid=1, op=None, **columns):
    build.kernel("k", start, end, op, call=build.call("cudaLaunchKernel", at, at + 5, tid=tid), **columns)


def test_a_step_owns_what_it_launched(build):
    build.step(0, 0, 100)
    build.step(1, 100, 300)
    build.op("mm", 10, 40, build.op("linear", 5, 45))
    build.op("decode", 150, 160, pid=2)  # a loader worker, which has no steps
    launch(build, 20, 90, 150)
    launch(build, 30, 140, 170, communication=True)
    launch(build, 100, 170, 181)
    build.transfer("fill", 200, 203)
    launch(build, 300, 310, 320)
    summary, not_serving = build.load().step_summary(), [None] * 4
    assert rows(summary) == [
        (0, 0, 1, EPOCH, 100, 2, 40, 2, 80, 60, 30, 10, *not_serving),
        (1, 0, 1, EPOCH + 100, 200, 1, 10, 1, 14, 11, 0, 0, *not_serving),
    ]
    assert rows(build.load(steps=1).step_summary()) == rows(summary)[1:]
    assert rows(build.load(steps=0).breakdown(), "compute_ns", "communication_ns", "overlap_ns") == [(60, 30, 10)]


def test_a_loader_worker_counts_once_towards_whichever_process_of_its_rank_is_in_a_step(build):
    build.step(0, 0, 100)
    build.step(1, 50, 200, pid=2)
    for at in (10, 60, 150):
        build.op("decode", at, at + 1, pid=3)
    assert rows(build.load().step_summary(), "pid", "ops") == [(1, 2), (2, 1)]
    assert rows(build.load(steps=1).step_summary(), "pid", "ops") == [(2, 1)]


def test_a_range_owns_its_threads_launches_and_the_backward_passes(build):
    build.range("forward", 0, 100)
    build.range("forward, seq = 3, op_id = 17", 10, 50)
    build.range("backward", 100, 200)
    build.range("reduce", 140, 160, tid=2)
    build.range("load", 0, 200, tid=3)
    build.range("never ended", 0, 200, finished=False)
    launch(build, 20, 300, 301)
    launch(build, 60, 310, 312)
    engine = build.op("autograd::engine::evaluate_function: MmBackward0", 110, 190, tid=2)
    launch(build, 120, 320, 324, tid=2, op=engine)
    launch(build, 150, 330, 338, tid=2, op=engine)
    launch(build, 20, 340, 356, pid=9)
    assert rows(build.load().range_summary(), "name", "calls", "total_ns", "kernels", "device_ns") == [
        ("load", 1, 200, 0, 0),
        ("forward", 2, 140, 2, 3),
        ("backward", 1, 100, 2, 12),
        ("reduce", 1, 20, 1, 8),
    ]


def test_idle_time_is_split_by_cause(build):
    launch(build, 0, 10, 100)
    launch(build, 130, 138, 200)  # 35 until the launch returned, then 3
    launch(build, 140, 207, 300)  # queued long before: 7
    build.call("cudaStreamSynchronize", 150, 311)
    build.call("cudaEventSynchronize", 0, 1000, tid=2)  # another thread's holds nothing up
    launch(build, 345, 350, 400)  # 11 in the sync, then 39
    build.kernel("no launch", 413, 420)
    session = build.load()
    assert rows(session.idle_summary().loc[:, :"longest_gap_ns"]) == [(0, 108, 74, 11, 23, 39, 4, 50)]
    assert list(session.breakdown()["idle_ns"]) == [108]


def test_without_runtime_calls_the_op_is_the_launch(build):
    build.kernel("a", 0, 10)
    build.kernel("b", 50, 60, build.op("mm", 30, 45))
    assert rows(build.load().idle_summary(), "host_ns", "sync_ns", "other_ns") == [(35, 0, 5)]


def test_launch_delay_runs_from_the_call_to_the_kernel(build):
    launch(build, 0, 1001, 1002)
    launch(build, 10, 5011, 5013)
    graph = build.call("cudaGraphLaunch", 6000, 6100)
    build.kernel("node", 5990, 5991, call=graph)
    build.kernel("node", 6200, 6201, call=graph)
    build.kernel("no launch", 7000, 7001)
    with pytest.warns(optap.OptapWarning, match="1 kernel began before"):
        summary = build.load().launch_summary()
    assert rows(summary, "name", "calls", "launch_ns", "device_ns", "delay_min_ns", "delay_max_ns") == [
        ("node", 2, 100, 2, 0, 200),
        ("k", 2, 10, 3, 1001, 5001),
    ]


def test_bandwidth_counts_only_copies_with_a_size_and_a_real_time(build):
    build.transfer("host_to_device", 0, 100, bytes=1000)
    build.transfer("host_to_device", 100, 200, bytes=3000)
    build.transfer("host_to_device", 200, 900)
    build.transfer("host_to_device", 900, 901, bytes=2000, timing="enqueue")
    build.transfer("fill", 0, 5)
    assert rows(build.load().transfer_summary()) == [
        ("host_to_device", 0, 4, 901, 6000, 2000, 20.0, 30.0),
        ("fill", 0, 1, 5, None, None, None, None),
    ]
