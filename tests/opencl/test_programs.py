"""Programs written by others, and each way of reaching OpenCL, on PoCL."""

import json
import re
import subprocess
import sys
from contextlib import closing

import pytest

from interpose.hooked import Recording, prepared, record
from optap.collectors.hijack.collector import HijackCollector
from optap.collectors.hijack.opencl import trial_program
from optap.collectors.hijack.opencl.tap import TAP
from optap.plugins import Options
from support import execute, need_program, profile, python_script, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("pocl")]

PYOPENCL = """
import json, sys, warnings
import numpy as np, optap.errors, pyopencl as cl

def start(name="twice", flags=0):
    context = cl.Context(cl.get_platforms()[0].get_devices()[:1])
    queue = cl.CommandQueue(context, properties=flags)
    source = f"kernel void {name}(global float *x) {{ x[get_global_id(0)] *= 2; }}"
    kernel = cl.Kernel(cl.Program(context, source).build(), name)
    buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.ones(256, np.float32))
    return queue, buffer, lambda **options: kernel(queue, (256,), (64,), buffer, **options)
"""


def pyopencl_script(folder, source):
    command = python_script(folder, source)
    script = folder / "program.py"
    script.write_text(PYOPENCL + script.read_text())
    return command


def assert_whole(session):
    integrity = session.integrity
    assert (integrity.finished, integrity.dropped, integrity.invalid) == (True, 0, 0)
    launches = session.runtime_calls.query("name == 'clEnqueueNDRangeKernel' and status == 0")
    assert sorted(session.kernels.call) == sorted(launches.id)


def test_waits_name_the_queue_and_the_command_that_they_are_for(tmp_path):
    source = """
        queue, buffer, launch = start()
        other, user = cl.CommandQueue(queue.context), cl.UserEvent(queue.context)
        first = launch()
        launch(wait_for=[first, user])  # neither is another queue's
        fill = cl.enqueue_fill_buffer(other, buffer, np.float32(0), 0, 4, wait_for=[first])
        user.set_status(cl.command_execution_status.COMPLETE)
        fill.wait()
        queue.finish()
    """
    session = profile(tmp_path, pyopencl_script(tmp_path, source)).session
    first, fill = session.kernels["call"].min(), session.transfers["call"].iloc[0]
    rows = session.syncs[["kind", "stream", "awaited_stream", "awaited_call"]].astype(object).fillna(-1)
    assert rows.to_numpy().tolist()[:3] == [["stream_wait", 1, 0, first], ["event", -1, 1, fill], ["stream", -1, 0, -1]]
    assert session.syncs["call"].iloc[0] == fill


def test_clpeak(tmp_path):
    done = profile(tmp_path, [need_program("clpeak"), "--kernel-latency"])
    assert re.search(r"Kernel launch latency : [\d.]+ us", done.stdout)
    assert len(done.session.kernels) > 1000
    assert all(name.startswith("global_bandwidth") for name in done.session.kernels.name.unique())
    assert_whole(done.session)


def test_clblasts_own_test_passes_alike(tmp_path):
    command = [need_program("clblast_test_xswap")]
    done = profile(tmp_path, command)
    assert done.stdout == execute(command).stdout
    passed = sum(map(int, re.findall(r"(\d+) test\(s\) passed", done.stdout)))
    assert len(done.session.kernels) == passed > 0
    assert set(done.session.kernels.name) == {"Xswap", "XswapFast"}
    memory = done.session.memory.groupby("event", observed=True).bytes.sum()
    assert memory["alloc"] == memory["free"]
    assert_whole(done.session)


def test_a_loader_that_is_opened_closed_and_opened_again(build, tmp_path):
    session = profile(tmp_path, [build("opened", "-ldl")]).session
    assert list(session.transfers.bytes) == [64, 64]


def test_commands_are_still_watched_after_a_second_loader_has_closed(tmp_path):
    program = """
        import ctypes, os
        queue, buffer, run = start("late", cl.command_queue_properties.PROFILING_ENABLE)
        # What the Khronos loader does to a layer as it is opened and closed.
        layer = ctypes.CDLL(os.environ["OPENCL_LAYERS"])
        below, count, hooks = (ctypes.c_void_p * 149)(), ctypes.c_uint(), ctypes.c_void_p()
        assert layer.clInitLayerWithProperties(len(below), below, ctypes.byref(count), ctypes.byref(hooks), None) == 0
        assert layer.clDeinitLayer() == 0
        gate = cl.UserEvent(queue.context)
        cl.enqueue_barrier(queue, [gate])
        event = run()
        queue.flush()
        gate.set_status(cl.command_execution_status.COMPLETE)
        os.read(0, 1)
    """
    with closing(HijackCollector(Options())) as collector:
        environment, recording = prepared(collector), Recording(collector)
        with subprocess.Popen(pyopencl_script(tmp_path, program), env=environment, stdin=subprocess.PIPE):
            assert wait_until(lambda: recording.collect().rows("kernels", "name"), "the kernel") == ["late"]


@pytest.mark.lowest
def test_pyopencl_beside_ctypes_on_the_systems_loader(tmp_path):
    program = """
        from optap.collectors.hijack.opencl import trial_program
        queue, buffer, run = start("long" * 40, cl.command_queue_properties.PROFILING_ENABLE)
        events = [run() for _ in range(5)]
        assert trial_program.main().startswith("ran")
        result = np.empty(256, np.float32)
        cl.enqueue_copy(queue, result, buffer)
        assert (result == 32).all()
        print(json.dumps([event.profile.end - event.profile.start for event in events]))
    """
    done = profile(tmp_path, pyopencl_script(tmp_path, program))
    kernels = done.session.kernels.sort_values("start_ns")
    assert list(kernels[kernels.name == "long" * 40].duration_ns) == json.loads(done.stdout.splitlines()[-1])
    assert (kernels.name == "trial").sum() == 1
    assert_whole(done.session)


def test_work_is_tied_to_the_pytorch_op_that_launched_it(tmp_path):
    program = """
        import torch
        queue, buffer, run = start()

        def twice(tensor):
            scratch = cl.Buffer(queue.context, 0, 333)
            run()
            cl.enqueue_copy(queue, tensor.numpy(), buffer)
            return tensor

        library = torch.library.Library("demo", "DEF")
        library.define("twice(Tensor x) -> Tensor")
        library.impl("twice", twice, "CPU")
        assert torch.ops.demo.twice(torch.empty(256)).sum() == 512
        run().wait()
    """
    session = profile(tmp_path, pyopencl_script(tmp_path, program)).session
    (op,) = session.ops.query("name == 'demo::twice'").id
    inside, outside = session.kernels.sort_values("start_ns").itertuples()
    assert (inside.op, inside.op_name) == (op, "demo::twice")
    assert session.kernels.op.isna().sum() == 1 and outside.name == "twice"
    assert list(session.transfers.op) == [op]
    assert list(session.memory.query("bytes == 333").op) == [op, op]
    device_ns = session.op_summary().set_index("name").self_device_ns["demo::twice"]
    assert device_ns == inside.duration_ns + session.transfers.duration_ns.sum()


def test_profile_blocks_record_once_opencl_has_started_in_one(tmp_path):
    program = """
        warnings.simplefilter("error", optap.errors.OptapWarning)
        with optap.profile() as first:
            queue, buffer, run = start()
            run().wait()
        run().wait()
        gate = cl.UserEvent(queue.context)
        with warnings.catch_warnings(record=True), optap.profile() as second:
            warnings.simplefilter("always")
            run()
            run().wait()
            run(wait_for=[gate])
        gate.set_status(cl.command_execution_status.COMPLETE)
        queue.finish()
        for session in (first, second):
            print(len(session.kernels), session.integrity.dropped, session.devices.runtime.eq("opencl").sum())
    """
    done = execute(pyopencl_script(tmp_path, program))
    assert done.stdout == "1 0 1\n2 1 1\n", done.stderr


def test_a_late_profile_block_names_the_remedy_only_once_opencl_has_started(tmp_path):
    program = """
        with optap.profile():
            pass
        print("started", file=sys.stderr)
        queue, buffer, run = start()
        with optap.profile() as session:
            run().wait()
        print(len(session.kernels))
    """
    done = execute(pyopencl_script(tmp_path, program))
    before, after = done.stderr.split("started\n")
    assert "OpenCL" not in before
    assert "OpenCL is not recorded" in after and "optap run" in after
    assert done.stdout == "0\n"


def test_doctor_records_a_launch():
    found, hooking, detail = TAP.diagnose()
    assert found and hooking
    assert execute([sys.executable, trial_program.__file__]).stdout == f"ran {detail}\n"


def test_doctor_without_a_driver(tmp_path, monkeypatch):
    monkeypatch.setenv("OCL_ICD_VENDORS", str(tmp_path))
    found, hooking, detail = TAP.diagnose()
    assert (found, hooking) == (False, None) and "install" in detail


def test_a_program_whose_loader_ignores_layers_is_named(build):
    source = "import pyopencl as cl; cl.CommandQueue(cl.create_some_context(False))"
    recording = record([sys.executable, "-c", source], env={"LD_PRELOAD": build("no_layers", "-shared", "-fPIC")})
    [warning] = recording.warnings
    assert "has not loaded optap's layer" in warning


def test_doctor_with_a_loader_that_ignores_layers(build, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", str(build("no_layers", "-shared", "-fPIC")))
    found, hooking, detail = TAP.diagnose()
    assert (found, hooking) == (True, False) and "ocl-icd 2.3" in detail
