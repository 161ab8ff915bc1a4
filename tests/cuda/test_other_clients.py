"""The program's own profiler always gets its kernels, and optap keeps its own wherever CUPTI can be shared."""

import pytest

from cuda.nvidia import HERE, SHARED, program
from support import compile_native, execute, profile

pytestmark = pytest.mark.slow

CLIENT = "client = ctypes.CDLL('libclient.so')\n"


@pytest.fixture(scope="module")
def env(stand_in):
    folder = stand_in["LD_LIBRARY_PATH"]
    compile_native(folder / "libclient.so", *SHARED, HERE / "other_client.c", f"-L{folder}", "-l:libcupti.so.13")
    return stand_in


def run(folder, env, *statements, first=CLIENT):
    done = profile(folder, program(folder, first + "\n".join(statements)), env=env)
    return done.stdout.split(), list(done.session.kernels["name"]), done.session


@pytest.mark.parametrize(
    "start",
    [
        "client.subscribe() or client.start()",
        "client.start()",  # Kineto that does not subscribe
        "client.start_monitor(False)",
    ],
)
def test_it_hands_over_to_a_client_that_does_not_share(tmp_path, env, start):
    statements = ["driver.cuInit(0); launch('before')", CLIENT, f"print({start})", "launch(*['after'] * 10)"]
    printed, kernels, session = run(tmp_path, env, *statements, "print(client.kernels_seen())", first="")
    assert (printed, kernels) == (["0", "10"], ["before"])
    integrity = session.integrity
    assert (integrity.finished, integrity.dropped, len(integrity.warnings)) == (False, 0, 1)
    assert "the program started torch.profiler" in integrity.warnings[0]
    assert list(session.runtime_calls["name"]) == ["cudaLaunchKernel"]  # and not the probe's own wait


def test_a_client_that_came_before_cuda_keeps_its_buffers(tmp_path, env):
    printed, kernels, session = run(tmp_path, env, "client.start(); launch('a', 'b'); print(client.kernels_seen())")
    assert (printed, kernels, session.integrity.unrecorded) == (["2"], [], 1)


def test_a_client_in_a_process_that_never_starts_cuda_costs_nothing(tmp_path, env):
    printed, _, session = run(tmp_path, env, "print(client.subscribe())")
    assert (printed, session.integrity.unrecorded) == (["0"], 0)


@pytest.mark.parametrize("cuda_is_first", [True, False])
def test_it_shares_with_a_client_that_does(tmp_path, env, cuda_is_first):
    printed, kernels, session = run(
        tmp_path,
        env,
        "driver.cuInit(0); launch('before')" * cuda_is_first,
        "print(client.start_monitor(True)); driver.cuInit(0)",
        "print(client.subscribe())",  # Kineto, which records the CPU beside it, is refused as it would be alone
        "launch('a', 'b'); print(client.kernels_seen()); client.stop_monitor(); launch('after')",
    )
    assert (printed, kernels) == (["0", "39", "2"], ["before"] * cuda_is_first + ["a", "b", "after"])
    integrity = session.integrity
    assert (integrity.finished, integrity.dropped, integrity.invalid, integrity.warnings) == (True, 0, 0, [])
    assert list(session.kernels["call"]) == list(session.runtime_calls["id"])
    assert (session.kernels["start_ns"] - session.runtime_calls["start_ns"]).abs().max() < 10**9  # on one clock


@pytest.mark.parametrize("launches_meanwhile", [True, False])
def test_it_says_when_another_thread_may_have_launched_as_it_began_to_share(tmp_path, env, launches_meanwhile):
    source = f"""
        from concurrent.futures import ThreadPoolExecutor
        from threading import get_native_id
        client, other = ctypes.CDLL("libclient.so"), ThreadPoolExecutor(1)
        driver.cuInit(0); other.submit(launch, "before").result()
        if {launches_meanwhile}:
            interlude = ctypes.CFUNCTYPE(None)(lambda: other.submit(launch, "missed").result())
            ctypes.c_void_p.in_dll(client, "before_subscribing").value = ctypes.cast(interlude, ctypes.c_void_p).value
        else:
            task = f"/proc/self/task/{{other.submit(get_native_id).result()}}"
            other.shutdown()
            while os.path.exists(task): time.sleep(0.01)
        launch("own"); client.start_monitor(True); launch("after")
    """
    session = profile(tmp_path, program(tmp_path, source), env=env).session
    assert list(session.kernels["name"]) == ["before", "own", "after"]
    assert session.integrity.finished != launches_meanwhile
    assert ("other threads" in "".join(session.integrity.warnings)) == launches_meanwhile


def test_a_block_joins_a_client_that_shares_and_leaves_it_running(tmp_path, env):
    source = """
        import optap
        client = ctypes.CDLL('libclient.so')
        client.start_monitor(True); launch("before")
        with optap.profile() as session:
            launch("inside")
        launch("after")
        print(list(session.kernels["name"]), client.kernels_seen())
    """
    done = execute(program(tmp_path, source), env=env)
    assert done.stdout == "['inside'] 3\n", done.stderr


def test_a_block_never_frees_the_buffer_of_a_client_that_it_could_not_see(tmp_path, env):
    source = """
        import optap
        ctypes.CDLL('libclient.so').start(); launch("before")
        with optap.profile() as session:
            pass
        print(len(session.kernels))
    """
    done = execute(program(tmp_path, source), env=env)
    assert (done.returncode, done.stdout) == (0, "0\n"), done.stderr


@pytest.mark.parametrize("is_cuda_build", [False, True])
def test_a_cpu_profile_takes_cupti_only_in_a_build_that_may_have_it_linked_in(tmp_path, env, is_cuda_build):
    source = f"""
        import optap, torch
        torch.version.cuda = {"13.0" if is_cuda_build else None!r}
        with optap.profile() as session:
            driver.cuInit(0); launch("before")
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
                torch.ones(1)
            launch("after")
        print(*session.kernels["name"])
    """
    done = execute(program(tmp_path, source), env=env)
    assert done.stdout.split() == ["before", "after"][: 2 - is_cuda_build], done.stderr


def test_a_block_inside_torch_profiler_leaves_cupti_alone(tmp_path, env):
    source = """
        import optap, torch
        client, torch.version.cuda = ctypes.CDLL('libclient.so'), "13.0"
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]):
            client.start(); launch("before")
            with optap.profile() as session:
                launch("inside")
        print(client.kernels_seen(), session.integrity.unrecorded)
    """
    done = execute(program(tmp_path, source), env=env)
    assert done.stdout == "2 1\n", done.stderr
