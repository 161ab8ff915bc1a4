import asyncio
import importlib
import threading
from contextlib import aclosing

import pandas as pd
import pytest

import optap
from daemon.daemons import until
from monitor.hosts import bus, info_of, packet
from optap.monitor.listener import BusListener
from optap.records import OPS, STEPS
from optap.transport.address import BrokerAddress
from optap.transport.status import Status
from store.sessions import open_sink, ops

watching = importlib.import_module("optap.monitor.watch")


def step(number):
    return STEPS.batch(1, step=number, start_ns=number, duration_ns=1, source="explicit", rank_id=0, pid=1)


async def test_a_folder_is_read_from_its_first_row_until_it_ends(tmp_path):
    updates = optap.watch(tmp_path / "run", frames="ops")  # before there is such a folder
    first = asyncio.ensure_future(anext(updates))
    sink = open_sink(tmp_path / "run")
    running = Status(collected_until_ns=2**62)
    sink.commit([ops(1, 5), step(0)], info_of(running, "test"))
    seen = [await first]
    sink.commit([ops(6, 5)], info_of(running, "test", 2))
    sink.commit([ops(11, 5)], info_of(Status(state="finished"), "test", 3))
    sink.close()
    seen += [update async for update in updates]
    assert {(update.session, update.frame, update.missed) for update in seen} == {("test", "ops", 0)}
    together = pd.concat([update.rows for update in seen], ignore_index=True)
    loaded, derived = optap.load(tmp_path / "run").ops, ["step", "phase"]
    pd.testing.assert_frame_equal(together.drop(columns=derived), loaded.drop(columns=derived))
    assert together.dtypes.astype(str).equals(loaded.dtypes.astype(str)) and together[derived].isna().all(axis=None)


async def test_a_folder_that_the_next_job_of_its_name_takes_over_is_not_read_as_the_same(tmp_path):
    def begin(rows):
        sink = open_sink(tmp_path / "run")
        sink.commit([ops(1, rows)], info_of(Status(collected_until_ns=2**62), "test"))
        sink.close()

    begin(5)
    updates = optap.watch(tmp_path / "run")
    await anext(updates)
    (tmp_path / "run").rename(tmp_path / "run~old")
    begin(3)
    with pytest.raises(optap.OptapError, match="now holds another session"):
        await anext(updates)


async def test_a_folder_whose_optap_was_killed_is_read_to_its_end(tmp_path):
    sink = open_sink(tmp_path / "run")
    sink.commit([ops(1, 5)], info_of(Status(collected_until_ns=1), "test"))
    sink.close()
    assert [len(update.rows) async for update in optap.watch(str(tmp_path / "run"))] == [5]


async def test_a_broker_gives_the_chosen_frames_of_the_chosen_session_once_each(monkeypatch):
    async with bus() as (address, client):
        monkeypatch.setenv("OPTAP_BROKER", str(address))
        async with aclosing(optap.watch(frames=["steps"], session="job")) as updates:
            first = asyncio.ensure_future(anext(updates))
            while not first.done():  # until it has subscribed
                await client.publish(*packet(1, step(0)))
                await asyncio.wait([first], timeout=0.05)
            for each in (packet(1, step(7), "other"), packet(2, ops(1, 1)), packet(1, step(0)), packet(3, step(1))):
                await client.publish(*each)
            seen = [first.result(), await anext(updates)]
        await until(lambda: all(thread.name != "optap-listener" for thread in threading.enumerate()), "its thread")
    assert [(each.session, each.producer, each.frame, each.rows["step"].item()) for each in seen] == [
        ("job", "p", "steps", 0),
        ("job", "p", "steps", 1),
    ]


def test_a_slow_reader_is_told_how_many_rows_it_missed(monkeypatch):
    monkeypatch.setattr(watching, "BACKLOG_BYTES", 10_000)
    backlog = watching.UnreadPackets([OPS])
    listener = BusListener(BrokerAddress("unix", "/nonexistent"), backlog.put)
    for number in range(100):
        listener.take(*packet(number + 1, ops(number * 10, 10)))
    updates = []
    while backlog:
        updates.append(backlog.take())
    assert len(updates) < 10 and updates[-1].rows["id"].max() == 999
    assert [update.missed for update in updates] == [1000 - 10 * len(updates)] + [0] * (len(updates) - 1)


async def test_bad_arguments_are_one_clear_error(tmp_path):
    with pytest.raises(optap.OptapError, match="no frame 'op'"):
        optap.watch(frames="op")
    with pytest.raises(optap.OptapError, match="holds only one"):
        optap.watch(tmp_path, session="job")
    (tmp_path / "notes.txt").touch()
    with pytest.raises(optap.OptapError, match="is not an optap session"):
        await anext(optap.watch(tmp_path))
    with pytest.raises(optap.OptapError, match="not the name of a session"):
        await anext(optap.watch(session="#"))
    with pytest.raises(optap.OptapError, match=f"no connection to the broker at unix://{tmp_path}"):
        await anext(optap.watch())
