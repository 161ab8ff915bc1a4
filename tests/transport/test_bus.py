import asyncio
import os
import stat
import threading
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import psutil
import pytest

import optap
from daemon.jobs import raw_client
from optap.ingest.consumer import Consumer
from optap.ingest.subscriber import Subscriber
from optap.store.manifest import create_session
from optap.transport import publisher as publisher_module
from optap.transport.address import BrokerAddress, Topics
from optap.transport.broker import embedded_broker
from optap.transport.client import unsubscribe
from optap.transport.packets import Outgoing, encode_packet
from optap.transport.publisher import Publisher
from store.sessions import ops
from transport.brokers import Mosquitto

TOPICS = Topics("self", "s")
MQTT_CONNECT = b"\x10\x0d\x00\x04MQTT\x04\x02\x00\x3c\x00\x01x"


@asynccontextmanager
async def link(kind, folder):
    """A publisher and a consumer, with a real broker between them."""
    create_session(folder / "session", "s")
    consumer = Consumer("s", folder / "session", print)
    async with AsyncExitStack() as stack:
        if kind == "embedded":
            mosquitto, address = None, await stack.enter_async_context(embedded_broker())
        else:
            mosquitto = stack.enter_context(Mosquitto(folder))
            address = BrokerAddress.parse(mosquitto.url)
        publisher, subscriber = Publisher(address, TOPICS, "p"), Subscriber(address, TOPICS, consumer)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(subscriber.run())
            publishing = tasks.create_task(publisher.run())
            yield publisher, consumer, mosquitto
            publisher.flush()
            assert await publisher.wait_until(lambda: publisher.idle, 120)
            publishing.cancel()
            subscriber.stop()
    consumer.close()


def publish(publisher, sequences):
    for sequence in sequences:
        publisher.publish(Outgoing(sequence, encode_packet("s", "p", sequence, ops(sequence, 1)), 1))


def stored_ids(folder):
    return list(optap.load(folder / "session").ops["id"])


both_brokers = pytest.mark.parametrize("kind", ["embedded", "mosquitto"])


@both_brokers
async def test_an_acknowledged_packet_is_on_disk(kind, tmp_path):
    async with link(kind, tmp_path) as (publisher, _, _):
        publish(publisher, [1, 2, 3])
        assert await publisher.wait_until(lambda: publisher.idle, 120)
        assert stored_ids(tmp_path) == [1, 2, 3]


@both_brokers
async def test_packets_lost_on_the_way_are_sent_again_and_stored_once(kind, tmp_path):
    async with link(kind, tmp_path) as (publisher, consumer, _):
        doomed = {encode_packet("s", "p", sequence, ops(sequence, 1)) for sequence in (1, 20, 21, 40)}
        accept = consumer.accept
        consumer.accept = lambda payload, **how: doomed.remove(payload) if payload in doomed else accept(payload, **how)
        publish(publisher, range(1, 41))
    assert not doomed
    assert stored_ids(tmp_path) == list(range(1, 41))


@both_brokers
async def test_a_stalled_store_holds_the_producer_back_and_causes_no_resends(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(publisher_module, "_IN_FLIGHT_PACKETS", 10)
    monkeypatch.setattr(publisher_module, "_PING_INTERVAL_S", 0.02)
    monkeypatch.setattr(publisher_module, "CREDIT_BYTES", 5000)
    released, probed_often, packets, probes = threading.Event(), asyncio.Event(), [], []
    async with link(kind, tmp_path) as (publisher, consumer, _):
        write, accept = consumer.write, consumer.accept

        def count(payload, **how):
            probe = accept(payload, **how)
            (probes if probe else packets).append(payload)
            if len(probes) > 20 and packets:
                probed_often.set()
            return probe

        consumer.write, consumer.accept = lambda *work: released.wait() and write(*work), count
        publish(publisher, range(1, 31))
        try:
            await probed_often.wait()
            assert (len(packets), publisher.has_room) == (10, False)
        finally:
            released.set()
    assert len(packets) == 30
    assert stored_ids(tmp_path) == list(range(1, 31))


@pytest.mark.slow
@pytest.mark.lowest
async def test_a_broker_that_is_killed_and_comes_back_costs_nothing(tmp_path):
    async with link("mosquitto", tmp_path) as (publisher, _, mosquitto):
        publish(publisher, range(1, 11))
        await publisher.wait_until(lambda: publisher.idle, 120)
        publish(publisher, range(11, 200))
        await asyncio.sleep(0)
        mosquitto.kill()
        assert await publisher.wait_until(lambda: publisher.trouble, 120)
        publish(publisher, range(200, 300))
        mosquitto.start()
    assert stored_ids(tmp_path) == list(range(1, 300))


async def test_the_embedded_broker_opens_no_port_and_cleans_up():
    def ports():
        return {each.laddr for each in psutil.Process().net_connections("inet") if each.status == psutil.CONN_LISTEN}

    before = ports()
    async with embedded_broker() as address:
        folder = Path(address.host).parent
        assert stat.S_IMODE(folder.stat().st_mode) == 0o700
        assert ports() <= before
    assert not folder.exists()


async def test_the_embedded_broker_admits_no_other_user(monkeypatch):
    async def answer(path):
        reader, writer = await asyncio.open_unix_connection(path)
        writer.write(MQTT_CONNECT)
        try:
            return await reader.read(4)
        except ConnectionError:
            return b""
        finally:
            writer.close()

    async with embedded_broker() as address:
        assert await answer(address.host) == b"\x20\x02\x00\x00"
        # Even past the folder's mode, the kernel's word on who connected must match the broker's owner.
        stranger = os.geteuid() + 1
        monkeypatch.setattr(os, "geteuid", lambda: stranger)
        assert await answer(address.host) == b""


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("mqtt://localhost", BrokerAddress("mqtt", "localhost", 1883)),
        ("mqtts://me@[::1]", BrokerAddress("mqtts", "::1", 8883, "me")),
        ("unix:///run/a%20b.sock", BrokerAddress("unix", "/run/a b.sock")),
    ],
)
def test_broker_urls(url, expected):
    assert BrokerAddress.parse(url) == expected


@pytest.mark.parametrize("url", ["mqtt://me:hunter2@h", "mqtt://me:12#hunter2@h", "mqtt://h?password=hunter2"])
def test_a_broker_url_with_a_secret_is_refused_without_being_repeated(url):
    with pytest.raises(optap.OptapError) as raised:
        BrokerAddress.parse(url)
    assert "hunter2" not in str(raised.value)


@pytest.mark.slow
@pytest.mark.lowest
async def test_both_ends_and_the_broker_stop_at_any_moment(tmp_path, monkeypatch):
    monkeypatch.setattr(publisher_module, "_PING_INTERVAL_S", 0)
    create_session(tmp_path, "s")
    consumer = Consumer("s", tmp_path, print)
    for turns in range(0, 240, 4):
        async with asyncio.timeout(60), embedded_broker() as address, asyncio.TaskGroup() as tasks:
            subscriber = Subscriber(address, TOPICS, consumer)
            tasks.create_task(subscriber.run())
            publishing = tasks.create_task(Publisher(address, TOPICS, "p").run())
            for _ in range(turns):
                await asyncio.sleep(0)
            publishing.cancel()
            subscriber.stop()
        assert publishing.cancelled()
    consumer.close()


async def test_a_cancellation_is_not_lost_to_the_answer_that_ends_a_subscription():
    async def unsubscribe_forever(client):
        while True:
            await unsubscribe(client, "topic")

    async with asyncio.timeout(60), embedded_broker() as address, raw_client(address) as client:
        for turns in range(30):
            task = asyncio.create_task(unsubscribe_forever(client))
            for _ in range(turns):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
