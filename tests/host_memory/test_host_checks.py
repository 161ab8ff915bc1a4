"""The host-memory checks: on PoCL, on the simulated Ascend runtime, and on the stand-ins for CUDA and HIP."""

import re
import signal

import pytest

from ascend.simulated import run_simulated
from cuda.nvidia import HEADERS, build_stand_in
from hip.rocm import Rocm, build_hip
from host_memory.sanitized import HERE, NEVER_FREE, found, marked, sanitize, with_findings
from opencl.conftest import headers, pocl  # noqa: F401
from support import ROOT, compile_native, python_script

EXAMPLES = ROOT / "examples/sanitizer"
KINDS = {"overrun": "copy_out_of_bounds"}
on_pocl = pytest.mark.usefixtures("pocl", "headers")


def on_opencl(folder, source, *flags, **options):
    return sanitize([compile_native(folder / "program", source, "-lOpenCL", *flags)], **options)


def line_with(source, comment):
    return next((number for number, line in enumerate(source.read_text().split("\n"), 1) if comment in line), None)


@pytest.mark.slow
@on_pocl
@pytest.mark.parametrize("name", ["leak", "double_free", "invalid_free", "use_after_free", "overrun"])
def test_each_example_is_caught_at_its_line_and_its_twin_is_clean(tmp_path, name):
    source = EXAMPLES / f"host_{name}.c"
    expected = (line_with(source, "/* fault"), KINDS.get(name, name), line_with(source, "/* cause"))
    assert found(on_opencl(tmp_path, source, NEVER_FREE), source) == [expected]
    twin = on_opencl(tmp_path, EXAMPLES / f"host_{name}_fixed.c")
    assert (twin.done.returncode, twin.findings) == (0, [])
    assert "allocate" in twin.rows("memory_calls", "action")


@on_pocl
def test_every_kind_of_opencl_call(tmp_path):
    recording = on_opencl(tmp_path, HERE / "on_opencl.c")
    assert recording.done.returncode == 0, recording.done.stderr
    assert found(recording, HERE / "on_opencl.c") == marked(HERE / "on_opencl.c")
    first = recording.findings[0]
    assert (first.start, first.end) == (256, 257)
    assert first.message == "clEnqueueReadBuffer reads bytes 1 to 257 of a 256-byte memory object"


@on_pocl
def test_an_ordinary_run_notes_nothing(tmp_path):
    recording = on_opencl(tmp_path, EXAMPLES / "host_leak.c", sanitize=False)
    assert recording.rows("memory") and not recording.rows("memory_calls")


@on_pocl
def test_without_line_tables_the_place_is_a_module_and_offset(tmp_path):
    [leak] = on_opencl(tmp_path, EXAMPLES / "host_leak.c", "-g0", "-no-pie").findings
    assert re.fullmatch(rf"{tmp_path}/program\+0x40[0-9a-f]+", leak.at.file) and leak.at.line is None
    assert (leak.repeats, leak.message) == (3, "12,288 bytes in 3 allocations are never freed")


@on_pocl
@pytest.mark.slow
def test_lines_are_the_programs_and_not_those_of_the_cpp_bindings(tmp_path):
    (source := tmp_path / "program.cpp").write_text("""
        #define CL_HPP_TARGET_OPENCL_VERSION 300
        #include <CL/opencl.hpp>
        int main() {
            char host[128] = {};
            cl::Buffer buffer(CL_MEM_READ_WRITE, 64); /* =made */
            cl::Buffer copy = buffer;
            cl::enqueueWriteBuffer(copy, true, 0, 128, host); /* !copy_out_of_bounds @made */
        }
    """)
    assert found(on_opencl(tmp_path, source), source) == marked(source)


@on_pocl
def test_pyopencl_gives_the_python_line_and_its_pools_are_no_leaks(tmp_path):
    source = """
        import ctypes, numpy as np, pyopencl as cl, pyopencl.tools

        context = cl.create_some_context(interactive=False)
        queue = cl.CommandQueue(context)
        pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
        for size in range(1, 2000, 100):
            cl.enqueue_copy(queue, pool.allocate(size), np.zeros(size, np.uint8))
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool))  # so that it holds its memory to the end
        buffer = cl.Buffer(context, 0, 64)  # =made
        buffer[:32].release()
        try:
            cl.enqueue_copy(queue, buffer, np.zeros(65, np.uint8))  # !copy_out_of_bounds @made
        except cl.LogicError:
            print("refused")
    """
    command = python_script(tmp_path, source)
    recording = sanitize(command)
    assert recording.done.stdout == "refused\n", recording.done.stderr
    assert found(recording, command[1]) == marked(command[1])
    actions = recording.rows("memory_calls", "action")
    assert actions.count("allocate") + actions.count("retain") > actions.count("free") and "exit" in actions


def test_the_simulated_ascend_runtime(tmp_path):
    recording = with_findings(run_simulated(tmp_path, HERE / "on_ascend.c", sanitize=True))
    assert found(recording, HERE / "on_ascend.c") == marked(HERE / "on_ascend.c")


def test_the_stand_in_for_cuda(tmp_path):
    env = build_stand_in(tmp_path)
    program = compile_native(tmp_path / "program", *HEADERS, HERE / "on_cuda.c", f"-L{tmp_path}", "-l:libcuda.so.1")
    assert found(sanitize([program], env=env), HERE / "on_cuda.c") == marked(HERE / "on_cuda.c")


def test_the_stand_in_for_hip_up_to_a_free_that_kills_the_program(tmp_path):
    source = """
        host, size = create_string_buffer(512), c_size_t
        made_by(hip.hipMalloc, size(64))  # a process that crashes has had no chance to free this
        hip.hipMalloc(byref(small := c_void_p()), size(256))  # =small
        hip.hipMemcpy(small, host, size(256), 1)
        hip.hipMemcpy(small, host, size(257), 1)  # !copy_out_of_bounds @small
        hip.hipMemsetD32(small, 0, size(65))  # !copy_out_of_bounds @small
        hip.hipMemcpy2DAsync(host, size(8), small, size(128), size(8), size(2), 2, None)
        hip.hipMemcpy2DAsync(host, size(8), small, size(128), size(8), size(3), 2, None)  # !copy_out_of_bounds @small
        hip.hipFree(small)  # =freed
        hip.hipMemcpyDtoH(host, small, size(8))  # !use_after_free @freed
        hip.hipFree(small)  # !double_free @freed
    """
    build_hip(tmp_path, "-DROCM_5")
    rocm = Rocm(tmp_path)
    command = rocm.program(tmp_path, source)
    recording = sanitize(command, env=rocm.env)
    assert recording.done.returncode == -signal.SIGABRT
    assert found(recording, command[1]) == marked(command[1])
