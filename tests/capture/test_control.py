"""The control topic and `optap capture`, on both brokers."""

import asyncio
import time
from contextlib import asynccontextmanager, closing

import msgspec
import pytest

import optap
from commands.running import running
from interpose.hooked import Recording, prepared
from optap.collectors.hijack.collector import HijackCollector
from optap.collectors.ring import switch
from optap.errors import OptapError
from optap.plugins import Options
from optap.recording.capture import ask, find_job
from optap.recording.duty import Duty
from optap.recording.pausing import Answer, answer_topic, control_topic, obeying
from optap.recording.plan import Plan
from optap.store.home import SOCKET_FILE
from optap.store.manifest import create_session
from optap.transport.address import BrokerAddress
from optap.transport.broker import embedded_broker
from optap.transport.client import stay_connected
from support import TIMEOUT_S, assert_one_clear_line, cli, wait_until
from transport.brokers import Mosquitto


class Switch:
    can_pause = True

    def __init__(self):
        self.asked = []

    def record_for(self, seconds):
        self.asked.append(seconds)

    def is_at_rest(self):
        return False


@pytest.fixture(params=["embedded", "mosquitto"])
def broker(request, tmp_path):
    @asynccontextmanager
    async def mosquitto():
        with Mosquitto(tmp_path) as server:
            yield BrokerAddress.parse(server.url)

    return embedded_broker if request.param == "embedded" else mosquitto


def job(address, session, source):
    return obeying(Plan([session, "--token", "x"], None, address, session=session), address, [source], print)


@asynccontextmanager
async def client_of(address):
    connected = asyncio.get_running_loop().create_future()

    async def lend(client):
        connected.set_result(client)
        await asyncio.Event().wait()

    connection = asyncio.create_task(stay_connected(address, answer_topic("+"), lend, print))
    try:
        yield await connected
    finally:
        connection.cancel()
        await asyncio.wait([connection])


def request(name, **fields):
    return msgspec.msgpack.encode({"request": name, "seconds": 5, "sent_ns": time.time_ns(), **fields})


def test_a_request_reaches_one_session_or_all_and_acts_once(broker):
    async def scenario():
        first, second = Switch(), Switch()
        async with broker() as address, job(address, "first", first), job(address, "second", second):
            for session, seconds in (("first", 1), ("second", 2)):
                answers, _ = await asyncio.to_thread(ask, address, session, seconds, TIMEOUT_S)
                assert [answer.command for answer in answers] == [f"{session} --token ***"]
            await asyncio.to_thread(ask, address, None, 3, TIMEOUT_S)
            await asyncio.to_thread(wait_until, lambda: len(first.asked + second.asked) == 4, "both jobs")
            with pytest.raises(OptapError, match=r"no job of session third answered|no connection"):
                await asyncio.to_thread(ask, address, "third", 1, 0.2)
        assert (first.asked, second.asked) == ([1, 3], [2, 3])

    asyncio.run(scenario())


def test_stale_and_malformed_requests_do_nothing(broker):
    bad = [
        b"",
        b"\xc1",
        b"\x91" * 1000,
        request("a") + b"\0",
        request("b", seconds=3601),
        request("c", seconds=-1),
        request("d", seconds=float("nan")),
        request("e", command="reboot"),
        request("f", version=2),
        request("../#"),
        request("g" * 2000),
    ]

    async def scenario():
        switch = Switch()
        async with broker() as address, client_of(address) as client:
            await client.publish(control_topic("one"), request("retained"), qos=1, retain=True)
            async with job(address, "one", switch):
                await asyncio.to_thread(ask, address, "one", 1, TIMEOUT_S)
                for payload in [*bad, request("old", sent_ns=time.time_ns() - 3600 * 10**9)]:
                    await client.publish(control_topic("one"), payload)
                async for message in client.messages:
                    if message.topic.value == answer_topic("old"):
                        assert "stale" in msgspec.msgpack.decode(message.payload, type=Answer).refusal
                        break
        assert switch.asked == [1]

    asyncio.run(scenario())


def test_capture_of_a_folder_returns_with_the_window_stored(tmp_path, emit):
    output = tmp_path / "run"
    with running("--paused", "-o", output, "--", emit, "ops=5", "wait", "ops=7") as program:
        program.expect("waiting")
        done = cli("capture", output, "--seconds", 0.1, "--timeout", TIMEOUT_S)
        assert done.returncode == 0 and "recording 1 job for 0.1 s" in done.stderr and str(emit)[:50] in done.stdout
        assert len(optap.load(output).windows) == 1
        program.proceed()
        _, said = program.finish()
    session = optap.load(output)
    assert session.ops.empty and session.integrity.finished and "dropped" not in said
    assert not (output / SOCKET_FILE).exists()
    with pytest.raises(OptapError, match="has ended"):
        find_job(output, 1)


@pytest.mark.parametrize(("content", "cause"), [(b"mqtt://host", "damaged"), (b"/\0", "damaged"), (b"/gone", "killed")])
def test_a_folder_can_point_only_at_a_local_socket(tmp_path, content, cause):
    create_session(tmp_path, "one")
    (tmp_path / SOCKET_FILE).write_bytes(content)
    with pytest.raises(OptapError, match=cause):
        find_job(tmp_path, 1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["capture", "--timeout", 0.1], "no connection to the broker"),
        (["capture", "--seconds", "nan"], "from 0 to 3,600 seconds"),
        (["capture", "--session", "a/#"], "not the name of a session"),
        (["run", "--duty", "5/5", "true"], "N < M"),
        (["run", "--paused", "--sanitize", "true"], "needs every record"),
    ],
)
def test_bad_input(tmp_path, arguments, cause):
    assert_one_clear_line(cli(*arguments, cwd=tmp_path, env={"XDG_RUNTIME_DIR": tmp_path}), cause)


def test_a_collector_rests_only_well_into_a_pause(monkeypatch):
    with closing(HijackCollector(Options(paused=True))) as collector:
        prepared(collector)
        monkeypatch.setattr(switch, "_AFTERMATH_NS", 0)
        assert collector.is_at_rest()
        collector.record_for(600)
        assert not collector.is_at_rest()
        collector.record_for(0)
        monkeypatch.setattr(switch, "_AFTERMATH_NS", 3600 * 10**9)
        assert not collector.is_at_rest()


def test_a_duty_cycle_is_counted_from_the_epoch():
    duty, second = Duty.parse("2/10"), 10**9
    phases = [duty.phase((1_700_000_000 + at) * second) for at in (0, 1, 2, 9)]
    assert phases == [(True, 2 * second), (True, second), (False, 8 * second), (False, second)]
    for text in ("", "2", "2/x", "1/2/3", "nan/5", "1/inf", "0/5"):
        with pytest.raises(OptapError, match="--duty"):
            Duty.parse(text)


def test_a_duty_cycle_opens_windows_by_itself():
    with closing(HijackCollector(Options(paused=True, duty=Duty.parse("0.1/0.2")))) as collector:
        prepared(collector)
        recording = Recording(collector)
        wait_until(lambda: len(recording.collect().rows("windows")) >= 2, "two windows")
    first, second = recording.rows("windows")[:2]
    assert first["start_ns"] + first["duration_ns"] < second["start_ns"]
