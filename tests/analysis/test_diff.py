import json

import numpy as np
import pytest
from click.testing import CliRunner

import optap
from analysis.building import Build, measured_diff
from optap.analysis.gate import regressions
from optap.cli.commands.diff import diff
from support import cli

US = 1000


def on_device(directory, kernels, steps=10, vendor="nvidia", seed=0):
    """`kernels` maps a chain of ops, then a kernel's name, to its microseconds. Durations vary by 3%."""
    build, random, now = Build(directory), np.random.default_rng(seed), 0
    build.device(f"{vendor} card", vendor=vendor)
    for step in range(steps):
        began = now
        for (*ops, kernel), micros in kernels.items():
            op = None
            for name in ops:
                op = build.op(name, now, now + 10, op)
            build.kernel(kernel, now, now := now + int(micros * US * random.normal(1, 0.03)), op)
        build.step(step, began, now)
    return build


def on_host(directory, micros, stalled=0.0, seed=0):
    """A share of the calls is preempted for 20 ms."""
    build, random = Build(directory), np.random.default_rng(seed)
    for name, typical in micros.items():
        for _ in range(50):
            build.op(name, 0, int(typical * US * random.normal(1, 0.05)) + 20_000 * US * (random.random() < stalled))
    build.range("run", 0, 1_000_000 * US)  # so that ops alone are judged
    return build


def changed(changes, kind, clock="device"):
    chosen = changes[(changes["kind"] == kind) & (changes["clock"] == clock) & (changes["change"] != "same")]
    return dict(zip(chosen["name"], chosen["change"], strict=True))


BASE = {("mm", "gemm"): 1000, ("add", "plus"): 200, ("relu", "clamp"): 100, ("cast", "convert"): 50}
CHANGED = {("mm", "gemm"): 1200, ("add", "plus"): 100, ("relu", "clamp"): 100, ("sort", "radix"): 300}


def test_new_gone_slower_and_faster(tmp_path):
    changes = on_device(tmp_path / "a", BASE).load().diff(on_device(tmp_path / "b", CHANGED, seed=1).load())
    assert changed(changes, "op") == {"mm": "slower", "add": "faster", "cast": "gone", "sort": "new"}
    assert changed(changes, "kernel") == {"gemm": "slower", "plus": "faster", "convert": "gone", "radix": "new"}
    assert set(regressions(changes, 10)["name"]) == {"(step)", "(total)", "mm", "gemm"}
    assert regressions(changes, 40).empty


@pytest.mark.slow
@pytest.mark.lowest
def test_a_longer_run_of_the_same_code_is_the_same_per_step(tmp_path):
    changes = on_device(tmp_path / "a", BASE).load().diff(on_device(tmp_path / "b", BASE, steps=25, seed=1).load())
    assert set(changes["change"]) == {"same"} and set(changes.query("kind == 'kernel'")["b_calls"]) == {1}


@pytest.mark.slow
@pytest.mark.lowest
def test_a_renamed_kernel_is_no_regression(tmp_path):
    a, b = (on_device(tmp_path / name, {("mm", name): 100}).load() for name in ("old", "new"))
    assert changed(measured_diff(a, b), "kernel") == {"old": "gone", "new": "new"}
    assert regressions(measured_diff(a, b), 0).empty


def test_vendors_are_compared_by_the_ops_that_both_have(tmp_path):
    a = on_device(tmp_path / "a", {("conv", "cudnn_conv", "sm90"): 100})
    b = on_device(tmp_path / "b", {("conv", "miopen_conv", "igemm"): 150}, vendor="amd")
    with pytest.warns(optap.OptapWarning, match="devices differ: nvidia card against amd card"):
        changes = measured_diff(a.load(), b.load())
    assert changed(changes, "op") == {"conv": "slower"} and "kernel" not in set(changes["kind"])


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.filterwarnings("ignore::optap.OptapWarning")
def test_a_busy_host_is_no_regression_but_a_slower_op_on_it_is(tmp_path):
    micros = {f"op{number}": 100 for number in range(12)}
    busy = {name: 1.4 * typical for name, typical in micros.items()}
    quiet = on_host(tmp_path / "a", micros).load()
    changes = measured_diff(quiet, on_host(tmp_path / "b", busy, stalled=0.4).load())
    assert set(changed(changes, "op", "host").values()) == {"unclear"} and regressions(changes, 0).empty
    slower = on_host(tmp_path / "c", {**busy, "op3": 280}, stalled=0.4).load()
    assert list(measured_diff(quiet, slower).query("kind == 'op' and change == 'slower'")["name"]) == ["op3"]


def test_a_host_so_busy_that_an_op_never_ran_undisturbed_is_no_regression(tmp_path):
    quiet = on_host(tmp_path / "a", {"mm": 100, "add": 100, "sum": 100}).load()
    with pytest.warns(optap.OptapWarning, match="vary severalfold"):
        changes = measured_diff(quiet, on_host(tmp_path / "b", {"mm": 100, "add": 100, "sum": 400}, stalled=0.8).load())
    assert regressions(changes, 0).empty


@pytest.mark.slow
@pytest.mark.lowest
def test_a_time_slice_lost_in_every_parallel_call_is_no_regression_but_one_slow_op_is(tmp_path):
    quiet = on_host(tmp_path / "a", {"mm": 300, "add": 20, "view": 1}).load()
    with pytest.warns(optap.OptapWarning, match="stalled"):
        changes = measured_diff(quiet, on_host(tmp_path / "b", {"mm": 4300, "add": 4020, "view": 3}).load())
    assert changed(changes, "op", "host") == {"mm": "unclear", "add": "unclear"} and regressions(changes, 0).empty
    changes = measured_diff(quiet, on_host(tmp_path / "c", {"mm": 4300, "add": 20, "view": 3}).load())
    assert changed(changes, "op", "host") == {"mm": "slower"}


def test_a_kernel_of_many_sizes_is_compared_call_by_call(tmp_path):
    a, b = Build(tmp_path / "a"), Build(tmp_path / "b")
    for build, scale in ((a, 1000), (b, 1150)):
        for position, size in enumerate([5, 900, 20, 7, 300, 11]):
            build.kernel("norm", position * 10**7, position * 10**7 + size * scale)
    assert changed(measured_diff(a.load(), b.load()), "kernel") == {"norm": "slower"}


def test_twice_the_calls_is_slower_whatever_the_spread(tmp_path):
    a, b = Build(tmp_path / "a"), Build(tmp_path / "b")
    for build, calls in ((a, 12), (b, 24)):
        for call in range(calls):
            build.op("mm", 0, (100 + 80 * (call % 3)) * US)
    assert changed(measured_diff(a.load(), b.load()), "op", "host") == {"mm": "slower"}


def test_time_blocked_in_a_sync_is_not_the_hosts(tmp_path):
    a, b = Build(tmp_path / "a"), Build(tmp_path / "b")
    for build, blocked in ((a, 1000), (b, 900_000)):
        for _ in range(10):
            build.call("cudaStreamSynchronize", 0, blocked, op=build.op("item", 0, blocked + 500))
    assert set(measured_diff(a.load(), b.load()).query("kind != 'run'")["delta_ns"]) == {0}


def test_the_gate(tmp_path):
    a, b = on_device(tmp_path / "a", BASE).save(), on_device(tmp_path / "b", CHANGED).save()
    failed = cli("diff", a, b, "--fail-above", 10)
    assert failed.returncode == 1 and "3 regressions above 10%; the largest is mm" in failed.stderr
    assert "radix" in failed.stdout and "clamp" not in failed.stdout
    passed = CliRunner().invoke(diff, [str(a), str(b), "--fail-above=50", "--format=json"], standalone_mode=False)
    assert passed.return_value == 0 and {row["change"] for row in json.loads(passed.stdout)} > {"same", "new"}
    with pytest.raises(optap.OptapError, match="no ops or kernels to compare"):
        diff([str(a), str(Build(tmp_path / "c").save()), "--fail-above=5"], standalone_mode=False)


@pytest.mark.slow
@pytest.mark.lowest
def test_the_gate_in_python(tmp_path):
    a, b = on_device(tmp_path / "a", BASE).load(), on_device(tmp_path / "b", CHANGED).load()
    failed = a.regressions(b, fail_above=10)
    assert set(failed["name"]) == {"(step)", "(total)", "mm", "gemm"}
    assert "3 regressions above 10%; the largest is mm" in failed.attrs["reasons"][1]
    passed = a.regressions(b, fail_above=50)
    assert passed.empty and list(passed) == list(failed) and passed.attrs["reasons"] == []
    for threshold in (-1, float("nan"), "10", None):
        with pytest.raises(optap.OptapError, match="is a percentage of 0 or more"):
            a.regressions(b, fail_above=threshold)


@pytest.mark.slow
@pytest.mark.lowest
def test_the_gate_does_not_pass_a_run_whose_device_times_are_missing(tmp_path):
    a, b = on_device(tmp_path / "a", BASE).save(), on_host(tmp_path / "b", {"mm": 1}).save()
    with pytest.raises(optap.OptapError, match="has no device times"):
        diff([str(a), str(b), "--fail-above=5"], standalone_mode=False)


@pytest.mark.slow
@pytest.mark.lowest
def test_the_gate_does_not_pass_an_unfinished_run(tmp_path):
    a, b = on_device(tmp_path / "a", BASE).save(), on_device(tmp_path / "b", BASE).save()
    manifest = b / "session.json"
    manifest.write_text(manifest.read_text().replace('"state": "finished"', '"state": "interrupted"'))
    with pytest.raises(optap.OptapError, match="is incomplete"):
        diff([str(a), str(b), "--fail-above=5"], standalone_mode=False)
    with pytest.raises(optap.OptapError, match="the new run is incomplete"):
        optap.load(a).regressions(optap.load(b), fail_above=5)


@pytest.mark.slow
@pytest.mark.lowest
def test_a_large_change_in_noisy_collectives_is_unclear_and_shows_true_sums(tmp_path):
    def collectives(directory, factor):
        build = Build(directory)
        build.device()
        build.range("run", 0, 1_000_000 * US)
        for micros in (1000, 2000, 5000, 9000, 80_000, 3000):
            build.kernel("ncclAllReduce", 0, micros * US * factor, communication=True)
        return build.load()

    [row] = collectives(tmp_path / "a", 1).diff(collectives(tmp_path / "b", 2)).query("kind == 'kernel'").itertuples()
    assert (row.change, row.a_ns, row.b_ns) == ("unclear", 100_000 * US, 200_000 * US)


def test_collectives_are_compared_without_their_serial_numbers(tmp_path):
    a, b = Build(tmp_path / "a"), Build(tmp_path / "b")
    for build, group, length in ((a, 868, 100 * US), (b, 586, 150 * US)):
        for call in range(4):
            build.kernel(f"hcom_allReduce__{group}_{call}_1", call * length, (call + 1) * length, communication=True)
        build.kernel("gemm_64_64", 0, US)
    kernels = measured_diff(a.load(), b.load()).query("kind == 'kernel'")
    assert kernels[["name", "a_ns", "b_ns"]].to_numpy().tolist() == [
        ["hcom_allReduce", 400 * US, 600 * US],
        ["gemm_64_64", US, US],
    ]
