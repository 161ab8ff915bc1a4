"""Traces with events that are missing, zeroed, rounded or spelled wrongly."""

import pytest

import optap
from kineto.traces import call, event, kernel, op, rows, write
from support import execute, python_script

START = 5 * 10**12


@pytest.fixture
def load(tmp_path):
    return lambda events, **members: optap.load(write(tmp_path / "trace.json", events, **members))


def launches(count, long=None, long_us=1_500_000):
    """A kernel of 90 us every 100 us."""
    return [
        part
        for at in range(count)
        for part in (
            call(START + 100 * at, at + 1),
            kernel("gemm", START + 100 * at + 10, at + 1, dur=long_us if at == long else 90),
        )
    ]


def sync(after, name="cudaDeviceSynchronize"):
    return event("cuda_runtime", name, START + 100 * after - 90, 95)


@pytest.mark.parametrize(
    "events",
    [
        [*launches(20, 5), sync(20)],
        [*launches(20, 17, 900), sync(20, "cudaStreamSynchronize")],
        [*launches(20, 17, 900)[:34], *launches(20, 17, 900)[35:], sync(20, "cudaStreamSynchronize")],
        [*launches(20, 19), sync(20)],
        launches(20, 5),
        [call(START, 1, "cudaGraphLaunch"), *({**each, "args": {"correlation": 1}} for each in launches(20, 5)[1::2])],
    ],
    ids=["both signs", "slightly", "with no launch", "only the sync", "only the stream", "in a graph"],
)
def test_a_duration_that_overruns_is_invalid(load, events):
    session = load(events)
    assert list(session.kernels["duration_ns"]) == [90_000] * 19
    assert session.integrity.invalid == 1 and "1 device task" in session.integrity.warnings[0]


@pytest.mark.parametrize(
    "events",
    [
        launches(20, 19),
        [*launches(20, 19), sync(20, "cudaStreamSynchronize")],
        [*launches(20, 19, 2000), sync(20)],
        [*launches(20), sync(20), kernel("other GPU", START, 99, {"device": 1}, dur=50_000)],
        [
            call(START, 1, "cudaGraphLaunch"),
            kernel("branch", START + 5, 1, dur=5000),
            *(kernel("node", START + 10 * at, 1) for at in range(1, 20)),
            sync(20, "cudaStreamSynchronize"),
        ],
    ],
    ids=["no sync", "another stream's sync", "clock skew", "another device", "a graph's branches"],
)
def test_a_kernel_may_be_long(load, events):
    session = load(events)
    assert len(session.kernels) == sum(each["cat"] == "kernel" for each in events)
    assert not session.integrity.invalid and not session.integrity.warnings


@pytest.mark.parametrize(("kept", "lost"), [(0, 200), (50, 150), (195, 0)])
def test_launches_without_kernels_are_counted(load, kept, lost):
    events = launches(200)
    warnings = load(events[::2] + events[1::2][:kept]).integrity.warnings
    assert [warning.partition(" in the")[0] for warning in warnings] == [f"{lost} launches have no kernel"] * bool(lost)


def test_captured_launches_and_the_drivers_own_need_no_kernel(load):
    inner = [event("cuda_driver", "cuLaunchKernel", START + 100 * at + 0.2, 0.5) for at in range(20)]
    captured = [call(START - 100 + 2 * at, 50 + at) for at in range(20)]
    capture = [call(START - 200, 98, "cudaStreamBeginCapture"), call(START - 10, 99, "cudaStreamEndCapture")]
    assert not load([*launches(20), *inner, *captured, *capture]).integrity.warnings


@pytest.mark.parametrize("start", [START, 2_000_000])
def test_events_zeroed_on_host_and_device_are_invalid(load, start):
    sound = [op("a", start, 8), call(start + 1, 1), kernel("k", start + 10, 1, dur=50)]
    zeroed = [{**each, "ts": 0, "dur": 0} for each in (op("a", 0, 0), call(0, 2), kernel("k", 0, 2))]
    session = load([*zeroed, *sound], baseTimeNanoseconds=17 * 10**17)
    assert [len(session.ops), len(session.runtime_calls), len(session.kernels)] == [1, 1, 1]
    assert session.integrity.invalid == 3 and session.ops["start_ns"][0] == 17 * 10**17 + start * 1000


def test_a_trace_may_count_from_its_first_event(load):
    session = load([op("first", 0, 5_000_000), op("instant", 0, 0), op("a", 10, 1), op("b", 5_000_000, 1)])
    assert len(session.ops) == 4 and not session.integrity.invalid


def test_a_child_may_outlast_its_parent_by_rounding(load):
    session = load([op("outer", 0, 100), op("middle", 5, 90), op("inner", 10, 86), op("next", 99, 2), call(95, 1)])
    assert rows(session.ops, "name", "self_ns") == [
        ("outer", 10_000),
        ("middle", 4_000),
        ("inner", 86_000),
        ("next", 2_000),
    ]


def test_the_old_autograd_profilers_array(tmp_path):
    path = tmp_path / "trace.json"
    ops = (f'{{"name": "mul", "ph": "X", "ts": {ts}, "dur": 4, "tid": 1, "pid": "CPU functions"}}' for ts in (0, 10))
    path.write_text(f"[{', '.join(ops)}]")
    assert rows(optap.load(path).op_summary(), "name", "calls", "self_ns") == [("mul", 2, 8000)]


def test_onnx_runtimes_profile_is_not_taken_for_pytorchs(load):
    with pytest.raises(optap.OptapError, match="ONNX Runtime"):
        load([event("Session", "model_run", 1, 9), event("Kernel", "MemcpyHostToDevice", 2, 3)])


def test_kernel_loading_is_a_range_on_the_thread_that_waited(load):
    overhead = [event("overhead", name, 11, 80, pid=-1, tid=0) for name in ("Lazy Function Loading", "Buffer Flush")]
    session = load([op("a", 1, 1), event("cuda_runtime", "cudaFuncGetAttributes", 10, 90, tid=5), *overhead])
    assert rows(session.ranges, "name", "duration_ns", "pid", "tid") == [("Lazy Function Loading", 80_000, 100, 5)]


@pytest.mark.slow
def test_the_bare_quotes_that_pytorch_writes(tmp_path):
    names = ['prompt "hello"', '5" disk', '{"role": "user", "ids": ["a"]}', 'a"}']
    trace = tmp_path / 'a"b.json'
    program = f"""
        import torch

        with torch.profiler.profile(with_stack=True) as profiler:
            profiler.add_metadata("note", 'a "quoted" word')
            for name in {names!r}:
                with torch.profiler.record_function(name):
                    torch.ones(2)
        profiler.export_chrome_trace({str(trace)!r})
    """
    done = execute(python_script(tmp_path, program))
    assert done.returncode == 0, done.stderr
    session = optap.load(trace)
    assert list(session.ranges["name"]) == names and (session.ops["name"] == "aten::ones").sum() == len(names)
    assert session.integrity.finished and not session.integrity.warnings
