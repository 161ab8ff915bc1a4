import gzip
import json
import sqlite3
from contextlib import closing

import pytest

import optap
from importers.vendor_files import load_and_check_sample, refusal

EPOCH_NS = 1779630014975716426
KERNEL, RUNTIME, MEMCPY, MEMSET, GRAPH = (
    f"CUPTI_ACTIVITY_KIND_{kind}" for kind in ("KERNEL", "RUNTIME", "MEMCPY", "MEMSET", "GRAPH_TRACE")
)


def export(path, **tables):
    strings = ["gemm<float>(int)", "cudaLaunchKernel_v7000", "registered"]
    tables = {"StringIds": [{"id": id, "value": value} for id, value in enumerate(strings)], **tables}
    with closing(sqlite3.connect(path)) as database, database:
        for name, rows in tables.items():
            columns = list({column: None for row in rows for column in row})
            database.execute(f"CREATE TABLE {name} ({', '.join(columns)})")
            insert = f"INSERT INTO {name} VALUES ({', '.join('?' * len(columns))})"
            database.executemany(insert, [[row.get(column) for column in columns] for row in rows])
    return path


def global_id(pid, tid=0):
    return 1 << 48 | pid << 24 | tid


def work(pid=5, start=100, **columns):
    return {"start": start, "end": start + 20, "deviceId": 0, "globalPid": global_id(pid), **columns}


def nvtx(text, start, end, kind=59, **columns):
    return {"start": start, "end": end, "eventType": kind, "text": text, "globalTid": global_id(5, 6), **columns}


def test_sample():
    session = load_and_check_sample("nsys/h100_2gpu.sqlite")
    assert (len(session.transfers), len(session.runtime_calls), len(session.ranges)) == (926, 5796, 16782)
    assert session.devices[["ordinal", "pid", "name"]].values.tolist() == [[0, 111, "unknown"], [1, 112, "unknown"]]
    assert session.kernels.start_ns[0] == EPOCH_NS + 155360295935
    assert session.kernels.call.notna().sum() == session.kernels.op.notna().sum() == 1632
    assert session.op_summary().set_index("name").calls["aten::mm"] == 280


def test_processes_share_correlation_ids_and_device_numbers(tmp_path):
    gpu = {"smCount": 132, "totalMemory": 80 << 30, "computeMajor": 9, "computeMinor": 0}
    call = {"start": 50, "end": 60, "nameId": 1, "correlationId": 1, "returnValue": 0}
    tables = {
        KERNEL: [work(pid, 100 + pid, demangledName=0, correlationId=1, gridX=3) for pid in (5, 9)],
        RUNTIME: [{**call, "globalTid": global_id(pid, 6)} for pid in (9, 5)],
        "TARGET_INFO_GPU": [{"id": 0, "name": "H100", **gpu}, {"id": 1, "name": "H200", **gpu}],
        "TARGET_INFO_CUDA_DEVICE": [{"pid": 5, "cudaId": 0, "gpuId": 1}],
        "TARGET_INFO_SESSION_START_TIME": [{"utcEpochNs": EPOCH_NS}],
    }
    path = export(tmp_path / "odd name?#%.db", **tables)
    before = path.read_bytes()
    session = optap.load(path)
    assert list(session.runtime_calls.set_index("id").pid[session.kernels.call]) == [5, 9]
    assert set(session.runtime_calls.name) == {"cudaLaunchKernel"}
    assert session.kernels[["name", "start_ns", "grid_x"]].values[0].tolist() == ["gemm<float>(int)", EPOCH_NS + 105, 3]
    assert session.devices[["name", "arch"]].values.tolist() == [["H200", "sm_90"], ["unknown", "unknown"]]
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


def test_ranges_and_the_ops_that_pytorch_writes_as_ranges(tmp_path):
    ranges = [
        nvtx("ProfilerStep#3", 1, 99),
        nvtx("aten::linear, seq = 7, op_id = 1", 10, 80),
        nvtx("aten::mm, op_id = 2, sizes = [[2, 3], [3, 4]]", 40, 70),
        nvtx(None, 90, 95, kind=60, textId=2),
        nvtx("a mark", 96, None, kind=34),
        nvtx("never popped", 97, None),
    ]
    call = {"start": 50, "end": 60, "nameId": 1, "correlationId": 1, "globalTid": global_id(5, 6)}
    tables = {KERNEL: [work(shortName=0, correlationId=1)], RUNTIME: [call]}
    session = optap.load(export(tmp_path / "r.sqlite", NVTX_EVENTS=ranges, **tables))
    assert session.ranges[["name", "finished"]].values[3:].tolist() == [["registered", True], ["never popped", False]]
    assert session.ops[["name", "self_ns"]].values.tolist() == [["aten::linear", 40], ["aten::mm", 30]]
    assert session.ops.autograd_sequence[0] == 7 and list(session.steps.step) == [3]
    assert json.loads(session.ops.input_shapes[1]) == [[2, 3], [3, 4]]
    assert json.loads(session.kernels.op_stack[0]) == ["aten::linear", "aten::mm"]


def test_a_servers_labels_are_steps(tmp_path):
    ranges = [
        nvtx("execute_context_1(9)_generation_0(0)", 10, 30),
        nvtx("execute_context_0(0)_generation_1(1)", 40, 50),
    ]
    steps = optap.load(export(tmp_path / "r.sqlite", NVTX_EVENTS=ranges, **{KERNEL: [work(shortName=0)]})).steps
    assert steps[["stage", "duration_ns", "new_tokens"]].values.tolist() == [["prefill", 30, 0], ["decode", 10, 1]]


def test_copies_fills_graphs_and_allocations_without_a_kernel_table(tmp_path):
    tables = {
        MEMCPY: [work(start=kind, copyKind=kind, bytes=64) for kind in (1, 2, 8, 10)],
        MEMSET: [work(bytes=4), work(start=0, end=0)],
        GRAPH: [work(graphId=2)],
        "CUDA_GPU_MEMORY_USAGE_EVENTS": [work(start=op, memKind=2, memoryOperationType=op, bytes=8) for op in (0, 1)],
    }
    session = optap.load(export(tmp_path / "r.sqlite", **tables))
    assert list(session.transfers.direction) == [
        *("host_to_device", "device_to_host", "device_to_device", "peer_to_peer", "fill")
    ]
    assert list(session.memory.event) == ["alloc", "free"] and session.integrity.invalid == 1
    assert list(session.kernels.name) == ["CUDA graph 2"]
    assert "--cuda-graph-trace=node" in session.integrity.warnings[0]


@pytest.mark.parametrize(
    ("name", "traced_mpi", "ranks"), [("report", True, [4, 5]), ("rank", False, [1, 2]), ("report", False, [0, 0])]
)
def test_ranks_come_from_mpi_or_else_from_names(name, traced_mpi, ranks, tmp_path):
    for number in (1, 2):
        mpi = {"MPI_RANKS": [{"globalTid": global_id(5, 6), "rank": number + 3}]} if traced_mpi else {}
        export(tmp_path / f"{name}{number}.sqlite", **{KERNEL: [work(start=number)]}, **mpi)
    session = optap.load(tmp_path)
    assert list(session.kernels.rank_id) == ranks
    assert ["state no rank" in warning for warning in session.integrity.warnings] == [True] * (ranks == [0, 0])


def test_an_export_with_no_events_says_so(tmp_path):
    session = optap.load(export(tmp_path / "r.sqlite"))
    assert session.kernels.empty and "no CUDA or NVTX events" in session.integrity.warnings[0]


def test_a_cut_export_keeps_what_can_be_read(tmp_path):
    whole = export(
        tmp_path / "r.sqlite", **{KERNEL: [work(start=i + 1, shortName=0) for i in range(3000)]}
    ).read_bytes()
    (tmp_path / "r.sqlite").write_bytes(whole[: len(whole) // 2 + 1000])
    session = optap.load(tmp_path)
    assert 1000 < len(session.kernels) < 2000 and set(session.kernels.duration_ns) == {20}
    assert not session.integrity.finished and not session.integrity.invalid


def test_refusals(tmp_path):
    assert "row 1: start is 'soon'" in refusal(export(tmp_path / "a", **{KERNEL: [{**work(), "start": "soon"}]}))
    assert "there is no column end" in refusal(export(tmp_path / "b", **{KERNEL: [{"start": 1}]}))
    good = export(tmp_path / "c", **{KERNEL: [work()]}).read_bytes()
    damages = {
        "gunzip it first": gzip.compress(good),
        "is damaged": good[:4096] + b"\xff" * (len(good) - 4096),
        "nsys export --type sqlite": b"NVIDIA Tegra Profiler Report 2025@1",
    }
    for cause, content in damages.items():
        (tmp_path / "d").write_bytes(content)
        assert cause in refusal(tmp_path / "d")
