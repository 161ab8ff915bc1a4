"""Retention, and listing a store."""

import json
import os
import shutil
import subprocess
import time

import pytest
from click.testing import CliRunner

from optap.cli.commands.sessions import sessions
from optap.daemon.health import Health
from optap.daemon.retention import Retention
from optap.daemon.settings import Settings, Share, Store
from optap.daemon.store import TakenError, claim_session
from optap.store.metadata import ProducerInfo, SessionInfo
from optap.store.writer import SessionWriter
from optap.transport.status import Status
from store.sessions import ops, store

DAY_S = 86400
ALWAYS_S = 1e9


def claim(folder, name):
    return claim_session(folder, name, "p", 0, 3600)


def add_session(folder, name, days_old, state="finished", **status):
    held = claim(folder, name)
    sink = SessionWriter(held.directory)
    producer = ProducerInfo(status=Status(state=state, **{"collected_until_ns": time.time_ns(), **status}))
    sink.commit([ops(1, 10)], SessionInfo(name=name, producers={"p": producer}))
    sink.close()
    (held.directory / "ballast").write_bytes(bytes(1 << 20))
    held.release()
    backdate(held.directory, days_old)


def backdate(session, days):
    os.utime(session / "session.json", (time.time() - days * DAY_S,) * 2)


def sweep(folder, listening_s=ALWAYS_S, share=None, **limits):
    said = []
    Retention(Settings(store=Store(path=folder, **limits), share=share or Share()), Health(), said.append).sweep(
        listening_s
    )
    return sorted(path.name for path in folder.iterdir()), said


def test_nothing_is_removed_by_default(tmp_path):
    add_session(tmp_path, "ancient", 9999)
    assert sweep(tmp_path) == (["ancient"], [])


def test_age_removes_only_what_a_daemon_made_and_no_one_has_open(tmp_path):
    for name, days in {"old": 3, "new": 1, "open": 3}.items():
        add_session(tmp_path, name, days)
    backdate(store(tmp_path / "own", ops(1, 1)), 3)
    (tmp_path / ".removed-half").mkdir()
    held = claim(tmp_path, "open")
    assert sweep(tmp_path, max_age_days=2) == (["new", "open", "own"], ["removed session old, for max_age_days"])
    with pytest.raises(TakenError):
        claim(tmp_path, "open")
    held.release()


@pytest.mark.parametrize("is_older", [False, True])
def test_a_users_copies_are_never_removed(tmp_path, is_older):
    for name in ("job", "renamed", "restored"):
        add_session(tmp_path, name, 3)
        if is_older:  # as the daemons left it that did not mark their folders
            (tmp_path / name / ".daemon").write_bytes(b"")
    os.utime(tmp_path / "restored/.daemon", (0, 0))
    script = "cp -a job copy; cp -a job job~keep; mv renamed mine; cp -a restored b; mv restored c; mv b restored"
    subprocess.run(script, shell=True, cwd=tmp_path, check=True)
    shutil.rmtree(tmp_path / "c")
    claim(tmp_path, "restored").release()  # a daemon that resumes it has not made it
    assert sweep(tmp_path, max_age_days=1, max_size_gib=1e-9)[0] == ["copy", "job~keep", "mine", "restored"]


def test_a_session_that_the_daemon_moved_aside_is_still_its_own(tmp_path):
    add_session(tmp_path, "job", 3)
    claim_session(tmp_path, "job", "q", time.time_ns() + DAY_S * 10**9, 3600).release()
    assert len(list(tmp_path.iterdir())) == 2 and sweep(tmp_path, max_age_days=1)[0] == ["job"]


def test_a_session_that_the_user_renamed_is_never_removed(tmp_path):
    add_session(tmp_path, "job", 9)
    (tmp_path / "job").rename(tmp_path / "keep")
    assert sweep(tmp_path, max_age_days=1, max_size_gib=1e-6) == (["keep"], [])


def test_size_removes_the_oldest_first_and_never_a_live_session(tmp_path):
    add_session(tmp_path, "live", 0.03, "running")
    for name, days in {"a": 0.02, "b": 0.01, "c": 0}.items():
        add_session(tmp_path, name, days)
    assert sweep(tmp_path, max_size_gib=2.5 / 1024)[0] == ["c", "live"]
    left, said = sweep(tmp_path, max_size_gib=1e-9)
    assert left == ["live"] and "what is left in it is live" in said[-1]


def test_a_session_without_a_last_word_is_live_until_the_daemon_has_listened_for_it_in_vain(tmp_path):
    add_session(tmp_path, "killed", 3, "running")
    assert sweep(tmp_path, listening_s=3599, max_age_days=1)[0] == ["killed"]
    assert sweep(tmp_path, listening_s=3601, max_age_days=1)[0] == []


def test_daemons_that_share_a_store_remove_no_more_than_one_would(tmp_path):
    for days, name in enumerate(["job2", "job5", "job3", "job4"]):
        add_session(tmp_path, name, days)
    halves = [sweep(tmp_path, share=Share(index=index, count=2), max_size_gib=2.5 / 1024) for index in range(2)]
    assert [len(left) for left, _ in halves] == [3, 2] and halves[1][0] == ["job2", "job5"]


def test_sessions_lists_each_with_its_state(tmp_path):
    began_ns = time.time_ns() - 10**9
    add_session(tmp_path, "done", 0, started_ns=began_ns + 3, collected_until_ns=began_ns + 10, host="h", dropped=4)
    add_session(tmp_path, "crashed", 0, "interrupted", started_ns=began_ns + 2, command=["\x1b[2J"])
    add_session(tmp_path, "busy", -1, "running", started_ns=began_ns + 10**6, collected_until_ns=began_ns + 10**15)
    add_session(tmp_path, "lost", 1, "running")
    add_session(tmp_path, "broken", 2)
    (tmp_path / "broken/session.json").write_text("{")
    (tmp_path / "notes.txt").touch()
    rows = {
        row["name"]: row for row in json.loads(CliRunner().invoke(sessions, [str(tmp_path), "--format=json"]).stdout)
    }
    states = {"done": "finished", "crashed": "interrupted", "busy": "running", "lost": "silent", "broken": "unreadable"}
    assert {name: row["state"] for name, row in rows.items()} == states and list(rows)[-1] == "lost"
    assert [rows["done"][key] for key in ("duration_ns", "hosts", "records", "dropped")] == [7, 1, 10, 4]
    table = CliRunner().invoke(sessions, ["--store", str(tmp_path)]).stdout
    assert "\\x1b[2J" in table and "\x1b" not in table


def test_an_empty_store_is_an_empty_list(tmp_path):
    assert json.loads(CliRunner().invoke(sessions, [str(tmp_path), "--format=json"]).stdout) == []


def test_a_session_that_lacks_a_process_is_listed_as_incomplete(tmp_path):
    add_session(tmp_path, "partly", 0, "finished", unrecorded=1)
    [row] = json.loads(CliRunner().invoke(sessions, [str(tmp_path), "--format=json"]).stdout)
    assert row["state"] == "incomplete"
