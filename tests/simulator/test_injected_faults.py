"""Each fault has a known cause, which optap's own analyses must find."""

import signal
import subprocess

import pytest

import optap
from optap.collectors.simulator.workloads.feeds import RealTimeFeed
from optap.monitor.hangs import diagnose_stored
from optap.records import KERNELS, OPS
from simulator.simulating import ends, keep, simulate, simulation
from support import OPTAP, TIMEOUT_S, cli, wait_until

SECOND = 10**9


def with_fault(fields, workload="cnn"):
    return f'extends = "{workload}"\nranks = 4\nfaults = [{{ {fields} }}]\n'


def test_a_slow_rank_is_the_straggler_from_its_first_slow_step(tmp_path):
    session = simulate(tmp_path, with_fault('kind = "slow_rank", rank = 2, factor = 1.4, step = 5'))
    before, after = (optap.load(session.path, steps=steps).rank_summary() for steps in (range(5), range(5, 10)))
    assert not before["straggler"].any() and list(after["straggler"]) == [False, False, True, False]
    assert after["compute_ns"][2] / after["compute_ns"][0] == pytest.approx(1.4, rel=0.02)
    assert list(session.collective_summary()["waited_for"]) == [2]


def test_a_drifting_clock_is_measured_and_not_taken_for_slowness(tmp_path):
    session = simulate(tmp_path, with_fault('kind = "clock_drift", rank = 1, ppm = 500, offset_ms = -3'), steps=100)
    first, last = (optap.load(session.path, steps=step) for step in (0, 99))
    skews = [each.rank_summary()["clock_skew_ns"] for each in (first, last)]
    assert list(skews[0]) == [0, pytest.approx(-3e6, rel=0.01), 0, 0]
    elapsed_ns = last.steps["start_ns"].max() - first.steps["start_ns"].max()
    assert (skews[1][1] - skews[0][1]) / elapsed_ns * 1e6 == pytest.approx(500, rel=0.01)
    assert not session.rank_summary()["straggler"].any()


@pytest.mark.slow
@pytest.mark.lowest
def test_a_leak_is_traced_to_its_rank_and_op(tmp_path):
    session = simulate(
        tmp_path, with_fault('kind = "leak", rank = 3, mib_per_step = 256, op = "aten::addmm"'), steps=40
    )
    left = session.memory_summary().set_index("device")["last_bytes"]
    assert list(left - left[0]) == [0, 0, 0, 40 << 28]
    assert session.memory_summary().set_index("device")["top_holder"][3] == "aten::addmm"
    assert list(session.advice().query("rule == 'memory_growth'")["rank_id"]) == [3]


def test_a_leak_ends_the_job_when_the_device_is_full(tmp_path):
    session = simulate(tmp_path, with_fault('kind = "leak", rank = 1, mib_per_step = 10000'), device="V100")
    assert "rank 1's simulated V100 ran out of memory in step 3" in session.integrity.warnings[0]
    assert not session.integrity.finished and set(session.steps["step"]) == {0, 1, 2}
    assert 29 << 30 < session.memory_summary()["peak_bytes"].max() <= 32 << 30


def test_a_batch_too_large_fails_in_the_op_that_does_not_fit(tmp_path):
    workload = 'extends = "transformer"\nsizes.batch = 128'
    assert simulation(tmp_path, workload, device="H200").completes
    session = simulate(tmp_path, workload, device="V100")
    assert "out of memory in step 0: aten::" in session.integrity.warnings[0]
    assert len(session.kernels) and session.steps.empty


def test_a_hung_collective_is_open_on_the_ranks_that_wait(tmp_path):
    (tmp_path / "hang.toml").write_text(with_fault('kind = "hung_collective", rank = 2, step = 3, seconds = 90'))
    done = cli("simulate", tmp_path / "hang.toml", "-o", tmp_path / "s")
    assert done.returncode == 1 and "rank 2 never joined c10d::allreduce_" in done.stderr
    session = optap.load(tmp_path / "s")
    waiting = session.integrity.open_ops
    assert sorted(waiting["rank_id"]) == [0, 1, 3] and set(waiting["name"]) == {"c10d::allreduce_"}
    assert set(waiting["duration_ns"]) == {90 * SECOND} and set(session.steps["step"]) == {0, 1, 2}


def test_a_paced_run_releases_rows_as_they_end_and_shows_the_hang_as_stuck(tmp_path):
    run = simulation(tmp_path, with_fault('kind = "hung_collective", rank = 0, step = 5, seconds = 30'))
    start_ns, now, ended, harvests = 1000 * SECOND, [0], [], []
    feed = RealTimeFeed(run.harvests(start_ns), lambda: ended.append(now[0]), lambda: start_ns + now[0])

    def at(elapsed_ns):
        now[0], first = elapsed_ns, len(harvests)
        while len(harvests) == first or harvests[-1].more:
            harvests.append(feed.collect(False))
        return [batch for harvest in harvests[first:] for batch in harvest.batches]

    early = [table.to_pandas() for frame, table in at(10**7) if frame is KERNELS and len(table)]
    assert early and all(ends(rows).max() <= start_ns + 10**7 for rows in early) and not harvests[-1].stuck
    at(12 * SECOND)
    [(frame, stuck)] = harvests[-1].stuck
    assert frame is OPS and sorted(stuck["rank_id"].to_pylist()) == [1, 2, 3] and not ended
    assert all(11 * SECOND < open_ns < 12 * SECOND for open_ns in stuck["duration_ns"].to_pylist())
    at(31 * SECOND)
    paced, unpaced = keep(tmp_path / "a", harvests), keep(tmp_path / "b", run.harvests(start_ns))
    assert ended and paced.ops.equals(unpaced.ops) and paced.integrity.warnings == unpaced.integrity.warnings


@pytest.mark.slow
def test_the_hang_diagnosis_names_the_absent_rank_of_a_paced_run(tmp_path):
    (tmp_path / "hang.toml").write_text(with_fault('kind = "hung_collective", rank = 2, seconds = 100000'))
    command = [*OPTAP, "simulate", tmp_path / "hang.toml", "--paced", "-o", tmp_path / "s"]

    def hung():
        if (tmp_path / "s/session.json").exists():
            found = diagnose_stored(optap.load(tmp_path / "s").query.info, hang_after_s=2)
            return found.state == "hung" and len(found.with_role("victim")) == 3 and found
        return None

    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as job:
        try:
            culprits = wait_until(hung, "the hang to be diagnosed").with_role("culprit")
            assert [rank.health.rank_id for rank in culprits] == [2]
            job.send_signal(signal.SIGTERM)
            assert job.wait(TIMEOUT_S) == 128 + signal.SIGTERM
        finally:
            job.kill()
    assert sorted(optap.load(tmp_path / "s").integrity.open_ops["rank_id"]) == [0, 1, 3]
