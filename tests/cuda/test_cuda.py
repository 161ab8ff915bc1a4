"""The CUDA probe on a stand-in libcupti. benchmarks/cuda_check.py is the check on a real GPU."""

import signal

import pytest

import optap
from commands.running import running
from cuda.nvidia import HEADERS, HERE, RELEASES, build_stand_in, program
from optap.collectors.probe.compiler import CORE_FOLDER
from support import ROOT, cli, compile_native, execute, need_program, profile, wait_until

PROBE = ROOT / "collectors/hijack/cuda"


@pytest.fixture(scope="module")
def session(tmp_path_factory, stand_in):
    folder = tmp_path_factory.mktemp("cuda")
    source = """
        import torch
        library = torch.library.Library("demo", "DEF")
        library.define("work(Tensor x) -> ()")
        def work(x):
            call("cudaLaunchKernel", "_Z5scalePff")
            for name in ("cudaMalloc", "cudaMemcpy", "cudaMemcpyPeer", "cudaMemset", "cudaGraphLaunch"):
                call(name)
        library.impl("work", work, "CPU")

        call("cudaDeviceSynchronize")  # starts the driver halfway through a call
        with capture(): launch("graph_node", "graph_node")
        torch.ops.demo.work(torch.ones(1))
        call("cuLaunchKernel", "by_the_driver"); call("cudaGetDevice"); call("cudaFree")
        assert call("cudaLaunchKernel") == 9
        if os.fork() == 0:
            sys.exit()
        assert os.wait()[1] == 0
    """
    return profile(folder, program(folder, source), env=stand_in).session


def test_the_device_is_described(session):
    [gpu] = session.devices.query("runtime == 'cuda' and ordinal == 1").itertuples()
    assert (gpu.ordinal, gpu.name, gpu.arch, gpu.family, gpu.cores) == (1, "Stand-in GPU", "sm_86", "Ampere", 108)
    assert gpu.uuid == "GPU-abababab-abab-abab-abab-abababababab"
    assert set(session.kernels["device"]) == set(session.memory.query("event != 'sample'")["device"]) == {gpu.device}


def test_kernels_are_tied_to_their_op_and_call(session):
    kernels = session.kernels.merge(session.runtime_calls, left_on="call", right_on="id", suffixes=("", "_call"))
    assert kernels[["name", "op_name", "name_call"]].astype(object).fillna("").values.tolist() == [
        ["scale(float*, float)", "demo::work", "cudaLaunchKernel"],
        ["graph_node", "demo::work", "cudaGraphLaunch"],
        ["graph_node", "demo::work", "cudaGraphLaunch"],
        ["by_the_driver", "", "cuLaunchKernel"],
    ]
    facts = ["duration_ns", "stream", "grid_x", "grid_y", "grid_z", "block_x", "timing", "engine"]
    assert kernels[facts].drop_duplicates().values.tolist() == [[1500, 7, 4, 3, 2, 128, "device", "gpu"]]


def test_copies_fills_and_allocations(session):
    assert session.transfers[["direction", "bytes", "duration_ns", "op_name"]].values.tolist() == [
        ["device_to_host", 64, 10, "demo::work"],
        ["peer_to_peer", 65, 20, "demo::work"],
        ["fill", 66, 30, "demo::work"],
    ]
    assert session.transfers["host_memory"].dropna().to_dict() == {0: "pageable"}
    assert session.memory.query("event != 'sample'")[["event", "address", "bytes"]].values.tolist() == [
        ["alloc", 0x7F0000000000, 4096],
        ["free", 0x7F0000000000, 4096],
    ]
    assert list(session.memory.query("event != 'sample'")["op"].notna()) == [True, False]


def test_each_call_is_reported_once_with_its_status(session):
    calls = session.runtime_calls
    assert calls["name"].value_counts()[["cudaLaunchKernel", "cuLaunchKernel"]].tolist() == [4, 1]
    assert "cudaGetDevice" not in set(calls["name"])
    assert list(calls["status"]) == [0] * (len(calls) - 1) + [9]


def test_failed_and_captured_launches_are_not_losses(session):
    integrity = session.integrity
    assert (integrity.finished, integrity.dropped, integrity.invalid, integrity.warnings) == (True, 0, 0, [])


@pytest.mark.slow
def test_cuptis_losses_and_unfinished_kernels_are_counted(tmp_path, stand_in):
    source = """
        driver.cuInit(0)
        for kernel in ["fine"] * 5000 + ["overflow"] * 3 + ["unfinished"] * 2:
            call("cudaLaunchKernel", kernel)
    """
    session = profile(tmp_path, program(tmp_path, source), env=stand_in).session
    assert (len(session.kernels), session.integrity.dropped, session.integrity.invalid) == (5000, 3, 2)
    assert session.kernels["call"].nunique() == 5000


@pytest.mark.slow
def test_a_hang_names_its_call_and_counts_the_kernels_never_reported(tmp_path, stand_in):
    source = "driver.cuInit(0); call('cudaLaunchKernel', 'stuck'); call('cudaDeviceSynchronize', 'hangs')"
    done = profile(tmp_path, program(tmp_path, source), env={**stand_in, "DEVICE_IS_BUSY": 1}, status=-signal.SIGKILL)
    assert list(done.session.runtime_calls.query("not finished")["name"]) == ["cudaDeviceSynchronize"]
    assert done.session.integrity.dropped == 1
    assert "never ended: cudaDeviceSynchronize" in done.stderr


@pytest.mark.slow
def test_kernels_are_stored_while_the_program_waits(tmp_path, stand_in):
    source = "driver.cuInit(0); call('cudaLaunchKernel', 'live'); print('waiting', flush=True); input()"
    with running("-o", tmp_path / "session", *program(tmp_path, source), env=stand_in) as run:
        run.expect("waiting")
        wait_until(lambda: len(optap.load(tmp_path / "session").kernels), "the kernel")
        assert run.poll() is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CUPTI_HELD_BY": "Nsight Systems"}, "another profiler or debugger holds CUPTI (Nsight Systems)"),
        ({"OPTAP_CUPTI": "/nowhere/libcupti.so"}, "libcupti was not found"),
    ],
)
def test_without_cupti_the_program_runs_and_optap_says_why_once(tmp_path, stand_in, variables, message):
    command = program(tmp_path, "driver.cuInit(0); print(call('cudaLaunchKernel', 'unseen'))")
    done = profile(tmp_path, command, env={**stand_in, **variables})
    assert done.stdout == "0\n"
    named, _stored, incomplete = done.stderr.splitlines()
    assert message in named and "session is incomplete" in incomplete


@pytest.mark.slow
def test_a_process_whose_script_names_another_tool_is_named(tmp_path, stand_in):
    (tmp_path / "tool.c").write_text("int InitializeInjection(void) { return 1; }")
    tool = compile_native(tmp_path / "tool.so", "-shared", "-fPIC", tmp_path / "tool.c")
    command = ["env", f"CUDA_INJECTION64_PATH={tool}", *program(tmp_path, "driver.cuInit(0)")]
    integrity = profile(tmp_path, command, env=stand_in).session.integrity
    assert integrity.unrecorded == 1 and f"CUDA_INJECTION64_PATH is set to '{tool}'" in integrity.warnings[0]


@pytest.mark.slow
def test_a_process_with_an_empty_environment_is_recorded(tmp_path, stand_in):
    kept = [f"{name}={value}" for name, value in stand_in.items()]
    command = ["env", "-i", *kept, *program(tmp_path, "driver.cuInit(0); call('cudaLaunchKernel', 'seen')")]
    assert list(profile(tmp_path, command).session.kernels["name"]) == ["seen"]


@pytest.mark.slow
def test_another_tools_injection_is_left_alone(tmp_path):
    done = profile(tmp_path, ["printenv", "CUDA_INJECTION64_PATH"], env={"CUDA_INJECTION64_PATH": "/tools/other.so"})
    assert done.stdout == "/tools/other.so\n" and "another profiler holds CUPTI" in done.stderr


@pytest.mark.slow
def test_a_program_that_starts_cuda_but_launches_nothing_gets_a_warning(tmp_path, stand_in):
    done = profile(tmp_path, program(tmp_path, "driver.cuInit(0)"), env=stand_in)
    assert "CUDA was loaded but no kernel launch was seen" in done.stderr


@pytest.mark.slow
def test_blocks_attach_before_and_after_cuda_has_started(tmp_path, stand_in):
    source = """
        import optap
        for name in ("first", "second"):
            with optap.profile() as session:
                driver.cuInit(0)
                call("cudaLaunchKernel", name)
            call("cudaLaunchKernel", "between")
            print(list(session.kernels["name"]), list(session.devices["name"])[1:], session.integrity.dropped)
    """
    done = execute(program(tmp_path, source), env=stand_in)
    assert done.stdout == "['first'] ['Stand-in GPU'] 0\n['second'] ['Stand-in GPU'] 0\n", done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("release", ["12.8", "13.3"])
def test_a_device_that_holds_every_buffer_costs_counted_records_and_no_crash(tmp_path, release):
    source = f"""
        driver.cuInit(0)
        cupti = ctypes.CDLL("{RELEASES[release][1]}")
        with capture(): launch("replayed")
        launch(*["early"] * (128 * 512 + 1))  # one more than the probe's buffers hold
        while {release == "12.8"} and cupti.kernels_enabled(): time.sleep(0.01)
        launch(*["lost"] * 2000); call("cudaGraphLaunch"); call("cudaMemcpy")
        print(cupti.buffers_held())
        ctypes.c_int.in_dll(cupti, "device_is_busy").value = 0
        while cupti.buffers_held() or not cupti.kernels_enabled(): time.sleep(0.01)
        launch("late")
    """
    done = profile(tmp_path, program(tmp_path, source), env={**build_stand_in(tmp_path, release), "DEVICE_IS_BUSY": 1})
    extra = int(release == "12.8")  # the buffer that it may not refuse
    assert int(done.stdout) == 128 + extra
    assert done.session.kernels["name"].value_counts().to_dict() == {"early": 128 * 512 + extra, "late": 1}
    assert done.session.integrity.dropped == 2003 - extra


@pytest.mark.slow
def test_a_fatal_error_says_why_the_rows_stop(tmp_path, stand_in):
    done = profile(tmp_path, program(tmp_path, "driver.cuInit(0); launch('a', 'fatal', 'b')"), env=stand_in)
    assert (list(done.session.kernels["name"]), done.session.integrity.finished) == (["a"], False)
    assert "fatal error CUPTI_ERROR_OUT_OF_MEMORY: no room for a device buffer" in done.stderr
    assert done.session.runtime_calls["finished"].all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "rows", "kept"), [(10, "kernels", [0, 1, 1]), (2, "fills", [1, 0, 1]), (49, "allocations", [1, 1, 0])]
)
def test_a_refused_kind_loses_only_its_own_rows(tmp_path, stand_in, kind, rows, kept):
    command = program(tmp_path, "driver.cuInit(0); launch('a'); call('cudaMemset'); call('cudaMalloc')")
    session = profile(tmp_path, command, env={**stand_in, "REFUSED_KIND": kind}).session
    assert [len(session.kernels), len(session.transfers), len(session.memory.query("event == 'alloc'"))] == kept
    assert f"CUDA's {rows} are not recorded" in "".join(session.integrity.warnings)
    assert (session.integrity.finished, session.integrity.dropped) == (rows == "allocations", 0)


@pytest.mark.slow
def test_cupti_11_8_is_found_in_a_conda_environment(tmp_path):
    env, lib = build_stand_in(tmp_path, "11.8"), tmp_path / "conda/lib"
    lib.mkdir(parents=True)
    (tmp_path / "libcupti.so.11.8").rename(lib / "libcupti.so.11.8")
    command = ["env", f"CONDA_PREFIX={lib.parent}", *program(tmp_path, "driver.cuInit(0); launch('first use')")]
    session = profile(tmp_path, command, env=env).session
    assert list(session.kernels["name"]) == ["first use"]
    assert session.overheads["call"].isna().tolist() == [True]  # its records end before that field


@pytest.mark.slow
@pytest.mark.parametrize(("version", "ending"), [(11080, "-cu11"), (12040, "-cu12"), (13000, "")])
def test_the_advice_names_the_wheel_for_the_driver(tmp_path, stand_in, version, ending):
    env = {**stand_in, "OPTAP_CUPTI": "/nowhere/libcupti.so", "DRIVER_VERSION": version}
    done = profile(tmp_path, program(tmp_path, "driver.cuInit(0)"), env=env)
    assert f"pip install nvidia-cuda-cupti{ending} beside" in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("is_set_inside", [False, True])
def test_an_injection_of_none_is_no_other_tool(tmp_path, stand_in, is_set_inside):
    command = [
        "env",
        *["CUDA_INJECTION64_PATH=none"] * is_set_inside,
        *program(tmp_path, "driver.cuInit(0); launch('a')"),
    ]
    session = profile(tmp_path, command, env={**stand_in, "CUDA_INJECTION64_PATH": "none"}).session
    assert (list(session.kernels["name"]), session.integrity.warnings) == (["a"], [])


@pytest.mark.slow
def test_doctor_sees_a_timed_kernel(stand_in):
    rows = cli("doctor", env=stand_in).stdout.splitlines()
    assert ["CUDA", "works"] in [row.split()[:2] for row in rows], rows


def test_nvtx_ranges(tmp_path):
    done = profile(tmp_path, [compile_native(tmp_path / "ranges", *HEADERS, HERE / "ranges.c", "-ldl")])
    ranges = done.session.ranges.assign(end_ns=lambda rows: rows["start_ns"] + rows["duration_ns"])
    assert list(ranges["name"]) == ["outer", "library:registered", "wide é长😀", "started", "mark", "left open"]
    assert list(ranges.sort_values("end_ns")["name"][:3]) == ["wide é长😀", "outer", "library:registered"]
    assert list(ranges["finished"]) == [True] * 5 + [False]


def test_the_probes_declarations_match_nvidias_headers(tmp_path):
    assert compile_native(tmp_path / "abi.o", "-c", *HEADERS, f"-I{PROBE}", HERE / "abi.c").exists()


@pytest.mark.slow
def test_it_builds_for_aarch64(tmp_path):
    flags = ["-O2", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", f"-I{CORE_FOLDER}", "-o", tmp_path / "probe.so"]
    done = execute([need_program("aarch64-linux-gnu-gcc"), *flags, *PROBE.glob("*.c")])
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
def test_graphs_and_copies_lost_to_an_abrupt_exit_are_not_passed_over(tmp_path, stand_in):
    source = """
        driver.cuInit(0)
        with capture(): launch("a")
        call("cudaGraphLaunch"); call("cudaMemcpy"); call("cudaMemset")
        os._exit(0)
    """
    integrity = profile(tmp_path, program(tmp_path, source), env={**stand_in, "DEVICE_IS_BUSY": 1}).session.integrity
    assert (integrity.finished, integrity.dropped) == (False, 3)


@pytest.mark.slow
def test_an_empty_graph_is_no_loss(tmp_path, stand_in):
    command = program(tmp_path, "driver.cuInit(0); call('cudaGraphLaunch')")
    assert profile(tmp_path, command, env=stand_in).session.integrity.dropped == 0


@pytest.mark.slow
def test_a_program_whose_main_thread_leaves_early_still_ends(tmp_path, stand_in):
    source = 'call("cudaMalloc"); call("cudaLaunchKernel", "only"); ctypes.CDLL(None).pthread_exit(None)'
    assert list(profile(tmp_path, program(tmp_path, source), env=stand_in).session.kernels["name"]) == ["only"]
