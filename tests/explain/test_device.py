"""Causes on a device, in made-up loops and in real traces."""

import json

import pytest

import optap
from advice.loops import run
from explain.threads import MS, US, times
from support import cli, sample

WITH_HOST_RECORDS = [
    *(f"samples/kineto/{name}.json.gz" for name in ("a100_nccl", "b200_eager", "cpu_only", "h100_bert_small")),
    *(f"samples/kineto/{name}.json.gz" for name in ("mi210_gpu_only", "mi300_bert_small", "old_categories")),
    *(f"samples/kineto/{name}.json.gz" for name in ("torch_compile_triton", "v100_training", "vllm_decode_graph")),
    *("samples/nsys/h100_2gpu.sqlite", "samples/ascend/timeline"),
    *(f"formats/kineto/{name}.json.gz" for name in ("a100_launches_only", "event_sync", "event_sync_two_streams")),
    *(f"formats/kineto/{name}.json.gz" for name in ("simple_add", "v100_resnet50_2021")),
]


def load(path):
    folder, _, name = path.partition("/")
    return optap.load(sample(name, folder))


def test_busy_time_is_what_ran_and_idle_time_is_what_held_up_the_host(tmp_path):
    def step(loop):
        loop.python(5 * MS)
        loop.copy("host_to_device", 2 * MS)
        loop.launch(8 * MS)
        loop.launch(3 * MS, kernel="ncclAllReduce", communication=True)
        loop.sync(file="train.py", line=7)
        for _ in range(10):
            loop.launch(2 * US, host_ns=100 * US)

    rows = run(tmp_path, step, 3).build.load().explain()
    expected = {"host": 15, "copy": 6, "compute": 24, "communication": 9, "sync": 3, "launch": 0}
    assert times(rows, "cause") == pytest.approx(expected, abs=0.2)
    assert rows.loc[rows["cause"] == "sync", ["line", "detail"]].to_numpy().tolist() == [[7, "aten::item"]]


def test_launches_are_not_a_syncs_fault_once_a_stall_has_used_up_its_lead(tmp_path):
    def step(loop):
        loop.launch(3 * MS)
        loop.sync()
        loop.python(5 * MS)
        for _ in range(10):
            loop.launch(2 * US, host_ns=100 * US)

    found = times(run(tmp_path, step, 3).build.load().explain(), "cause")
    assert found["launch"] > 2.8 and found.get("sync", 0) < 0.2


def test_a_long_call_of_the_runtimes_compiler_is_compiling(tmp_path):
    def step(loop):
        loop.python(4 * MS)
        loop.build.call("clBuildProgram", loop.host_ns - 4 * MS, loop.host_ns, **loop.process)
        loop.launch(2 * US)

    found = times(run(tmp_path, step, 3).build.load().explain(), "cause", "detail")
    assert found["compile", "clBuildProgram"] == pytest.approx(12, abs=0.1)


def test_a_busy_device_behind_its_host_gets_its_kernels_and_its_utilization(tmp_path):
    product = [[10_000, 10_000]] * 2, ["bfloat16"] * 2
    session = run(tmp_path, lambda loop: loop.launch(4 * MS, kernel="gemm", inputs=product), 6).build.load()
    rows = session.narrow(steps=[2, 3, 4]).explain()
    assert times(rows, "cause", "detail") == pytest.approx({("compute", "gemm"): 12})
    assert "4.00 ms (median of 3, from 4.00 ms to 4.00 ms). Bound by kernels" in rows.attrs["verdict"]
    assert "Model FLOPs utilization 51%: 500.0 of 989 TFLOP/s in bfloat16" in rows.attrs["verdict"]


def test_the_command_says_that_times_are_simulated_and_keeps_names_as_text(tmp_path):
    folder = run(tmp_path, lambda loop: loop.launch(MS, kernel="\x1b[31m[b]"), simulated=True).build.save()
    shown = cli("explain", folder, check=True).stdout
    assert shown.startswith("Step ") and "simulated" in shown.splitlines()[0]
    assert "\x1b" not in shown and "[31m[b]" in shown
    [row] = json.loads(cli("explain", folder, "--format", "json", "--top", 1, check=True).stdout)
    assert (row["cause"], row["time_ns"], row["simulated"]) == ("compute", 5 * MS, True)


@pytest.mark.slow
@pytest.mark.parametrize("path", WITH_HOST_RECORDS)
def test_under_a_twentieth_of_a_real_trace_is_unexplained(path):
    rows = load(path).explain()
    assert times(rows, "cause").get("other", 0) * MS < 0.05 * rows.attrs["examined_ns"]


@pytest.mark.slow
@pytest.mark.lowest
def test_a_trace_that_lacks_half_its_kernels_says_so():
    session = load("samples/kineto/two_ranks")
    rows = session.explain()
    assert rows.attrs["examined_ns"] == session.steps.query("rank_id == 0")["duration_ns"].sum()
    assert rows.loc[rows["cause"] == "other", "share"].sum() < 0.2
    assert "some of the device's work is missing" in rows.attrs["scope"]


def test_a_trace_with_no_host_says_what_it_cannot_know():
    rows = load("samples/ascend/level1/kernel_details.csv").explain()
    assert "host" not in times(rows, "cause") and "no record of the host" in rows.attrs["scope"]
