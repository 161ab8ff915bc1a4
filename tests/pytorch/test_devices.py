"""What the probe does for an accelerator, on a stand-in backend."""

from importlib.util import find_spec
from pathlib import Path

import pytest

from optap.collectors.probe.compiler import CORE_FOLDER, build_core
from support import ROOT, compile_native, profile, python_script

pytestmark = pytest.mark.slow  # the backend is built against PyTorch's headers


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder, torch = tmp_path_factory.mktemp("device"), Path(find_spec("torch").origin).parent
    flags = ["-std=c++20", "-shared", "-fPIC", "-DNDEBUG", "-isystem", torch / "include", f"-I{CORE_FOLDER}"]
    source = ROOT / "tests/pytorch/stand_in_device.cpp"
    backend = compile_native(folder / "backend.so", *flags, source, build_core(), f"-L{torch}/lib", "-lc10")
    program = f"""
        import ctypes, time, torch
        backend = ctypes.CDLL({str(backend)!r})

        def launching_backend(graph, inputs):
            return lambda *arguments: (backend.launch(), graph(*arguments))[1]

        compiled = torch.compile(lambda x: x.sin().cos(), backend=launching_backend, dynamic=True)
        for size in (4, 5, 6):
            assert compiled(torch.ones(size)).equal(torch.ones(size).sin().cos())

        def let_a_sample_pass():
            until = time.monotonic() + 0.005  # they are a millisecond apart
            while time.monotonic() < until:
                torch.ones(1)
            torch.ones(1)

        def run_op(name, work):
            library.define(f"{{name}}() -> ()")
            library.impl(name, work, "CompositeExplicitAutograd")
            getattr(torch.ops.stand_in, name)()

        library = torch.library.Library("stand_in", "DEF")
        for allocated, reserved in ((100, 512), (300, 1024)):
            backend.hold(allocated, reserved)
            let_a_sample_pass()
        run_op("spike", lambda: (backend.hold(900, 1024), backend.hold(200, 1024), None)[2])
        let_a_sample_pass()

        def report(*changes):
            for block, mebibytes in changes:
                backend.report(ctypes.c_void_p(block), ctypes.c_int64(mebibytes << 20))

        run_op("weights", lambda: report((1, 2)))
        run_op("early", lambda: report((2, 8)))
        run_op("kept", lambda: report((3, 8), (2, -8)))
        with torch.profiler.profile(profile_memory=True) as peer:
            run_op("temporary", lambda: report((4, 100), (4, -100)))
        sizes = [event.nbytes() >> 20 for event in peer.profiler.kineto_results.events() if event.nbytes()]
        assert sizes == [100, -100]
        run_op("greedy", lambda: (backend.fail(ctypes.c_int64(5 << 30)), None)[1])
    """
    return profile(folder, python_script(folder, program)).session


def on_device(session, frame, ordinal):
    return frame.merge(session.devices.query("runtime == 'other' and ordinal == @ordinal")[["device"]])


def test_a_silent_allocator_gives_its_true_peak_and_the_op_that_made_it(session):
    samples = on_device(session, session.memory, 1)
    assert samples[["bytes", "reserved_bytes"]].values.tolist() == [[100, 512], [300, 1024], [900, 1024], [200, 1024]]
    summary = on_device(session, session.memory_summary(), 1)
    assert summary[["allocator", "peak_bytes", "peak_op"]].values.tolist() == [["pytorch", 900, "stand_in::spike"]]


def test_a_reporting_allocator_gives_its_peak_and_the_blocks_in_it(session):
    summary = on_device(session, session.memory_summary(), 0)
    assert summary[["peak_bytes", "last_bytes", "peak_op"]].values.tolist() == [
        [110 << 20, 10 << 20, "stand_in::temporary"]
    ]
    assert on_device(session, session.memory_holders(), 0)[["name", "bytes"]].values.tolist() == [
        ["stand_in::temporary", 100 << 20],
        ["stand_in::kept", 8 << 20],
        ["stand_in::weights", 2 << 20],
    ]


def test_a_reporting_allocator_gives_its_failures_and_the_lines_that_held_memory(session):
    failures = session.out_of_memory()[["name", "function", "bytes", "allocated_bytes", "reserved_bytes"]]
    assert failures.values.tolist() == [["stand_in::greedy", "<lambda>", 5 << 30, 11 << 20, 1 << 30]]
    holders = session.out_of_memory_holders()
    assert list(holders["bytes"]) == [10 << 20, 1 << 20] and holders["function"][0] == "report"


def test_a_compiled_region_is_one_op_that_owns_its_kernels(session):
    regions = session.ops[session.ops["name"].str.startswith("Torch-Compiled Region")]
    assert len(regions) == 3
    assert list(session.kernels["op"]) == list(regions["id"])
    assert session.op_summary().set_index("name")["self_device_ns"][regions["name"].iloc[0]] == 3000
    assert session.integrity.warnings == []


def test_a_compilation_is_one_op_with_none_inside(session):
    ops = session.ops
    compiling = ops[ops["name"] == "torch.compile: compiling"]
    assert len(compiling) == len(session.ranges.query("name == 'torch.compile: compiling'")) == 1
    assert not ops["parent"].isin(compiling["id"]).any()
    assert session.op_summary().set_index("name")["calls"]["aten::sin"] == 6
