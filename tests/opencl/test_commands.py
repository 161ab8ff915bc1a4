"""Every kind of command and allocation, from a linked C program on PoCL."""

import pandas as pd
import pytest

from support import execute, profile

pytestmark = pytest.mark.usefixtures("pocl")

UP, DOWN, ACROSS, FILL = "host_to_device", "device_to_host", "device_to_device", "fill"
TRANSFERS = [
    ("WriteBuffer", UP, 100),
    ("ReadBuffer", DOWN, 200),
    ("CopyBuffer", ACROSS, 300),
    ("FillBuffer", FILL, 400),
    ("WriteBufferRect", UP, 64),
    ("ReadBufferRect", DOWN, 64),
    ("CopyBufferRect", ACROSS, 64),
    ("MapBuffer", DOWN, 500),
    ("MapBuffer", DOWN, 0),
    ("UnmapMemObject", UP, 0),
    ("UnmapMemObject", UP, 600),
    ("MigrateMemObjects", UP, 2048 + 8192),
    ("WriteImage", UP, 60),
    ("ReadImage", DOWN, 60),
    ("CopyImage", ACROSS, 60),
    ("CopyImageToBuffer", ACROSS, 60),
    ("CopyBufferToImage", ACROSS, 60),
    ("FillImage", FILL, 60),
    ("MapImage", DOWN, 60),
    ("UnmapMemObject", UP, 60),
    ("SVMMemcpy", UP, 10),
    ("SVMMemcpy", DOWN, 20),
    ("SVMMemcpy", ACROSS, 30),
    ("SVMMemFill", FILL, 40),
    ("SVMMap", DOWN, 50),
    ("SVMUnmap", UP, 50),
    ("SVMMigrateMem", DOWN, 5000),
]


@pytest.fixture(scope="module")
def done(pocl, build, tmp_path_factory):
    return profile(tmp_path_factory.mktemp("commands"), [build("commands")])


@pytest.fixture(scope="module")
def work(done):
    """Kernels and transfers in the order of their calls, beside those calls."""
    session = done.session
    rows = pd.concat([session.kernels.drop(columns="bytes"), session.transfers])
    calls = session.runtime_calls[["id", "name", "start_ns"]].add_prefix("call_")
    return rows.merge(calls, left_on="call", right_on="call_id").sort_values("call_start_ns")


def test_durations_equal_those_of_the_programs_own_events(done, work):
    own = [(name, int(duration)) for name, duration in map(str.split, done.stdout.splitlines())]
    assert list(zip(work.call_name, work.duration_ns, strict=True)) == own
    assert set(work.timing) == {"device"}
    integrity = done.session.integrity
    assert (integrity.finished, integrity.dropped, integrity.invalid) == (True, 0, 0)


def test_transfers_have_their_direction_and_size(work):
    rows = work.dropna(subset="direction")
    assert list(zip(rows.call_name.str.removeprefix("clEnqueue"), rows.direction, rows.bytes, strict=True)) == TRANSFERS


def test_kernels_have_their_name_and_shape(done):
    kernels = done.session.kernels.sort_values("start_ns")
    assert list(kernels.name) == ["count", "count", "count", "(native kernel)"]
    shapes = kernels[[f"{part}_{axis}" for part in ("grid", "block") for axis in "xyz"]].fillna(0)
    assert shapes.to_numpy().tolist() == [[4, 3, 1, 16, 2, 1], [0] * 6, [1] * 6, [0] * 6]
    assert set(kernels.engine) == {"cpu"}


def test_each_command_lies_between_its_call_and_the_next(work):
    assert (work.start_ns >= work.call_start_ns).all()
    assert ((work.start_ns + work.duration_ns).to_numpy()[:-1] <= work.call_start_ns.to_numpy()[1:]).all()


def test_the_device_is_described_once(done, work):
    (device,) = done.session.devices.query("runtime == 'opencl'").itertuples()
    assert device.name.startswith(("pthread", "cpu")) and device.ordinal == 0
    assert device.cores > 0 and device.memory_bytes > 0 and not device.simulated
    assert set(work.device) == set(done.session.memory.device) == {device.device}


def test_allocations_pair_with_their_frees(done):
    memory = done.session.memory.sort_values("start_ns")
    allocs, frees = (memory[memory.event == event] for event in ("alloc", "free"))
    assert list(allocs.bytes) == [4096, 2048, 8192, 512, 1024, 3000, 5000, 7000]
    assert sorted(frees.bytes) == [512, 1024, 3000, 5000, 7000]
    assert len(allocs.merge(frees, on=["address", "bytes"])) == len(frees)


def test_a_buffer_is_freed_when_it_is_destroyed_and_not_when_released(done):
    (freed_ns,) = done.session.memory.query("event == 'free' and bytes == 7000").start_ns
    (flushed_ns,) = done.session.runtime_calls.query("name == 'clFlush'").start_ns
    assert freed_ns > flushed_ns


def test_builds_waits_and_failures_are_runtime_calls(done, work):
    calls = done.session.runtime_calls
    counts = calls.name.value_counts()
    assert (counts["clBuildProgram"], counts["clFinish"], counts["clWaitForEvents"]) == (1, 1, len(work))
    failed = calls[calls.status != 0].sort_values("start_ns")
    assert list(zip(failed.name, failed.status, strict=True)) == [("clEnqueueReadBuffer", -30), ("clCreateBuffer", -61)]


@pytest.mark.slow
def test_the_program_sees_no_sign_of_the_layer(build, tmp_path):
    bare = execute([build("appearances")])
    assert bare.returncode == 0 and "first = 12," in bare.stdout
    done = profile(tmp_path, [build("appearances")])
    assert done.stdout == bare.stdout
    assert sorted(done.session.kernels.stream) == sorted([*range(6)] * 2)
    assert set(done.session.kernels.timing) == {"device"}
