"""An op inside another of its name, in sessions that were stored without the column that says so."""

import numpy as np
import pytest

import optap
from analysis.building import Build, rows
from optap.records import OPS
from store.sessions import store


@pytest.fixture
def session(tmp_path):
    build = Build(tmp_path / "session")
    build.device()
    outer = build.op("aten::mm", 0, 40, shapes=[[8, 8], [8, 8]], dtypes=["float32"] * 2)
    mode = build.op("PythonDispatchMode", 2, 38, outer)
    inner = build.op("aten::mm", 5, 35, mode, shapes=[[8, 8], [8, 8]], dtypes=["bfloat16"] * 2)
    build.kernel("gemm", 20, 120, inner)
    build.rows["kernels"][0]["op_stack"] = '["aten::mm", "PythonDispatchMode", "aten::mm"]'
    build.step(0, 0, 200)
    return build.load()


def test_it_is_one_call_in_every_table(session):
    columns = ("calls", "total_ns", "self_ns", "device_ns", "self_device_ns", "p50_ns")
    for table in (session.op_summary(), session.op_summary(by_shape=True)):
        assert rows(table.query("name == 'aten::mm'"), *columns) == [(1, 40, 34, 100, 100, 40)]
    assert rows(session.flop_summary(), "dtype", "calls", "flops") == [("bfloat16", 1, 1024)]
    assert session.step_summary()["ops"].tolist() == [2]
    assert session.ops["repeated"].tolist() == [False, False, True]


def test_vmap_and_sparse_products_are_told_by_the_ops_inside_them(tmp_path):
    build, square = Build(tmp_path / "session"), {"shapes": [[8, 8]] * 2, "dtypes": ["float32"] * 2}
    build.op("aten::bmm", 1, 9, build.op("aten::mm", 0, 10, **square), [[50, 8, 8]] * 2, ["float32"] * 2)
    build.op("aten::_nnz", 21, 22, build.op("aten::mm", 20, 30, **square))
    with pytest.warns(optap.OptapWarning, match="1 call of aten::mm"):
        assert rows(build.load().flop_summary(), "name", "flops") == [("aten::bmm", 51_200)]


def test_ancestors_are_found_in_any_part(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    names = ["", *random.choice(list("abcdefgh"), 300).tolist()]
    parents = [None, None, *(int(random.integers(max(1, id - 9), id)) for id in range(2, 301))]
    parents[100] = 999  # never stored

    def is_repeat(id):
        ancestor = parents[id]
        while ancestor not in (None, 999) and names[ancestor] != names[id]:
            ancestor = parents[ancestor]
        return ancestor not in (None, 999)

    def table(ids):
        same = {"start_ns": 1, "duration_ns": 1, "self_ns": 1, "finished": True, "rank_id": 0, "pid": 1, "tid": 1}
        return OPS.batch(len(ids), id=ids, parent=[parents[id] for id in ids], name=[names[id] for id in ids], **same)

    store(tmp_path / "session", table((random.permutation(300) + 1).tolist()))
    scan = optap.store.snapshot.Snapshot.scan

    def in_small_parts(*arguments, **keywords):
        return (whole.slice(at, 7) for whole in scan(*arguments, **keywords) for at in range(0, len(whole), 7))

    monkeypatch.setattr(optap.store.snapshot.Snapshot, "scan", in_small_parts)
    ops = optap.load(tmp_path / "session").ops
    assert sorted(ops["id"][ops["repeated"]]) == [id for id in range(1, 301) if is_repeat(id)]
