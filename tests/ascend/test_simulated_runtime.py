"""The simulated runtime, and the hooks above it."""

import sys

import pytest

from ascend.ascend_programs import HERE, ordinals, rows, run_together, stand_in_cann
from optap.hardware.catalog import catalog, find_device
from optap.hardware.identity import resolve
from support import ROOT, assert_one_clear_line, cli, compile_native, need_program, profile, python_script

pytestmark = pytest.mark.slow

CHIP = find_device("Ascend910B3")
PROGRAMS = ("launches", "costs", "streams", "memory", "errors", "devices", "ranges")

BY_CTYPES = """
    import ctypes, sys

    runtime = ctypes.CDLL(sys.argv[1])
    name, memory = ctypes.create_string_buffer(64), ctypes.c_void_p()
    assert runtime.rtSetDevice(2) == 0 and runtime.rtGetSocVersion(name, 64) == 0
    assert runtime.rtMalloc(ctypes.byref(memory), ctypes.c_uint64(4096), 0, 0) == 0
    print(name.value.decode(), end="")
"""

UNDER_TORCH = """
    import ctypes, sys, torch

    operators = ctypes.CDLL(sys.argv[1])
    assert ctypes.CDLL("libascendcl.so").aclrtSetDevice(0) == 0

    @torch.library.custom_op("npu::matmul", mutates_args=())
    def matmul(x: torch.Tensor) -> None:
        size, executor = ctypes.c_uint64(), ctypes.c_void_p()
        outputs = ctypes.byref(size), ctypes.byref(executor)
        operators.aclnnMatmulGetWorkspaceSize(1, 2, 3, 4, 5, ctypes.c_double(5), *outputs)
        assert operators.aclnnMatmul(None, size, executor, None) == 0

    matmul(torch.ones(1))
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("simulated")
    cann = stand_in_cann(folder / "cann")
    compile_native(folder / "device.o", "-c", HERE / "device_code.c")
    linked = [f"-L{cann}", "-lopapi", "-lruntime", f"-I{ROOT}/collectors/simulator/ascend/include", "-ldl"]
    for name, tags in {"rpath": "--disable-new-dtags", "runpath": "--enable-new-dtags"}.items():
        compile_native(folder / name, HERE / "names_its_chip.c", *linked, f"-Wl,{tags},-rpath,{cann}")
    by_ctypes = " ".join(python_script(folder, BY_CTYPES))
    build = f"{need_program('cc')} -Wall -Wextra -Werror -pthread"
    return run_together(
        folder,
        {
            **{name: f"./programs {name} device.o" for name in PROGRAMS},
            "example": "./example",
            "rpath": "./rpath",
            "runpath": "./runpath",
            "by_name": f"{by_ctypes} libruntime.so",
            "by_path": f"{by_ctypes} {cann}/libruntime.so",
            "by_absent_path": f"{by_ctypes} {folder}/nowhere/libruntime.so",
        },
        before=f"{build} {HERE}/on_simulator.c -lascendcl -lruntime -ldl -o programs\n"
        f"{build} {ROOT}/examples/ascend/scale_and_add.c -lascendcl -lruntime -o example",
        flags=["--simulate", "ascend910b3"],
    )


def test_the_example_builds_without_cann_and_computes(runs):
    example = runs["example"]
    assert example.output == "Ascend910B3: 1048576 of 1048576 results are right\n"
    assert rows(example.kernels, "name", "engine") == [("scale_and_add", "ai_vector")] * 10
    assert sorted(example.transfers.direction) == ["device_to_host", "fill", "host_to_device"]
    assert example.memory.groupby("event", observed=True).bytes.sum().to_dict() == {"alloc": 12 << 20, "free": 12 << 20}


def test_everything_is_marked_simulated_and_nothing_is_lost(runs):
    session = runs["session"]
    assert set(session.kernels.timing) == set(session.transfers.timing) == {"simulated"}
    devices = session.devices.query("runtime == 'ascend'")
    assert set(rows(devices, "name", "vendor", "family", "simulated", "cores", "memory_bytes")) == {
        ("Ascend910B3", "huawei", "910B", True, 20, 64 << 30)
    }
    assert (session.integrity.dropped, session.integrity.invalid) == (0, 0)


@pytest.mark.parametrize("way", ["rpath", "runpath", "by_name", "by_path", "by_absent_path"])
def test_it_replaces_the_runtime_however_that_is_found(runs, way):
    assert runs[way].output == "Ascend910B3"  # the stand-in would say 910B1
    assert list(runs[way].devices.ordinal) == [2]
    assert list(runs[way].memory.bytes) == [4096]


def test_every_launch_form_gives_one_named_kernel(runs):
    run = runs["launches"]
    calls = run.runtime_calls.set_index("id").name
    assert rows(run.kernels.assign(by=run.kernels.call.map(calls)), "grid_x", "by", "name", "engine") == [
        (1, "rtKernelLaunch", "early", "ai_vector"),
        (2, "rtKernelLaunchWithFlag", "early", "ai_vector"),
        (3, "rtKernelLaunchWithFlagV2", "early", "ai_vector"),
        (4, "rtKernelLaunchWithHandle", "Add_0f3a_1", "ai_core"),
        (5, "rtKernelLaunchWithHandleV2", "Attention_9c_266_mix_aic", "mixed"),
        (6, "rtKernelLaunchWithHandleV2", "kernel_7", "ai_core"),  # from a truncated image
        (7, "rtAicpuKernelLaunchExWithArgs", "NonZero", "ai_cpu"),
        (8, "aclrtLaunchKernel", "Add_0f3a_1", "ai_vector"),
        (9, "aclrtLaunchKernelV2", "Add_0f3a_11", "ai_core"),
        (10, "aclrtLaunchKernelWithConfig", "Add_0f3a_11", "ai_core"),
        (11, "aclrtLaunchKernelWithHostArgs", "Attention_9c_266", "mixed"),
        (12, "aclrtLaunchKernelWithArgsArray", "Add_0f3a_1", "ai_vector"),
        (13, "rtsLaunchKernelWithHostArgs", "Add_0f3a_1", "ai_vector"),
    ]


def test_kernel_time_follows_the_catalog(runs):
    memory_ns = (1536 << 20) / CHIP.memory_gb_per_s
    work_ns = [memory_ns, memory_ns * 4, 1e12 / (CHIP.matrix_tflops * 1e3)]  # the second uses a quarter of the cores
    assert list(runs["costs"].kernels.duration_ns) == [round(CHIP.launch_ns + each) for each in work_ns]


def test_streams_overlap_unless_an_event_orders_them(runs):
    kernels = runs["streams"].kernels.set_index("grid_x")
    start, end = kernels.start_ns, kernels.start_ns + kernels.duration_ns
    assert start[80] == end[40] and start[120] < end[40] and start[160] == end[80]
    assert kernels.stream[40] == kernels.stream[80] != kernels.stream[120]
    assert float(runs["streams"].output) == pytest.approx(kernels.duration_ns[80] / 1e6, abs=1e-5)


def test_memory_works_and_each_call_is_reported_once_by_its_outer_layer(runs):
    run = runs["memory"]
    assert run.output == "abc..efg.. 64 64"
    assert list(run.runtime_calls.sort_values("start_ns").name) == [
        *("rtDevBinaryRegister", "rtFunctionRegister", "aclrtSetDeviceImpl", "aclrtMallocImpl", "rtMalloc"),
        *("aclrtMemset", "aclrtMemcpy", "aclrtMemcpy2dAsync", "rtMemcpy", "aclrtFree", "rtFree"),
    ]
    assert rows(run.transfers.sort_values("call"), "direction", "bytes") == [
        ("fill", 64),
        ("host_to_device", 8),
        ("device_to_device", 6),
        ("device_to_host", 10),
    ]
    assert rows(run.memory, "event", "bytes") == [("alloc", 64)] * 2 + [("free", 64)] * 2


def test_failed_calls_keep_their_codes_and_leave_no_device_rows(runs):
    run = runs["errors"]
    assert set(run.runtime_calls.status) == {0, 100002, 107000, 107001, 107002, 107003, 207001}
    assert run.kernels.empty and run.transfers.empty
    assert rows(run.memory, "event", "bytes") == [("alloc", 32), ("free", 32)]
    assert list(run.devices.ordinal) == [0]


def test_records_keep_the_device_asked_for_in_threads_and_children(runs):
    run = runs["devices"]
    assert ordinals(run, run.kernels) == list(run.kernels.grid_x) == [5, 3, 3]
    assert sorted(run.devices.ordinal) == [3, 3, 5]
    assert not run.devices.duplicated(["pid", "ordinal"]).any()


def test_mstx_ranges(runs):
    assert sorted(rows(runs["ranges"].ranges, "name", "finished")) == [
        ("left open", False),
        ("loader:read", True),
        ("mark", True),
        ("step", True),
    ]


def test_kernels_are_tied_to_their_aclnn_and_pytorch_ops(tmp_path):
    command = [*python_script(tmp_path, UNDER_TORCH), stand_in_cann(tmp_path) / "libopapi.so"]
    session = profile(tmp_path, command, flags=["--simulate", "Ascend310P3"]).session
    assert rows(session.kernels, "name", "op_name", "grid_x") == [
        ("Cast", "aclnnMatmul", 1),
        ("MatMul", "aclnnMatmul", 20),
    ]
    summary = session.op_summary().set_index("name")
    assert (
        summary.device_ns["npu::matmul"] == summary.self_device_ns["aclnnMatmul"] == session.kernels.duration_ns.sum()
    )
    assert "310P" in set(session.devices.family)


@pytest.mark.parametrize(
    ("name", "advice"),
    [("Acsend910B3", "did you mean Ascend910B3?"), ("zzz", "choose from H100")],
)
def test_a_device_that_cannot_be_simulated_is_refused(tmp_path, name, advice):
    done = cli("run", "-o", tmp_path / "session", "--simulate", name, "--", sys.executable, "-c", "print('ran')")
    assert_one_clear_line(done, advice)
    assert not done.stdout and len(done.stderr) < 200


def test_the_catalog_has_every_ascend_family():
    chips = [model for model in catalog().values() if model.vendor == "huawei"]
    assert {resolve(chip.target).family for chip in chips} == {"910", "910B", "910_93", "310P", "310B", "950"}
    assert all(chip.target == chip.name and chip.max_events >= 1023 for chip in chips)
