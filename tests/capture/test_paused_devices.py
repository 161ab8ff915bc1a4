"""Each runtime through a pause, a window, a pause and a window. Only OpenCL's is real: the others are stand-ins."""

import textwrap

import pytest

from capture.pausing import record_paused
from cuda.nvidia import build_stand_in
from hip.rocm import build_installations
from opencl.conftest import pocl  # noqa: F401

pytestmark = pytest.mark.slow

# Each program defines work(n), which allocates n bytes and runs n tasks.
TWO_WINDOWS = """
work(1); switch(True)
work(2); switch(False)
work(3); switch(True)
work(4)
"""


def assert_only_the_windows(recording, frame, device_name):
    calls, [first, second] = set(recording.rows("runtime_calls", "id")), recording.rows("windows")
    assert first["start_ns"] + first["duration_ns"] < second["start_ns"]
    tasks = recording.rows(frame)
    assert len(tasks) == 6 and {task["call"] for task in tasks} <= calls
    assert [row["bytes"] for row in recording.rows("memory") if row["event"] == "alloc"] == [2, 4]
    names = dict(recording.rows("devices", "device", "name"))
    [name] = {names[task["device"]] for task in tasks}
    assert device_name in name


@pytest.mark.usefixtures("pocl")
def test_opencl(tmp_path):
    source = """
        import pyopencl as cl
        context = cl.Context(cl.get_platforms()[0].get_devices()[:1])
        print(context.devices[0].name)
        queue, kept = cl.CommandQueue(context), []
        kernel = cl.Kernel(cl.Program(context, "kernel void nothing() {}").build(), "nothing")
        def work(count):
            kept[:] = [cl.Buffer(context, 0, count)]
            if count % 2:
                cl.SVMAllocation(context, 64, 0, cl.svm_mem_flags.READ_WRITE)
            queue.finish()  # so that the last window's kernels are waited for in a pause
            for _ in range(count):
                kernel(queue, (1,), None)
    """
    recording, [name] = record_paused(tmp_path, textwrap.dedent(source) + TWO_WINDOWS + "queue.finish()")
    assert_only_the_windows(recording, "kernels", name)


def test_hip_with_and_without_its_sdk(tmp_path):
    source = """
        from client import *
        stub = register()
        def work(count):
            made_by(hip.hipMalloc, c_size_t(count))
            for _ in range(count):
                launch(stub)
    """
    rocms = build_installations(tmp_path)
    for installation, timing in (("whole", "device"), ("wheel", "device"), ("old", "enqueue")):
        recording, _ = record_paused(tmp_path, textwrap.dedent(source) + TWO_WINDOWS, rocms[installation].env)
        assert_only_the_windows(recording, "kernels", "Stand-in")
        assert set(recording.rows("kernels", "timing")) == {timing}


def test_ascend_on_the_simulated_runtime(tmp_path):
    source = """
        acl, size = ctypes.CDLL("libascendcl.so"), ctypes.c_size_t
        assert acl.aclInit(None) == acl.aclrtSetDevice(0) == 0
        def work(count):
            memory = ctypes.c_void_p()
            assert acl.aclrtMalloc(ctypes.byref(memory), size(count), 0) == 0
            for _ in range(count):
                assert acl.aclrtMemsetAsync(memory, size(count), 0, size(count), None) == 0
    """
    recording, _ = record_paused(tmp_path, textwrap.dedent(source) + TWO_WINDOWS, simulate="Ascend910B3")
    assert_only_the_windows(recording, "transfers", "910B3")


def test_cupti_is_off_in_a_pause_but_not_before_an_open_call_has_ended(tmp_path):
    source = """
        driver = ctypes.CDLL("libcuda.so.1")
        def launch(name):
            driver.cuda_call(b"cudaLaunchKernel", name)
        def pause_and_linger():
            switch(False)
            time.sleep(0.3)  # time for the probe to go quiet, if it wrongly would
        launch(b"before")
        print(driver.cupti_features_enabled())
        switch(True)
        launch(b"first")
        interlude = ctypes.CFUNCTYPE(None)(pause_and_linger)
        ctypes.c_void_p.in_dll(driver, "during_call").value = ctypes.cast(interlude, ctypes.c_void_p).value
        launch(b"across the edge")
        launch(b"between")
        until(lambda: not driver.cupti_features_enabled())
        launch(b"between")
        switch(True)
        launch(b"second")
    """
    recording, printed = record_paused(tmp_path, source, build_stand_in(tmp_path))
    assert printed == ["0"]
    assert recording.rows("kernels", "name") == ["first", "across the edge", "second"]
    assert recording.rows("kernels", "call") == recording.rows("runtime_calls", "id")
    assert recording.rows("devices", "name")[-1] == "Stand-in GPU"
