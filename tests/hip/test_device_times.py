"""Device times from a stand-in for rocprofiler-sdk."""

import shutil
import subprocess
from contextlib import closing

import pytest

from hip.rocm import SCALE, UNKNOWN_HIP
from interpose.hooked import Recording, prepared, record_unharmed
from optap.collectors.hijack.collector import HijackCollector
from optap.plugins import Options
from support import python_script, wait_until

TEN_LAUNCHES = "stub = register()\nfor blocks in range(1, 11): launch(stub, blocks=blocks)"


@pytest.mark.parametrize("early_layout", [0, 1])
def test_durations_are_the_devices_and_starts_are_on_the_hosts_clock(run, early_layout):
    recording = run("whole", TEN_LAUNCHES, SDK_EARLY_LAYOUT=early_layout)
    assert recording.rows("kernels", "name", "duration_ns") == [(SCALE, 1000 + 64 * n) for n in range(1, 11)]
    calls = {row["id"]: row for row in recording.rows("runtime_calls")}
    for call, start_ns in recording.rows("kernels", "call", "start_ns"):
        assert -50_000 < start_ns - calls[call]["start_ns"] < calls[call]["duration_ns"] + 50_000


def test_each_byte_moved_is_counted_once_however_hip_moves_it(run):
    source = """
        at, size = c_void_p(0x5000), c_size_t
        launch(register())
        hip.hipMemcpy(at, at, size(2500), 1)
        hip.hipMemcpy(at, at, size(8), 2)
        hip.hipMemcpyPeer(at, 1, at, 0, size(300))
        hip.hipMemsetAsync(at, 0, size(101), None)
    """
    recording = run("whole", source)
    _, long, tiny, peer, fill = recording.rows("runtime_calls", "id")
    assert sorted(recording.rows("transfers", "call", "direction", "bytes", "timing")) == [
        *((long, "host_to_device", size, "device") for size in (500, 1000, 1000)),
        (tiny, "device_to_host", 8, "enqueue"),
        (peer, "peer_to_peer", 300, "device"),
        *((fill, "fill", size, "device") for size in (0, 101)),
    ]
    assert recording.rows("kernels", "name") == [SCALE]


def test_a_kernel_keeps_its_name_when_its_module_is_unloaded_first(run):
    source = """
        function = made_by(hip.hipModuleGetFunction, None, b"short_lived")
        hip.hipModuleLaunchKernel(function, *[1] * 6, *[None] * 4)
        hip.hipModuleUnload(function)
    """
    assert run("whole", source).rows("kernels", "name", "timing") == [("short_lived", "device")]


def test_kernels_dispatched_by_hips_own_thread_are_recorded_once_on_their_device(run):
    recording = run("whole", "hip.hipSetDevice(1); launch(register())", AMD_DIRECT_DISPATCH=0)
    ((device, timing),) = recording.rows("kernels", "device", "timing")
    assert (dict(recording.rows("devices", "device", "arch"))[device], timing) == ("gfx942", "device")


@pytest.mark.parametrize(
    ("fault", "stored", "dropped", "invalid"),
    [({"SDK_DROP_EVERY": 3}, 7, 3, 0), ({"SDK_LOST_TASK": 4}, 9, 1, 0), ({"SDK_UNTIMED_TASK": 2}, 9, 0, 1)],
)
def test_what_the_sdk_loses_is_counted(run, fault, stored, dropped, invalid):
    recording = run("whole", TEN_LAUNCHES, **fault)
    assert (len(recording.rows("kernels")), recording.dropped, recording.invalid) == (stored, dropped, invalid)


def test_an_sdk_that_refuses_leaves_enqueue_times_and_one_warning(run):
    recording = run("whole", TEN_LAUNCHES, SDK_REFUSAL=16, **UNKNOWN_HIP)
    assert recording.rows("kernels", "timing") == ["enqueue"] * 10
    (warning,) = recording.warnings
    assert "rocprofiler_configure_buffer_tracing_service failed with status 16" in warning


def test_an_sdk_that_cannot_load_leaves_enqueue_times_and_one_warning(run, rocms, tmp_path):
    broken = shutil.copytree(rocms["wheel"].folder, tmp_path / "broken")
    (broken / "librocprofiler-sdk.so").write_text("not a library")
    recording = run("wheel", TEN_LAUNCHES, HIP_LIBRARY=broken / "libamdhip64.so", **UNKNOWN_HIP)
    assert recording.rows("kernels", "timing") == ["enqueue"] * 10
    (warning,) = recording.warnings
    assert "rocprofiler-sdk did not load" in warning


def test_the_sdk_can_be_switched_off(run):
    recording = run("whole", TEN_LAUNCHES, OPTAP_ROCPROFILER=0)
    assert (recording.rows("kernels", "timing"), recording.warnings) == (["enqueue"] * 10, [])


def test_another_tool_may_start_the_sdk(run, rocms):
    start = f"CDLL('{rocms['whole'].folder}/librocprofiler-sdk.so.1').rocprofiler_force_configure(None)\n"
    assert run("whole", start + TEN_LAUNCHES).rows("kernels", "timing") == ["device"] * 10


def test_a_program_on_rocm_that_does_not_use_hip_is_left_alone(rocms, tmp_path):
    source = f"""
        from ctypes import *
        register = CDLL("{rocms["whole"].folder}/librocprofiler-register.so")
        print(register.rocprofiler_register_library_api_table(b"hsa", None, 0, None, 1, None))
    """
    recording = record_unharmed(python_script(tmp_path, source))
    assert recording.outcome[1] == "1\n"
    assert not any("HIP" in warning for warning in recording.warnings)


@pytest.mark.parametrize(("parent_launches", "expected"), [(True, ["parent"]), (False, ["child"])])
@pytest.mark.parametrize("installation", ["wheel", "whole"])
def test_a_forked_child_reports_its_own_kernels_and_never_its_parents(run, installation, parent_launches, expected):
    source = f"""
        import os
        parent, child = register("parent"), register("child", 0x2000)
        if {parent_launches}:
            launch(parent)
        if os.fork():
            os.wait()
        elif not {parent_launches}:
            launch(child)
    """
    recording = run(installation, source)
    assert (recording.rows("kernels", "name"), recording.dropped) == (expected, 0)


def test_a_program_whose_main_thread_leaves_early_still_ends(run):
    source = """
        import ctypes
        launch(register("only"))
        ctypes.CDLL(None).pthread_exit(None)
    """
    assert run("whole", source).rows("kernels", "name") == ["only"]


def test_kernels_arrive_while_the_program_runs_and_drops_are_counted_once(rocms, tmp_path):
    rocm = rocms["whole"]
    source = "import sys\nstub = register()\nfor line in sys.stdin:\n    for _ in range(3): launch(stub)"
    with closing(HijackCollector(Options())) as collector:
        environment, recording = prepared(collector, rocm.env | {"SDK_DROP_EVERY": 2}), Recording(collector)
        with subprocess.Popen(rocm.program(tmp_path, source), env=environment, stdin=subprocess.PIPE, bufsize=0) as app:
            for total in (2, 3, 5):
                app.stdin.write(b"\n")
                wait_until(lambda total=total: len(recording.collect().rows("kernels")) == total, "kernels")
        assert recording.collect(final=True).dropped == 4
