import asyncio
import json
import os
import shutil
import stat
import threading
import time
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest

import optap
from daemon.daemons import DaemonProcess, serving, until
from daemon.jobs import Job, assert_whole, until_stored
from optap.daemon import sessions
from optap.daemon.settings import Broker, Settings, Share, Store
from optap.ingest import intake, side_sinks
from optap.records import GARBAGE_COLLECTIONS
from optap.store.snapshot import Snapshot
from optap.transport import publisher
from optap.transport.packets import Ack
from store.sessions import Disk, noisy_ops, ops
from support import assert_one_clear_line, cli, execute
from transport.brokers import Mosquitto

pytestmark = pytest.mark.usefixtures("impatient")


@pytest.fixture(autouse=True)
def no_lingering(monkeypatch):
    monkeypatch.setattr(sessions, "_LINGER_S", 0.3)


async def run_job(daemon, name, folder, packets=1, **options):
    async with Job(daemon.address, name, folder, **options) as job:
        await job.make(packets)
    return job


@pytest.mark.slow
def test_a_daemon_needs_no_configuration(tmp_path):
    with DaemonProcess(tmp_path) as daemon:
        options = {"env": daemon.env, "cwd": tmp_path}
        socket = daemon.env["XDG_RUNTIME_DIR"] + "/optap/broker.sock"
        modes = [stat.S_IMODE(os.stat(path).st_mode) for path in (socket, os.path.dirname(socket), daemon.store)]  # noqa: PTH116, PTH120
        assert modes == [0o600, 0o700, 0o700] and daemon.store == tmp_path / "state/optap/sessions"
        assert daemon.broker().net_connections("inet") == []
        assert_one_clear_line(cli("daemon", **options), "another daemon is listening")
        done = cli("simulate", "--broker", "local", "--session", "sim", "--steps", 2, **options)
        assert done.returncode == 0 and f"in {daemon.store}/sim\n" in done.stderr
        nobody = ["--broker", f"unix://{tmp_path}/none", "--drain-timeout", 0]
        assert "optap-sim.spool" in cli("simulate", *nobody, "--session", "sim", "--steps", 2, **options).stderr
        assert f"in {daemon.store}/sim;" in cli("import", "optap-sim.spool", "--broker", "local", **options).stderr
        broker = daemon.broker()
        assert daemon.stop() == 0
        assert not broker.is_running() and not os.path.lexists(socket)
        row, earlier = json.loads(cli("sessions", "--format", "json", **options).stdout)
    assert (row["name"], row["state"], row["hosts"], row["ranks"], row["dropped"]) == ("sim", "finished", 1, 1, 0)
    assert len(optap.load(row["path"]).steps) == len(optap.load(earlier["path"]).steps) == 2


@pytest.mark.parametrize("dropped", [None, 0], ids=["first release", "current"])
async def test_what_the_first_release_discards_is_counted_for_it(tmp_path, monkeypatch, dropped):
    monkeypatch.setattr(intake, "Ack", lambda **fields: Ack(**{**fields, "dropped": dropped, "rows": None}))
    async with serving(tmp_path) as daemon, Job(daemon.address, "job", tmp_path) as job:
        job.add(GARBAGE_COLLECTIONS.batch(3, **{column.name: 1 for column in GARBAGE_COLLECTIONS.columns}))
        await job.make(1)
    lost, rows = 3 if dropped is None else 0, job.outcome.totals.rows
    assert (job.outcome.status.dropped, rows["garbage_collections"], rows["ops"]) == (lost, 3 - lost, job.made)
    assert sum("upgrade" in line for line in job.said) == bool(lost)


@pytest.mark.slow
@pytest.mark.lowest
async def test_many_sessions_at_once_and_the_ranks_of_one_together(tmp_path):
    async with serving(tmp_path) as daemon:
        alone = [run_job(daemon, f"job{index}", tmp_path, index + 1) for index in range(5)]
        ranks = [run_job(daemon, "joint", tmp_path, 2, rank=rank) for rank in range(3)]
        jobs = await asyncio.gather(*alone, *ranks)
        await until(lambda: daemon.health.sessions_open == 0, "the sessions to close")
    for index, job in enumerate(jobs[:5]):
        assert_whole(daemon.store / f"job{index}", job.made)
    joint = optap.load(daemon.store / "joint")
    assert joint.ops["rank_id"].value_counts().to_dict() == {0: 1000, 1: 1000, 2: 1000} and joint.ops["id"].is_unique
    assert sorted(joint.devices["device"]) == [0, 1, 2] and joint.integrity.warnings == []
    assert daemon.health.stored_records == sum(job.made + 1 for job in jobs) and daemon.health.backlog_records == 0


async def test_a_host_whose_clock_is_an_hour_ahead_is_stored_on_the_daemons(tmp_path, monkeypatch):
    monkeypatch.setattr(sessions, "_LINGER_S", 600)
    hour_ns, moment_ns = 3600 * 10**9, time.time_ns()
    async with serving(tmp_path) as daemon:
        for rank, ahead_ns in enumerate([0, hour_ns, hour_ns]):
            clock = SimpleNamespace(
                monotonic=time.monotonic, time_ns=lambda ahead_ns=ahead_ns: time.time_ns() + ahead_ns
            )
            monkeypatch.setattr(publisher, "time", clock)
            async with Job(daemon.address, "job", tmp_path, started_ns=1) as job:
                job.add(ops(1, 1, start_ns=moment_ns + ahead_ns, rank_id=rank))
    starts = optap.load(daemon.store / "job").ops.set_index("rank_id")["start_ns"]
    here, ahead, _ = Snapshot(daemon.store / "job").info.producers.values()
    assert (starts[0], here.shift_ns) == (moment_ns, 0)
    assert abs(ahead.clock.offset_ns + hour_ns) <= ahead.clock.uncertainty_ns
    assert starts[1] == moment_ns + hour_ns + ahead.shift_ns and abs(starts[1] - moment_ns) < hour_ns / 60
    assert starts[2] == starts[1]  # one clock, so no error of measurement comes between them


@pytest.mark.slow
@pytest.mark.lowest
async def test_a_name_is_joined_soon_after_its_end_and_starts_afresh_later(tmp_path):
    long_ago_ns = time.time_ns()
    async with serving(tmp_path) as daemon:
        for _ in range(2):
            job = await run_job(daemon, "job", tmp_path, started_ns=long_ago_ns)
            await until(lambda: daemon.health.sessions_open == 0, "the session to close")
    assert job.outcome.members == 2
    manifest = json.loads((daemon.store / "job/session.json").read_text())
    for producer in manifest["session"]["producers"].values():
        producer["status"]["collected_until_ns"] -= 3600 * 10**9
    (daemon.store / "job/session.json").write_text(json.dumps(manifest))
    async with serving(tmp_path) as daemon:
        job = await run_job(daemon, "job", tmp_path, 3)
    new, old = sorted(daemon.store.iterdir())
    assert_whole(new, job.made)
    assert old.name.startswith("job~") and len(optap.load(old).ops) == 1000


async def test_a_job_goes_on_when_its_session_is_deleted_and_the_loss_is_counted(tmp_path):
    async with serving(tmp_path) as daemon, Job(daemon.address, "job", tmp_path) as job:
        await job.make(4)
        await until_stored(daemon.store / "job", job.made)
        shutil.rmtree((daemon.store / "job").rename(tmp_path / "gone"), ignore_errors=True)
        await job.make(3)
    session = optap.load(daemon.store / "job")
    assert len(session.ops) >= 1500 and session.ops["id"].is_unique and len(session.devices) == 1
    assert len(session.ops) + session.integrity.dropped in (job.made, job.made + 1)  # the device, if it was lost too
    assert session.integrity.finished
    assert (job.outcome.status.dropped, job.outcome.totals.rows["ops"]) == (session.integrity.dropped, len(session.ops))


async def test_only_the_run_whose_rows_a_daemon_dropped_is_told_so(tmp_path):
    async with serving(tmp_path) as daemon, Job(daemon.address, "job", tmp_path, rank=1) as other:
        await other.make(1)
        async with Job(daemon.address, "job", tmp_path) as job:
            job.add(ops(-7, 5))  # ids that no daemon takes
            await job.make(1)
    assert optap.load(daemon.store / "job").integrity.dropped == 5
    assert (job.outcome.status.dropped, other.outcome.status.dropped) == (5, 0)


@pytest.mark.parametrize("script", ["rm -r job/*", "rm -r job/ops job/devices", "find job -mindepth 1 -delete"])
async def test_a_job_goes_on_when_its_session_is_cleared(tmp_path, script):
    async with serving(tmp_path) as daemon, Job(daemon.address, "job", tmp_path) as job:
        await job.make(4)
        await until_stored(daemon.store / "job", job.made)
        execute(["sh", "-c", script], cwd=daemon.store)  # on the daemon's own loop, so that no commit begins meanwhile
        await job.make(3)
    session = optap.load(daemon.store / "job")
    assert len(session.ops) == 1500 and len(session.devices) == 1 and session.integrity.finished
    assert session.integrity.dropped in (2000, 2001)  # the device, if it had to be sent again
    assert (job.outcome.status.dropped, job.outcome.totals.rows["ops"]) == (session.integrity.dropped, 1500)


@pytest.mark.slow
@pytest.mark.lowest
async def test_a_store_leaves_room_on_its_disk_and_runs_keep_the_rest_until_there_is_more(tmp_path, monkeypatch):
    disk = Disk(monkeypatch, tmp_path / "store", 2**40, 30 << 20)
    async with serving(tmp_path) as daemon, AsyncExitStack() as stack:
        for name in "abc":
            job = await stack.enter_async_context(Job(daemon.address, name, tmp_path))
            job.add(noisy_ops(0, 50_000))
            await (until_stored(daemon.store / name, 50_000) if name == "a" else job.until_said("no room"))
        assert disk.used < 1 << 20 and not optap.load(daemon.store / "c").integrity.finished
        disk.free = 2**39
    assert [len(optap.load(daemon.store / name).ops) for name in "abc"] == [50_000] * 3


async def test_a_session_beyond_the_limit_waits_in_its_spool(tmp_path):
    async with AsyncExitStack() as later:
        daemon = await later.enter_async_context(serving(tmp_path, Settings(store=Store(max_open_sessions=1))))
        async with Job(daemon.address, "first", tmp_path) as first:
            await first.make(1)
            await until_stored(daemon.store / "first", first.made)
            second = await later.enter_async_context(Job(daemon.address, "second", tmp_path))
            await second.make(20)
            await second.until_said("limit of 1 open session")
    assert_whole(daemon.store / "second", second.made)


@pytest.mark.slow
@pytest.mark.lowest
async def test_a_backlog_over_its_bound_holds_packets_back_and_loses_none(tmp_path, monkeypatch):
    monkeypatch.setattr(sessions, "_BACKLOG_BYTES", 60_000)
    most = 0

    async def watch(health):
        nonlocal most
        while True:
            most = max(most, health.backlog_records)
            await asyncio.sleep(0.001)

    async with serving(tmp_path) as daemon:
        watching = asyncio.create_task(watch(daemon.health))
        jobs = await asyncio.gather(*(run_job(daemon, name, tmp_path, 20) for name in "ab"))
        watching.cancel()
    assert most <= 1502
    for job in jobs:
        assert_whole(daemon.store / job.plan.session, job.made)


async def test_a_stuck_sink_and_a_failing_one_do_not_hold_up_the_store(tmp_path, monkeypatch):
    monkeypatch.setattr(side_sinks, "_QUEUE_BYTES", 1)
    released, seen = threading.Event(), []

    def sink(commit):
        return lambda _directory: SimpleNamespace(commit=commit, close=lambda: seen.append("closed"))

    def stuck(batches, _info):
        released.wait()
        seen.extend(len(batch.table) for batch in batches)

    try:
        async with serving(tmp_path, sinks={"stuck": sink(stuck), "failing": sink(lambda *_: 1 / 0)}) as daemon:
            async with Job(daemon.address, "job", tmp_path) as job:
                for _ in range(3):
                    await job.make(1)
                    await until_stored(daemon.store / "job", job.made)
            released.set()
            await until(lambda: seen.count("closed") == 2, "the sinks to close")
    finally:
        released.set()
    assert_whole(daemon.store / "job", job.made)
    missed = daemon.health.missed_records["stuck"]
    assert missed >= 1000 and missed + sum(rows for rows in seen if rows != "closed") == job.made + 1
    assert "session job: the failing sink failed and is switched off: division by zero" in "\n".join(daemon.said)


def on_mosquitto(broker, **settings):
    return Settings(broker=Broker(url=broker.url), **settings)


async def test_daemons_on_one_mosquitto_each_store_their_share(tmp_path):
    names, shares = [f"job{index}" for index in range(2, 7)], [Share(index=index, count=2) for index in range(2)]
    with Mosquitto(tmp_path) as broker:
        async with AsyncExitStack() as stack:
            daemons = [
                await stack.enter_async_context(serving(tmp_path, on_mosquitto(broker, share=each))) for each in shares
            ]
            jobs = await asyncio.gather(*(run_job(daemons[0], name, tmp_path, 3) for name in names))
    for name, job in zip(names, jobs, strict=True):
        assert_whole(tmp_path / "store" / name, job.made)
    opened = [{line.split()[1] for line in daemon.said if line.endswith("opened")} for daemon in daemons]
    assert sorted(map(sorted, opened)) == [["job2", "job3"], ["job4", "job5", "job6"]]


async def test_a_second_daemon_stands_by_and_takes_over(tmp_path):
    with Mosquitto(tmp_path) as broker:
        async with AsyncExitStack() as stack:
            async with serving(tmp_path, on_mosquitto(broker)) as first:
                job = await stack.enter_async_context(Job(broker.url, "job", tmp_path))
                await job.make(3)
                await until_stored(first.store / "job", job.made)
                second = await stack.enter_async_context(serving(tmp_path, on_mosquitto(broker)))
                await job.make(3)
                await until_stored(first.store / "job", job.made)
                await until(lambda: second.health.refused_sessions, "the second daemon to try the lock")
                assert second.health.commits == 0
            await job.make(3)
            job.ending.reach(0)
            await until(lambda: "session job finished" in second.said, "the second daemon to finish")
    assert_whole(first.store / "job", job.made)
