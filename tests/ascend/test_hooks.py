"""The hooks above a stand-in for CANN, where times come from msPTI, events or the enqueue."""

import re
import subprocess

import pytest

import optap
from ascend.ascend_programs import HEADERS, HERE, library, ordinals, rows, run_together, stand_in_cann
from optap.collectors.hijack.ascend.tap import TAP
from optap.collectors.hijack.watcher.carrying import build_watcher
from optap.collectors.probe.compiler import build_core
from optap.collectors.probe.messages import RINGS_VARIABLE
from optap.collectors.simulator.ascend.runtime import replace_runtime
from optap.plugins import Options
from support import OPTAP, ROOT, compile_native, environment, execute, need_program, profile, python_script, wait_until

MSPTI = "LD_LIBRARY_PATH=mspti:cann"
EARLY_MSPTI = "LD_LIBRARY_PATH=early:cann"
PLAIN = ["long", "short", "Cast", "MatMul"]

IN_A_BLOCK = """
    import ctypes, optap, sys

    def load():
        runtime = ctypes.CDLL("libruntime.so")
        assert runtime.rtSetDevice(3) == 0
        return runtime

    early = load() if sys.argv[1] == "early" else None
    with optap.profile() as session:
        assert (early or load()).rtKernelLaunch(b"kernel", 30000, None, 0, None, None) == 0
    devices = session.devices.set_index("device")
    print(*session.kernels.timing, *devices.ordinal[session.kernels.device], session.integrity.dropped)
"""

INSIDE_CANNS_PROFILER = """
    import ctypes, optap, sys

    runtime = ctypes.CDLL("libruntime.so")
    if sys.argv[1] == "profiling":
        assert ctypes.CDLL("libmsprofiler.so").aclprofInit(b".", 1) == 0
    with optap.profile() as session:
        assert runtime.rtSetDevice(0) == runtime.rtKernelLaunch(b"kernel", 10, None, 0, None, None) == 0
    print(*session.kernels.timing, runtime.stand_in_profiled_tasks())
"""

GOES_ON_AFTER_A_BLOCK = """
    import ctypes, optap
    from support import wait_until

    runtime = ctypes.CDLL("libruntime.so")
    with optap.profile():
        assert runtime.rtSetDevice(0) == 0
    for _ in range(70000):
        assert runtime.rtKernelLaunch(b"kernel", 1, None, 0, None, None) == 0
    wait_until(ctypes.CDLL("libmspti.so").stand_in_joined_its_threads, "a flush")
"""

CLOSES_THE_RUNTIME = """
    import _ctypes, ctypes, time

    runtime = ctypes.CDLL("libruntime.so")
    assert runtime.rtSetDevice(0) == runtime.rtKernelLaunch(b"kernel", 100000, None, 0, None, None) == 0
    _ctypes.dlclose(runtime._handle)
    time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    cann = stand_in_cann(folder / "cann")
    runtime, profapi = cann / "libruntime.so", cann / "libprofapi.so"
    library(folder / "mspti/libmspti.so", "stand_in_mspti.c", profapi)
    library(folder / "early/libmspti.so", "stand_in_mspti.c", profapi, "-DEARLY_RELEASE", "-ldl")
    library(folder / "eventless/libruntime.so", "stand_in_runtime.c", profapi, "-DWITHOUT_EVENTS")
    library(cann / "libmsprofiler.so", "stand_in_profapi.c", profapi, "-DFRONT_END")
    library(folder / "acl/libascendcl.so", "stand_in_ascendcl.c", runtime, profapi)
    library(folder / "operators/libopapi.so", "stand_in_ascendcl.c", runtime, "-DWITH_OPERATORS")
    linked = ["-lopapi", "-lhccl", "-lhcomm", "-lruntime", "-lmsprofiler", "-lprofapi", "-ldl"]
    compile_native(folder / "app", HERE / "on_stand_in.c", f"-I{HEADERS}", f"-L{cann}", *linked)
    return folder


def run_apps(folder, built, commands, **options):
    for name in ("app", "cann", "mspti", "early", "eventless"):
        (folder / name).symlink_to(built / name)
    return run_together(folder, commands, env={"LD_LIBRARY_PATH": "cann"}, **options)


@pytest.fixture(scope="module")
def runs(tmp_path_factory, built):
    both = {
        f"{program} {timing}": f"{setting} ./app {program}"
        for program in ("plain", "threads", "forks", "graph", "collectives", "grouped", "random_tasks")
        for timing, setting in {"event": "", "device": MSPTI}.items()
    }
    others = {
        "plain enqueue": "LD_LIBRARY_PATH=eventless:cann ./app plain",
        "chosen": f"{MSPTI} OPTAP_ASCEND_TIMING=enqueue ./app plain",
        "refused": f"{MSPTI} STAND_IN_REFUSE=2 ./app plain",
        "silent": f"{MSPTI} STAND_IN_REPORTS=0 ./app plain",
        "silent, no events": "LD_LIBRARY_PATH=mspti:eventless:cann STAND_IN_REPORTS=0 ./app plain",
        "silent graph": f"{MSPTI} STAND_IN_REPORTS=0 ./app graph",
        "buffered": f"{MSPTI} STAND_IN_BUFFERED=1 ./app plain",
        "in the toolkit": "ASCEND_HOME_PATH=toolkit ./app plain",
        "early": f"{EARLY_MSPTI} ./app plain",
        "early, preloaded": f"{EARLY_MSPTI} LD_PRELOAD=early/libmspti.so:$LD_PRELOAD ./app plain",
        "msprof": f"{MSPTI} PROFILER_SAMPLECONFIG={{}} ./app plain",
        "dynamic msprof": f"{MSPTI} PROFILING_MODE=dynamic ./app plain",
        "aclprofInit": f"{MSPTI} ./app own_profiler",
        "MsprofInit": f"{MSPTI} ACL_JSON=1 ./app own_profiler",
        "early, own profiler": f"{EARLY_MSPTI} ./app own_profiler",
        "collectives refused": f"{MSPTI} STAND_IN_REFUSE=9 ./app collectives",
        "grouped refused": f"{MSPTI} STAND_IN_REFUSE=9 ./app grouped",
        "only_replay": f"{MSPTI} ./app only_replay",
        "late_replay": f"{MSPTI} ./app late_replay",
        "exits_at_once": f"{MSPTI} ./app exits_at_once",
        "threads on one device": f"{MSPTI} ONE_DEVICE=1 ./app threads",
        "overtakes": f"{MSPTI} ./app overtakes",
        "own_mspti": f"{MSPTI} ./app own_mspti",
        "crowd": "STAND_IN_SOC=Ascend310P3 ./app crowd",
        "wide_calls": "./app wide_calls",
        "selections": "STAND_IN_LOG=1 STAND_IN_SOC=Ascend950PR_9599 ./app selections",
        "unloaded": "SECOND_RUNTIME=eventless/libruntime.so OTHER_LIBRARY=mspti/libmspti.so ./app unloaded",
    }
    toolkit = "mkdir -p toolkit/tools/mspti; ln -s ../../../mspti toolkit/tools/mspti/lib64"
    return run_apps(tmp_path_factory.mktemp("hooks"), built, both | others, before=toolkit)


def test_nothing_is_lost_or_called_simulated(runs):
    session = runs["session"]
    assert (session.integrity.dropped, session.integrity.invalid) == (0, 0)
    assert not session.devices.simulated.any()
    assert set(session.kernels.timing) == {"device", "event", "enqueue"}


@pytest.mark.parametrize("timing", ["device", "event", "enqueue"])
def test_each_kernel_comes_once_with_its_timing_op_and_call(runs, timing):
    run = runs[f"plain {timing}"]
    assert rows(run.kernels, "name", "timing", "grid_x") == [
        (name, timing, blocks) for name, blocks in zip(PLAIN, (500000, 500, 1, 700), strict=True)
    ]
    assert list(run.ops.name) == ["aclnnMatmul"]
    assert list(run.kernels.op.fillna(0)) == [0, 0, *[run.ops.id.item()] * 2]
    assert set(run.kernels.call) == set(run.runtime_calls.query("name == 'rtKernelLaunch' and status == 0").id)
    assert set(ordinals(run, run.kernels)) == set(run.kernels.stream) == {1}
    assert rows(run.transfers, "direction", "bytes", "timing") == [
        ("host_to_device", 100, "enqueue"),
        ("device_to_host", 300000, "enqueue" if timing == "enqueue" else "event"),
    ]
    assert not run.runtime_calls.name.str.contains("Event").any()
    assert run.output == "0 events left"


@pytest.mark.parametrize("timing", ["device", "event"])
def test_device_times_are_mapped_onto_the_hosts_clock(runs, timing):
    run = runs[f"plain {timing}"]
    long, short, _, matmul = run.kernels.itertuples()
    calls = run.runtime_calls.set_index("id")
    waited = calls.query("name == 'rtStreamSynchronize'").iloc[0]
    assert long.duration_ns >= 500_000_000 - 100
    assert (short.duration_ns, matmul.duration_ns) == pytest.approx((500_000, 700_000), abs=1)
    assert calls.start_ns[long.call] - 1_000_000 <= long.start_ns
    assert short.start_ns - long.start_ns == pytest.approx(long.duration_ns, abs=100_000_000)
    assert matmul.start_ns <= waited.start_ns + waited.duration_ns + 100_000_000


def test_mspti_knows_the_engine_better_than_the_binary(runs):
    assert set(runs["plain device"].kernels.engine) == {"mixed"}
    assert list(runs["plain event"].kernels.engine) == ["ai_vector", "ai_vector", "ai_core", "ai_core"]


@pytest.mark.parametrize(
    ("name", "timing", "warning"),
    [
        ("buffered", "device", ""),
        ("in the toolkit", "device", ""),
        ("early, preloaded", "device", ""),
        ("early", "event", "set LD_PRELOAD=early/libmspti.so"),
        ("refused", "event", "(error 999)"),
        ("silent", "event", "msPTI did not report Ascend kernels that had run"),
        ("msprof", "event", "own profiler (msprof)"),
        ("dynamic msprof", "event", "own profiler (msprof)"),
        ("silent, no events", "enqueue", ""),
        ("chosen", "enqueue", ""),
    ],
)
def test_the_best_source_that_works_is_used(runs, name, timing, warning):
    assert rows(runs[name].kernels, "name", "timing") == [(kernel, timing) for kernel in PLAIN]
    assert runs[name].kernels.call.notna().all()
    assert warning in runs["stderr"]


@pytest.mark.slow
@pytest.mark.parametrize("reports", [0, 5000])
def test_no_kernel_is_lost_when_mspti_falls_silent(tmp_path, built, reports):
    run = run_apps(tmp_path, built, {"flood": f"{MSPTI} STAND_IN_REPORTS={reports} ./app flood"})
    kernels = run["flood"].kernels.sort_values("call")
    assert (len(kernels), kernels.call.nunique(), run["session"].integrity.dropped) == (100000, 100000, 0)
    assert list(kernels.timing[:reports]) == ["device"] * reports
    assert set(kernels.timing[40000:]) == {"event"} and (reports or set(kernels.timing) == {"event"})
    assert "another profiler" not in run["stderr"]


def test_the_last_kernels_are_kept_at_exit(runs):
    assert list(runs["exits_at_once"].kernels.timing) == ["device"] * 3001


@pytest.mark.parametrize(
    ("name", "before"), [("aclprofInit", "device"), ("MsprofInit", "device"), ("early, own profiler", "event")]
)
def test_canns_own_profiler_gets_its_tasks(runs, name, before):
    assert runs[name].output == "1 profiled"
    assert rows(runs[name].kernels, "name", "timing") == [("before", before), ("after", "event")]
    assert before == "event" or f"own profiler ({name})" in runs["stderr"]


def test_a_launch_that_overtakes_a_stuck_one_keeps_its_call(runs):
    kernels = runs["overtakes"].kernels
    expected = [*(("overtaking", blocks, blocks * 1000) for blocks in (1, 2, 3)), ("stuck", 7, 7000)]
    assert sorted(rows(kernels, "name", "grid_x", "duration_ns")) == expected
    assert kernels.call.nunique() == 4


@pytest.mark.parametrize("timing", ["device", "event", "refused"])
def test_a_collective_is_one_communication_kernel(runs, timing):
    run = runs[f"collectives {timing}"]
    before, *collectives = run.kernels.itertuples()
    assert not before.communication
    calls = run.runtime_calls.set_index("id").name
    assert [(calls[each.call], each.engine, each.communication) for each in collectives] == [
        (function, "link", True) for function in ("HcclAllReduce", "HcclAlltoAllV", "HcclBarrier")
    ]
    if timing == "device":
        assert rows(run.kernels[1:3], "name", "timing", "duration_ns", "group", "bytes") == [
            ("hcom_allReduce__503_0_1", "device", 2_000_000, "world", 8000),
            ("hcom_alltoallv__503_1_1", "device", 3_000_000, "experts", 6000),
        ]
    else:
        assert rows(run.kernels[1:3], "name", "timing") == [("hcom_allReduce", "event"), ("hcom_alltoallv", "event")]
        assert collectives[0].duration_ns >= 1_999_000


@pytest.mark.parametrize("timing", ["device", "event", "refused"])
def test_grouped_collectives_are_timed_where_their_group_ends(runs, timing):
    run = runs[f"grouped {timing}"]
    kernels = run.kernels.query("communication").sort_values(["stream", "start_ns"])
    assert set(kernels.call) == {run.runtime_calls.query("name == 'HcclGroupEnd'").sort_values("start_ns").id.iloc[1]}
    if timing == "device":
        assert rows(kernels, "stream", "duration_ns", "bytes") == [
            (stream, 1000 * count, 4 * count) for stream, count in ((1, 2000), (1, 3000), (2, 200000))
        ]
    else:
        assert rows(kernels, "name", "timing", "stream") == [("hcom_group", "event", stream) for stream in (1, 2)]
        assert kernels.duration_ns.iloc[0] >= 4_999_000 and kernels.duration_ns.iloc[1] >= 199_999_000


def test_a_replay_with_no_launch_before_it_has_the_programs_number_for_its_device(runs):
    assert ordinals(runs["only_replay"], runs["only_replay"].kernels) == [1, 1]


def test_a_replay_is_waited_for_at_exit(runs):
    assert list(runs["late_replay"].kernels.name) == ["known", "first", "first_in_graph", "second_in_graph"]


@pytest.mark.slow
def test_msptis_threads_are_joined_while_nothing_is_recorded(tmp_path, built):
    env = {"LD_LIBRARY_PATH": f"{built}/mspti:{built}/cann", "PYTHONPATH": ROOT / "tests"}
    done = execute(python_script(tmp_path, GOES_ON_AFTER_A_BLOCK), env=env)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("timing", ["device", "event"])
def test_dsa_tasks_come_from_operators_and_the_graph_engine(runs, timing):
    kernels = runs[f"random_tasks {timing}"].kernels.fillna({"random_count": -1})
    assert rows(kernels, "name", "random_dtype", "seed", "random_count", "timing", "stream") == [
        ("DSARandomNormal", "bfloat16", 42, -1, "event", 1),
        ("DSARandomUniform", "float32", 7, 500, "event", 1),
        ("DSAGenBitMask", "float32", 7, 500, "event", 1),
    ]


def test_a_program_that_uses_mspti_itself_gets_it(runs):
    assert rows(runs["own_mspti"].kernels, "name", "timing") == [("before", "device"), ("after", "event")]
    assert runs["own_mspti"].output == "56 bytes"


@pytest.mark.parametrize("timing", ["device", "event"])
def test_each_thread_has_its_own_device(runs, timing):
    run = runs[f"threads {timing}"]
    assert run.kernels.name.value_counts()[lambda counts: counts > 0].to_dict() == {f"t{i}": 300 for i in range(4)}
    assert ordinals(run, run.kernels) == [int(name[1]) for name in run.kernels.name]
    assert run.kernels.call.nunique() == 1200
    assert (run.kernels.timing == "event").sum() >= (1200 if timing == "event" else 900)
    assert "msPTI can crash a process that uses several Ascend devices" in runs["stderr"]


def test_kernels_from_several_threads_keep_their_calls_under_mspti(runs):
    run = runs["threads on one device"]
    assert list(run.kernels.timing) == ["device"] * 1200 and run.kernels.call.nunique() == 1200
    tids = run.kernels.call.map(run.runtime_calls.set_index("id").tid)
    assert len(set(zip(run.kernels.name, run.kernels.stream, tids, strict=True))) == 4


@pytest.mark.parametrize("timing", ["device", "event"])
def test_a_child_reports_its_own_kernels_only(runs, timing):
    kernels = runs[f"forks {timing}"].kernels
    assert sorted(rows(kernels, "name", "timing")) == [("before_fork", timing), ("in_child", "event")]
    assert kernels.pid.nunique() == 2


def test_captured_and_updated_launches_count_when_their_graph_runs(runs):
    for run in (runs["graph event"], runs["silent graph"]):
        assert list(run.kernels.name) == ["eager", "(graph)"]
        assert run.kernels.duration_ns.iloc[1] >= 699_999
    by_mspti = runs["graph device"]
    assert runs["graph event"].output == by_mspti.output == "0 captured events"
    assert list(by_mspti.kernels.name) == ["eager", "first_in_graph", "second_in_graph"]
    assert ordinals(by_mspti, by_mspti.kernels) == [1, 1, 1]


def test_events_are_bounded_on_a_310p_and_yielded_to_the_program(runs):
    run = runs["crowd"]
    assert 0 < int(run.output) <= 256
    assert len(run.kernels) == 1000 and set(run.kernels.timing) == {"event", "enqueue"}
    assert "needs all of its Ascend device's events" in runs["stderr"]


def test_arguments_on_the_stack_pass_through(runs):
    run = runs["wide_calls"]
    assert rows(run.transfers, "direction", "bytes") == [("host_to_device", 64)]
    assert rows(run.kernels, *(f"{part}_{axis}" for part in ("grid", "block") for axis in "xyz")) == [
        (1, 2, 3, 4, 5, 6)
    ]
    assert list(run.ops.name) == ["aclnnUnforeseen"]


def test_a_device_is_summarised_once_and_only_when_it_was_set(runs):
    run = runs["selections"]
    assert run.output == "set 1;set 1;set 9;set 2;"
    assert rows(run.devices, "ordinal", "name", "family") == [
        (1, "Ascend950PR_9599", "950"),
        (2, "Ascend950PR_9599", "950"),
    ]


def test_a_function_whose_library_has_gone_gives_rt_error_reserved(runs):
    assert runs["unloaded"].output == "0x99"


@pytest.mark.slow
def test_a_program_may_close_the_runtime_with_work_outstanding(tmp_path, built):
    done = profile(tmp_path, python_script(tmp_path, CLOSES_THE_RUNTIME), env={"LD_LIBRARY_PATH": built / "cann"})
    assert done.returncode == 0, done.stderr
    assert list(done.session.kernels.timing) == ["event"]


@pytest.mark.parametrize("holder", ["outer optap", "another tool"])
def test_mstx_is_taken_from_an_outer_optap_only(tmp_path, holder):
    variables = {RINGS_VARIABLE: str(tmp_path)}
    TAP.prepare(variables, build_core(), Options())
    hooks = variables["MSTX_INJECTION_PATH"]
    variables["MSTX_INJECTION_PATH"] = "older.so"
    if holder == "outer optap":
        variables["OPTAP_HOOKS"] = variables["OPTAP_HOOKS"].replace(hooks, "older.so")
    TAP.prepare(variables, build_core(), Options())
    assert variables["MSTX_INJECTION_PATH"] == (hooks if holder == "outer optap" else "older.so")


@pytest.fixture(scope="module")
def troubled(tmp_path_factory, built):
    commands = {
        "950": "STAND_IN_LOG=1 STAND_IN_SOC=Ascend950PR_9599 ./app selections",
        "910B": "STAND_IN_LOG=1 ./app selections",
        "event": "./app hang",
        "device": f"{MSPTI} ./app hang",
        "hung_replay": f"{MSPTI} ./app hung_replay",
        "backwards": f"{MSPTI} ./app backwards",
    }
    return run_apps(tmp_path_factory.mktemp("troubled"), built, commands, flags=["--sanitize"])


def test_sanitize_enlarges_the_warp_stack_first_and_only_on_a_950(troubled):
    assert troubled["950"].output == "limit 1 1 0x8000;set 1;set 1;limit 9 1 0x8000;set 9;limit 2 1 0x8000;set 2;"
    assert troubled["910B"].output == "set 1;set 1;set 9;set 2;"


def test_what_never_completes_or_is_impossible_is_counted(troubled):
    assert list(troubled["event"].kernels.name) == list(troubled["device"].kernels.name) == ["finished"]
    assert list(troubled["hung_replay"].kernels.name) == ["known", "first"]
    assert troubled["backwards"].kernels.empty
    assert (troubled["session"].integrity.dropped, troubled["session"].integrity.invalid) == (5, 1)


@pytest.mark.slow
def test_finished_work_is_stored_while_the_program_is_idle(tmp_path, built):
    output = tmp_path / "session"
    script = f"exec 3<&0; {MSPTI} ./app linger <&3 & LD_LIBRARY_PATH=cann ./app linger <&3; wait"
    command = [*OPTAP, "run", "-o", output, "--", "sh", "-c", script]

    def both_stored():
        return (output / "session.json").exists() and set(optap.load(output).kernels.timing) == {"device", "event"}

    with subprocess.Popen(command, cwd=built, env=environment(), stdin=subprocess.PIPE, stderr=subprocess.DEVNULL):
        wait_until(both_stored, "the kernels")
    assert len(optap.load(output).kernels) == 2


@pytest.mark.slow
@pytest.mark.parametrize("loaded", ["early", "late"])
def test_a_profile_block_hooks_a_running_process(tmp_path, built, loaded):
    done = execute([*python_script(tmp_path, IN_A_BLOCK), loaded], env={"LD_LIBRARY_PATH": built / "cann"})
    assert done.stdout.split() == ["event", "3", "0"], done.stderr
    assert not done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("state", "output"), [("profiling", "event 1"), ("idle", "device 0")])
def test_a_profile_block_leaves_mspti_alone_if_canns_profiler_may_have_started(tmp_path, built, state, output):
    command = [*python_script(tmp_path, INSIDE_CANNS_PROFILER), state]
    done = execute(command, env={"LD_LIBRARY_PATH": f"{built}/mspti:{built}/cann"})
    assert (done.stdout.strip(), done.stderr) == (output, "")


@pytest.mark.slow
def test_a_profile_block_that_cannot_hook_a_loaded_runtime_names_the_remedy(tmp_path, built):
    cache = tmp_path / "without-hooks"
    cache.mkdir()
    for built_before in (build_core(), build_watcher()):
        (cache / built_before.name).symlink_to(built_before)
    command = [*python_script(tmp_path, IN_A_BLOCK), "early"]
    done = execute(command, env={"LD_LIBRARY_PATH": built / "cann", "OPTAP_CACHE": cache, "PATH": tmp_path})
    assert done.stdout.split() == ["0"]
    assert "could not be hooked: start the program with `optap run`" in done.stderr


@pytest.mark.slow
def test_diagnosis(monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", "")
    assert TAP.diagnose()[:2] == (False, None)
    simulated = {}
    replace_runtime(simulated, "Ascend910B4")
    monkeypatch.setenv("LD_LIBRARY_PATH", simulated["LD_LIBRARY_PATH"])
    assert TAP.diagnose() == (True, None, "CANN is there, but aclrtSetDevice gave error 207004: check `npu-smi info`")
    monkeypatch.setenv("OPTAP_ASCEND_MODEL", simulated["OPTAP_ASCEND_MODEL"])
    assert TAP.diagnose() == (True, True, "Ascend910B4 (simulated), tried with aclnnAbs")


@pytest.mark.parametrize(
    ("folders", "setting", "works", "detail"),
    [
        ("operators mspti", {}, True, "Ascend910B1, tried with aclnnAbs$"),
        ("operators mspti", {"STAND_IN_REPORTS": "0"}, True, "aclnnAbs; msPTI did not report .* timed by events"),
        ("operators early", {}, True, "aclnnAbs; this release of msPTI works only when preloaded"),
        ("operators eventless", {}, False, "a kernel ran and got no device time"),
        ("mspti", {}, True, "tried with a DSA task"),
        ("mspti", {"STAND_IN_SOC": "Ascend310P3"}, None, "no kernel was tried: .*aclrtRandomNumAsync gave error"),
    ],
)
def test_doctor_says_that_it_works_only_of_a_timed_kernel(monkeypatch, built, folders, setting, works, detail):
    path = ":".join(str(built / folder) for folder in [*folders.split(), "acl", "cann"])
    for name, value in {"LD_LIBRARY_PATH": path, **setting}.items():
        monkeypatch.setenv(name, value)
    diagnosis = TAP.diagnose()
    assert diagnosis[:2] == (True, works) and re.search(detail, diagnosis.detail), diagnosis


@pytest.mark.slow
def test_everything_compiles_for_aarch64(tmp_path):
    folders = [
        ROOT / "collectors" / name for name in ("hijack/ascend", "simulator/ascend", "hijack/interpose", "probe")
    ]
    flags = [
        "-Wall",
        "-Wextra",
        "-Wshadow",
        "-Werror",
        '-DRUNTIME=""',
        '-DPUBLIC=""',
        '-DOPERATORS=""',
        *(f"-I{each}" for each in folders),
    ]
    sources = [source for folder in folders[:2] for source in folder.glob("*.c")]
    done = execute([need_program("aarch64-linux-gnu-gcc"), "-std=gnu11", "-S", *flags, *sources], cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "aclrtSetDeviceImpl:" in (tmp_path / "acl_impl.s").read_text()
