"""Debian's libamdhip64. With no device its calls fail, and must fail the same way under the hooks."""

from pathlib import Path

import pytest

from hip.rocm import HERE
from interpose.hooked import record_unharmed
from optap.collectors.hijack.hip.tap import TAP
from support import compile_native, missing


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
