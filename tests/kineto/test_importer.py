import gzip

import pytest

import optap
from kineto.traces import PID, annotation, call, event, kernel, op, rows, write
from optap.collectors.importers.kineto import row_buffer as row_buffer
from optap.errors import OptapError
from support import assert_one_clear_line, cli, profile, python_script

BASE_NS = 1_767_189_312_000_000_001


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(row_buffer, "_BATCH_ROWS", 2)
    return lambda events, **members: optap.load(write(tmp_path / "trace.json", events, **members))


@pytest.mark.parametrize("order", [1, -1])
def test_tasks_find_their_calls_and_ops_in_any_order(load, order):
    events = [
        op("outer", 10, 50, {"External id": 1}),
        op("inner", 20, 10, {"External id": 2, "Sequence number": 0, "stream": "s0", "grid": "grid(4,)"}),
        op("other thread", 0, 99, {"External id": 3}, tid=5),
        call(21, 11),
        call(40, 12, "cudaGraphLaunch"),
        call(70, 13),
        kernel("direct", 100, 11, {"grid": [4, 2, 1], "block": [32, 1, 1]}),
        kernel("node 1", 101, 12),
        kernel("node 2", 102, 12),
        kernel("no op", 103, 13),
        kernel("no call", 104, 14, {"External id": 2}),
        kernel("id by chance", 105, 3, {"External id": 3}),
        event("gpu_user_annotation", "not device time", 100, 9),
    ]
    session = load(events[::order], baseTimeNanoseconds=BASE_NS)
    ops, calls = session.ops.set_index("name"), session.runtime_calls["id"]
    assert rows(ops, "self_ns", "parent", "autograd_sequence") == [
        (99_000, None, None),
        (40_000, None, None),
        (10_000, ops["id"]["outer"], 0),
    ]
    assert rows(session.kernels, "name", "op_stack", "call") == [
        ("direct", '["outer", "inner"]', calls[0]),
        ("node 1", '["outer"]', calls[1]),
        ("node 2", '["outer"]', calls[1]),
        ("no op", None, calls[2]),
        ("no call", '["outer", "inner"]', None),
        ("id by chance", None, None),
    ]
    first = rows(session.kernels, "start_ns", "duration_ns", "op", "op_name", "grid_y", "block_x", "pid", "rank_id")[0]
    assert first == (BASE_NS + 100_000, 200, ops["id"]["inner"], "inner", 2, 32, PID, 0)


def test_the_oldest_spellings(load):
    session = load(
        [
            event("Operator", "ProfilerStep#5", 1, 90, tid="77"),
            event("Operator", "aten::mm", 2, 9, {"External id": 4, "Input dims": [[2]], "Input type": []}, tid="77"),
            event("Runtime", "cudaMemcpyAsync", 3, 1, {"correlation": 8, "external id": 4}, tid="1890023232"),
            event("Memcpy", "Memcpy HtoD (Pageable -> Device)", 5, 1, {"correlation": 8}, pid=1, tid="stream 7"),
        ]
    )
    assert rows(session.ops, "tid", "input_shapes", "input_dtypes") == [(77, "[]", "[]"), (77, "[[2]]", None)]
    assert rows(session.transfers, "op_name", "stream", "direction") == [("aten::mm", 7, "host_to_device")]
    assert rows(session.devices, "ordinal")[1:] == [(1,)] and rows(session.steps, "step") == [(5,)]


def test_transfer_directions(load):
    directions = {
        "Memcpy DtoH (Device -> Pinned)": "device_to_host",
        "Memcpy PtoP (Device -> Device)": "peer_to_peer",
        "Memcpy AtoD (Array -> Device)": "device_to_device",
        "Memcpy M2D (MEMORY -> DEVICE)": "host_to_device",
        "CopyHostToDevice": "host_to_device",
        "Memcpy <unknown>": "unknown",
    }
    copies = [kernel(name, ts, ts, {"bytes": 8}, "gpu_memcpy") for ts, name in enumerate(directions)]
    session = load([*copies, kernel("Memset (Device)", 50, 50, cat="gpu_memset")])
    assert rows(session.transfers, "direction", "bytes") == [*((way, 8) for way in directions.values()), ("fill", None)]


def test_collectives(load):
    def collective(ts, name, group, **more):
        described = {"Collective name": name, "Process Group Name": group, "In msg nelems": 3, "dtype": "BFloat16"}
        return [op("record_param_comms", ts, 5, described | more), call(ts + 1, ts), kernel("ncclDevKernel", ts, ts)]

    session = load(
        [
            *collective(20, "allreduce", "0"),
            *collective(10, "allreduce", "0"),
            kernel("cast", 11, 10),
            *collective(30, "send", "0"),
            *collective(40, "broadcast", "1", **{"In msg nelems": 0, "Out msg nelems": 5, "dtype": "Long"}),
            *collective(50, "allreduce", "2", Seq=41),
            kernel("ncclDevKernel", 60, 60, {"Collective name": "allreduce", "Process Group Name": "2", "Seq": 42}),
        ]
    )
    assert rows(session.kernels, "communication", "group", "sequence", "bytes") == [
        (True, "0", 0, 6),
        (False, None, None, None),
        (True, "0", 1, 6),
        (True, "0", None, 6),
        (True, "1", 0, 40),
        (True, "2", 41, 6),
        (True, "2", 42, None),
    ]


def test_memory_events_and_tasks_share_an_amd_device(load):
    def memory(ts, change, total):
        args = {"Device Type": 1, "Device Id": 0, "Addr": 64, "Bytes": change, "Total Allocated": total}
        return {**event("cpu_instant_event", "[memory]", ts, 0, args | {"Total Reserved": 4096}), "ph": "i"}

    events = [op("a", 1, 5), memory(2, 24, 1024), memory(9, -24, 1000), call(3, 1, "hipLaunchKernel")]
    session = load([*events, kernel("k", 4, 1, {"device": 2})])
    (op_id,), (device,) = session.ops["id"], session.kernels["device"]
    assert rows(session.memory, "event", "address", "bytes", "reserved_bytes", "op", "device") == [
        ("alloc", 64, 24, None, op_id, device),
        ("sample", None, 1024, 4096, op_id, device),
        ("free", 64, 24, None, None, device),
        ("sample", None, 1000, 4096, None, device),
    ]


def test_the_outermost_optimizer_ends_steps(load):
    steps = [
        annotation(f"Optimizer.step#{name}", ts, dur) for name, ts, dur in [("A", 10, 9), ("B", 11, 2), ("A", 30, 9)]
    ]
    session = load([op("a", 1, 1), *steps])
    assert rows(session.steps, "step", "start_ns", "duration_ns") == [(0, 1000, 18_000), (1, 19_000, 20_000)]


@pytest.mark.parametrize(
    ("turns", "steps"),
    [  # each turn: its class, whether a backward pass precedes it, and the size of its parameter
        ([("SGD", True, 4), ("Adam", False, 4)] * 10, 10),
        ([("SGD", True, 4), ("Adam", True, 4)] * 10, 10),
        ([("SGD", True, 4), ("SGD", False, 4)] * 10, 10),
        ([("Adam", True, 1), ("Adam", True, 2)] + [("Adam", True, 4), ("Adam", True, 8)] * 9, 10),
        ([("Adam", True, size) for size in (1, 4, 8, 4, 4, 2, 8, 4)], 8),
        ([("Adam", True, size) for size in (4, 4, 8)] * 4, 4),
        ([("Adam", True, size) for size in (4, 4, 8, 8)] * 5, 5),
        (([("RMSprop", True, 4)] * 5 + [("Adam", True, 4)]) * 3, 3),
        ([("SGD", False, 4)] * 10, 10),
    ],
)
def test_a_step_is_a_round_of_the_optimizers(load, turns, steps):
    events = []
    for at, (name, after_backward, size) in enumerate(turns):
        events += [
            op("autograd::engine::evaluate_function: MmBackward0" if after_backward else "aten::mm", 10 * at + 1, 1),
            annotation(f"Optimizer.step#{name}.step", 10 * at + 5, 5),
            op("aten::add_", 10 * at + 6, 1, {"Input Dims": [[size]], "Concrete Inputs": [str(at)]}),
        ]
    found = load(events).steps
    assert found["step"].tolist() == [*range(steps)]
    assert (found["start_ns"] + found["duration_ns"]).tolist() == [
        10_000 * len(turns) // steps * (step + 1) for step in range(steps)
    ]


def test_impossible_times_and_unknown_categories_are_told(load):
    late = 7_000_000_000_000
    events = [op("fine", late, 1), op("backwards", late, -1), op("timeless", None, 1), kernel("untimed", 0, 1, dur=0)]
    session = load([*events, event("hpu_op", "x", late, 1)])
    assert rows(session.ops, "name") == [("fine",)] and session.kernels.empty and session.integrity.invalid == 3
    assert "1 event of unknown categories: 'hpu_op'" in session.integrity.warnings[0]


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_trace_keeps_its_whole_events(tmp_path, pack):
    path = write(tmp_path / "trace", [op(f"op {ts}", ts, 1) for ts in range(500)])
    content = pack(path.read_bytes())
    path.write_bytes(content[: len(content) // 2])
    session = optap.load(path)
    assert len(session.ops) > 100 and list(session.ops["name"]) == [f"op {ts}" for ts in range(len(session.ops))]
    assert not session.integrity.finished and len(session.integrity.warnings) == 1


def test_a_process_may_have_a_file_per_cycle(tmp_path):
    for step in (1, 2):
        write(tmp_path / f"{step}.json", [annotation(f"ProfilerStep#{step}", 10 * step, 5), kernel("k", 10 * step, 1)])
    session = optap.load(tmp_path)
    assert rows(session.steps, "step") == [(1,), (2,)] and rows(session.kernels, "device") == [(1,), (1,)]


def test_ranks_come_from_the_trace_and_else_from_its_name(tmp_path):
    write(tmp_path / "rank-0.json", [op("stated", 1, 1)], rank=3)
    write(tmp_path / "rank_1.json", [op("named", 2, 1)])
    assert rows(optap.load(tmp_path).ops, "name", "rank_id") == [("stated", 3), ("named", 1)]
    assert rows(optap.load(tmp_path / "rank_1.json").ops, "rank_id") == [(0,)]


@pytest.mark.parametrize(
    ("rank", "second", "cause"),
    [
        (None, annotation("other", 50, 1, pid=7), "one process: a trace with no rank"),
        (2, annotation("other", 50, 1, pid=7), "both rank 2 but are not known to be from one process"),
        (2, annotation("other", 1, 1), "cover the same time"),
        (2, annotation("ProfilerStep#1", 50, 1), "hold the same steps"),
    ],
)
def test_files_that_are_not_one_run_are_refused(tmp_path, rank, second, cause):
    write(tmp_path / "a.json", [annotation("ProfilerStep#1", 1, 1)], rank)
    write(tmp_path / "b.json", [second], rank)
    with pytest.raises(OptapError, match=rf"a\.json and .*b\.json .*{cause}"):
        optap.load(tmp_path)


@pytest.mark.parametrize(
    ("events", "members", "cause"),
    [
        ([event("v8", "compile", 1, 1)], {}, "not a PyTorch trace"),
        ([op("a", 1, 1)], {"distributedInfo": {"rank": "first"}}, '"distributedInfo" is wrong'),
        ([call(1, 1), call(1, 1, pid=7)], {}, "correlation ids clash"),
    ],
)
def test_what_would_be_misread_is_refused(load, events, members, cause):
    with pytest.raises(OptapError, match=cause):
        load(events, **members)


def test_other_tools_timelines_in_a_folder_are_left_alone(tmp_path):
    write(tmp_path / "trace.json", [op("a", 1, 1)])
    (tmp_path / "results.json").write_text('{"traceEvents": [{"ph": "X", "name": "k", "ts": "1", "dur": "2"}]}')
    session = optap.load(tmp_path)
    assert rows(session.ops, "name") == [("a",)] and not session.integrity.warnings


def test_the_command_names_file_line_and_cause(tmp_path):
    path = write(tmp_path / "trace.json", [op("a", "noon", 1)])
    assert_one_clear_line(cli("report", path), 'trace.json, line 4: "ts" is "noon"')


@pytest.mark.slow
def test_a_trace_from_pytorch_matches_the_live_run(tmp_path):
    program = """
        import sys, torch
        torch.set_num_threads(1)  # the profiler sees no other thread
        x, weights = torch.ones(1, 2, 4, 4), torch.ones(2, 2, 1, 1, requires_grad=True)
        with torch.profiler.profile(record_shapes=True, profile_memory=True) as profiler:
            with torch.profiler.record_function("work"):
                y = torch.conv2d(x, weights, stride=2)
                torch.nn.functional.scaled_dot_product_attention(y, y, y, is_causal=True).sum().backward()
                for dtype in "bool uint8 int8 int16 int32 int64 half bfloat16 double cfloat float8_e5m2".split():
                    x.to(getattr(torch, dtype)).clone()
                torch.cat([x, x])
        profiler.export_chrome_trace(sys.argv[1])
    """
    live = profile(tmp_path, [*python_script(tmp_path, program), tmp_path / "trace.json"]).session
    imported = optap.load(tmp_path / "trace.json")

    def described(session):
        (start, duration), *_ = rows(session.ranges.query("name == 'work'"), "start_ns", "duration_ns")
        ops = session.ops[session.ops["start_ns"].between(start, start + duration)]
        ops = ops.assign(parent=ops["parent"].map(ops.set_index("id")["name"]))
        # The profiler lends a backward op's number to the engine's wrapper around it.
        ops.loc[ops["name"].str.startswith("autograd::engine"), "autograd_sequence"] = None
        return rows(ops, "name", "parent", "input_shapes", "input_values", "autograd_sequence", "tid", "input_dtypes")

    assert len(described(live)) > 80
    # A trace does not say what a list of tensors holds.
    assert described(imported) == [(*row, dtypes.replace("List[float32]", "List")) for *row, dtypes in described(live)]
    assert abs(imported.ranges["start_ns"][0] - live.ranges["start_ns"][0]) < 10**9
    assert {"alloc", "free", "sample"} == set(imported.memory["event"])


def test_a_trace_that_another_tool_rewrote(load):
    events = [
        op("a", "1.5", "2.25", {"Input Dims": [["2", 3.0]]}),
        kernel("k", "4", "1", {"stream": "9"}),
        call(2, 1.0, tid=100.0),
    ]
    session = load(events, baseTimeNanoseconds=1.77507855e18, deviceProperties=[{"id": "0", "name": None}])
    assert rows(session.ops, "start_ns", "input_shapes") == [(1_775_078_550_000_001_500, "[[2, 3]]")]
    assert rows(session.kernels, "stream", "op_name") == [(9, "a")]
