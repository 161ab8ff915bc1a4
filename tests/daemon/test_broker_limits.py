"""Brokers that limit a message's size, or refuse a subscription."""

import asyncio
import json
import random
from pathlib import Path

import pytest

import optap
from daemon.daemons import serving, until
from daemon.jobs import Job, assert_whole
from optap.daemon.service import Daemon
from optap.daemon.settings import Broker, Settings, Share, Store
from optap.ingest.forward import forward
from optap.ingest.replay import replay
from optap.monitor.listener import BusListener
from optap.recording.packer import Packer
from optap.transport.address import BrokerAddress
from optap.transport.fragments import Reassembler, fragments
from optap.transport.packets import decode_from_producer, encode_packet
from optap.transport.spool_file import LENGTH, MAGIC
from optap.transport.status import Status
from store.sessions import ops
from support import missing
from transport.brokers import Mosquitto

pytestmark = pytest.mark.usefixtures("impatient")

MEGABYTE = 1_000_000


def texts(count, length):
    generator = random.Random(1)
    return [generator.randbytes(length // 2).hex() for _ in range(count)]


def limited(folder, setting, size):
    return Mosquitto(folder, f"allow_anonymous true\n{setting} {size}")


def daemon_on(broker, folder, **settings):
    return serving(folder, Settings(broker=Broker(url=broker.url), **settings))


@pytest.mark.parametrize("repeats", [1, 5])
def test_rows_with_long_texts_are_packed_under_a_megabyte(repeats):
    shapes = [text for text in texts(1000, 5000) for _ in range(repeats)]
    packets = Packer("s", "p", Status()).pack([ops(1, len(shapes), input_shapes=shapes)])
    assert max(len(packet.payload) for packet in packets) < MEGABYTE - 1000 and len(packets) < 10
    tables = [decode_from_producer(packet.payload).content.table for packet in packets]
    assert [text for table in tables for text in table["input_shapes"].to_pylist()] == shapes


def test_a_large_status_is_cut_to_under_a_megabyte_and_keeps_its_open_ops():
    open_ops = ops(1, 256, input_shapes=texts(256, 5000)).table.to_pylist()
    payload = encode_packet("s", "p", 1, Status(stuck={"ops": open_ops}, dropped=7))
    sent = decode_from_producer(payload).content
    assert len(payload) < MEGABYTE and sent.dropped == 7
    assert sent.stuck["ops"] == [row | {"input_shapes": None} for row in open_ops]


def test_fragments_give_back_a_whole_packet_or_nothing():
    first, second = (list(fragments(text.encode(), 100)) for text in texts(2, 300))
    reassembler = Reassembler()
    arrivals = [*first[:2], second[2], first[0], first[2], *second]
    assert [whole for each in arrivals if (whole := reassembler.take("t", each))] == [texts(2, 300)[1].encode()]


async def test_a_row_over_a_megabyte_is_stored_whole_and_heard_by_a_listener(tmp_path):
    (name,), heard = texts(1, 3 * MEGABYTE), []
    with (
        limited(tmp_path, "max_packet_size", MEGABYTE) as broker,
        BusListener(BrokerAddress.parse(broker.url), heard.append),
    ):
        async with daemon_on(broker, tmp_path) as daemon, Job(broker.url, "job", tmp_path) as job:
            job.add(ops(1, 1, name=name))
        await until(lambda: any(each.head.kind == "ops" for each in heard), "the listener")
    assert list(optap.load(daemon.store / "job").ops["name"]) == [name] and job.said == []


@pytest.mark.parametrize("setting", ["max_packet_size", "message_size_limit"])
async def test_a_broker_with_a_lower_limit_costs_nothing(tmp_path, setting):
    with limited(tmp_path, setting, 20_000) as broker:
        async with daemon_on(broker, tmp_path) as daemon, Job(broker.url, "job", tmp_path) as job:
            job.add(ops(1, 400, input_shapes=texts(400, 5000)))
    assert_whole(daemon.store / "job", 400)
    assert "kept losing large messages" in job.said[-1]


async def test_when_no_packet_gets_through_the_run_says_so_stops_sending_and_spools(tmp_path):
    with limited(tmp_path, "message_size_limit", 600) as broker:
        async with daemon_on(broker, tmp_path), Job(broker.url, "job", tmp_path) as job:
            job.add(ops(1, 10, input_shapes=texts(10, 5000)))
            await job.until_said("packets do not get through")
            job.ending.hurry()
    replay(job.spools(), tmp_path / "imported")
    assert_whole(tmp_path / "imported", 10)


async def test_an_older_spools_large_packets_are_sent_on_and_stored_once(tmp_path):
    contents = [ops(1, 700, input_shapes=texts(700, 5000)), Status(state="finished")]
    payloads = [encode_packet("job", "p", number, content) for number, content in enumerate(contents, 1)]
    (spool := tmp_path / "old.spool").write_bytes(MAGIC + b"".join(LENGTH.pack(len(each)) + each for each in payloads))
    assert len(payloads[0]) > 3 * MEGABYTE
    with limited(tmp_path, "max_packet_size", MEGABYTE) as broker:
        async with daemon_on(broker, tmp_path) as daemon:
            for _ in range(2):
                await forward(spool, daemon.address, pytest.fail)
    session = optap.load(daemon.store / "job")
    assert list(session.ops["input_shapes"]) == texts(700, 5000) and session.integrity.finished


def refusing(folder, *allowed):
    """Mosquitto's plain access rules grant every subscription. Its dynamic ones answer 0x80."""
    plugin = next(Path("/usr/lib").glob("**/mosquitto_dynamic_security.so"), None) or missing("no Mosquitto plugin")
    rules = {
        "defaultACLAccess": {"publishClientSend": True, "publishClientReceive": True, "subscribe": False},
        "roles": [
            {
                "rolename": "r",
                "acls": [{"acltype": "subscribePattern", "topic": each, "allow": True} for each in allowed],
            }
        ],
        "groups": [{"groupname": "g", "roles": [{"rolename": "r"}]}],
        "anonymousGroup": "g",
    }
    (folder / "rules.json").write_text(json.dumps(rules))
    return Mosquitto(folder, f"allow_anonymous true\nplugin {plugin}\nplugin_opt_config_file {folder}/rules.json")


async def test_a_refused_subscription_is_said_by_a_job_a_daemon_and_a_view(tmp_path):
    with refusing(tmp_path) as broker:
        async with Job(broker.url, "job", tmp_path, drain_timeout_s=0) as job:
            await job.until_said("refused the subscription to optap/1/acks/daemon/job/")
        said = []
        daemon = Daemon(Settings(broker=Broker(url=broker.url), store=Store(path=tmp_path / "store")), said.append)
        running = asyncio.create_task(daemon.run())
        await until(lambda: said, "the daemon's complaint")
        daemon.stop()
        await running
        assert "refused the subscription" in said[0] and not daemon.ready.is_set()
        with pytest.raises(optap.OptapError, match="refused the subscription"):
            BusListener(BrokerAddress.parse(broker.url), print).__enter__()


async def test_a_daemon_that_may_not_follow_a_session_tells_its_job(tmp_path):
    with refusing(tmp_path, "optap/1/hello/#", "optap/1/acks/#") as broker:
        async with (
            daemon_on(broker, tmp_path, share=Share(index=0, count=2)),
            daemon_on(broker, tmp_path, share=Share(index=1, count=2)),
            Job(broker.url, "job", tmp_path, drain_timeout_s=0) as job,
        ):
            await job.until_said("the daemon cannot hear this job")
