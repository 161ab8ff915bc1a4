"""Device times without rocprofiler-sdk, from the tracer callback of a stand-in for HIP."""

import textwrap

import pytest

from capture.pausing import record_paused
from hip.rocm import SCALE, UNKNOWN_HIP
from hip.test_device_times import TEN_LAUNCHES
from support import execute, python_script

ROCTRACER = """
import os
from ctypes import CDLL
tool = CDLL(os.path.dirname(os.environ["HIP_LIBRARY"]) + "/libroctracer64.so")
"""


def test_durations_are_the_devices_and_a_program_need_not_wait_for_them(run):
    recording = run("wheel", TEN_LAUNCHES)
    expected = [(SCALE, "device", n, 1000 + 64 * n) for n in range(1, 11)]
    assert recording.rows("kernels", "name", "timing", "grid_x", "duration_ns") == expected
    calls = {row["id"]: row for row in recording.rows("runtime_calls")}
    for call, start_ns in recording.rows("kernels", "call", "start_ns"):
        assert -50_000 < start_ns - calls[call]["start_ns"] < calls[call]["duration_ns"] + 50_000
    assert (recording.warnings, recording.dropped) == ([], 0)


def test_each_transfer_is_one_row(run):
    source = """
        at, size = c_void_p(0x5000), c_size_t
        hip.hipMemcpy(at, at, size(2500), 1)
        hip.hipMemcpy(at, at, size(8), 2)
        hip.hipMemcpyPeer(at, 1, at, 0, size(300))
        hip.hipMemsetAsync(at, 0, size(101), None)
    """
    recording = run("wheel", source)
    long, tiny, peer, fill = recording.rows("runtime_calls", "id")
    assert sorted(recording.rows("transfers", "call", "direction", "bytes", "timing")) == [
        (long, "host_to_device", 2500, "device"),
        (tiny, "device_to_host", 8, "enqueue"),
        (peer, "peer_to_peer", 300, "device"),
        (fill, "fill", 101, "device"),
    ]
    assert (recording.rows("kernels"), recording.dropped) == ([], 0)


@pytest.mark.slow
def test_many_launches_from_several_threads_each_keep_their_call(run):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        stub = register()
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda blocks: [launch(stub, blocks=blocks) for _ in range(24_000)], (1, 2, 3)))
    """
    recording = run("wheel", source)
    assert set(recording.rows("kernels", "grid_x", "duration_ns")) == {(1, 1064), (2, 1128), (3, 1192)}
    assert (len(set(recording.rows("kernels", "call"))), recording.dropped) == (72_000, 0)


def test_what_hip_never_reports_is_counted(run):
    recording = run("wheel", TEN_LAUNCHES, HIP_LOST_TASK=4)
    assert (len(recording.rows("kernels")), recording.dropped) == (9, 1)


def test_the_device_is_not_waited_for_during_a_capture(run):
    recording = run("wheel", "launch(register()); hip.hipStreamBeginCapture(made_by(hip.hipStreamCreate), 0)")
    assert (recording.rows("kernels"), recording.dropped) == ([], 1)


@pytest.mark.parametrize("error", [0, 901, 904], ids=["whole", "invalidated", "unjoined"])
def test_the_device_is_waited_for_again_however_a_capture_ends(run, error):
    source = """
        stream = made_by(hip.hipStreamCreate)
        hip.hipStreamBeginCapture(stream, 0)
        hip.hipStreamEndCapture(stream, byref(c_void_p()))
        launch(register())
    """
    recording = run("wheel", source, HIP_CAPTURE_ERROR=error)
    assert (recording.rows("kernels", "timing"), recording.dropped) == (["device"], 0)


@pytest.mark.slow
def test_a_hung_device_keeps_neither_a_block_nor_the_program_from_ending(rocms, tmp_path):
    source = """
        import optap
        with optap.profile() as session:
            from client import *
            launch(register())
        print(len(session.kernels), session.integrity.dropped)
    """
    done = execute(python_script(tmp_path, source), env=rocms["wheel"].env | {"HIP_HUNG": 1}, timeout=40)
    assert (done.returncode, done.stdout) == (0, "0 1\n"), done.stderr


@pytest.mark.parametrize("variables", [UNKNOWN_HIP, {"OPTAP_ROCPROFILER": 0}])
def test_the_callback_is_left_alone_if_its_layout_is_unknown_or_the_user_says_so(run, variables):
    recording = run("wheel", TEN_LAUNCHES + "\nprint(hip.timed_commands())", **variables)
    assert (recording.rows("kernels", "timing"), recording.stdout) == (["enqueue"] * 10, "0\n")


@pytest.mark.parametrize(("fault", "untimed"), [("SDK_REFUSAL", 0), ("SDK_TOO_LATE", 1)])
def test_it_takes_over_from_an_sdk_that_does_not_work(run, fault, untimed):
    recording = run("whole", TEN_LAUNCHES, **{fault: 16})
    assert recording.rows("kernels", "timing") == ["enqueue"] * untimed + ["device"] * (10 - untimed)
    assert (recording.warnings, recording.dropped) == ([], 0)


@pytest.mark.parametrize("with_calls", [True, False])
@pytest.mark.parametrize("tool_is_first", [True, False])
def test_the_programs_own_profiler_gets_what_it_would_alone(run, tool_is_first, with_calls):
    source = f"""
        before, during, after = (register(name, stub) for stub, name in enumerate(["before", "during", "after"], 1))
        if {tool_is_first}:
            tool.engage(True)
        launch(before)
        tool.engage(True)
        tool.trace({with_calls}, True)
        launch(during)
        hip.hipDeviceSynchronize()
        tool.trace(False, False)
        launch(after)
        tool.engage(False)
    """
    recording = run("wheel", ROCTRACER + textwrap.dedent(source))
    assert recording.stdout == ("call 1\ntask 1 during\n" if with_calls else "task 0 during\n")
    assert recording.rows("kernels", "name", "timing") == [(name, "device") for name in ("before", "during", "after")]
    launches = [call for call, name in recording.rows("runtime_calls", "id", "name") if name == "hipLaunchKernel"]
    assert recording.rows("kernels", "call") == launches


@pytest.mark.slow
def test_a_profiler_from_before_a_profile_block_keeps_working(rocms, tmp_path):
    source = """
        import optap
        from client import *
        stub = register("kernel")
        tool.engage(True)
        tool.trace(True, True)
        with optap.profile() as session:
            launch(stub)
            hip.hipDeviceSynchronize()
            tool.engage(False)  # through its old pointer, past the hook
            tool.engage(True)
            launch(stub)
        launch(stub)
        hip.hipDeviceSynchronize()
        tool.trace(False, False)
        print(list(session.kernels.timing))
    """
    done = execute(python_script(tmp_path, ROCTRACER + textwrap.dedent(source)), env=rocms["wheel"].env)
    theirs = "".join(f"call {number}\ntask {number} kernel\n" for number in (1, 2, 3))
    assert done.stdout == f"{theirs}['device', 'device']\n", done.stderr


@pytest.mark.parametrize(
    ("installation", "counter"), [("wheel", "hip.timed_commands"), ("whole", "ctypes.CDLL(None).timed_tasks")]
)
def test_the_device_times_nothing_in_a_pause(rocms, tmp_path, installation, counter):
    source = f"""
        from client import *
        early, stub = register("loaded_in_a_pause"), register("paused", 0x2000)
        def is_timed(stub):
            before = {counter}()
            launch(stub)
            return {counter}() > before
        print(is_timed(early))
        switch(True)
        print(is_timed(early))
        switch(False)
        hip.hipDeviceSynchronize()
        until(lambda: not is_timed(stub) or hip.hipDeviceSynchronize())
        switch(True)
        print(is_timed(early))
    """
    recording, printed = record_paused(tmp_path, source, rocms[installation].env)
    assert printed == ["False", "True", "True"]
    assert recording.rows("kernels", "name", "timing") == [("loaded_in_a_pause", "device")] * 2
