"""Recordings that a test feeds by hand, and raw messages on the bus."""

import asyncio
from collections import deque
from contextlib import asynccontextmanager

import aiomqtt

import optap
from daemon.daemons import until
from optap.errors import OptapError
from optap.plugins import Harvest
from optap.recording.pipeline import record
from optap.recording.plan import Ending, Plan
from optap.records import OPS
from optap.store.snapshot import Snapshot
from optap.transport.address import BrokerAddress
from store.sessions import device, ops

PACKET_OPS = 500


class Job:
    """The real producer, spool and publisher, with a source that makes ops when it is told to."""

    def __init__(self, broker, session, spool_folder, *, rank=0, command=(), **plan):
        address = BrokerAddress.parse(broker) if isinstance(broker, str) else broker
        self.plan = Plan(
            list(command), None, address, **{"drain_timeout_s": 120, **plan}, session=session, spool_folder=spool_folder
        )
        self.ending, self.said, self.made, self._rank = Ending(), [], 0, rank
        self._batches = deque([device(rank)])

    async def __aenter__(self):
        self._recording = asyncio.create_task(record(self.plan, [self], self.ending, self.said.append))
        return self

    async def __aexit__(self, failure, *_):
        if failure:
            self.ending.hurry()
        self.ending.reach(0)
        self.outcome = await self._recording

    def collect(self, final):
        batches = [self._batches.popleft()] if self._batches else []
        return Harvest(batches, more=bool(batches))

    def add(self, batch):
        self._batches.append(batch)

    async def make(self, packets):
        """Returns once the producer has taken them, whatever it then did with them."""
        for _ in range(packets):
            self.add(ops(self.made + 1, PACKET_OPS, rank_id=self._rank))
            self.made += PACKET_OPS
        await until(lambda: not self._batches, "the producer to drain its source")

    def spools(self):
        return list(self.plan.spool_folder.glob("*.spool"))

    async def until_said(self, fragment):
        await until(lambda: any(fragment in line for line in self.said), f"the job to say {fragment!r}")


def stored_ops(session):
    try:
        return Snapshot(session).rows(OPS)
    except OptapError:
        return 0


async def until_stored(session, count):
    await until(lambda: stored_ops(session) >= count, f"{count} stored ops")


def assert_whole(session, made):
    """Every op once."""
    loaded = optap.load(session)
    assert list(loaded.ops["start_ns"]) == list(range(100, 100 * made + 1, 100))
    assert (loaded.integrity.finished, loaded.integrity.dropped, len(loaded.devices)) == (True, 0, 1)


@asynccontextmanager
async def raw_client(address, **options):
    transport = "unix" if address.scheme == "unix" else "tcp"
    async with aiomqtt.Client(
        address.host, address.port or 1883, transport=transport, timeout=120, **options
    ) as client:
        yield client
