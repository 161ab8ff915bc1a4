"""Each test runs a loop with a fault and without it. The advice must name the fault, and then fall silent."""

import pytest

from advice.loops import MS, US, Loop, only, rules, run
from analysis.building import EPOCH

LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
CPU = {"device": "cpu", "runtime": "host"}


def assert_predicts(slow, fixed, rule, within=0.25):
    finding = only(slow.advice, rule)
    assert rules(fixed.advice) == []
    assert finding["saving_ns"] == pytest.approx(slow.length_ns - fixed.length_ns, rel=within)
    return finding


@pytest.mark.slow
@pytest.mark.lowest
def test_item_that_drains_the_queue(tmp_path):
    def step(loop, reads):
        for _ in range(10):
            loop.launch(1 * MS)
        if reads:
            loop.sync("aten::item", file="train.py", line=41, module="head")
        loop.python(3 * MS)

    slow, fixed = (run(tmp_path, lambda loop, reads=reads: step(loop, reads), 10) for reads in (True, False))
    finding = assert_predicts(slow, fixed, "host_sync")
    assert finding["message"] == ".item() makes the host wait for the device"
    assert finding[["file", "line", "module"]].tolist() == ["train.py", 41, "head"]


def test_a_sync_is_not_blamed_for_more_than_it_waited(tmp_path):
    def step(loop):
        loop.launch(5 * US)
        loop.sync()
        loop.python(5 * MS)

    assert rules(run(tmp_path, step).advice) == ["host_stall"]


def test_a_sync_that_the_host_makes_up_for_at_once_is_harmless(tmp_path):
    assert rules(run(tmp_path, lambda loop: (loop.launch(10 * MS), loop.sync())).advice) == []


def test_tiny_kernels(tmp_path):
    def step(loop, kernels):
        for _ in range(kernels):
            loop.launch(500 * US // kernels, "aten::add", host_ns=30 * US)

    slow, fixed = (run(tmp_path, lambda loop, n=n: step(loop, n), 3) for n in (100, 1))
    finding = assert_predicts(slow, fixed, "launch_bound", within=0.15)
    assert "aten::add (300)" in finding["evidence"] and "torch.compile" in finding["remedy"]


def test_tiny_kernels_behind_a_long_one_cost_nothing(tmp_path):
    def step(loop):
        loop.launch(10 * MS)
        for _ in range(100):
            loop.launch(5 * US, host_ns=30 * US)

    assert rules(run(tmp_path, step, 3).advice) == []


def test_an_optimizer_gets_its_own_remedy(tmp_path):
    def step(loop):
        began = loop.host_ns
        for _ in range(50):
            loop.launch(3 * US, "aten::addcmul_", host_ns=30 * US)
        loop.build.range("Optimizer.step#Adam.step", began, loop.host_ns + 1)

    assert "fused=True" in only(run(tmp_path, step).advice, "launch_bound")["remedy"]


@pytest.mark.slow
@pytest.mark.lowest
def test_loading_counts_only_while_the_device_is_idle(tmp_path):
    def step(loop, loading_ns):
        loop.range(LOADER, loading_ns)
        loop.launch(10 * MS)

    slow, hidden = (run(tmp_path, lambda loop, ns=ns: step(loop, ns), 20) for ns in (25 * MS, 2 * MS))
    assert "num_workers" in assert_predicts(slow, hidden, "data_wait", within=0.05)["remedy"]


def test_workers_that_start_anew_each_epoch(tmp_path):
    waits = iter(([200 * MS] + [10 * US] * 9) * 2)

    def step(loop):
        loop.range(LOADER.replace("SingleProcess", "MultiProcessing"), next(waits))
        loop.op("aten::mm", 10 * MS)

    assert "persistent_workers" in only(run(tmp_path, step, 20, **CPU).advice, "data_wait")["remedy"]


def test_slow_workers_are_told_how_many_it_takes(tmp_path):
    def step(loop):
        loop.build.range("DataLoader worker: batch", loop.host_ns, loop.host_ns + 55 * MS, pid=9)
        loop.range(LOADER.replace("SingleProcess", "MultiProcessing"), 45 * MS)
        loop.op("aten::mm", 10 * MS)

    finding = only(run(tmp_path, step, **CPU).advice, "data_wait")
    assert "A worker takes 55.0 ms" in finding["evidence"] and "num_workers to 6 or more" in finding["remedy"]


def test_workers_are_not_told_to_become_as_few_as_they_are(tmp_path):
    def step(loop):
        for pid in (8, 9):  # quick to make, and slow to hand over
            loop.build.range("DataLoader worker: batch", loop.host_ns, loop.host_ns + 15 * MS, pid=pid)
        loop.range(LOADER.replace("SingleProcess", "MultiProcessing"), 45 * MS)
        loop.op("aten::mm", 10 * MS)

    assert "raise num_workers, or" in only(run(tmp_path, step, **CPU).advice, "data_wait")["remedy"]


def test_a_loader_on_its_own_thread_holds_nothing_up(tmp_path):
    def step(loop):
        loop.build.range(LOADER, loop.host_ns, loop.host_ns + 9 * MS, tid=2)
        loop.op("aten::mm", 10 * MS)

    assert rules(run(tmp_path, step, **CPU).advice) == []


def test_a_worker_process_is_not_advised_on(build):
    loop = Loop(build, **CPU)
    for _ in range(3):
        for tiny in range(300):
            build.op("aten::add", loop.host_ns + tiny * 10 * US, loop.host_ns + tiny * 10 * US + 5 * US, pid=9)
        loop.op("aten::mm", 3 * MS)
        loop.step()
    assert rules(build.load().advice()) == []


@pytest.mark.parametrize(("versions", "found"), [(2, []), (5, ["recompilation"])])
def test_recompiling_more_than_once(tmp_path, versions, found):
    calls = iter(range(8))

    def step(loop):
        call = next(calls)
        loop.op("TorchDynamo Cache Lookup", 10 * US)
        loop.python(100 * MS * (0 < call < versions))
        loop.op(f"Torch-Compiled Region: 3/{min(call, versions - 1)}", 5 * MS)

    advice = run(tmp_path, step, 8, **CPU).advice
    assert rules(advice) == found
    assert advice["saving_ns"].sum() == 400 * MS * len(found)


@pytest.mark.parametrize("in_loop", [True, False])
def test_building_opencl_programs(build, in_loop):
    loop = Loop(build, "pocl", runtime="opencl")
    for turn in range(20):
        if turn % 2 == 0 if in_loop else turn < 10:
            build.call("clBuildProgram", loop.host_ns, loop.host_ns + 50 * MS)
            loop.python(50 * MS)
        else:
            loop.launch(1 * MS)
    assert rules(build.load().advice()) == ["recompilation"] * in_loop


def test_a_pause_is_placed_by_its_range_and_the_next_op(tmp_path):
    def step(loop):
        loop.op("aten::mm", 10 * MS)
        loop.range("logging", 5 * MS)
        loop.op("aten::add", 1 * MS)

    finding = only(run(tmp_path, step, **CPU).advice, "host_stall")
    assert finding["saving_ns"] == 25 * MS and '25.0 ms before aten::add, within "logging"' in finding["evidence"]


@pytest.mark.parametrize(("pause_ns", "found"), [(50 * MS, []), (2000 * MS, ["host_stall"])])
def test_a_rare_pause_on_the_cpu_counts_only_if_a_scheduler_could_not_have_caused_it(tmp_path, pause_ns, found):
    pauses = iter([0] * 5 + [pause_ns] + [0] * 4)
    loop = run(tmp_path, lambda loop: (loop.python(next(pauses)), loop.op("aten::mm", 10 * MS)), 10, **CPU)
    assert rules(loop.advice) == found


@pytest.mark.slow
@pytest.mark.lowest
def test_a_simulated_device_is_not_said_to_wait_for_the_cpus_arithmetic(tmp_path):
    def step(loop):
        op = loop.op("aten::mm", 500 * MS, shapes=[[4096, 4096]] * 2, dtypes=["float32"] * 2)
        loop.build.kernel("gemm", loop.host_ns - 3 * MS, loop.host_ns, op, timing="simulated")

    advice = run(tmp_path, step, device="H100", runtime="simulator", simulated=True).advice
    assert only(advice, "float32_matmul")["saving_share"] == pytest.approx(0.5, abs=0.01)
    assert advice["simulated"].all() and "replaced by that of the simulated kernels" in advice.attrs["scope"]


def test_start_up_is_not_a_pause(build):
    loop = Loop(build, **CPU)
    for name in ("aten::empty", "aten::uniform_", "aten::mm"):
        loop.python(500 * MS)
        loop.op(name, 1 * MS)
    assert rules(build.load().advice()) == []


def test_loading_a_model_is_not_made_a_habit_by_a_few_short_pauses(build):
    loop = Loop(build, **CPU)
    for pause_ns in (0, 3000 * MS, 20 * MS, 2 * MS, 2 * MS):
        loop.python(pause_ns)
        loop.op("aten::empty", 500 * MS)
    assert rules(build.load().advice()) == []


def test_time_that_was_not_recorded_is_not_a_pause(build):
    loop = Loop(build)
    for _ in range(5):
        build.rows["windows"].append({"start_ns": EPOCH + loop.host_ns, "duration_ns": 10 * MS + 20 * US})
        loop.launch(10 * MS)
        loop.python(1000 * MS)
    advice = build.load().advice()
    assert rules(advice) == [] and advice.attrs["examined_ns"] < 51 * MS


@pytest.mark.parametrize(("op_ns", "found"), [(4 * US, ["tiny_ops"]), (200 * US, [])])
def test_tiny_ops_on_the_cpu(tmp_path, op_ns, found):
    def step(loop):
        for _ in range(100):
            loop.python(2 * US)
            loop.op("aten::add", op_ns)

    assert rules(run(tmp_path, step, **CPU).advice) == found


@pytest.mark.slow
@pytest.mark.lowest
def test_launches_whose_kernels_were_not_timed_are_not_taken_for_cpu_work(tmp_path):
    def step(loop):
        for _ in range(100):
            loop.launch(1 * US, timing="enqueue")

    assert rules(run(tmp_path, step).advice) == []
