"""One recording from start to end: producer, broker and consumer, and what to do when the bus fails."""

from __future__ import annotations

import asyncio
import shlex
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, closing
from pathlib import Path

from optap.ingest.consumer import Consumer
from optap.ingest.subscriber import Subscriber
from optap.ingest.totals import RowCounts
from optap.plugins import Source
from optap.recording.pausing import obeying
from optap.recording.plan import Ending, Outcome, Plan, describe_failure
from optap.recording.producer import Producer
from optap.transport.address import BrokerAddress, Topics
from optap.transport.backlog import PacketBacklog
from optap.transport.broker import embedded_broker
from optap.transport.publisher import Publisher
from optap.transport.spool import Spool
from optap.transport.status import LONGEST_INTERVAL_NS
from optap.util.text import plural

# A consumer in this process can take packets by hand, so a silent broker is not worth a long wait.
_OWN_CONSUMER_PATIENCE_S = 4.0
_SPOOL_AFTER_S = 3.0
_SHED_AFTER_S = 5.0
_CHECK_INTERVAL_S = 0.05
_MAX_TROUBLES = 4
_OLD_DAEMON = "the daemon is older than this optap, and drops stack samples and other newer records: upgrade it"
_FIRST_RELEASE_FRAMES = {
    "devices", "ops", "runtime_calls", "kernels", "transfers", "memory", "memory_calls", "ranges", "steps", "windows",
    "mstx",
}  # fmt: skip


async def record(plan: Plan, sources: Sequence[Source], ending: Ending, warn: Callable[[str], None]) -> Outcome:
    """Runs until `ending` is reached and every record is stored, spooled or counted."""
    producer = Producer(plan, sources, ending, warn)
    totals = plan.make_totals() if plan.make_totals else RowCounts()
    async with AsyncExitStack() as stack:
        address = plan.broker or await stack.enter_async_context(embedded_broker())
        await stack.enter_async_context(obeying(plan, address, sources, warn))
        if plan.directory is None:
            return await _leave_to_daemon(plan, producer, totals, address, ending, warn)
        consumer = stack.enter_context(closing(Consumer(plan.session, plan.directory, warn, totals=totals)))
        try:
            await _store(plan, producer, consumer, address, ending)
        except Exception as error:
            consumer.info.warnings.append(describe_failure(error))
            raise
        return Outcome(producer.status, consumer.totals, consumer)


async def _leave_to_daemon(
    plan: Plan,
    producer: Producer,
    totals: RowCounts,
    address: BrokerAddress,
    ending: Ending,
    warn: Callable[[str], None],
) -> Outcome:
    producer.totals = totals
    spool = Spool(_spool_paths(plan, producer.name), plan.spool_bytes, producer.packer.preamble)
    topics, backlog = Topics("daemon", plan.session), PacketBacklog(spool)
    publisher = Publisher(
        address,
        topics,
        producer.name,
        backlog,
        started_ns=plan.started_ns,
        slot=producer.status.slot,
        measure_clock=True,
    )

    def gives_up() -> bool:
        silent_s = time.monotonic() - max(ending.reached_at, publisher.last_progress)
        return ending.reached.is_set() and (ending.hurried or silent_s > plan.drain_timeout_s)

    def count_discarded() -> None:
        """A daemon of the first release discards the frames that it does not know, and counts nothing."""
        if publisher.last_ack.dropped is None and not publisher.last_ack.error:
            lost = {name: rows for name, rows in totals.rows.items() if rows and name not in _FIRST_RELEASE_FRAMES}
            producer.status.dropped += sum(lost.values())
            totals.rows.update(dict.fromkeys(lost, 0))
            if lost and _OLD_DAEMON not in producer.status.warnings:
                producer.status.warnings.append(_OLD_DAEMON)
                warn(_OLD_DAEMON)

    producer.before_status = count_discarded
    delivered = await _publish(producer, publisher, ending, gives_up, warn)
    count_discarded()
    if not delivered:
        await _leave_in_spool(producer, backlog, spool, warn)
    ack = publisher.last_ack
    producer.status.dropped += ack.dropped or 0  # only now: in a status, the session would count them twice
    if delivered and ack.rows is not None:
        totals.rows = {name: ack.rows.get(name, 0) for name in totals.rows}
    return Outcome(producer.status, totals, None, delivered, ack.folder, ack.members)


async def _store(plan: Plan, producer: Producer, consumer: Consumer, address: BrokerAddress, ending: Ending) -> None:
    topics = Topics("self", plan.session)
    publisher, subscriber = (
        Publisher(address, topics, producer.name),
        Subscriber(address, topics, consumer, producer.name),
    )

    if plan.has_budget:  # each ping costs a millisecond, and this consumer cannot go away unnoticed
        publisher.ping_interval_s = LONGEST_INTERVAL_NS / 1e9

    def gives_up() -> bool:
        if ending.reached.is_set() and (ending.hurried or publisher.trouble):
            return True
        # While the disk is full, the unacknowledged packets keep the records.
        return not consumer.error and not publisher.idle and publisher.silent_s > _OWN_CONSUMER_PATIENCE_S

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(subscriber.run())
        delivered = await _publish(producer, publisher, ending, gives_up, consumer.warn)
        subscriber.stop()
    packets = publisher.backlog.outside_spool()
    while not delivered:
        for packet in packets:
            await asyncio.to_thread(consumer.accept_directly, packet.payload)
        if not (delivered := producer.done):
            packets = await asyncio.to_thread(producer.next_packets)


async def _publish(
    producer: Producer, publisher: Publisher, ending: Ending, gives_up: Callable[[], bool], warn: Callable[[str], None]
) -> bool:
    """Returns whether the bus delivered all that there will be."""
    has_shed, troubles = False, set[str]()
    async with asyncio.TaskGroup() as tasks:
        connection = tasks.create_task(publisher.run())
        ending.ready.set()
        while not (producer.done and publisher.idle) or publisher.forgotten:
            # Each kind once: a lost connection gives many causes, and must not hide a full disk that comes later.
            trouble = publisher.trouble
            if trouble and (kind := trouble.partition(" ")[0]) not in troubles and len(troubles) < _MAX_TROUBLES:
                troubles.add(kind)
                warn(trouble)
            if gives_up():
                break
            # A program that is still running cannot wait for a slow daemon. One that has ended can.
            is_pressed = not publisher.has_room and not ending.reached.is_set()
            if not publisher.idle and (is_pressed or publisher.trouble or publisher.silent_s > _SPOOL_AFTER_S):
                publisher.backlog.spill()
            packets = []
            if publisher.forgotten:
                packets, publisher.forgotten = producer.packer.repeat_preamble(publisher.forgotten), range(0)
            elif producer.done:
                await publisher.wait_until(lambda: publisher.idle, _CHECK_INTERVAL_S)
            elif await publisher.wait_until(lambda: publisher.has_room, _CHECK_INTERVAL_S):
                packets = await asyncio.to_thread(producer.next_packets)
            elif is_pressed and publisher.silent_s > _SHED_AFTER_S and not ending.reached.is_set():
                if not has_shed and (failure := publisher.backlog.spool_failure):
                    has_shed = True
                    warn(f"records are being dropped: {failure}")
                packets = await asyncio.to_thread(producer.shed)
            for packet in packets:
                publisher.publish(packet)
            if packets and producer.wants_commit:
                publisher.flush()
        connection.cancel()
    if publisher.remark:
        warn(publisher.remark)
    return producer.done and publisher.idle


async def _leave_in_spool(
    producer: Producer, backlog: PacketBacklog, spool: Spool, warn: Callable[[str], None]
) -> None:
    failure = None
    while True:
        backlog.spill()
        failure = failure or spool.failure
        if backlog.outside_spool():
            for packet in producer.packer.take_back(backlog.withdraw_unsent()):
                backlog.add(packet)
            backlog.spill(at_last=True)
        if producer.done:
            break
        for packet in await asyncio.to_thread(producer.next_packets):
            backlog.add(packet)
    if failure:  # the count of what was dropped must get in
        backlog.add(producer.packer.pack_status())
        backlog.spill(at_last=True)
    spool.leave()
    producer.status.dropped += spool.dropped + sum(packet.rows for packet in backlog.outside_spool())
    if failure := failure or spool.failure:
        warn(failure)
    if spool.path:
        path = shlex.quote(str(spool.path))
        warn(
            f"no daemon acknowledged {plural(spool.rows, 'record')}; read them with: optap import {path} -o DIR "
            "(or send them on, with --broker URL in place of -o)"
        )


def _spool_paths(plan: Plan, producer: str) -> list[Path]:
    """The hosts of one session may share a folder, so a name may be taken."""
    folders = [plan.spool_folder] if plan.spool_folder else [Path(), Path(tempfile.gettempdir())]
    names = (f"optap-{plan.session}.spool", f"optap-{plan.session}.{producer}.spool")
    return [folder / name for folder in folders for name in names]
