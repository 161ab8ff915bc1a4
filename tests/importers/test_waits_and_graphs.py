"""Syncs, overheads, contexts, graphs and peer copies, from PyTorch's traces and Nsight Systems' exports."""

import json

import pandas as pd
import pytest

import optap
from importers.test_nsys import KERNEL, MEMCPY, RUNTIME, export, global_id, work
from support import cli, sample

WAITS = ["kind", "stream", "awaited_stream"]


def values(frame, *columns):
    return [[None if pd.isna(value) else value for value in row] for row in frame[list(columns)].astype(object).values]


def kineto(name):
    return optap.load(sample(f"kineto/{name}.json.gz", "formats"))


def test_a_stream_waits_for_the_event_that_another_recorded_and_queries_do_not_wait():
    session = kineto("event_sync_two_streams")
    assert values(session.syncs, *WAITS, "awaited_context") == [["stream_wait", 24, 20, 1], ["device", None, None, 1]]
    wait, calls = session.syncs.iloc[0], session.runtime_calls.set_index("id")
    assert list(calls["name"][[wait["awaited_call"], wait["call"]]]) == ["cudaEventRecord", "cudaStreamWaitEvent"]
    assert calls["start_ns"][wait["awaited_call"]] == 1712867402367666000
    assert {wait["device"], wait["awaited_device"]} == set(session.kernels["device"])
    assert (
        values(session.kernels, "context", "registers", "shared_memory_bytes", "graph") == [[1, 122, 12544, None]] * 3
    )


def test_the_host_waits_for_a_stream_an_event_and_a_device():
    expected = [["stream", None, 7], ["event", None, 7], ["device", None, None]]
    assert values(kineto("event_sync").syncs, *WAITS) == expected


def test_an_older_trace_names_the_awaited_stream_but_not_the_call():
    syncs = kineto("simple_add").syncs
    assert values(syncs.query("kind == 'stream_wait'"), *WAITS, "awaited_call")[0] == ["stream_wait", 20, 7, None]
    assert syncs.query("kind == 'device'")["awaited_stream"].isna().all()


def test_overheads_of_a_pytorch_trace():
    session = optap.load(sample("kineto/b200_eager.json.gz"))
    assert values(session.overheads, "name", "cause", "duration_ns")[0] == [
        "Activity Buffer Request",
        "profiler",
        1526826,
    ]
    loads = session.overheads.query("cause == 'compile'")
    assert len(loads) == session.ranges["name"].str.endswith("Loading").sum() > 0
    assert loads["call"].isin(session.runtime_calls["id"]).sum() == 3  # the trace lacks the other calls


@pytest.fixture(scope="module")
def nsight():
    return optap.load(sample("nsys/h100_2gpu.sqlite"))


def test_a_real_export(nsight):
    assert nsight.syncs["kind"].value_counts().to_dict() == {"stream_wait": 236, "stream": 8}
    assert set(nsight.syncs["device"]) == set(nsight.kernels["device"])  # the file states device 0 for all
    assert nsight.syncs["call"].notna().all()
    assert nsight.syncs.query("kind == 'stream_wait'")["awaited_device"].isna().all()  # it has no events
    assert set(nsight.syncs.query("kind == 'stream'")["awaited_stream"]) == {7, 15}
    assert values(nsight.overheads, "name", "cause") == [["Command Buffer Full", "launch"]] * 198
    assert nsight.overheads["duration_ns"].sum() == 911969806
    assert values(nsight.kernels[:2], "context", "registers", "shared_memory_bytes") == [[1, 32, 0], [2, 32, 0]]


def test_syncs_and_overheads_come_back_from_an_exported_timeline(nsight, tmp_path):
    assert cli("export", nsight.path, "-o", tmp_path / "timeline.json").returncode == 0
    back = optap.load(tmp_path / "timeline.json")
    for name, columns in (("syncs", [*WAITS, "awaited_device", "call"]), ("overheads", ["name", "cause", "call"])):
        ours, theirs = (values(getattr(session, name), "start_ns", *columns) for session in (nsight, back))
        assert sorted(ours, key=str) == sorted(theirs, key=str)


def ordinals(session, frame, *columns):
    by_number = dict(session.devices[["device", "ordinal"]].values)
    return [[by_number.get(number) for number in row] for row in values(frame, *columns)]


def test_graphs_peers_and_contexts_of_a_pytorch_trace(tmp_path):
    def task(category, name, **args):
        return {"ph": "X", "cat": category, "name": name, "pid": 0, "tid": 7, "ts": 5, "dur": 1, "args": args}

    events = [
        task("kernel", "replayed", stream=7, context=1, **{"graph id": 3, "graph node id": 3 << 32 | 5}),
        task("kernel", "eager", stream=7, context=2, **{"graph id": 0, "graph node id": 0}),
        task("gpu_memcpy", "Memcpy PtoP (Device -> Device)", stream=8, inContext=1, fromDevice=0, toDevice=2),
    ]
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    session = optap.load(tmp_path / "trace.json")
    assert values(session.kernels, "context", "graph", "graph_node") == [[1, 3, 3 << 32 | 5], [2, None, None]]
    assert ordinals(session, session.transfers, "source_device", "destination_device") == [[0, 2]]
    assert list(session.transfers["context"]) == [1]
    assert cli("export", tmp_path / "trace.json", "-o", tmp_path / "timeline.json").returncode == 0
    assert '"stream 7 of context 2"' in (tmp_path / "timeline.json").read_text()


def test_graphs_peers_and_reused_events_of_an_export(tmp_path):
    def call(correlation, name):
        times = {"start": correlation, "end": correlation + 1}
        return {**times, "nameId": name, "correlationId": correlation, "globalTid": global_id(5, 6)}

    def sync(correlation, kind, event):
        return work(start=correlation, correlationId=correlation, syncType=kind, eventId=event, streamId=7, contextId=1)

    tables = {
        "StringIds": [{"id": id, "value": name} for id, name in enumerate(["cudaEventRecord", "cudaEventQuery"])],
        RUNTIME: [call(10, 0), call(30, 0), call(50, 1)],
        KERNEL: [work(graphNodeId=3 << 32 | 5, staticSharedMemory=16, dynamicSharedMemory=32)],
        MEMCPY: [work(copyKind=10, srcDeviceId=0, dstDeviceId=1), work(start=200, copyKind=1, dstDeviceId=0)],
        "CUPTI_ACTIVITY_KIND_CUDA_EVENT": [
            work(correlationId=30, eventId=4, streamId=9, deviceId=1, contextId=2),
            work(correlationId=10, eventId=4, streamId=8, contextId=1),
            work(pid=4, correlationId=1, eventId=5, streamId=8),
        ],
        "CUPTI_ACTIVITY_KIND_SYNCHRONIZATION": [sync(20, 1, 4), sync(40, 2, 4), sync(50, 1, 4), sync(60, 1, 5)],
    }
    session = optap.load(export(tmp_path / "report.sqlite", **tables))
    first, second, _ = session.runtime_calls["id"]
    assert values(session.syncs, *WAITS, "awaited_context", "awaited_call") == [
        ["event", None, 8, 1, first],
        ["stream_wait", 7, 9, 2, second],
        ["event", None, None, None, None],
    ]
    assert ordinals(session, session.syncs, "device", "awaited_device") == [[0, 0], [0, 1], [0, None]]
    assert ordinals(session, session.transfers, "source_device", "destination_device") == [[0, 1], [None, None]]
    assert values(session.kernels, "graph", "graph_node", "shared_memory_bytes") == [[3, 3 << 32 | 5, 48]]
