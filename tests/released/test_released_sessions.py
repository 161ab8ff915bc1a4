"""Sessions as releases wrote them. Never write these again: they stand for what users have on disk."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest

import optap
from optap.ingest.replay import replay
from optap.reports.catalog import REPORTS

FORMAT_1 = Path(__file__).with_name("format-1")
ROWS = {
    "devices": 4,
    "ops": 122,
    "runtime_calls": 34,
    "kernels": 30,
    "transfers": 3,
    "memory": 7,
    "memory_calls": 48,
    "ranges": 4,
    "steps": 2,
    "mstx": 71,
}


@pytest.mark.parametrize("name", ROWS)
def test_every_stored_value_is_in_its_frame(name):
    stored, frame = pq.read_table(FORMAT_1 / name), getattr(optap.load(FORMAT_1), name)
    assert len(frame) == stored.num_rows == ROWS[name]
    for column in (column for column in stored.column_names if stored[column].null_count < stored.num_rows):
        assert sorted(frame[column].dropna().tolist()) == sorted(stored[column].drop_null().to_pylist()), column


def test_it_is_whole_and_every_analysis_reads_it():
    session = optap.load(FORMAT_1)
    assert session.integrity.finished and not session.integrity.dropped
    empty = {name for name, report in REPORTS.items() if report.run(session.query).empty}
    lacking = "collective request function python-line thread memory-line oom oom-holder compile fusion"
    assert empty == {*lacking.split()}
    assert session.op_summary()["calls"].sum() == ROWS["ops"] - 2  # two are inside an op of their own name
    assert session.check()[["kind", "line"]].values.tolist() == [["raw_race", 12]]


@pytest.mark.parametrize("path", [FORMAT_1, FORMAT_1.with_name("wire-1.spool")], ids=["session", "spool"])
def test_what_was_not_recorded_then_is_unknown(path, tmp_path):
    if path.is_file():
        replay([path], path := tmp_path / "session")
    session = optap.load(path)
    assert session.integrity.finished and not (session.integrity.dropped or session.integrity.warnings)
    assert (len(session.kernels), len(session.transfers)) == (ROWS["kernels"], ROWS["transfers"])
    assert session.syncs.empty and session.overheads.empty
    for frame, own in ((session.kernels, "registers"), (session.transfers, "source_device")):
        assert frame[[own, "context", "graph", "graph_node", "capture_op", "capture_module"]].isna().all(axis=None)
