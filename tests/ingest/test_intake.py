import asyncio

import pytest

from optap.ingest import consumer, intake
from optap.store.manifest import create_session
from optap.transport.address import Topics
from optap.transport.packets import encode_packet
from store.sessions import ops


@pytest.mark.parametrize("busy", ["writers", "reader"])
async def test_packets_that_come_while_a_daemon_is_busy_join_the_commit_that_is_due(tmp_path, monkeypatch, busy):
    monkeypatch.setattr(consumer, "COMMIT_INTERVAL_S", 0)
    monkeypatch.setattr(intake, "_LONGEST_WAIT_S", 600)
    create_session(tmp_path, "s")
    owner, writers, commits = consumer.Consumer("s", tmp_path, print, []), intake.Writers(1), asyncio.Queue()
    session = intake.Intake(Topics("daemon", "s"), owner, intake.AckQueue(), writers)
    session.on_commit = lambda pending, _succeeded: commits.put_nowait(pending.rows)
    running = asyncio.create_task(session.run())
    await writers.free.acquire()
    if busy == "reader":
        writers.free.release()
        writers.packets_waiting = 1
    for sequence in (1, 2, 3):
        session.taken(owner.accept(encode_packet("s", "p", sequence, ops(sequence, 1))))
        await asyncio.sleep(0.01)
    if busy == "writers":
        writers.free.release()
    writers.packets_waiting = 0
    assert await commits.get() == 3
    session.stop()
    await running
    owner.close()
    writers.threads.shutdown()
