"""HIP through what users call: `optap run`, `optap.profile()` and the diagnosis of `optap doctor`."""

import json

import pytest

from hip.rocm import SCALE, UNKNOWN_HIP
from optap.collectors.hijack.hip.tap import TAP
from optap.collectors.probe.compiler import build_core
from optap.collectors.ring.folder import RingFolder
from support import execute, profile, python_script


@pytest.mark.slow
def test_a_kernel_belongs_to_the_pytorch_op_that_launched_it(rocms, tmp_path):
    source = """
        import torch
        stub, library = register(), torch.library.Library("stand_in", "DEF")
        library.define("scale(Tensor x) -> ()")
        library.impl("scale", lambda x: launch(stub) or None, "CPU")
        torch.ops.stand_in.scale(torch.ones(1))
        launch(stub)
    """
    rocm = rocms["whole"]
    session = profile(tmp_path, rocm.program(tmp_path, source), env=rocm.env).session
    kernels, ops = session.kernels.sort_values("start_ns"), session.ops.set_index("id")
    assert list(zip(kernels.name, kernels.timing, strict=True)) == [(SCALE, "device")] * 2
    assert ops.name[kernels.op.iloc[0]] == "stand_in::scale"
    assert kernels.op.isna().tolist() == [False, True]


BLOCKS = """
    import json, warnings, optap
    {before}
    for _ in range({blocks}):
        with warnings.catch_warnings(record=True) as said, optap.profile() as session:
            warnings.simplefilter("always")
            from client import *
            hip.hipGetDevice(byref(ctypes.c_int()))
            launch(register())
        launch(register())
        kernels = session.kernels.merge(session.devices[["device", "ordinal"]])
        print(json.dumps([kernels[["name", "timing", "ordinal"]].values.tolist(), [str(one.message) for one in said]]))
"""


def blocks(rocm, folder, before, count=1, **variables):
    done = execute(
        python_script(folder, BLOCKS.format(before=f"import ctypes; {before}", blocks=count)), env=rocm.env | variables
    )
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.slow
@pytest.mark.parametrize("installation", ["wheel", "whole"])
def test_profile_blocks_have_device_times_if_hip_starts_in_the_first(rocms, tmp_path, installation):
    assert blocks(rocms[installation], tmp_path, "pass", count=2) == [[[[SCALE, "device", 0]], []]] * 2


RUNNING = "import client; client.hip['hipSetDevice'](1)"


@pytest.mark.slow
@pytest.mark.parametrize("installation", ["wheel", "whole"])
def test_a_profile_block_has_device_times_from_a_running_hip(rocms, tmp_path, installation):
    assert blocks(rocms[installation], tmp_path, RUNNING) == [[[[SCALE, "device", 1]], []]]


@pytest.mark.slow
def test_a_profile_block_that_cannot_have_device_times_says_how_to_get_them(rocms, tmp_path):
    ((kernels, (warning,)),) = blocks(rocms["whole"], tmp_path, RUNNING, **UNKNOWN_HIP)
    assert kernels == [[SCALE, "enqueue", 1]]
    assert "enqueue times only" in warning and "optap run" in warning


@pytest.mark.parametrize(
    ("installation", "variables", "works", "detail"),
    [
        ("whole", {}, True, "2 device(s)"),
        ("whole", {"SDK_REFUSAL": "16", **UNKNOWN_HIP}, False, "failed with status 16"),
        ("whole", {"SDK_LOST_TASK": "1"}, False, "a kernel ran and got no device time"),
        ("whole", {"SDK_UNTIMED_TASK": "1"}, False, "a kernel ran and got no device time"),
        ("whole", {"HIP_NO_DEVICE": "1"}, None, "finds no device"),
        ("wheel", {}, True, "2 device(s)"),
        ("wheel", UNKNOWN_HIP, False, "a kernel ran and got no device time"),
        ("old", {}, None, "no libhiprtc"),
    ],
)
def test_hip_is_said_to_work_only_once_a_kernel_is_timed(rocms, monkeypatch, installation, variables, works, detail):
    for name, value in (variables | {"LD_LIBRARY_PATH": str(rocms[installation].folder)}).items():
        monkeypatch.setenv(name, value)
    found, hooking, said = TAP.diagnose()
    assert (found, hooking) == (True, works) and detail in said


@pytest.mark.parametrize("loaded", [True, False])
def test_attaching_without_hooks_warns_only_if_hip_is_loaded(rocms, tmp_path, loaded):
    source = f"""
        from optap.collectors.hijack.hip.tap import TAP
        from optap.plugins import Options
        if {loaded}:
            import client
        with TAP.attach(Options()):
            pass
    """
    folder = RingFolder()
    variables = {"OPTAP_RINGS": folder.address, "OPTAP_PROBE_CORE": build_core()}
    done = execute(python_script(tmp_path, source), env=rocms["old"].env | variables)
    said = [message.text for message in folder.inbox.take()[1]]
    folder.remove()
    assert done.returncode == 0, done.stderr
    assert said == ["HIP is loaded but could not be hooked; start the program with `optap run`"] * loaded


def test_the_diagnosis_of_a_broken_library_gives_the_loaders_reason(tmp_path, monkeypatch):
    (tmp_path / "libamdhip64.so.6").write_text("not a library")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    found, hooking, said = TAP.diagnose()
    assert (found, hooking) == (True, None) and "file too short" in said
