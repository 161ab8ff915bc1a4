import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import optap
from analysis.awkward import awkward
from analysis.building import rows
from optap.ingest.importing import import_traces
from optap.query import partitions, phases
from optap.query.columns import read as read_columns
from optap.query.derived import WithDerivedColumns, with_unknown_columns
from optap.query.filters import THREAD
from optap.records import KERNELS, OPS
from support import cli, sample

pytestmark = pytest.mark.filterwarnings("ignore::optap.OptapWarning")

BACKWARD = "autograd::engine::evaluate_function: MmBackward0"
FRAMES = ("ops", "kernels", "transfers")


def train(build, steps=3):
    """The device runs a whole step behind the host, and the backward pass has a thread of its own."""
    build.device()
    source = {"file": "net.py", "line": 7, "module": "head"}
    for step in range(steps):
        at = 1000 * step
        build.step(step, at, at + 1000)
        build.range("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", at, at + 50)
        build.range("DataLoader worker: batch", at + 500, at + 600, pid=2, tid=2)
        build.op("aten::linear", at + 700, at + 710, pid=2, tid=2)
        build.transfer("host_to_device", at + 1060, at + 1070, build.op("aten::to", at + 60, at + 70))
        linear = build.op("aten::linear", at + 100, at + 200, **source)
        build.kernel(
            "void gemm<1>(int)", at + 1100, at + 1200, build.op("aten::mm", at + 110, at + 190, linear, **source)
        )
        build.kernel("triton", at + 1210, at + 1220, call=build.call("cuLaunchKernel", at + 210, at + 220))
        build.op("aten::ones_like", at + 290, at + 295)
        node = build.op(BACKWARD, at + 300, at + 500, tid=3, **source)
        product = build.op("aten::mm", at + 310, at + 490, node, tid=3, **source)
        build.kernel("void gemm<2>(int)", at + 1300, at + 1500, product)
        build.op("aten::copy_", at + 400, at + 410, tid=4)
        build.op("aten::norm", at + 600, at + 610)
        build.range("Optimizer.step#SGD.step", at + 700, at + 800)
        build.op("aten::add_", at + 710, at + 720)
        build.op("aten::item", at + 900, at + 910)
    build.kernel("orphan", 1990, 1995)
    return build


def test_ops_have_the_step_and_phase_in_which_they_started(build):
    assert rows(train(build).load().ops.query("step == 1"), "name", "tid", "phase") == [
        ("aten::to", 1, "data"),
        ("aten::linear", 1, "forward"),
        ("aten::mm", 1, "forward"),
        ("aten::ones_like", 1, "backward"),
        (BACKWARD, 3, "backward"),
        ("aten::mm", 3, "backward"),
        ("aten::copy_", 4, "backward"),
        ("aten::norm", 1, "optimizer"),
        ("aten::linear", 2, "data"),
        ("aten::add_", 1, "optimizer"),
        ("aten::item", 1, "other"),
    ]


def test_device_work_has_those_of_its_launch(build):
    session = train(build).load()
    assert rows(session.kernels.query("step == 1"), "short_name", "phase", "file", "line", "module") == [
        ("orphan", "other", None, None, None),
        ("gemm [1]", "forward", "net.py", 7, "head"),
        ("triton", "forward", None, None, None),
        ("gemm [2]", "backward", "net.py", 7, "head"),
    ]
    assert rows(session.transfers, "step", "phase") == [(step, "data") for step in range(3)]


def test_ranges_state_the_phases_of_a_program_without_ops(build):
    build.device()
    for at, name in enumerate(["Data loading", "## forward ##", "backward", "optimizer_step", "forwarding"]):
        build.range(name, 100 * at, 100 * at + 50)
        build.kernel("k", 1000 + at, 1001 + at, call=build.call("cudaLaunchKernel", 100 * at + 1, 100 * at + 2))
    kernels = build.load().kernels
    assert kernels["phase"].tolist() == ["data", "forward", "backward", "optimizer", "other"]
    assert kernels["step"].isna().all() and kernels["step"].dtype == "Int64"


def test_a_model_without_layers_is_forward_until_its_backward_pass(build):
    build.op("aten::mul", 0, 5)
    build.range("Optimizer.zero_grad#SGD.zero_grad", 10, 20)
    build.op("aten::zero_", 11, 12)
    build.op(BACKWARD, 30, 40)
    build.op("aten::mul", 50, 55)
    assert build.load().ops["phase"].tolist() == ["forward", "optimizer", "backward", "other"]


def test_a_compiled_region_that_outlasts_its_step_does_not_reach_into_the_next(build):
    region = build.op("Torch-Compiled Region: 0/0", 0, 150)
    for name, start in (("aten::item", 10), ("aten::linear", 20), ("aten::item", 110), ("aten::linear", 120)):
        build.op(name, start, start + 5, region)
    build.step(0, 0, 100)
    build.step(1, 100, 200)
    assert rows(build.load(steps=1).ops, "id", "phase") == rows(build.load().ops.query("step == 1"), "id", "phase")


@pytest.fixture(scope="module", params=["awkward", "kineto/two_ranks", "ascend/timeline"])
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("derived") / "session"
    if request.param == "awkward":
        return awkward(folder, 1).directory
    import_traces([sample(request.param)], folder)
    return folder


@pytest.mark.slow
@pytest.mark.lowest
def test_steps_agree_with_the_step_summary(stored):
    session = optap.load(stored)
    expected = session.step_summary().groupby("step")[["ops", "kernels"]].sum()
    for name, counted in (("ops", session.ops.query("finished and not repeated")), ("kernels", session.kernels)):
        assert counted["step"].value_counts().to_dict() == expected[name][expected[name] > 0].to_dict()


@pytest.mark.slow
@pytest.mark.lowest
def test_partitions_and_filters_change_no_value(stored, monkeypatch):
    whole = optap.load(stored)
    frames = {name: getattr(whole, name).astype(object) for name in FRAMES}
    middle = (int(whole.ops["start_ns"].median()) - whole.query.origin_ns) / 1e9
    step, name = whole.steps["step"].iloc[-1], whole.ranges["name"].iloc[-1]
    narrowed = [whole.narrow(steps=step), whole.narrow(time=(middle, middle * 1.1)), whole.narrow(ranges=name)]
    for frame, all_rows in frames.items():
        known = set(rows(all_rows))
        for session in narrowed:
            part = getattr(session, frame).astype(object)
            assert set(rows(part, *all_rows.columns.intersection(part.columns))) <= known
    monkeypatch.setattr(partitions, "PARTITION_ROWS", len(whole.ops) // 3)  # phases cut each into 16
    monkeypatch.setattr(partitions, "_ID_PAGE_BITS", 3)
    partitioned = optap.load(stored)
    for frame, all_rows in frames.items():
        assert_frame_equal(getattr(partitioned, frame).astype(object), all_rows)


def test_a_real_traces_backward_kernels_are_those_under_autograd():
    kernels = optap.load(sample("ascend/timeline")).kernels
    under_autograd = kernels["op_stack"].astype(str).str.contains("autograd::engine|aten::ones_like")
    assert under_autograd.any() and under_autograd.equals(kernels["phase"] == "backward")


def test_stored_columns_read_nothing_else(build, monkeypatch):
    query, read = train(build).load().query, []
    scan = query.snapshot.scan
    monkeypatch.setattr(query.snapshot, "scan", lambda frame, *rest: read.append(frame.name) or scan(frame, *rest))
    assert sum(map(len, WithDerivedColumns(query).scan(KERNELS, ["name", "op"]))) == 10 and read == ["kernels"]


def test_watched_kernels_have_only_their_short_name(build):
    kernels = with_unknown_columns(KERNELS, train(build, 1).load().query.table(KERNELS))
    assert kernels.column_names == KERNELS.full_schema.names and kernels["phase"].null_count == len(kernels)
    assert kernels["short_name"].to_pylist() == ["gemm", "triton", "gemm", "orphan"]


@pytest.mark.slow
@pytest.mark.lowest
def test_exported_csv_has_the_columns(build, tmp_path):
    cli("export", train(build).save(), "--format", "csv", "--steps", "2", "-o", tmp_path / "csv")
    kernels = pd.read_csv(tmp_path / "csv/kernels.csv")
    assert rows(kernels, "step", "phase") == [(2, "forward"), (2, "forward"), (2, "backward")]


@pytest.mark.filterwarnings("error::optap.OptapWarning")
def test_a_replayed_kernel_has_the_source_and_phase_of_its_capture(build):
    train(build, steps=1).step(1, 1000, 2000)
    forward, backward = (row["id"] for row in build.rows["ops"] if row["name"] == "aten::mm")
    for row in build.rows["ops"]:
        row["module_classes"] = row.get("module") and "Net.Linear"
    build.range("forward", 1400, 1600)
    replay = build.op("replay", 1500, 1510, file="loop.py", line=30)
    source = {"capture_module": "head", "capture_module_classes": "Net.Linear", "capture_file": "net.py"}
    for at, (name, op) in enumerate({"ahead": forward, "back": backward, "unstored": 999}.items()):
        build.kernel(name, 3000 + at, 3001 + at, replay, graph=1, capture_op=op, capture_line=7, **source)
    build.kernel("eager", 3010, 3020, replay)
    session = build.load(steps=1)
    assert rows(session.kernels.query("name != 'orphan'"), "name", "step", "phase", "module", "file", "line") == [
        ("ahead", 1, "forward", "head", "net.py", 7),
        ("back", 1, "backward", "head", "net.py", 7),
        ("unstored", 1, "forward", "head", "net.py", 7),
        ("eager", 1, "forward", None, "loop.py", 30),
    ]
    assert rows(session.sql("SELECT line, count(*) FROM kernels WHERE line > 0 GROUP BY 1 ORDER BY 1")) == [
        (7, 3),
        (30, 1),
    ]
    by_class = session.module_summary(by_class=True).dropna(subset="module_class")
    assert sorted(rows(by_class, "module_class", "self_device_ns", "device_ns")) == [("Linear", 3, 3), ("Net", 0, 3)]


@pytest.mark.slow
@pytest.mark.lowest
def test_the_first_phases_of_a_long_session_need_only_its_first_steps(build, monkeypatch):
    session, read = train(build, 60).load(), []
    ops = read_columns(session.query, OPS, "start_ns", *THREAD).sort_values("start_ns", kind="stable")
    expected, read_events = phases.Phases(session.query).at(ops), phases._read_events
    monkeypatch.setattr(partitions, "PARTITION_ROWS", 100)
    monkeypatch.setattr(phases, "_read_events", lambda ends, rows: read.append(rows.begin) or read_events(ends, rows))
    in_slices = phases.Phases(session.query)
    assert in_slices.at(ops[:20]).tolist() == expected[:20].tolist()
    assert max(read) < session.steps["start_ns"][10]
    assert in_slices.at(ops).tolist() == expected.tolist()
    assert len(read) == len(set(read)) > 20
