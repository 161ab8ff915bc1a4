"""Real jobs that hang, seen from a broker, from their folder, and after they were killed."""

import asyncio
import json
import warnings
from contextlib import contextmanager, suppress
from subprocess import DEVNULL, PIPE, STDOUT, Popen

import psutil
import pytest

import optap
from daemon.daemons import DaemonProcess
from optap.errors import OptapError
from optap.monitor.job_sources import FolderJobs
from optap.sinks.html.report import report_page
from support import OPTAP, TIMEOUT_S, cli, environment, python_script, wait_until

# Rank 1 stalls twice, each time until the test gives it something to read: in Python, and then in an op.
GLOO_JOB = """
    import os, sys, torch, torch.distributed as dist

    library = torch.library.Library("demo", "DEF")
    library.define("fetch(Tensor x) -> int")
    library.impl("fetch", lambda x: len(os.read(0, 1)), "CPU")
    rank = int(os.fork() == 0)
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}", rank=rank, world_size=2)
    weight = torch.ones(8, requires_grad=True)
    optimizer = torch.optim.SGD([weight], 0.1)
    print("ready", flush=True)
    for step in range(20):
        weight.sum().backward()
        if (rank, step) == (1, 5):
            os.read(0, 1)
        if (rank, step) == (1, 15):
            torch.ops.demo.fetch(weight.grad)
        dist.all_reduce(weight.grad)
        optimizer.step()
"""


@contextmanager
def running(*arguments):
    command, env = [*OPTAP, *map(str, arguments)], environment({"GLOO_SOCKET_IFNAME": "lo"})
    with Popen(command, env=env, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, bufsize=0) as job:
        try:
            yield job
        finally:
            with suppress(psutil.NoSuchProcess):
                for process in psutil.Process(job.pid).children(recursive=True):
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
            job.kill()


def wait_for_job(folder, condition, what, hang_after_s=2):
    def look():
        with suppress(OptapError):  # not there yet
            [job] = FolderJobs(folder, hang_after_s).summaries()
            return condition(job) and job

    return wait_until(look, what)


def plights(job):
    return [(rank["state"], rank["role"], rank["place"]) for rank in job.as_row()["ranks"]]


@pytest.mark.slow
def test_a_gloo_rank_that_stalls_in_python_and_then_in_an_op(tmp_path):
    program = [*python_script(tmp_path, GLOO_JOB), tmp_path / "rendezvous"]
    victim = ("waiting", "victim", "in gloo:all_reduce")
    with DaemonProcess(tmp_path) as daemon, running("run", "--broker", daemon.url, "--session", "j", *program) as job:
        folder = daemon.store / "j"
        assert job.stdout.readline()  # the probe may have had to be built first

        def wait_for_hang(step, place):
            def is_it(seen):
                return seen.state == "hung" and seen.step == step and plights(seen)[0] == victim

            seen = wait_for_job(folder, lambda seen: is_it(seen) and plights(seen)[1][2].startswith(place), place)
            assert plights(seen)[1][:2] == ("stalled", "culprit")
            return seen

        wait_for_hang(4, "outside any op, after ")
        stacks = {f"    {tmp_path}/program.py:{line} in <module>" for line in (15, 18)}

        def joined_late():
            rows = json.loads(cli("top", "--format", "json", "--hang-after", 2, env=daemon.env).stdout)
            return [row for row in rows if row["state"] == "hung" and stacks <= {*row["findings"]}]

        [row] = wait_until(joined_late, "a status on the bus")
        assert row["findings"][0] == "hang: rank 0 waits for rank 1"
        assert {device["rank_id"] for device in row["devices"]} == {0, 1}

        job.stdin.write(b"x")
        seen = wait_for_hang(14, "in demo::fetch")
        wait_until(lambda: "rank 0 waits for rank 1" in cli("report", folder).stderr, "the report to say so")

        psutil.Process(seen.diagnosis.ranks[1].health.pid).kill()
        job.wait(TIMEOUT_S)
        seen = wait_for_job(folder, lambda seen: seen.is_over, "the end")
        assert seen.findings[0] == "hang: rank 0 waited for rank 1"
        assert plights(seen)[1] == ("died", "culprit", "in demo::fetch")


DEADLOCK = """
    import threading
    first, second, both = threading.Lock(), threading.Lock(), threading.Barrier(2)
    def save():
        with second:
            both.wait()
            first.acquire()
    threading.Thread(target=save).start()
    with first:
        both.wait()
        second.acquire()
"""


@pytest.mark.slow
def test_a_deadlock_of_plain_python_is_watched_and_outlives_a_kill_of_optap(tmp_path):
    async def watch_until_warned():
        async for _ in optap.watch(tmp_path / "run", frames="steps"):
            pass

    with running("run", "-o", tmp_path / "run", *python_script(tmp_path, DEADLOCK)), warnings.catch_warnings():
        warnings.filterwarnings("error", "(?s).*hang: ")
        with pytest.raises(optap.OptapWarning, match=r"program\.py:7 in save"):
            asyncio.run(asyncio.wait_for(watch_until_warned(), TIMEOUT_S))
    first, *rest = cli("report", tmp_path / "run", stderr=STDOUT, stdout=PIPE, capture_output=False).stdout.splitlines()
    assert first.endswith("hang: rank 0 stopped advancing")
    assert {f"optap:     {tmp_path}/program.py:{line}" for line in ("7 in save", "11 in <module>")} < {*rest}
    assert "program.py:7 in save</pre>" in report_page(optap.load(tmp_path / "run").query, "run")


@pytest.mark.slow
def test_a_native_program_that_is_killed_in_an_op_says_where(tmp_path, emit):
    def is_stuck(seen):
        return seen.state == "hung" and [each.name for each in seen.in_flight] == ["inner"]

    with running("run", "-o", tmp_path / "run", emit, "ops=3", "open=outer", "open=inner", "wait") as job:
        assert job.stdout.readline()
        seen = wait_for_job(tmp_path / "run", is_stuck, "the hang", 1)
        psutil.Process(seen.diagnosis.ranks[0].health.pid).kill()
        job.wait(TIMEOUT_S)
    seen = wait_for_job(tmp_path / "run", lambda seen: seen.is_over, "the end")
    assert (seen.state, plights(seen)) == ("interrupted", [("died", "culprit", "in outer > inner")])


@pytest.mark.slow
def test_the_simulators_hung_collective_is_laid_at_the_right_rank(tmp_path):
    fault = 'extends = "cnn"\n[[faults]]\nkind = "hung_collective"\nrank = 2\nstep = 3\nseconds = 60'
    (tmp_path / "hang.toml").write_text(fault)
    done = cli("simulate", tmp_path / "hang.toml", "--ranks", 4, "--steps", 5, "-o", tmp_path / "run")
    assert "optap: hang: ranks 0-1, 3 waited for rank 2\n" in done.stderr
    [seen] = FolderJobs(tmp_path / "run", 10).summaries()
    assert seen.simulated and [role for _, role, _ in plights(seen)] == ["victim", "victim", "culprit", "victim"]
    assert seen.findings[2].endswith("in c10d::allreduce_, in step 3")


@pytest.mark.slow
def test_a_paused_program_is_not_taken_for_one_that_hangs(tmp_path, emit):
    with running("run", "--paused", "-o", tmp_path / "run", emit, "ops=3", "open=op", "wait") as job:
        assert job.stdout.readline()
        seen = wait_for_job(tmp_path / "run", lambda seen: seen.state == "paused", "the pause", 0.001)
        later = wait_for_job(tmp_path / "run", lambda now: now.running_ns > seen.running_ns + 10**9, "more", 0.001)
        assert (later.diagnosis.hung, later.diagnosis.with_role("culprit")) == (False, [])
        job.stdin.close()
        assert job.wait(TIMEOUT_S) == 0
