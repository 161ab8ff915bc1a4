import os
import signal
import subprocess
import sys
import time

import pytest

import optap
from optap.collectors.hijack.python import ranks, sampler
from sampling.sampled import sampled
from support import OPTAP, assert_one_clear_line, cli, profile, python_script, wait_until

WAITS = [sys.executable, "-c", "import sys; print(flush=True); sys.stdin.read()"]


def test_forked_and_replaced_processes_are_sampled(tmp_path):
    source = """
        import os, sys, threading
        def forked():
            if os.fork() == 0:
                sys.stdin.read()
                os._exit(0)
        thread = threading.Thread(target=forked)
        thread.start(); thread.join()
        os.execv(sys.executable, [sys.executable, "-c", "import os\\ndef replaced(): os.wait()\\nreplaced()"])
    """
    with sampled(python_script(tmp_path, source)) as run:
        parent = run.wait_for(function="replaced", blocked_in="child")
        child = run.wait_for(function="forked", blocked_in="pipe")
        run.finish()
    assert parent["tid"] == parent["pid"] == run.program.pid != child["pid"] == child["tid"]
    assert {row["rank_id"] for row in run.rows} == {0}


def test_samples_that_find_no_room_are_counted(monkeypatch):
    monkeypatch.setattr(sampler, "_MOST_WAITING_BYTES", 0)
    with sampled(WAITS) as run:
        wait_until(lambda: run.collect() or (run.dropped and run.rows), "both stored and dropped samples")


def test_a_paused_job_is_sampled_only_in_its_windows():
    with sampled(WAITS, paused=True) as run:
        run.program.stdout.readline()
        began_ns = time.time_ns()
        run.collector.record_for(600)
        run.wait_for(blocked_in="pipe")
        run.finish()
    assert min(row["start_ns"] for row in run.rows) > began_ns - 10**6


def test_a_rate_of_zero_switches_sampling_off():
    with sampled([sys.executable, "-c", "import json, asyncio"], sample_rate=0) as run:
        run.finish()
    assert run.rows == []


@pytest.mark.parametrize("rate", ["-1", "0.01", "nan", "1e6"])
def test_an_impossible_rate_is_refused(tmp_path, rate):
    assert_one_clear_line(cli("run", "-o", tmp_path / "s", "--sample-rate", rate, "true"), "from 1 to 2,000")


@pytest.mark.slow
def test_a_hung_script_has_its_stack_stored_before_everything_is_killed(tmp_path):
    program = python_script(tmp_path, "import threading\ndef hangs(): threading.Event().wait()\nhangs()")

    def hung_rows():
        samples = optap.load(tmp_path / "s").samples if (tmp_path / "s/samples").exists() else None
        return samples is not None and len(samples.query("function == 'hangs' and blocked_in == 'lock'"))

    with subprocess.Popen([*OPTAP, "run", "-o", tmp_path / "s", *program], start_new_session=True) as job:
        try:
            wait_until(lambda: hung_rows() >= 2, "the hung stack")
        finally:
            os.killpg(job.pid, signal.SIGKILL)
    assert hung_rows() >= 2


@pytest.mark.slow
def test_a_block_is_sampled_in_its_own_process():
    def sleeps_in_the_block():
        time.sleep(0.5)

    with optap.profile() as session:
        sleeps_in_the_block()
    rows = session.samples.query("blocked_in == 'sleep' and file == @__file__")
    assert set(rows["pid"]) == {os.getpid()} and rows["function"].iloc[0].endswith("sleeps_in_the_block")
    assert session.integrity.warnings == []


@pytest.mark.slow
def test_a_block_that_joins_a_run_has_its_samples_to_the_end(tmp_path):
    source = """
        import optap, time
        for _ in range(3):
            with optap.profile() as session:
                time.sleep(0.3)
            assert "sleep" in set(session.samples["blocked_in"])
    """
    profile(tmp_path, python_script(tmp_path, source))


RANKS = """
    import os, sys, time, torch, torch.distributed as dist

    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 2
        def __getitem__(self, index):
            time.sleep(0.2)
            return torch.ones(1)

    def work(rank):
        dist.init_process_group("gloo", f"file://{__file__}.group", rank=rank, world_size=2)
        for batch in torch.utils.data.DataLoader(Slow(), num_workers=1, multiprocessing_context="fork"):
            batch.sum()
        dist.barrier()
        dist.destroy_process_group()

    if __name__ == "__main__":
        work(int(os.environ["RANK"])) if "RANK" in os.environ else torch.multiprocessing.spawn(work, nprocs=2)
"""


@pytest.mark.slow
@pytest.mark.parametrize("launcher", [[], ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]])
def test_samples_have_the_ranks_of_ops_and_a_launcher_has_none(tmp_path, launcher):
    session = profile(tmp_path, [sys.executable, *launcher, python_script(tmp_path, RANKS)[1]]).session
    samples, ops, thread = session.samples, session.ops, ["rank_id", "pid", "tid"]
    working = samples[samples["function"].isin(["work", "Slow.__getitem__"])]
    assert set(working[thread].itertuples(index=False)) == set(ops.query("pid == tid")[thread].itertuples(index=False))
    assert sorted(working.groupby("pid")["rank_id"].first()) == [0, 0, 1, 1]
    assert set(samples[~samples["pid"].isin(ops["pid"])].groupby("pid")["rank_id"].last()) == {-1}
    asleep = samples.query("function == 'Slow.__getitem__' and blocked_in == 'sleep'")
    first = asleep.loc[asleep["start_ns"].idxmin()]
    woke_ns = ops[ops["pid"] == first["pid"]]["start_ns"].min()
    assert abs(first["start_ns"] - (woke_ns - 2 * 10**8)) < 10**9  # on the same clock


def test_a_chain_of_forks_may_be_deeper_than_the_recursion_limit():
    member = launcher = ranks._Member(0, 0, None, is_certain=False, arrived_s=0, seen_s=5)
    for _ in range(5000):
        member = ranks._Member(0, 0, member, is_certain=False, arrived_s=0, seen_s=5)
    assert (member.best_rank, member.is_in_doubt(5)) == (0, False)
    launcher.is_launcher = True
    assert member.best_rank == ranks.NO_RANK
