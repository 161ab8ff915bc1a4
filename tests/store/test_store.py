import json

import duckdb
import pandas as pd
import pyarrow.parquet as pq
import pytest

import optap
from optap.records import FRAMES, STEPS
from optap.store import compaction
from optap.store.compaction import FAN_IN, FULL_ROWS, choose_merge
from optap.store.manifest import Part
from store.sessions import FINISHED, open_sink, ops, store
from support import assert_one_clear_line, cli


@pytest.mark.slow
@pytest.mark.lowest
def test_compaction_keeps_files_few_rows_whole_and_old_snapshots_readable(tmp_path):
    sink = open_sink(tmp_path)
    for commit in range(100):
        sink.commit([ops(commit * 10, 10, name=f"op {commit % 3}")], FINISHED)
        if sink._merge:
            sink._merge.result.result()
        if commit == 4:
            early = optap.load(tmp_path)
    sink.close()
    assert len(list((tmp_path / "ops").iterdir())) <= FAN_IN + 1
    assert list(early.ops["id"]) == list(range(50))
    assert list(optap.load(tmp_path).ops["id"]) == list(range(1000))
    assert list(pd.read_parquet(tmp_path / "ops")["id"]) == list(range(1000))
    assert duckdb.sql(f"select count(*), count(distinct name) from '{tmp_path}/ops/*.parquet'").fetchall() == [
        (1000, 3)
    ]


@pytest.mark.parametrize("rows_per_second", [10, 5_000, 500_000])
def test_a_day_of_commits_leaves_few_files_and_rewrites_little(rows_per_second, monkeypatch):
    monkeypatch.setattr(compaction, "_MANY_PARTS", 0)  # since the full parts are left out of the list below
    full, parts, rewritten = 0, [], 0
    for second in range(86_400):
        parts.append(Part(f"{second}-{second}.parquet", rows_per_second))
        if run := choose_merge(parts):
            start, rows = parts.index(run[0]), sum(part.rows for part in run)
            parts[start : start + len(run)] = [Part(run[0].file, rows)]
            rewritten += rows
            while parts and parts[0].rows >= FULL_ROWS:
                full, parts = full + 1, parts[1:]
    total = 86_400 * rows_per_second
    assert full + len(parts) <= total / FULL_ROWS + 5 * FAN_IN
    assert rewritten <= max(8 * total, 30_000_000)


def test_large_parts_are_rewritten_only_once_there_are_many():
    large, small = ([Part(f"{index}-{index}.parquet", rows) for index in range(1025)] for rows in (200_000, 50))
    assert choose_merge(large[:1024]) == [] and choose_merge(large) == large[:FAN_IN]
    assert choose_merge(small[:15] + large[:1] + small[15:40]) == small[15:31]


def test_empty_frames_have_the_dtypes_of_full_ones(tmp_path):
    empty, full = optap.load(store(tmp_path / "empty")), optap.load(store(tmp_path / "full", ops(0, 3)))
    assert empty.ops.dtypes.map(str).equals(full.ops.dtypes.map(str))
    assert empty.op_summary().dtypes.map(str).equals(full.op_summary().dtypes.map(str))
    assert [str(full.ops[name].dtype) for name in ("id", "parent", "name", "finished")] == [
        "int64",
        "Int64",
        "category",
        "bool",
    ]
    assert empty.kernel_summary().empty
    for name, frame in FRAMES.items():
        assert list(getattr(empty, name).columns) == frame.full_schema.names
        assert not [column for column in frame.schema.names if hasattr(pd.DataFrame, column)]


def test_filtering_by_rank_and_step(tmp_path):
    steps = STEPS.batch(2, step=[0, 1], start_ns=[0, 500], duration_ns=500, source="optimizer", rank_id=0, pid=1)
    worker, other_rank = ops(100, 2, start_ns=[250, 750], pid=2), ops(200, 3, rank_id=1, pid=3)
    store(tmp_path, ops(0, 12), worker, other_rank, steps)
    assert list(optap.load(tmp_path, ranks=[1]).ops["id"]) == [200, 201, 202]
    assert sorted(optap.load(tmp_path, steps=range(1, 5)).ops["id"]) == [5, 6, 7, 8, 9, 101]
    assert optap.load(tmp_path, steps=7).op_summary().empty
    with pytest.raises(optap.OptapError, match="ranks takes a whole number"):
        optap.load(tmp_path, ranks="0")


def test_a_column_newer_than_the_session_reads_as_null(tmp_path):
    [part] = (store(tmp_path, ops(0, 3)) / "ops").iterdir()
    pq.write_table(pq.read_table(part).drop_columns("autograd_sequence"), part)
    assert optap.load(tmp_path).ops["autograd_sequence"].isna().all()


def edit_manifest(session, change):
    manifest = json.loads((session / "session.json").read_text())
    change(manifest)
    (session / "session.json").write_text(json.dumps(manifest))


def flip_a_byte(session):
    [part] = (session / "ops").iterdir()
    column = pq.read_metadata(part).row_group(0).column(4)
    raw = bytearray(part.read_bytes())
    raw[column.data_page_offset + column.total_compressed_size - 2] ^= 1
    part.write_bytes(raw)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda s: edit_manifest(s, lambda m: m.update(version=99, parts=7)), "session format 99"),
        (lambda s: edit_manifest(s, lambda m: m["parts"]["ops"][0].update(file="../../x.parquet")), "is damaged"),
        (lambda s: (s / "session.json").write_text("{"), "session.json is damaged"),
        (lambda s: (s / "session.json").unlink(), "is not an optap session"),
        (lambda s: next((s / "ops").iterdir()).unlink(), "is missing"),
        (lambda s: next((s / "ops").iterdir()).write_bytes(b"PAR1"), "parquet is damaged"),
        (flip_a_byte, "parquet is damaged"),
    ],
)
def test_a_session_that_cannot_be_read_says_why(tmp_path, damage, cause):
    damage(store(tmp_path, ops(0, 3)))
    assert_one_clear_line(cli("report", tmp_path), cause)


def test_a_session_does_not_read_the_run_that_replaced_it(tmp_path):
    loaded = optap.load(store(tmp_path, ops(0, 3)))
    edit_manifest(tmp_path, lambda manifest: manifest["session"].update(name="another"))
    with pytest.raises(optap.OptapError, match="was replaced"):
        loaded.op_summary()


def test_a_report_is_not_written_over_a_session(tmp_path):
    assert_one_clear_line(cli("report", store(tmp_path, ops(0, 3)), "-o", tmp_path / "session.json"), "another output")
    assert len(optap.load(tmp_path).ops) == 3
