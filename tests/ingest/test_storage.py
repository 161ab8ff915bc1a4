"""A session whose disk is short of room, or whose folder the program takes away."""

import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import optap
from commands.running import running, wait_for_ops
from commands.test_faults import assert_accounted_for
from optap.analysis.running_totals import RunningTotals
from optap.ingest.consumer import Consumer
from optap.records import KERNELS
from optap.store.compaction import FAN_IN
from optap.store.manifest import create_session
from optap.transport.packets import encode_packet
from optap.transport.status import Status
from store.sessions import Disk, device, noisy_ops, ops
from support import OPTAP, in_a_mount_namespace

MIB = 2**20
KERNEL = KERNELS.batch(
    1, name="k", device=0, start_ns=0, duration_ns=1, stream=0, engine="gpu", timing="device", communication=False,
    rank_id=0, pid=1,
)  # fmt: skip


class Run:
    def __init__(self, folder, before=lambda: None):
        create_session(folder, "s")
        before()
        self.said, self._sequence = [], 0
        self.consumer = Consumer("s", folder, self.said.append, totals=RunningTotals())

    def store(self, *contents):
        for content in contents:
            self._sequence += 1
            self.consumer.accept(encode_packet("s", "p", self._sequence, content))
        self.consumer.commit_or_discard()

    def finish(self):
        self.store(Status(state="finished"))
        self.consumer.close()
        session = optap.load(self.consumer.directory)
        assert session.integrity.finished and session.integrity.dropped == self.consumer.info.dropped
        assert self.consumer.totals.rows["ops"] == len(session.ops) == self.consumer.totals.ops.frame()["calls"].sum()
        return session


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path("out/prof")


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize(
    ("script", "kept"),
    [
        ("rm -r out", False),
        ("rm -r out; mkdir out", False),
        ("rm -r out/prof; mkdir out/prof; touch out/prof/model.pt", False),
        ("rm -r out/prof/*", False),
        ("find out -type f -delete", False),
        ("find out -name '*.parquet' -delete", False),
        ("rm -r out/prof/ops", False),
        ("rm -r out/prof/devices", True),
        ("rm out/prof/session.json", True),
        ("mv out out.old", True),
        ("mv out/prof out/old; mkdir out/prof", True),
    ],
)
def test_the_run_goes_on_when_its_files_are_taken_away(home, script, kept):
    run = Run(home)
    run.store(device(), ops(0, 1000))
    assert os.system(script) == 0
    run.store(ops(1000, 3))
    run.store(KERNEL)
    assert len(optap.load(run.consumer.directory).ops) == 3 + 1000 * kept
    session = optap.load(run.consumer.directory)
    assert list(session.kernels["device"]) == list(session.devices["device"]) == [0]
    run.store(Status(state="finished"))
    run.consumer.close()
    session = optap.load(home)
    assert run.consumer.directory == home and not list(Path().glob("optap-*"))
    assert (len(session.ops), session.integrity.dropped) == ((1003, 0) if kept else (3, 1000))
    assert run.consumer.totals.rows["ops"] == len(session.ops) and run.consumer.totals.rows["devices"] == 1
    assert any("were removed" in warning for warning in session.integrity.warnings) != kept


def test_a_removed_folder_is_left_for_the_program_to_make_again(home):
    run = Run(home, before=lambda: shutil.rmtree("out"))
    run.store(ops(0, 5))
    assert str(run.consumer.directory) in run.said[0]
    home.mkdir(parents=True)
    assert len(run.finish().ops) == 5 and run.consumer.directory == home


def test_the_temporary_folder_may_be_removed_too(home):
    run = Run(home)
    for first in range(3):
        run.store(ops(first * 10, 10))
        shutil.rmtree(run.consumer.directory)
    run.store(ops(30, 1))
    session = run.finish()
    assert (list(session.ops["id"]), session.integrity.dropped) == ([30], 30)


def test_a_folder_that_goes_after_the_last_rows_is_noticed(home):
    run = Run(home)
    run.store(ops(0, 10), Status(state="finished"))
    shutil.rmtree("out")
    run.consumer.close()
    assert (optap.load(home).integrity.dropped, run.consumer.totals.rows["ops"]) == (10, 0)


def test_one_lost_part_costs_only_its_rows_even_during_a_merge(home):
    run = Run(home)
    for first in range(FAN_IN):
        run.store(ops(first * 10, 10))
    min((home / "ops").glob("*.parquet")).unlink()
    session = run.finish()
    assert (list(session.ops["id"]), session.integrity.dropped) == (list(range(10, FAN_IN * 10)), 10)


def test_another_run_that_takes_the_emptied_folder_is_left_alone(home):
    run = Run(home)
    run.store(ops(0, 10))
    os.system("find out/prof -mindepth 1 -delete")
    create_session(home, "other")
    run.store(ops(10, 1))
    assert len(run.finish().ops) == 1 and f"stays in {run.consumer.directory}" in run.said[-1]
    assert [path.name for path in home.iterdir()] == ["session.json"]


@pytest.mark.slow
def test_optap_run_says_what_is_left_when_the_program_clears_its_output(tmp_path, emit):
    script = f"{emit} ops=1000 wait; rm -r out; {emit} ops=3"
    with running("-o", "out/prof", "--", "sh", "-c", script, cwd=tmp_path) as run:
        run.expect("waiting")
        wait_for_ops(tmp_path / "out/prof", 1000)
        run.proceed()
        _, said = run.finish()
    assert "optap: 3 ops in out/prof" in said and assert_accounted_for(tmp_path / "out/prof", 1003, said) == 1000


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize(
    ("size", "free", "least", "most"), [(64 * MIB, 64 * MIB, 6 * MIB, 8 * MIB), (2**40, 30 * MIB, MIB // 2, MIB)]
)
def test_a_session_keeps_to_its_share_and_counts_the_rest(tmp_path, monkeypatch, size, free, least, most):
    disk = Disk(monkeypatch, tmp_path, size, free)
    run, peak = Run(tmp_path / "run"), 0
    for first in range(0, 1_200_000, 40_000):
        run.store(noisy_ops(first, 40_000))
        peak = max(peak, disk.used)
    run.store(device())
    session = run.finish()
    assert least < peak <= most + 16384 and len(session.devices) == 1
    assert len(session.ops) + session.integrity.dropped == 1_200_000 and session.ops["id"].is_unique
    assert run.said == session.integrity.warnings and "its share of the disk" in run.said[0]


def test_a_session_stops_while_others_fill_the_disk_and_goes_on_afterwards(tmp_path, monkeypatch):
    disk = Disk(monkeypatch, tmp_path, 2**40, 2**39)
    run = Run(tmp_path / "run")
    for first, disk.free in enumerate((2**39, MIB, 2**39)):
        run.store(ops(first * 10, 10))
    session = run.finish()
    assert (np.unique(session.ops["id"] // 10).tolist(), session.integrity.dropped) == ([0, 2], 10)


@pytest.mark.slow
@pytest.mark.lowest
def test_compaction_waits_for_room(tmp_path, monkeypatch):
    disk = Disk(monkeypatch, tmp_path, 64 * MIB, 64 * MIB)
    run = Run(tmp_path / "run")
    for first in range(FAN_IN):
        run.store(noisy_ops(first * 40_000, 40_000))
    assert run.consumer._storage.sink._merge is None and not run.said
    disk.size = disk.free = 2**40
    run.store()
    assert run.consumer._storage.sink._merge.result.result().rows == FAN_IN * 40_000
    run.finish()


def run_on_8_mib(folder, script):
    """Runs the script in a tmpfs that also holds the session, `run`, and keeps a copy of that in `folder`."""
    command = shlex.join([*OPTAP, "run", "-o", "run", "--", "sh", "-c", script])
    small = folder / "small"
    small.mkdir()
    done = in_a_mount_namespace(f"mount -t tmpfs -o size=8m none {small}; cd {small}; {command}; cp -r run {folder}")
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
@pytest.mark.usefixtures("without_metrics")
def test_a_checkpoint_still_fits_on_a_real_small_disk(tmp_path, emit):
    fill = f"n=0; until grep -q 'its share' run/session.json; do {emit} ops=300000; n=$((n+1)); done"
    done = run_on_8_mib(tmp_path, f"{fill}; head -c 6M /dev/zero >model.pt && echo $n")
    produced = 300_000 * int(done.stdout)
    assert 0 < assert_accounted_for(tmp_path / "run", produced, done.stderr) < produced


@pytest.mark.slow
@pytest.mark.usefixtures("without_metrics")
def test_the_count_is_stored_even_if_the_program_fills_the_disk_to_the_last_byte(tmp_path, emit):
    stored = f"{emit} ops=1000; until grep -q 'rows.: 1000' run/session.json; do sleep 0.05; done"
    done = run_on_8_mib(tmp_path, f"{stored}; cat /dev/zero >ballast; {emit} ops=5000")
    assert assert_accounted_for(tmp_path / "run", 6000, done.stderr) == 5000
    assert optap.load(tmp_path / "run").integrity.finished
