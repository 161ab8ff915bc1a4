"""Threads, queues, processes and endings on PoCL, and other drivers' ways on a stand-in: see scenarios.c."""

import signal
import subprocess
from contextlib import suppress

import numpy as np
import pytest

import optap
from interpose.hooked import record
from optap.errors import OptapError
from support import OPTAP, TIMEOUT_S, profile, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("pocl")]

THREADLESS = {"POCL_DEVICES": "basic"}
KILLED = -signal.SIGKILL


@pytest.fixture
def scenario(build):
    def run(name, status=0, **options):
        done = record([build("scenarios"), name], **options)
        assert done.outcome[0] == status, done.outcome
        return done

    return run


@pytest.fixture
def quirks(build):
    return build("quirks", "-shared", "-fPIC")


@pytest.fixture
def on_driver_with(scenario, quirks):
    def beneath(command, environment):
        environment["OPENCL_LAYERS"] = f"{quirks}:{environment['OPENCL_LAYERS']}"
        return command

    return lambda quirk, name: scenario(name, env={"QUIRK": quirk}, launch=beneath)


@pytest.fixture
def long_scenario(build, tmp_path):
    """For more records than a ring holds."""
    return lambda name, **options: profile(tmp_path, [build("scenarios"), name], **options)


def counts(done):
    return len(done.rows("kernels")) + len(done.rows("transfers")), done.dropped, done.invalid


def stored_counts(session):
    return len(session.kernels), session.integrity.dropped, session.integrity.invalid


def test_threads_on_their_own_and_shared_queues(on_driver_with):
    done = on_driver_with("complaining", "threads")
    assert done.stdout == ""  # a driver may tell the program of each error that the layer causes
    assert counts(done) == (8001, 0, 0)
    kernels = done.frame("kernels").merge(done.frame("runtime_calls")[["id", "tid"]], left_on="call", right_on="id")
    assert kernels.call.is_unique
    assert kernels.groupby("stream").tid.agg(["size", "nunique"]).to_numpy().tolist() == [
        [2000, 1],
        [2000, 1],
        [4001, 3],
    ]
    for stream in (0, 1):
        queue = kernels[kernels.stream == stream].sort_values("call")
        assert (queue.start_ns.to_numpy()[1:] >= (queue.start_ns + queue.duration_ns).to_numpy()[:-1]).all()


def test_a_command_may_overtake_others_and_those_are_counted(scenario):
    done = scenario("overtaking", status=KILLED)
    assert counts(done) == (1, 50, 0)
    assert list(done.frame("transfers").direction) == ["fill"]


@pytest.mark.parametrize(("ending", "status"), [("killed", KILLED), ("exit_at_once", 0)])
def test_finished_commands_outlive_a_sudden_end(scenario, ending, status):
    assert counts(scenario(ending, status=status)) == (2000, 0, 0)


@pytest.mark.parametrize(
    ("name", "warning"), [("failure", "failed with status -1"), ("blocked_at_exit", "had reported 1 task")]
)
def test_a_command_without_times_is_counted(scenario, name, warning):
    done = scenario(name)
    assert counts(done) == (2000, 1, 0)
    assert warning in "".join(done.warnings)


def test_a_backlog_beyond_the_limit_is_counted(long_scenario):
    done = long_scenario("backlog", env={"OPTAP_RING_WAIT_MS": 100_000})
    assert stored_counts(done.session) == (1 << 18, 5, 0)
    assert "unfinished at once" in done.stderr


def test_commands_are_stored_while_the_program_does_nothing(build, tmp_path):
    def stored():
        with suppress(OptapError):
            return len(optap.load(tmp_path / "session").kernels) == 3

    command = [*OPTAP, "run", "-o", tmp_path / "session", "--", build("scenarios"), "idle"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL) as program:
        wait_until(stored, "the kernels to be stored")
        assert program.poll() is None
        program.stdin.close()
        assert program.wait(TIMEOUT_S) == 0


def test_a_forked_child_records_only_its_own_work(scenario):
    done = scenario("forking", env=THREADLESS)
    parent, child = map(int, done.stdout.split())
    assert counts(done) == (6, 0, 0)
    assert done.frame("kernels").pid.value_counts().to_dict() == {parent: 2, child: 3}
    assert set(done.frame("transfers").pid) == set(done.frame("memory").pid) == {parent}
    assert sorted(done.frame("devices").query("runtime == 'opencl'").pid) == sorted([parent, child])


def test_the_layers_thread_does_not_keep_a_process_alive(scenario):
    assert counts(scenario("last_thread", env=THREADLESS)) == (1, 0, 0)


def test_a_callback_may_enqueue(scenario):
    assert counts(scenario("callback")) == (102, 0, 0)


def test_memory_stays_flat(long_scenario):
    done = long_scenario("churn", env=THREADLESS)
    first, second = map(int, done.stdout.split())
    assert second - first < 50_000
    assert stored_counts(done.session) == (60_000, 0, 0)


def test_a_sub_device_counts_as_its_device(scenario):
    kernels = scenario("sub_device").frame("kernels")
    assert (len(kernels), kernels.stream.nunique(), kernels.device.nunique()) == (6, 2, 1)


def test_devices_keep_their_place_in_the_platform(scenario):
    done = scenario("two_devices", env={"POCL_DEVICES": "basic pthread"})
    devices = done.frame("devices").query("runtime == 'opencl'").set_index("device")
    assert sorted(devices.ordinal) == [0, 1]
    assert list(devices.ordinal[done.frame("transfers").device]) == [1]
    assert "OpenCL was loaded but no kernel launch was seen" in "".join(done.warnings)


def test_a_queue_made_out_of_sight_is_taken_as_it_is(scenario):
    kernels = scenario("unseen_queue").frame("kernels").sort_values("start_ns")
    assert list(zip(kernels.stream, kernels.timing, strict=True)) == [(0, "enqueue"), (1, "device")]


def test_an_extension_that_passes_the_layer_by_is_named(scenario):
    assert "looked up clEnqueueCommandBufferKHR" in "".join(scenario("extension").warnings)


def test_the_users_own_layer_stays_for_the_program_and_its_children(scenario, quirks):
    done = scenario("child_process", env={"OPENCL_LAYERS": quirks, "QUIRK": "telling"})
    saw, _, layers = done.stdout.splitlines()
    assert saw == "the user's layer saw flags 0"
    assert layers.split(":")[1:] == [str(quirks)]
    assert counts(done) == (3, 0, 0)


def test_a_drifting_clock_is_mapped_and_durations_stay_the_devices(on_driver_with):
    done = on_driver_with("drift", "steady")
    delays, durations = np.loadtxt(done.stdout.splitlines(), np.int64, unpack=True)
    kernels = done.frame("kernels").sort_values("call")
    assert list(kernels.duration_ns) == list(durations)
    calls = done.frame("runtime_calls").set_index("id").loc[kernels.call]
    errors = kernels.start_ns.to_numpy() - calls.start_ns.to_numpy() - delays
    # An offset alone would leave 2.5 ms. The calls bracket the readings, so slow ones blur the drift.
    assert np.median(abs(errors)) < 1_000_000 + 20 * calls.duration_ns.median()


def test_a_driver_without_queue_times_still_gives_device_times(on_driver_with):
    done = on_driver_with("no_queued", "three")
    assert counts(done) == (3, 0, 0) and set(done.frame("kernels").timing) == {"device"}


def test_impossible_times_are_invalid_and_errno_is_the_programs(on_driver_with):
    done = on_driver_with("bad_times", "three")
    assert counts(done) == (1, 0, 2)
    assert done.stdout == "errno 0\n"


def test_a_queue_that_refuses_profiling_gives_enqueue_times(on_driver_with):
    assert list(on_driver_with("no_profiling", "three").frame("kernels").timing) == ["enqueue"] * 3


def test_a_gpu_has_its_engine_and_architecture(on_driver_with):
    done = on_driver_with("gpu", "three")
    assert set(done.frame("kernels").engine) == {"gpu"}
    assert done.frame("devices").query("runtime == 'opencl'")[["vendor", "arch"]].to_numpy().tolist() == [
        ["nvidia", "sm_86"]
    ]


def test_a_call_that_the_driver_makes_inside_another_is_reported_once(on_driver_with):
    done = on_driver_with("nested", "task")
    calls = done.frame("runtime_calls").sort_values("start_ns").tail(3)
    assert list(calls.name) == ["clCreateBufferWithProperties", "clEnqueueTask", "clFinish"]
    assert list(done.frame("kernels").call) == [calls.id.iloc[1]]
    assert sorted(done.frame("memory").bytes) == [64, 4096]


def test_switching_profiling_off_only_hides_it(on_driver_with):
    done = on_driver_with("none", "switching")
    assert done.stdout.splitlines() == ["0 0 -7", "0 2 0", "2 0 -7"]
    assert list(done.frame("kernels").timing) == ["device"] * 3
