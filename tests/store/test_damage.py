"""Flipped bits, and a writer that is killed at any point."""

import os
import shutil

import duckdb
import pandas as pd
import pytest

import optap
from optap.records import OPS, STEPS
from optap.store import frame_folder as folders
from optap.store import writer
from optap.store.compaction import FAN_IN
from optap.store.snapshot import Snapshot
from optap.store.writer import SessionWriter
from store.sessions import FINISHED, open_sink, ops, store
from support import ROOT


def readings_after_each_flip(session, frame, *, only_footer):
    """The whole reading first, and then those of the flips that were not refused."""
    path = min((session / frame.name).iterdir())
    whole = path.read_bytes()
    first = len(whole) - 8 - int.from_bytes(whole[-8:-4], "little") if only_footer else 0

    def read():
        return [table.to_pydict() for table in Snapshot(session).scan(frame)]

    readings = [read()]
    with path.open("r+b", buffering=0) as file:
        for offset in range(first, len(whole)):
            for bit in range(8):
                os.pwrite(file.fileno(), bytes([whole[offset] ^ 1 << bit]), offset)
                try:
                    readings.append(read())
                except optap.OptapError as error:
                    assert f"{path} is damaged" in str(error)
            os.pwrite(file.fileno(), whole[offset : offset + 1], offset)
    return readings


@pytest.mark.slow
def test_every_flipped_bit_of_a_part_is_refused(tmp_path):
    (whole,) = readings_after_each_flip(store(tmp_path, ops(0, 3)), OPS, only_footer=False)
    assert whole[0]["id"] == [0, 1, 2]


@pytest.mark.slow
def test_no_flipped_bit_in_the_footer_of_an_older_part_changes_its_rows(tmp_path):
    session = shutil.copytree(ROOT / "tests/released/format-1", tmp_path / "old")
    whole, *flipped = readings_after_each_flip(session, STEPS, only_footer=True)
    assert whole[0]["step"] and all(reading == whole for reading in flipped)


def commit_until_merged(sink):
    for commit in range(FAN_IN):
        sink.commit([ops(commit * 10, 10)], FINISHED)
    return sink._merge.result.exception()


def test_compaction_does_not_vouch_for_a_damaged_part(tmp_path):
    sink = open_sink(tmp_path)
    sink.commit([ops(1000, 10, autograd_sequence=7)], FINISHED)
    (part,) = (tmp_path / "ops").iterdir()
    part.write_bytes(part.read_bytes().replace(b"autograd_sequence", b"autograd_sequencd"))
    commit_until_merged(sink)
    sink.commit([], FINISHED)
    sink.close()
    with pytest.raises(optap.OptapError, match="checksum is wrong"):
        optap.load(tmp_path).op_summary()


def plain_ids(session):
    ids = list(pd.read_parquet(session / "ops").get("id", []))
    if list(session.glob("ops/*.parquet")):  # DuckDB refuses a pattern that matches nothing
        assert duckdb.sql(f"select id from '{session}/ops/*.parquet'").fetchall() == [(id,) for id in ids]
    return ids


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize("can_swap", [True, False])
def test_a_kill_at_any_point_of_compaction_doubles_and_loses_no_row(tmp_path, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(folders, "_RENAME_EXCHANGE", 1 << 20)  # refused, as the real flag is on NFS
    session, states = tmp_path / "run", []
    sink = open_sink(session)
    assert commit_until_merged(sink) is None

    def leaving_a_copy(call):
        def before(*arguments, **options):
            states.append(shutil.copytree(session, tmp_path / str(len(states))))
            return call(*arguments, **options)

        return before

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir", "fsync"):
            patch.setattr(os, name, leaving_a_copy(getattr(os, name)))
        sink.commit([], FINISHED)
        sink.close()
    every_id = list(range(FAN_IN * 10))
    assert len(states) > FAN_IN and len(list((session / "ops").iterdir())) == 1
    for state in states:
        assert [id for table in Snapshot(state).scan(OPS) for id in table["id"].to_pylist()] == every_id
        seen = plain_ids(state)
        assert seen == every_id if can_swap else len(seen) == len(set(seen))
        SessionWriter(state).close()  # as a daemon resumes it
        assert list(pd.read_parquet(state / "ops")["id"]) == every_id and not list(state.rglob(".ops*"))


def test_a_commit_that_fails_at_its_last_sync_leaves_no_rows_twice(tmp_path, monkeypatch):
    sink, write_manifest = open_sink(tmp_path), writer.write_manifest

    def write_and_fail(*arguments):
        write_manifest(*arguments)
        raise OSError("sync failed")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="sync failed"):
        patch.setattr(writer, "write_manifest", write_and_fail)
        sink.commit([ops(0, 3)], FINISHED)
    sink.commit([ops(0, 3)], FINISHED)
    assert plain_ids(tmp_path) == [0, 1, 2]
