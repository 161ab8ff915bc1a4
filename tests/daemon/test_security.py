import asyncio
import grp
import os
import stat
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

import aiomqtt
import msgpack
import psutil
import pytest

from daemon.daemons import DaemonProcess, serving, until
from daemon.jobs import Job, assert_whole, raw_client, until_stored
from optap.daemon.listeners import bind_tcp, bind_unix
from optap.daemon.settings import Listen, Settings, Share
from optap.errors import OptapError
from optap.ingest import consumer
from optap.recording.pausing import answer_topic, control_topic
from optap.store.snapshot import Snapshot
from optap.transport import relay
from optap.transport.address import BrokerAddress, Topics
from optap.transport.broker import embedded_broker
from optap.transport.packets import encode_packet
from store.sessions import ops, store
from support import ROOT, execute, need_program
from transport.brokers import Mosquitto

pytestmark = pytest.mark.usefixtures("impatient")
USERS = ("job", "daemon", "viewer", "operator")


def make_certificate(folder, name="broker"):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    names = [
        "-addext",
        "subjectAltName=IP:127.0.0.1",
        "-keyout",
        folder / f"{name}.key",
        "-out",
        folder / f"{name}.pem",
    ]
    execute([need_program("openssl"), *request.split(), *names], check=True)
    return folder / f"{name}.pem"


@pytest.fixture
def guarded(tmp_path):
    """Mosquitto with the example settings and access rules, and only their folder and port changed."""
    make_certificate(tmp_path)
    (tmp_path / "mosquitto.acl").write_text((ROOT / "configs/deploy/mosquitto.acl").read_text())
    (tmp_path / "passwords").write_text("".join(f"{user}:s3cret-{user}\n" for user in USERS))
    execute([need_program("mosquitto_passwd"), "-U", tmp_path / "passwords"], check=True)
    for user in USERS:
        (tmp_path / f"{user}.password").write_text(f"s3cret-{user}\n")
    example = (ROOT / "configs/deploy/mosquitto.conf").read_text()
    with Mosquitto(
        tmp_path, example.replace("/etc/mosquitto/optap", str(tmp_path)).replace("listener 8883", "")
    ) as broker:
        broker.address = lambda user, **changes: BrokerAddress(
            **{"scheme": "mqtts", "host": "127.0.0.1", "port": broker.port, "username": user}
            | {"password_file": tmp_path / f"{user}.password", "ca_file": tmp_path / "broker.pem", **changes}
        )
        yield broker


@pytest.mark.slow
async def test_the_example_broker_carries_a_job_and_no_password_shows(tmp_path, guarded):
    example = (ROOT / "configs/deploy/daemon-cluster.toml").read_text().split("[metrics]")[0]
    settings = example.replace("broker.example", f"127.0.0.1:{guarded.port}").replace("authority", "broker")
    with DaemonProcess(tmp_path, "--store", tmp_path / "store", settings=settings) as daemon:
        name = next(name for index in range(99) if Share(count=4).holds(name := f"job{index}"))
        async with Job(guarded.address("job"), name, tmp_path) as job:
            await job.make(3)
        process = psutil.Process(daemon.process.pid)
        shown = [*process.cmdline(), *process.environ().values(), daemon.log(), *job.said]
    assert_whole(daemon.store / name, job.made)
    assert "s3cret" not in "".join(shown) + (daemon.store / name / "session.json").read_text()


@pytest.mark.parametrize(
    ("change", "cause"),
    [("password", "Not authorized"), ("authority", "certificate verify failed"), ("host", "Hostname mismatch")],
)
async def test_a_wrong_password_authority_or_host_name_gets_nowhere(tmp_path, guarded, change, cause, monkeypatch):
    monkeypatch.setattr("optap.transport.client._TIMEOUT_S", 120)  # a job tells only the first cause
    changes = {
        "password": {"password_file": tmp_path / "viewer.password"},
        "authority": {"ca_file": make_certificate(tmp_path, "stranger")},
        "host": {"host": "localhost"},
    }
    async with Job(guarded.address("job", **changes[change]), "job", tmp_path, drain_timeout_s=0) as job:
        await job.until_said(cause)
    assert not job.outcome.delivered and "s3cret" not in "".join(job.said)


async def test_the_example_rules_let_each_user_do_only_its_part(guarded):
    session = Topics("daemon", "s")
    packets, hello, acks = session.packets("p"), session.hello("p"), session.acks("p")
    topics = [packets, hello, acks, control_topic("s"), answer_topic("r"), "other"]
    allowed = {
        (packets, "job", "daemon"),
        (packets, "job", "viewer"),
        (packets, "job", "operator"),
        (hello, "job", "daemon"),
        (acks, "daemon", "job"),
        (control_topic("s"), "operator", "job"),
        (answer_topic("r"), "job", "operator"),
    }
    heard = set()
    async with AsyncExitStack() as stack:
        clients = {}
        for user in USERS:
            address = guarded.address(user)
            login = {"username": user, "password": address.password(), "tls_context": address.tls()}
            clients[user] = await stack.enter_async_context(raw_client(address, **login))
            await clients[user].subscribe("#")
        for user, client in clients.items():
            for topic in topics:
                await client.publish(topic, user, qos=1)
        for user, client in clients.items():
            await client.unsubscribe("#")  # its answer comes after all that the broker had for this client
            for _ in range(len(client.messages)):
                message = await anext(client.messages)
                heard.add((message.topic.value, message.payload.decode(), user))
    assert heard == allowed


async def test_the_embedded_broker_on_tcp_wants_its_password_and_offers_tls(tmp_path, monkeypatch):
    certificate = make_certificate(tmp_path)
    (tmp_path / "right").write_text("s3cret\r\n")
    (tmp_path / "wrong").write_text("s3cre")
    files = {"password_file": tmp_path / "right", "certificate_file": certificate, "key_file": tmp_path / "broker.key"}
    async with serving(tmp_path, Settings(listen=Listen(tcp="127.0.0.1:0", username="jobs", **files))) as daemon:
        port = int(daemon.said[0].rpartition(":")[2])
        for user, password in [("jobs", "wrong"), ("other", "right"), (None, "right")]:
            address = BrokerAddress("mqtts", "127.0.0.1", port, user, tmp_path / password, certificate)
            with pytest.raises(aiomqtt.MqttError, match="Not authorized"):
                async with raw_client(address, username=user, password=address.password(), tls_context=address.tls()):
                    pass
        monkeypatch.setenv("OPTAP_BROKER_PASSWORD_FILE", str(tmp_path / "right"))
        monkeypatch.setenv("OPTAP_BROKER_CA", str(certificate))
        async with Job(f"mqtts://jobs@127.0.0.1:{port}", "job", tmp_path) as job:
            await job.make(1)
        assert all("s3cret" not in " ".join(child.cmdline()) for child in psutil.Process().children())
    assert_whole(daemon.store / "job", job.made)


@pytest.mark.parametrize("address", ["0.0.0.0:0", "[::]:0"])
def test_an_address_that_others_could_reach_needs_credentials(address):
    with ExitStack() as stack, pytest.raises(OptapError, match="needs credentials"):
        bind_tcp(address, False, stack)


def test_an_address_without_a_host_is_loopback():
    with ExitStack() as stack:
        assert bind_tcp(":0", False, stack).getsockname()[0] == "127.0.0.1"


def test_a_named_group_may_use_the_socket(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = Path("run/broker.sock")
    with ExitStack() as stack:
        bind_unix(path, grp.getgrgid(os.getegid()).gr_name, stack)
        assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o660, 0o750]
        with pytest.raises(OptapError, match="no such group"):
            bind_unix(path, "no-such-group", stack)


async def test_bad_packets_are_counted_and_nothing_leaves_the_store(tmp_path):
    def renamed(**names):
        return msgpack.packb({**msgpack.unpackb(encode_packet("s", "p", 1, ops(1, 1))), **names})

    bad = [
        ("s", "p", b"\xc1"),
        ("s", "p", b""),
        ("s", "p", renamed(session="../escape")),
        ("..", "p", renamed(session="..")),
        ("s", "..", renamed(producer="..")),
        ("s", "p", renamed(session="other")),
        ("s", "p", renamed(rows=1 << 30)),
        ("job", "p", renamed(session="job", producer="q")),
        ("job", "p", b"{}"),
    ]
    async with serving(tmp_path) as daemon, Job(daemon.address, "job", tmp_path) as job:
        await job.make(1)
        await until_stored(daemon.store / "job", job.made)
        async with raw_client(daemon.address) as client:
            for session, producer, payload in bad:
                await client.publish(Topics("daemon", session).packets(producer), payload)
            await until(lambda: daemon.health.rejected_packets == len(bad), "each to be counted")
        await job.make(1)
    assert_whole(daemon.store / "job", job.made)
    assert Snapshot(daemon.store / "job").info.rejected_packets == 2
    assert [path.name for folder in (tmp_path, daemon.store) for path in folder.iterdir()] == ["store", "job"]


@pytest.mark.parametrize("kind", ["link", "folder"])
async def test_a_daemon_writes_only_to_folders_that_a_daemon_made(tmp_path, kind):
    (tmp_path / "store").mkdir()
    if kind == "link":
        (target := tmp_path / "elsewhere").mkdir()
        (tmp_path / "store/job").symlink_to(target)
    else:
        target = store(tmp_path / "store/job", ops(1, 1))
    before = sorted(target.rglob("*"))
    async with serving(tmp_path) as daemon, Job(daemon.address, "job", tmp_path, drain_timeout_s=0) as job:
        await job.until_said("was not made by a daemon")
    assert sorted(target.rglob("*")) == before


async def test_a_producer_beyond_the_limit_is_told_so(tmp_path, monkeypatch):
    monkeypatch.setattr(consumer, "MAX_PRODUCERS", 1)
    async with serving(tmp_path) as daemon, Job(daemon.address, "job", tmp_path) as first:
        await first.make(1)
        await until_stored(daemon.store / "job", first.made)
        async with Job(daemon.address, "job", tmp_path, drain_timeout_s=0) as second:
            await second.until_said("limit of 1 producer")
    assert_whole(daemon.store / "job", first.made)


async def test_a_client_that_stops_reading_loses_messages_and_holds_nobody_up(monkeypatch):
    monkeypatch.setattr(relay, "_MAX_QUEUED_BYTES", 1 << 20)
    connect, subscribe = b"\x10\x0d\x00\x04MQTT\x04\x02\x00\x00\x00\x01x", b"\x82\x06\x00\x01\x00\x01t\x00"
    async with embedded_broker() as address, raw_client(address) as client:
        reader, writer = await asyncio.open_unix_connection(address.host)
        writer.write(connect + subscribe)
        await reader.readexactly(9)
        await client.subscribe("+")
        for _ in range(40):
            await client.publish("t", bytes(1 << 19))
            assert len((await anext(client.messages)).payload) == 1 << 19
        writer.write(b"\xc0\x00")  # a ping, whose answer comes after all that was kept
        kept = b""
        while not kept.endswith(b"\xd0\x00"):
            kept += await reader.read(1 << 20)
        writer.close()
    assert 1 << 20 <= len(kept) < 10 << 20


async def test_the_embedded_broker_hangs_up_on_a_message_over_the_limit():
    async with embedded_broker() as address:
        reader, writer = await asyncio.open_unix_connection(address.host)
        writer.write(b"\x10\x0d\x00\x04MQTT\x04\x02\x00\x00\x00\x01x")
        await reader.readexactly(4)
        writer.write(b"\x30\xff\xff\xff\x7f")
        assert await reader.read() == b""
        writer.close()


async def test_the_embedded_broker_still_speaks_the_rest_of_mqtt():
    async with embedded_broker() as address, raw_client(address) as client:
        await client.subscribe([("a/#", 1), ("a/+", 0)])
        await client.publish("a/b", b"plain")
        await client.publish("b", b"unwanted")
        await client.publish("a/b/c", b"confirmed", qos=1)
        assert [(await anext(client.messages)).payload for _ in range(2)] == [b"plain", b"confirmed"]
