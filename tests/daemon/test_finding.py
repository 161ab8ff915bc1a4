"""Commands find the store of a daemon that is running."""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from daemon.daemons import DaemonProcess
from optap.cli.session_argument import find_session
from optap.daemon import finding
from optap.daemon.settings import Listen, Settings, Store, default_store
from store.sessions import ops, store
from support import OPTAP, TIMEOUT_S, assert_one_clear_line, cli, environment, wait_until


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "run"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(finding, "SYSTEM_SOCKET", tmp_path / "system/broker.sock")
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        yield stack


def test_a_name_is_sought_here_then_with_the_running_daemons_then_in_the_default_store(tmp_path, host):
    for folder in (default_store(), tmp_path / "own", tmp_path / "shared"):
        folder.mkdir(parents=True)
    old, own = (store(folder / "job", ops(1, 1)) for folder in (default_store(), tmp_path / "own"))
    shared = store(tmp_path / "shared/theirs", ops(1, 1))
    assert find_session("job") == old
    finding.announce(Settings(store=Store(path=own.parent)), host)
    finding.announce(Settings(store=Store(path=shared.parent), listen=Listen(socket=finding.SYSTEM_SOCKET)), host)
    assert finding.running_stores() == [own.parent, shared.parent]
    assert [find_session(name) for name in ("job", "theirs", "./job", "none", "")] == [own, shared, None, None, None]
    (tmp_path / "job").touch()
    assert find_session("job") is None
    host.close()
    assert finding.running_stores() == [] and not any((tmp_path / "run/optap").iterdir())


@pytest.mark.slow
def test_every_command_takes_a_name_from_a_store_that_is_not_the_default(tmp_path):
    with DaemonProcess(tmp_path, "--store", tmp_path / "elsewhere") as daemon:
        options = {"env": daemon.env, "cwd": tmp_path}
        cli("simulate", "--broker", "local", "--session", "job", "--steps", 2, check=True, **options)
        assert [row["name"] for row in json.loads(cli("sessions", "--format", "json", **options).stdout)] == ["job"]
        for line in (
            "report job",
            "advise job",
            "diff job job",
            "export job -o t.json",
            "top job",
            "simulate job -o b",
        ):
            assert f"reading {daemon.store}/job" in cli(*line.split(), check=True, **options).stderr
        assert f"reading {daemon.store}/job" in cli("check", "job", **options).stderr
        daemon.kill()
        assert json.loads(cli("sessions", "--format", "json", **options).stdout) == []
        assert_one_clear_line(cli("report", "job", **options), "job")
        daemon.start()
        assert cli("report", "job", **options).returncode == 0
        assert len([*Path(daemon.env["XDG_RUNTIME_DIR"]).glob("optap/*.store")]) == 1


@pytest.mark.slow
def test_a_top_that_starts_after_the_job_shows_its_masked_command(tmp_path):
    (tmp_path / "wait.py").write_text("input()")
    program = [sys.executable, "wait.py", "--token", "hunter2"]
    with DaemonProcess(tmp_path, "--store", tmp_path / "elsewhere") as daemon:
        command = [*OPTAP, "run", "--broker", "local", "--session", "job", "--", *program]
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment(daemon.env), cwd=tmp_path) as job:
            manifest = daemon.store / "job/session.json"
            wait_until(lambda: manifest.exists() and "wait.py" in manifest.read_text(), "the command to be stored")
            [row] = wait_until(lambda: json.loads(cli("top", "--format", "json", env=daemon.env).stdout), "the job")
            job.communicate(b"\n", TIMEOUT_S)
    assert row["command"][1:] == ["wait.py", "--token", "***"]
