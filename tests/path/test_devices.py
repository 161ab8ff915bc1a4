"""A prediction for a device equals the same loop with the change made, and the path adds up to each step."""

import json
import math

import pytest
from click.testing import CliRunner

import optap
from advice.loops import MS, US, run
from analysis.building import EPOCH
from optap.cli.main import optap as command
from support import sample


def loop_of(folder, kernel=8 * MS, python=2 * MS, syncs=False, steps=4):
    def step(loop):
        loop.range("prepare", python)
        loop.launch(kernel, kernel="gemm")
        loop.launch(1 * MS, "aten::relu", kernel="relu")
        if syncs:
            loop.sync()

    return run(folder, step, steps)


def predicted_ms(session, speedups):
    row = session.what_if(speedups).iloc[0]
    return pytest.approx(row["predicted_ns"] / MS, rel=0.01), row["bound"]


def by_name(path):
    return (path.groupby("name", observed=True)["duration_ns"].sum() / MS).round(1).loc[lambda it: it > 0].to_dict()


@pytest.fixture(scope="module")
def ahead(tmp_path_factory):
    return loop_of(tmp_path_factory.mktemp("ahead")).build.load()


def test_a_host_that_is_ahead_bounds_the_step_only_once_its_lead_is_gone(ahead):
    later = ahead.narrow(steps=[2, 3])  # the device is 14 ms behind by then
    assert predicted_ms(later, {"gemm": 2}) == (5, "compute")
    assert predicted_ms(later, {"aten::mm": math.inf}) == (2.01, "host")
    assert predicted_ms(later, {"prepare": 0.1}) == (20.02, "host")
    span = ahead.narrow(time=(0.004, 0.008)).what_if({"compute": math.inf})  # all its kernels run after it
    assert span["predicted_ns"][0] * span.attrs["steps"] == pytest.approx(2060 * US)  # until its last step ends
    assert by_name(later.critical_path()) == {"gemm": 16, "relu": 2}


@pytest.mark.slow
def test_a_sync_puts_the_host_and_the_device_in_a_row(tmp_path):
    session = loop_of(tmp_path, syncs=True).build.load()
    path, explained = session.critical_path(), session.explain()
    assert by_name(path) == {"gemm": 32, "host": 8, "relu": 4}
    assert list(path.groupby("step")["duration_ns"].sum()) == list(session.steps["duration_ns"])
    assert path["duration_ns"].sum() == explained.attrs["examined_ns"]
    assert (path["start_ns"].to_numpy()[1:] == (path["start_ns"] + path["duration_ns"]).to_numpy()[:-1]).all()
    changed = loop_of(tmp_path, kernel=2 * MS, python=1 * MS, syncs=True).length_ns / 4 / MS
    assert predicted_ms(session, {"gemm": 4, "prepare": 2}) == (changed, "compute")
    assert predicted_ms(session, {"sync": math.inf}) == (9, "compute")


@pytest.mark.parametrize("recorded", [True, False])
@pytest.mark.slow
def test_the_shorter_of_two_streams_takes_over(build, recorded):
    """The wait for it never held anything up, so only its record, or the call, shows it."""
    build.device()
    for step in range(2):
        at = step * 12 * MS

        def call(name, offset, length=2 * US, at=at):
            return build.call(name, at + offset, at + offset + length)

        build.kernel("long", at + 10 * US, at + 10 * MS, call=call("cudaLaunchKernel", 0))
        side = {"stream": 1, "communication": True, "call": call("cudaLaunchKernel", 10 * US)}
        build.kernel("short", at + 20 * US, at + 6 * MS, **side)
        event, wait = call("cudaEventRecord", 20 * US), call("cudaStreamWaitEvent", 30 * US)
        if recorded:
            awaited = {"awaited_device": 0, "awaited_stream": 1, "awaited_call": event}
            build.add("syncs", at + 30 * US, at + 32 * US, kind="stream_wait", call=wait, **awaited)
        build.kernel("last", at + 10 * MS, at + 12 * MS - 5 * US, call=call("cudaLaunchKernel", 40 * US))
        call("cudaDeviceSynchronize", 50 * US, 12 * MS - 50 * US)
        build.step(step, at, at + 12 * MS, source="profiler")
    session = build.load()
    assert predicted_ms(session, {"long": 10}) == (8, "communication")
    assert predicted_ms(session, {"short": 10}) == (12, "compute")


@pytest.mark.slow
def test_a_launch_that_waits_for_a_full_queue_is_no_work_of_the_hosts(build):
    build.device()
    host = 0
    for number in range(1500):
        until = max(host + 5 * US, (number - 599) * 100 * US + 12 * US)
        begins = number * 100 * US + 10 * US
        build.kernel("work", begins, begins + 100 * US, call=build.call("cudaLaunchKernel", host, until))
        host = until
    row = build.load().what_if({"work": 10}).iloc[0]
    assert row["predicted_ns"] == pytest.approx(15 * MS, rel=0.01)


def test_a_wait_for_an_earlier_step_is_no_work_of_the_hosts(build):
    build.device()
    launches = []
    for step in range(4):
        at = step * 10 * MS
        launches.append(build.call("clEnqueueNDRangeKernel", at + 2 * MS, at + 2 * MS + 5 * US))
        build.kernel("work", at + 10 * MS, at + 20 * MS, call=launches[-1])
        wait = build.call("clWaitForEvents", at + 2 * MS + 9 * US, at + 10 * MS)
        awaited = {"awaited_device": 0, "awaited_stream": 0, "awaited_call": launches[step - 1] if step else None}
        build.add("syncs", at + 2 * MS + 9 * US, at + 10 * MS, kind="event", call=wait, **awaited)
        build.step(step, at, at + 10 * MS, source="profiler")
    assert predicted_ms(build.load(steps=[2, 3]), {"work": 10})[0] == 2.01


def test_the_path_goes_through_autograds_thread(build):
    build.device()
    build.op("aten::linear", 0, 3 * MS)
    node = build.op("autograd::engine::evaluate_function: MmBackward0", 3 * MS, 9 * MS, tid=2)
    launch = build.call("cudaLaunchKernel", 9 * MS - 9 * US, 9 * MS - 5 * US, op=node, tid=2)
    build.kernel("gemm", 9 * MS, 9 * MS + 100 * US, node, call=launch)
    build.op("aten::add_", 9 * MS, 10 * MS)
    build.step(0, 0, 10 * MS, source="profiler")
    session = build.load()
    assert session.critical_path().groupby("tid")["duration_ns"].sum().to_dict() == {1: 4 * MS, 2: 6 * MS}
    assert predicted_ms(session, {"MmBackward0": 3})[0] == 6


def test_advice_saves_only_until_the_host_is_the_bound(tmp_path):
    def step(loop):
        for _ in range(10):
            loop.launch(1 * MS, kernel="volta_sgemm", host_ns=800 * US)

    (finding,) = run(tmp_path, step).advice.to_dict("records")
    assert finding["rule"] == "float32_matmul" and finding["saving_share"] == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--speedup", "gem=2"], "the nearest is 'gemm'"),
        (["--speedup", "gemm"], "is not NAME=FACTOR"),
        (["--speedup", "gemm=0"], "must be a number, 0.000001 or more"),
        (["--speedup", "gemm=nan"], "must be a number, 0.000001 or more"),
        (["--device", "H101"], "did you mean H100?"),
        ([], "say what changes"),
    ],
)
def test_bad_input_is_named(ahead, arguments, said):
    done = CliRunner().invoke(command, ["whatif", str(ahead.path), *arguments])
    assert done.exit_code and said in done.stderr + str(done.exception)


def test_the_command_and_the_export(ahead, tmp_path):
    done = CliRunner().invoke(command, ["whatif", str(ahead.path), "--speedup", "gemm=2", "--steps", "1-3"])
    assert "9.00 ms recorded, 5.00 ms predicted: 4.00 ms less (44%)" in done.stdout
    CliRunner().invoke(command, ["export", str(ahead.path), "-o", str(tmp_path / "trace.json")])
    trace = json.loads((tmp_path / "trace.json").read_text())
    marks = [event for event in trace["traceEvents"] if event.get("cat") == "critical_path"]
    assert trace["baseTimeNanoseconds"] == EPOCH and {it["name"] for it in marks} == {"GPU 0 · stream 0"}
    assert sum(it["dur"] for it in marks) * US == pytest.approx(ahead.explain().attrs["examined_ns"])


@pytest.mark.slow
def test_a_trace_with_two_streams_is_explained_whole():
    path = optap.load(sample("../formats/kineto/event_sync_two_streams.json.gz")).critical_path()
    assert path["duration_ns"].sum() == 19_930 * US and "other" not in set(path["cause"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::optap.OptapWarning")
def test_a_real_trace_on_another_device():
    session = optap.load(sample("kineto/h100_bert_small.json.gz"))
    same, slower = (session.what_if({"launch": math.inf, "host": math.inf}, device=name) for name in ("H100", "T4"))
    assert slower["predicted_ns"][0] > 2 * same["predicted_ns"][0] and slower.attrs["simulated"]
    assert same["predicted_ns"][0] == pytest.approx(session.kernels["duration_ns"].sum(), rel=0.6)


def test_the_work_of_a_name_is_no_more_than_the_lanes_did(ahead):
    """A stream's idle time before its first task is nobody's."""
    found = ahead.what_if({"launch": 2, "forward": 2, "compute": 2}).attrs["affected_ns"]
    assert found["compute"] == pytest.approx(9 * MS, rel=0.01) and found["launch"] < 0.1 * MS
    assert found["forward"] == pytest.approx(11 * MS, rel=0.02)  # the phase of everything here, on host and device


@pytest.mark.parametrize("chosen", [{}, pytest.param({"devices": 0}, marks=pytest.mark.slow)])
def test_the_host_also_waits_for_its_second_device(build, chosen):
    for device in range(2):
        build.device(device=device, ordinal=device)
    for step in range(2):
        at = step * 10 * MS
        for device, (name, length) in enumerate([("first", 10 * MS), ("second", 6 * MS)]):
            launch = build.call("cudaLaunchKernel", at + device * 4 * US, at + (device * 4 + 2) * US)
            build.kernel(name, at + 10 * US, at + length - 9 * US, call=launch, device=device)
        build.call("cudaDeviceSynchronize", at + 20 * US, at + 10 * MS - 5 * US)
        build.call("cudaDeviceSynchronize", at + 10 * MS - 4 * US, at + 10 * MS)
        build.step(step, at, at + 10 * MS, source="profiler")
    session = build.load(**chosen)
    assert predicted_ms(session, {"first": 10}) == (6, "compute")
    assert predicted_ms(session, {"second": 0.5}) == (12, "compute")
    assert by_name(session.critical_path()) == {"first": 20}


def test_other_is_a_phase_or_a_cause(build):
    build.device()
    build.kernel("work", 0, 2 * MS)
    build.kernel("work", 8 * MS, 10 * MS)
    assert predicted_ms(build.load(), {"cause:other": 2})[0] == 7
    with pytest.warns(optap.OptapWarning, match="choose one with phase:other or cause:other"):
        assert predicted_ms(build.load(), {"other": 2})[0] == 5


def test_a_device_that_was_not_timed_is_named(build):
    build.call("cudaLaunchKernel", 1 * MS, 2 * MS, op=build.op("aten::mm", 0, 4 * MS))
    with pytest.warns(optap.OptapWarning, match="only the host is replayed"):
        assert predicted_ms(build.load(), {"aten::mm": 2})[0] == 2
