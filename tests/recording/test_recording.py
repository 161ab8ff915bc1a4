import asyncio
import errno
import threading

import pytest

import optap
from optap.ingest import consumer as consuming
from optap.ingest.consumer import Consumer
from optap.ingest.replay import replay
from optap.ingest.subscriber import Subscriber
from optap.plugins import Harvest
from optap.recording import pipeline as recording
from optap.recording.plan import Ending, Plan
from optap.store.manifest import create_session
from optap.store.writer import SessionWriter
from optap.transport import publisher, spool_room
from optap.transport.address import BrokerAddress, Topics
from store.sessions import ops
from transport.brokers import Mosquitto


class Rounds:
    """A source of 100 ops a round, which ends the recording after its last."""

    def __init__(self, rounds, ending):
        self.rounds, self.ending, self.made = rounds, ending, 0

    def collect(self, final):
        if self.made == self.rounds * 100:
            self.ending.reach(0)
            return Harvest()
        self.made += 100
        return Harvest([ops(self.made, 100)], more=True)


async def test_a_source_that_is_through_is_not_asked_again_while_another_has_more(tmp_path):
    class AllAtTheEnd:
        def collect(self, final):
            return Harvest([ops(1000, 1)] if final else [])

    plan, ending = Plan([], tmp_path / "run"), Ending()
    create_session(plan.directory, plan.session)
    ending.reach(0)
    await recording.record(plan, [Rounds(3, ending), AllAtTheEnd()], ending, print)
    assert len(optap.load(plan.directory).ops) == 301


async def test_a_run_left_to_another_consumer_ends_once_that_has_it_all(tmp_path):
    with Mosquitto(tmp_path) as broker:
        plan, ending = Plan([], None, BrokerAddress.parse(broker.url)), Ending()
        create_session(tmp_path / "stored", plan.session)
        consumer = Consumer(plan.session, tmp_path / "stored", print)
        subscriber = Subscriber(plan.broker, Topics("daemon", plan.session), consumer)
        listening = asyncio.create_task(subscriber.run())
        outcome = await recording.record(plan, [Rounds(5, ending)], ending, print)
        session = optap.load(tmp_path / "stored")
        assert (outcome.delivered, len(session.ops), session.integrity.finished) == (True, 500, True)
        subscriber.stop()
        await listening
        consumer.close()


async def test_with_its_window_full_the_producer_keeps_draining_and_counts_what_it_sheds(tmp_path, monkeypatch):
    monkeypatch.setattr(publisher, "CREDIT_BYTES", 2000)
    monkeypatch.setattr(recording, "_SHED_AFTER_S", 0)
    monkeypatch.chdir(tmp_path)
    plan, ending = Plan([], None, BrokerAddress("unix", "no-broker.sock"), drain_timeout_s=0), Ending()
    plan.spool_bytes = 2000
    outcome = await recording.record(plan, [Rounds(10, ending)], ending, print)
    replay(list(tmp_path.glob("*.spool")), tmp_path / "imported")
    session = optap.load(tmp_path / "imported")
    assert not outcome.delivered and session.integrity.dropped > 0
    assert len(session.ops) + session.integrity.dropped == 1000


@pytest.mark.parametrize("disk", ["slow", "full"])
async def test_packets_wait_undecoded_while_the_disk_holds_a_commit_up(tmp_path, monkeypatch, disk):
    monkeypatch.setattr(consuming, "COMMIT_ROWS", 200)
    monkeypatch.setattr(recording, "_OWN_CONSUMER_PATIENCE_S", 600)
    plan, ending, all_made, sizes = Plan([], tmp_path / "run"), Ending(), threading.Event(), []
    rounds, real_commit = Rounds(40, Ending()), SessionWriter.commit

    class Lasting:
        """Ends only once all is stored, since a run that has ended does not wait for a full disk."""

        def collect(self, final):
            if rounds.ending.reached.is_set():
                all_made.set()
            if sum(sizes) == 4000:
                ending.reach(0)
            return rounds.collect(final)

    def commit(sink, batches, info):
        if not all_made.is_set() and all_made.wait() and disk == "full":
            raise OSError(errno.ENOSPC, "full")
        real_commit(sink, batches, info)
        sizes.append(sum(len(batch.table) for batch in batches))

    monkeypatch.setattr(SessionWriter, "commit", commit)
    create_session(plan.directory, plan.session)
    await recording.record(plan, [Lasting()], ending, print)
    session = optap.load(plan.directory)
    assert (session.ops["id"].nunique(), session.integrity.dropped) == (4000, 0)
    assert max(sizes) <= 400


async def test_what_a_spool_has_no_room_for_is_counted_whether_or_not_it_was_sent(tmp_path, monkeypatch):
    def room_left(_path, held):
        return max(0, 3000 - held)

    monkeypatch.setattr(spool_room, "room_left", room_left)
    with Mosquitto(tmp_path) as broker:
        plan, ending = Plan([], None, BrokerAddress.parse(broker.url), 0, spool_folder=tmp_path), Ending()
        create_session(tmp_path / "stalled", plan.session)
        consumer, rounds, released = (
            Consumer(plan.session, tmp_path / "stalled", print),
            Rounds(20, Ending()),
            threading.Event(),
        )
        consumer.write = lambda *_: released.wait() and OSError()

        class HalfSent:
            def collect(self, final):
                if rounds.made == 1000 and consumer.pending.rows < 1000:
                    return Harvest()
                harvest = rounds.collect(final)
                if rounds.made > 1000:
                    ending.reach(0)
                return harvest

        monkeypatch.setattr(consuming, "COMMIT_INTERVAL_S", 600)
        subscriber = Subscriber(plan.broker, Topics("daemon", plan.session), consumer)
        listening = asyncio.create_task(subscriber.run())
        outcome = await recording.record(plan, [HalfSent()], ending, print)
        released.set()
        subscriber.stop()
        await listening
        consumer.release()
    (spool,) = tmp_path.glob("*.spool")
    replay([spool], tmp_path / "imported")
    session = optap.load(tmp_path / "imported")
    assert 0 < len(session.ops) < 1000 and spool.stat().st_size < 6000 and session.integrity.finished
    assert 2000 - len(session.ops) == session.integrity.dropped == outcome.status.dropped
