"""A second run under one name is a session of its own. Another rank or host of the first is not."""

import asyncio
import time

import pytest

import optap
from daemon.daemons import serving, until
from daemon.jobs import Job, assert_whole, stored_ops, until_stored
from optap.daemon import admission, sessions
from optap.ingest.forward import forward
from optap.ingest.replay import replay
from optap.ingest.reruns import find_slot
from optap.monitor.job_sources import BusJobs
from optap.monitor.metrics import SessionMetrics
from optap.store.metadata import ProducerInfo, SessionInfo
from optap.transport.address import BrokerAddress
from optap.transport.packets import Ping, encode_packet
from optap.transport.status import Status
from store.sessions import ops

pytestmark = pytest.mark.usefixtures("impatient")


@pytest.fixture(autouse=True)
def short_wait(monkeypatch):
    monkeypatch.setattr(admission, "_LATECOMER_WAIT_S", 0.1)


async def run_rank(address, folder, rank=None, packets=1, **plan):
    command = ["python", "train.py"] if rank is None else ["torchrun", f"--node-rank={rank}", "train.py"]
    async with Job(address, "job", folder, rank=rank or 0, command=command, **plan) as job:
        await job.make(packets)
    return job


def ops_by_session(daemon):
    """The one that has the name comes first."""
    return [stored_ops(session) for session in sorted(daemon.store.iterdir())]


@pytest.mark.parametrize("closed_between", [False, True])
async def test_a_job_that_is_run_again_at_once_is_not_merged(tmp_path, monkeypatch, closed_between):
    monkeypatch.setattr(sessions, "_LINGER_S", 0.3 if closed_between else 600)
    async with serving(tmp_path) as daemon:
        await run_rank(daemon.address, tmp_path)
        await until(lambda: not (closed_between and daemon.health.sessions_open), "the session to close")
        again = await run_rank(daemon.address, tmp_path, packets=2)
    assert ops_by_session(daemon) == [1000, 500] and again.outcome.members == 1
    assert_whole(daemon.store / "job", 1000)


async def test_ranks_are_stored_together_even_one_after_another_and_their_rerun_apart(tmp_path):
    async with serving(tmp_path) as daemon:
        for rank in range(2):
            await run_rank(daemon.address, tmp_path, rank)
        await asyncio.gather(*(run_rank(daemon.address, tmp_path, rank, 2) for rank in range(2)))
    assert ops_by_session(daemon) == [2000, 1000]


async def test_a_rerun_after_a_kill_is_not_merged(tmp_path, monkeypatch):
    monkeypatch.setattr(admission, "_SILENCE_S", 0.3)
    async with serving(tmp_path) as daemon:
        killed = await Job(daemon.address, "job", tmp_path).__aenter__()
        await killed.make(1)
        await until_stored(daemon.store / "job", 500)
        await until(lambda: '"slot": "",' not in (daemon.store / "job/session.json").read_text(), "its status")
        killed._recording.cancel()
        await asyncio.wait([killed._recording])
        await run_rank(daemon.address, tmp_path, packets=2)
    assert ops_by_session(daemon) == [1000, 500]


@pytest.mark.parametrize("order", [1, -1])
async def test_the_spools_of_two_runs_are_not_merged(tmp_path, order):
    for packets in (1, 2):
        await run_rank(f"unix://{tmp_path}/none", tmp_path, packets=packets, drain_timeout_s=0)
    spools = sorted(tmp_path.glob("*.spool"))[::order]
    with pytest.raises(optap.OptapError, match="different runs"):
        replay(spools, tmp_path / "imported")
    async with serving(tmp_path) as daemon:
        for spool in spools:
            await forward(spool, daemon.address, pytest.fail)
    assert sorted(ops_by_session(daemon)) == [500, 1000]


def member(slot, state="finished"):
    return ProducerInfo(status=Status(slot=slot, state=state, started_ns=100, collected_until_ns=200))


@pytest.mark.parametrize(
    ("slot", "started_ns", "ended_ns", "verdicts"),
    [
        ("RANK=0", 150, 0, ["join", "join"]),
        ("RANK=2", 300, 0, ["wait", "join"]),
        ("RANK=0", 300, 0, ["wait", "join"]),  # restarted
        ("RANK=0", 10, 20, ["wait", "refuse"]),  # an earlier job's spool
    ],
)
def test_nothing_displaces_a_job_that_goes_on(slot, started_ns, ended_ns, verdicts):
    info = SessionInfo(name="job", producers={"a": member("RANK=0"), "b": member("RANK=1", "running")})
    times = {"time_ns": 1000, "age_ns": 1000 - started_ns, "ended_ns": ended_ns}
    probe, door = Ping(session="job", producer="new", attempt=1, sent=0, slot=slot, **times), admission.Admission(0)
    for now, verdict in zip((0, 60), verdicts, strict=True):
        assert door.judge("b", None, info, now) == "join"
        assert door.judge("new", probe, info, now) == verdict


@pytest.mark.parametrize(
    ("command", "environment", "slot"),
    [
        ("python t.py --lora-rank 8 --ranks 2 --token 1234", {"RANK": "x"}, "node"),
        ("python t.py", {"SLURM_PROCID": "3"}, "SLURM_PROCID=3"),
        ("python t.py", {"LOCAL_RANK": "1"}, "node LOCAL_RANK=1"),
        ("env RANK=1 python t.py", {"RANK": "0"}, "RANK=1"),
        ("torchrun --node_rank 2 t.py", {}, "--node_rank=2"),
    ],
)
def test_a_slot_is_the_rank_or_else_the_host(command, environment, slot):
    assert find_slot("node", command.split(), environment) == slot


def test_a_live_view_and_the_metrics_count_a_rerun_from_zero(tmp_path):
    source, metrics = BusJobs(BrokerAddress("unix", f"{tmp_path}/none"), 10), SessionMetrics()
    for run in range(2):
        now = time.time_ns()
        status = Status(slot="node", state="finished", started_ns=now + run, collected_until_ns=now + run, dropped=5)
        source.listener.take(f"optap/1/packets/daemon/job/p{run}", encode_packet("job", f"p{run}", 1, status))
        metrics.commit([ops(1, 3)], SessionInfo(name="job", producers={f"p{run}": ProducerInfo(status=status)}))
    assert [summary.dropped for summary in source.summaries()] == [5]
    assert [point.value for point in metrics.points() if point.family == "op_calls"] == [3]
