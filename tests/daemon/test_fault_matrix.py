"""Each fault on both brokers. Stored + spooled + dropped = produced, and nothing is dropped while the spool has room.

The producer has 20 kB of memory and drops as soon as it has nowhere to put a record, so only the spool can save them.
"""

import asyncio
import resource
import signal
import sys
from contextlib import ExitStack, asynccontextmanager, suppress

import pandas as pd
import psutil
import pytest

import optap
from commands.running import running
from daemon.daemons import DaemonProcess, until
from daemon.jobs import Job, assert_whole, stored_ops, until_stored
from optap.ingest.forward import forward
from optap.ingest.replay import replay
from optap.transport.address import BrokerAddress
from support import ROOT, TIMEOUT_S
from transport.brokers import Mosquitto

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("impatient")]


class Site:
    def __init__(self, folder, mosquitto, daemon):
        self.folder, self.mosquitto, self.daemon = folder, mosquitto, daemon
        self.session = daemon.store / "job"

    @asynccontextmanager
    async def job_under_way(self, broker=None):
        async with Job(broker or self.daemon.url, "job", self.folder) as job:
            await job.make(5)
            await until_stored(self.session, job.made)
            yield job
            await job.make(5)
        assert job.outcome.delivered and not job.spools()
        assert self.daemon.stop() == 0
        assert_whole(self.session, job.made)
        assert len(pd.read_parquet(self.session / "ops")) == job.made
        assert "Traceback" not in self.daemon.log()

    async def restart_daemon(self):
        await asyncio.to_thread(self.daemon.start)


@pytest.fixture(params=["embedded", "mosquitto"])
def site(request, tmp_path):
    with ExitStack() as stack:
        mosquitto = stack.enter_context(Mosquitto(tmp_path)) if request.param == "mosquitto" else None
        flags = ["--broker", mosquitto.url] if mosquitto else []
        mortal = [sys.executable, "-P", ROOT / "tests/daemon/dying.py", tmp_path / "die"]
        yield Site(tmp_path, mosquitto, stack.enter_context(DaemonProcess(tmp_path, *flags, optap=mortal)))


async def outgrow_memory(job):
    await job.make(60)
    await until(job.spools, "a spool")


async def test_the_broker_is_killed(site):
    async with site.job_under_way() as job:
        await job.make(50)
        if site.mosquitto:
            site.mosquitto.kill()
            await outgrow_memory(job)
            site.mosquitto.start()
        else:
            site.daemon.process.send_signal(signal.SIGSTOP)  # or it would restart its broker at once
            site.daemon.broker().kill()
            await outgrow_memory(job)
            site.daemon.process.send_signal(signal.SIGCONT)


async def test_the_daemon_is_killed_in_the_middle_of_a_write(site):
    async with site.job_under_way() as job:
        for moment in ("before", "after"):
            brokers = psutil.Process(site.daemon.process.pid).children()
            (site.folder / "draft").write_text(moment)
            (site.folder / "draft").rename(site.folder / "die")
            await job.make(20)
            assert await asyncio.to_thread(site.daemon.process.wait, TIMEOUT_S) == -signal.SIGKILL
            await until(lambda brokers=brokers: all(map(has_ended, brokers)), "the broker to follow its daemon")
            uncommitted = len(pd.read_parquet(site.session / "ops")) - stored_ops(site.session)
            assert moment == "after" or uncommitted > 0
            await outgrow_memory(job)
            await site.restart_daemon()
            await until_stored(site.session, job.made)
        assert "session job resumed" in site.daemon.log()


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


async def test_the_daemon_stalls(site):
    async with site.job_under_way() as job:
        site.daemon.process.send_signal(signal.SIGSTOP)
        await outgrow_memory(job)
        site.daemon.process.send_signal(signal.SIGCONT)


async def test_the_daemons_disk_is_full_for_a_while(site):
    async with site.job_under_way() as job:
        limits = resource.prlimit(site.daemon.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(site.daemon.process.pid, resource.RLIMIT_FSIZE, (1500, limits[1]))
        await job.make(1)
        await job.until_said("File too large")
        await outgrow_memory(job)
        resource.prlimit(site.daemon.process.pid, resource.RLIMIT_FSIZE, limits)


class Cable:
    """Carries connections to a broker, and can be cut in the middle of a packet."""

    def __init__(self, target):
        self.target, self.bytes_left, self.is_cut = target, float("inf"), False

    async def carry(self, reader, writer):
        host, port = self.target.host, self.target.port
        far_reader, far_writer = await (
            asyncio.open_connection(host, port) if port else asyncio.open_unix_connection(host)
        )

        async def pass_on(source, sink):
            with suppress(OSError):
                while not self.is_cut and (data := await source.read(1000)):
                    sink.write(data)
                    self.bytes_left -= len(data)
                    self.is_cut = self.bytes_left <= 0
            writer.close()
            far_writer.close()

        await asyncio.gather(pass_on(reader, far_writer), pass_on(far_reader, writer))


async def test_the_connection_is_cut(site):
    cable = Cable(BrokerAddress.parse(site.daemon.url))
    server = await asyncio.start_server(cable.carry, "127.0.0.1", 0)
    async with site.job_under_way(f"mqtt://127.0.0.1:{server.sockets[0].getsockname()[1]}") as job:
        cable.bytes_left = 10_000
        await outgrow_memory(job)
        await job.until_said("no connection to the broker")
        cable.bytes_left, cable.is_cut = float("inf"), False
    server.close()


def test_one_program_of_two_is_killed(site, emit):
    flags = ["--broker", site.daemon.url, "--session", "job", "--drain-timeout", str(TIMEOUT_S)]
    steps = [emit, "ops=3000", "wait", "ops=1000"]
    with (
        running(*flags, *steps, env={"RANK": 0}, cwd=site.folder) as survivor,
        running(*flags, *steps, env={"RANK": 1}, cwd=site.folder) as victim,
    ):
        victim.expect("waiting")
        [program] = [child for child in psutil.Process(victim.pid).children() if child.name() == emit.name]
        program.kill()
        victim.wait(TIMEOUT_S)
        _, said = survivor.finish()
    session = optap.load(site.session)
    assert (victim.returncode, survivor.returncode) == (-signal.SIGKILL, 0)
    assert f"a daemon has stored 4,000 ops in {site.session}" in said and "p99" in said
    assert session.ops["rank_id"].value_counts().to_dict() == {0: 4000, 1: 3000} and session.ops["id"].is_unique
    assert (session.integrity.finished, session.integrity.dropped) == (False, 0)


async def test_the_daemon_leaves_for_good_and_the_spool_is_sent_on_later(site):
    async with Job(site.daemon.url, "job", site.folder, drain_timeout_s=0.2) as job:
        await job.make(5)
        await until_stored(site.session, job.made)
        await job.make(50)
        assert await asyncio.to_thread(site.daemon.stop) == 0
        await job.make(50)
    [spool] = job.spools()
    replay([spool], site.folder / "spooled")
    stored, spooled = (set(optap.load(each).ops["start_ns"]) for each in (site.session, site.folder / "spooled"))
    assert len(stored | spooled) == job.made and job.outcome.status.dropped == 0
    await site.restart_daemon()
    for _ in range(2):
        assert await forward(spool, BrokerAddress.parse(site.daemon.url), print) == str(site.session)
    assert_whole(site.session, job.made)


@pytest.mark.parametrize("broker", ["embedded", "mosquitto"])
@pytest.mark.parametrize("spool_bytes", [1 << 30, 40_000])
async def test_there_is_no_daemon_at_all(tmp_path, broker, spool_bytes):
    with ExitStack() as stack:
        url = stack.enter_context(Mosquitto(tmp_path)).url if broker == "mosquitto" else f"unix://{tmp_path}/none"
        async with Job(url, "job", tmp_path, drain_timeout_s=0.2, spool_bytes=spool_bytes) as job:
            await job.make(150)
    [spool] = job.spools()
    replay([spool], tmp_path / "spooled")
    session = optap.load(tmp_path / "spooled")
    assert len(session.ops) + session.integrity.dropped == job.made and session.ops["id"].is_unique
    assert session.integrity.finished and session.integrity.warnings == []
    assert (session.integrity.dropped > 0) == (spool_bytes == 40_000) == any("limit" in line for line in job.said)
    assert spool.stat().st_size < spool_bytes + 2000  # the last status goes in whatever the limit
