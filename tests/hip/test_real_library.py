"""Debian's libamdhip64, and conda-forge's. With no device calls fail, and must fail alike under the hooks."""

import ctypes.util
from pathlib import Path

import pytest

from hip.rocm import HERE
from interpose.hooked import record_unharmed
from optap.collectors.hijack.hip.tap import TAP
from support import ROOT, compile_native, execute, missing, python_script

HIP_6 = ROOT / "build/conda-hip/lib/libamdhip64.so.6"


@pytest.fixture(autouse=True)
def no_device(monkeypatch):
    if not Path("/usr/include/hip/hip_runtime_api.h").exists():
        missing("libamdhip64-dev is not installed")
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "-1")


def test_doctor_calls_it_untried():
    found, hooking, said = TAP.diagnose()
    assert (found, hooking) == (True, None) and "host calls are hooked" in said and "no device" in said


def test_a_program_behaves_the_same_and_each_call_is_recorded_with_its_status(tmp_path):
    program = compile_native(tmp_path / "real", HERE / "real_program.c", "-D__HIP_PLATFORM_AMD__", "-lamdhip64")
    recording = record_unharmed([program])
    printed = [(line.partition("(")[0], int(line.split()[-2])) for line in recording.outcome[1].splitlines()]
    assert len(printed) == 11
    assert recording.rows("runtime_calls", "name", "status") == printed
    assert recording.rows("kernels") == []
    assert any("HIP was loaded but no kernel launch" in warning for warning in recording.warnings)


@pytest.fixture
def hip_6():
    return HIP_6 if HIP_6.exists() else missing("conda-forge's HIP is not installed: run `make vendor-files`")


@pytest.mark.slow
def test_doctors_kernel_compiles(hip_6, tmp_path):
    source = """
        import ctypes, sys
        from optap.collectors.hijack.hip.trial_program import compile_kernel, find_compiler
        code = compile_kernel(find_compiler(ctypes.CDLL(sys.argv[1])), b"--gpu-architecture=gfx906")
        print(code[1:4].decode(), b"optap_trial.kd" in code)
    """
    for library in (ctypes.util.find_library("amdhip64"), hip_6):
        assert execute([*python_script(tmp_path, source), library]).stdout == "ELF True\n"


def test_a_tool_that_had_the_tracer_callback_keeps_its_calls(hip_6, tmp_path):
    """HIP tells the callback of a call before it finds that there is no device."""
    source = """
        from client import *
        from ctypes import *
        wanted, seen, domains = False, [], set()
        hip.hipApiName.restype = c_char_p
        leave = CFUNCTYPE(None, c_uint32, POINTER(c_uint64))(lambda operation, call: seen.append(call[0]))
        @CFUNCTYPE(c_int, c_uint32, c_uint32, POINTER(c_uint64))
        def tool(domain, operation, call):
            domains.add(domain)
            if domain != 3 or not wanted or hip.hipApiName(operation) != b"hipMemsetAsync":
                return -1
            call[0], call[192], call[193] = len(seen) + 1, 0, cast(leave, c_void_p).value
            return 0
        hip.hipRegisterTracerCallback(tool)
        for wanted in (False, True, False, True):
            print(hip.hipMemsetAsync(None, 0, c_size_t(8), None), hip.hipPeekAtLastError(), seen)
        hip.hipRegisterTracerCallback(None)
        assert seen == [1, 2]
        assert (2 in domains) == ("OPTAP_RINGS" in os.environ)  # only optap, in between, asks about tasks here
    """
    env = {"HIP_LIBRARY": hip_6, "PYTHONPATH": HERE, "PYTHONDONTWRITEBYTECODE": 1}
    recording = record_unharmed(python_script(tmp_path, source), env=env)
    assert recording.rows("runtime_calls", "name") == ["hipMemsetAsync"] * 4
