import asyncio
import functools
import time

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from daemon.daemons import until
from monitor.hosts import MS, SECOND, Host, bus, hung_host, info_of, packet
from optap.errors import OptapError
from optap.monitor import job_sources
from optap.monitor.job_sources import BusJobs, FolderJobs
from optap.monitor.listener import Seen
from optap.sinks.terminal.top_screen import Screen
from optap.transport.address import BrokerAddress
from optap.transport.packets import Ping, encode_message
from optap.transport.status import Status
from store.sessions import open_sink, ops
from support import wait_until
from transport.brokers import Mosquitto


class Unplugged(BusJobs):
    """Is handed its packets."""

    def __init__(self):
        super().__init__(BrokerAddress("unix", "/nonexistent"), 10)

    def take(self, *packets):
        for each in packets:
            self.listener.take(*each)
        return self.summaries()


def calls(summary):
    return {cost.name: cost.calls for cost in summary.ops}


async def test_one_status_is_enough_for_a_view_that_joins_late_and_it_publishes_nothing():
    host = hung_host()
    host.device(1, name="MI300X")
    host.kernel(1)
    async with bus() as (address, client):
        await client.subscribe("#")
        source = BusJobs(address, 10)
        await asyncio.to_thread(source.listener.__enter__)
        sent = [packet(9000, ops(1, 5)), packet(9001, host.pass_time(20).status())]
        for each in sent:
            await client.publish(*each)
        [job] = await until(lambda: [job for job in source.summaries() if job.hosts], "the status")
        await asyncio.to_thread(source.listener.__exit__)
        await client.publish("end")
        assert [(await anext(client.messages)).topic.value for _ in range(3)] == [sent[0][0], sent[1][0], "end"]
    assert (job.diagnosis.hung, job.step, calls(job), job.sampled) == (True, 2, {"op": 5}, False)
    assert [device.name for _, device in job.devices] == ["MI300X"]
    assert sorted(each.name for each in job.in_flight) == ["aten::mm", "gloo:all_reduce"]


def test_the_view_says_when_its_broker_is_away_and_comes_back_with_it(tmp_path):
    with Mosquitto(tmp_path) as broker:
        source = BusJobs(BrokerAddress.parse(broker.url), 10)
        with source.listener:
            broker.kill()
            assert "no connection to the broker" in wait_until(source.remarks, "the loss")[0]
            broker.start()
            wait_until(lambda: not source.remarks(), "the connection")


def test_resent_packets_count_once_and_an_old_status_does_not_replace_a_newer():
    first, second, third = packet(1, ops(1, 10)), packet(2, Status(dropped=1)), packet(3, ops(11, 100))
    [job] = Unplugged().take(first, packet(4, Status(dropped=7)), first, second, third, third)
    assert (calls(job), job.dropped) == ({"op": 110}, 7)


def test_a_wild_sequence_number_does_not_shut_a_producer_out():
    seen = Seen()
    assert [seen.admit(number) for number in (5, 5, 8, 6, 6, 2**62, 9, 9)] == [0, None, 2, 0, None, 2**62 - 9, 0, None]


def test_packets_that_the_broker_left_out_make_the_view_say_that_it_samples():
    assert Unplugged().take(packet(1, ops(1, 1)), packet(5, ops(2, 1)))[0].sampled


def test_a_view_that_cannot_keep_up_samples_rows_and_still_reads_every_status(monkeypatch):
    monkeypatch.setattr(job_sources, "_DECODING_SHARE", 0)
    monkeypatch.setattr(job_sources, "_DECODING_BURST_S", 1e-9)
    [job] = Unplugged().take(packet(1, ops(1, 10)), packet(2, ops(11, 10)), packet(3, Status(dropped=3)))
    assert (calls(job), job.sampled, job.dropped) == ({"op": 10}, True, 3)
    assert "ops, sampled" in "".join(line.plain for line in Screen(80, "utf-8").printed([job]))


def test_bad_packets_are_counted_and_the_view_goes_on():
    topic, good = packet(1, ops(1, 3))
    fields = msgpack.unpackb(good)
    bad = [
        *((topic, payload) for payload in (b"", b"\xc1", good[:-5], b"\x91" * 100_000, msgpack.packb([1]))),
        *((topic, msgpack.packb(fields | change)) for change in ({"version": 2}, {"session": "../x"}, {"rows": 2**40})),
        (topic, msgpack.packb(fields | {"sequence": 2, "rows": 4})),
        ("optap/1/packets/daemon/another/p", good),
    ]
    source = Unplugged()
    [job] = source.take(*bad, (topic, good))
    assert calls(job) == {"op": 3}
    assert source.remarks() == [f"{len(bad)} malformed packets ignored"]


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from leaves(value[key], (*path, key))
    else:
        yield path


@functools.cache
def hung_status_packet():
    host = hung_host()
    host.device(0)
    host.kernel(0)
    return packet(1, host.pass_time(20).status(warnings=["careful"], exit_status=3))


@pytest.mark.slow
@pytest.mark.lowest
@settings(max_examples=150)
@given(st.data())
def test_no_status_breaks_the_screen(data):
    original = hung_status_packet()
    fields = msgpack.unpackb(original[1])
    extremes = st.sampled_from([None, -1, 0, 2**63 - 1, -(2**63), 2**64 - 1, float("nan"), "", "\x1b[2J" * 60])
    for *parents, key in data.draw(st.lists(st.sampled_from(list(leaves(fields["status"]))), max_size=3)):
        holder = fields["status"]
        for parent in parents:
            holder = holder[parent]
        holder[key] = data.draw(extremes)
    jobs = Unplugged().take((original[0], msgpack.packb(fields)))
    for line in Screen(80, "utf-8").live("local", jobs, 0, [], 24):
        assert line.cell_len <= 80 and line.plain.isprintable()


def test_jobs_ranks_and_names_are_bounded(monkeypatch):
    monkeypatch.setattr(job_sources, "MAX_JOBS", 3)
    monkeypatch.setattr(job_sources, "MAX_ENTRIES", 8)
    source, status = Unplugged(), Host().train().status()
    jobs = source.take(*(packet(1, status, f"job{number}") for number in range(5)))
    assert [len(job.diagnosis.ranks) for job in jobs] == [2, 2, 0]
    assert "--session" in source.remarks()[0]
    names = [f"{number} {'x' * 1000}" for number in range(5000)]
    job = source.take(packet(2, ops(1, 5000, name=names), "job0"))[0]
    assert (sum(calls(job).values()), len(job.ops), max(map(len, calls(job)))) == (5000, 257, 256)


def test_a_job_that_has_ended_makes_room_for_a_new_one(monkeypatch):
    monkeypatch.setattr(job_sources, "MAX_JOBS", 2)
    states = {"a": "running", "b": "finished", "c": "running"}
    jobs = Unplugged().take(*(packet(1, Status(state=state), name) for name, state in states.items()))
    assert [job.session for job in jobs] == ["a", "c"]


def test_a_job_without_a_daemon_is_blocked_and_one_that_says_nothing_is_silent(monkeypatch):
    source, now = Unplugged(), time.monotonic_ns()
    monkeypatch.setattr(time, "monotonic_ns", lambda: now)
    topic, _ = status = packet(1, Host().train().status())
    assert source.take(status)[0].state == "running"
    now += 20 * SECOND
    assert source.take()[0].state == "silent"
    assert (
        source.take((topic, encode_message(Ping(session="job", producer="p", attempt=1, sent=1))))[0].state == "blocked"
    )
    source.listener.connected_at = now = now + 20 * SECOND
    assert "may have missed the job's end" in source.take()[0].findings[1]
    now += 7200 * SECOND
    assert source.take() == []


def test_a_folder_shows_its_last_ten_seconds_and_follows_new_rows(tmp_path):
    sink, status = open_sink(tmp_path / "run"), hung_host().status()
    sink.commit([ops(1, 50, name="warm-up")], info_of(status, "test"))
    sink.commit([ops(51, 3, start_ns=100 * SECOND, self_ns=MS)], info_of(status, "test"))
    source = FolderJobs(tmp_path / "run", 10)
    [job] = source.summaries()
    assert (job.diagnosis.hung, job.ops, job.sampled) == (True, [("op", 3, 3 * MS)], False)
    for number in range(20):  # enough for the parts to be merged
        sink.commit([ops(54 + number, 1, start_ns=101 * SECOND)], info_of(status, "test", 2 + number))
        assert calls(source.summaries()[0]) == {"op": 4 + number}
    sink.close()


def test_a_folder_that_is_no_session_is_refused(tmp_path):
    with pytest.raises(OptapError, match="is not an optap session"):
        FolderJobs(tmp_path, 10)
