"""What could be a secret in a command reaches no broker, file or report, and the rest is sent once."""

import asyncio
import json
import shutil
import sys
import tempfile
from pathlib import Path

import msgpack
import pytest

from daemon.daemons import serving, until
from daemon.jobs import Job
from optap.daemon.settings import Listen, Settings
from optap.ingest.forward import forward
from optap.ingest.replay import replay
from optap.monitor.job_sources import BusJobs
from optap.monitor.listener import BusListener
from optap.recording.packer import Packer
from optap.store.manifest import read_manifest
from optap.transport.address import BrokerAddress
from optap.transport.packets import decode_from_producer, encode_packet
from optap.transport.spool_file import LENGTH, MAGIC
from optap.transport.status import Status
from store.sessions import ops
from support import ROOT, cli

pytestmark = pytest.mark.usefixtures("impatient")

COMMAND = ["env", "HF_TOKEN=hunter2", sys.executable, "train.py", "--db", "mysql://me:hunter2@db", "--lr", "0.1"]
MASKED = ["env", "HF_TOKEN=***", sys.executable, "train.py", "--db", "***", "--lr", "0.1"]


def stored_command(session):
    (producer,) = json.loads((session / "session.json").read_text())["session"]["producers"].values()
    return producer["status"]["command"]


def statuses(heard):
    return [each.payload for each in heard if each.head.kind == "status"]


@pytest.mark.parametrize("full", [False, True])
async def test_the_command_crosses_the_bus_once(tmp_path, full):
    heard = []
    async with serving(tmp_path) as daemon:
        listener = BusListener(daemon.address, heard.append)
        await asyncio.to_thread(listener.__enter__)
        async with Job(daemon.address, "job", tmp_path, command=COMMAND, full_command=full):
            await until(lambda: len(statuses(heard)) >= 3, "some statuses")
        await asyncio.to_thread(listener.__exit__)
    assert sum(b"train.py" in each.payload for each in heard) == 1
    assert sum(b"hunter2" in each.payload for each in heard) == full
    (producer,) = read_manifest(daemon.store / "job").session.producers.values()
    assert stored_command(daemon.store / "job") == producer.status.command == (COMMAND if full else MASKED)


@pytest.mark.slow
@pytest.mark.lowest
async def test_a_restarted_daemon_a_deleted_session_and_a_spool_all_have_the_command(tmp_path):
    settings = Settings(listen=Listen(socket=(socket := Path(tempfile.mkdtemp(dir="/tmp"), "broker.sock"))))
    async with Job(f"unix://{socket}", "job", tmp_path, command=COMMAND, drain_timeout_s=0) as job:
        for deleted in (False, False, True):
            if deleted:
                shutil.rmtree(tmp_path / "store/job")
            async with serving(tmp_path, settings) as daemon:
                await until(lambda daemon=daemon: daemon.health.commits >= 2, "commits")
                await until(lambda daemon=daemon: stored_command(daemon.store / "job") == MASKED, "the command")
        await job.make(1)
    shutil.rmtree(socket.parent)
    replay(job.spools(), tmp_path / "imported")
    assert stored_command(tmp_path / "imported") == MASKED


def test_a_command_that_was_never_sent_goes_in_a_later_status():
    packer = Packer("s", "p", Status(command=COMMAND))
    (again,) = packer.take_back([*packer.pack([ops(1, 1)]), packer.pack_status()])
    assert (again.sequence, decode_from_producer(again.payload).content.command) == (1, MASKED)


def test_a_view_keeps_the_command_and_one_that_joined_late_says_that_it_is_unknown(tmp_path):
    packer = Packer("job", "p", Status(command=COMMAND))
    payloads = [packer.pack_status().payload for _ in range(2)]
    for heard, command in ((payloads, MASKED), (payloads[1:], None)):
        source = BusJobs(BrokerAddress("unix", f"{tmp_path}/none"), 10)
        for payload in heard:
            source.listener.take("optap/1/packets/daemon/job/p", payload)
        assert [summary.as_row()["command"] for summary in source.summaries()] == [command]


async def test_an_older_spool_is_masked_when_it_is_imported_or_sent_on(tmp_path):
    fields = msgpack.unpackb(encode_packet("job", "p", 1, Status(state="finished")))
    payload = msgpack.packb(fields | {"status": {"state": "finished", "command": COMMAND}})
    (spool := tmp_path / "old.spool").write_bytes(MAGIC + LENGTH.pack(len(payload)) + payload)
    replay([spool], tmp_path / "imported")
    heard = []
    async with serving(tmp_path) as daemon:
        listener = BusListener(daemon.address, heard.append)
        await asyncio.to_thread(listener.__enter__)
        await forward(spool, daemon.address, pytest.fail)
        await until(lambda: statuses(heard), "the status")
        await asyncio.to_thread(listener.__exit__)
    assert b"hunter2" not in statuses(heard)[0]
    assert stored_command(tmp_path / "imported") == stored_command(daemon.store / "job") == MASKED


@pytest.mark.slow
@pytest.mark.lowest
@pytest.mark.parametrize(
    "command", ["report {0}/old --format html", "sessions {0} --format csv", "top {0}/old --format json"]
)
def test_an_older_session_is_shown_masked(tmp_path, command):
    path = shutil.copytree(ROOT / "tests/released/format-1", tmp_path / "old") / "session.json"
    manifest = json.loads(path.read_text())
    for producer in manifest["session"]["producers"].values():
        producer["status"]["command"] = COMMAND
    path.write_text(json.dumps(manifest))
    shown = cli(*command.format(tmp_path).split()).stdout
    assert "HF_TOKEN=***" in shown and "hunter2" not in shown
