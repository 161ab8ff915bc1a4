"""A producer on a clock that the test turns, and a way to put its packets on a bus."""

import itertools
import json
import time
from contextlib import asynccontextmanager

import aiomqtt
import msgspec

from optap.monitor.hangs import diagnose
from optap.monitor.wording import in_words
from optap.plugins import Harvest
from optap.recording.health import HealthTracker
from optap.records import DEVICES, KERNELS, OPS, RANGES, RUNTIME_CALLS, SAMPLES, STEPS
from optap.store.metadata import ProducerInfo, SessionInfo
from optap.transport.broker import embedded_broker
from optap.transport.health import Process
from optap.transport.packets import encode_packet
from optap.transport.status import Status

SECOND = 10**9
MS = 10**6


class Host:
    """Ranks record by its methods. `pass_time` hands what they recorded to a real HealthTracker, once a second."""

    def __init__(self, name="node1", ranks=(0, 1)):
        self.name, self.ranks, self.paused = name, ranks, False
        self.now = self.started = time.time_ns()
        self._tracker, self._harvest, self._open = HealthTracker(), Harvest(), {}
        self._ids, self._steps = itertools.count(1), {rank: itertools.count() for rank in ranks}
        self.pass_time(0)

    def record(self, frame, rank, took, pid=None, **columns):
        columns |= {"start_ns": self.now - took, "duration_ns": took, "rank_id": rank, "pid": pid or 100 + rank}
        self._harvest.batches.append(frame.batch(1, **columns))

    def device(self, rank, runtime="cuda", name="H100", simulated=False):
        identity = dict.fromkeys(("host", "vendor", "arch", "family", "db_id"), "")
        where = {"device": rank, "ordinal": rank, "rank_id": rank, "pid": 100 + rank, "memory_bytes": 80 << 30}
        self._harvest.batches.append(
            DEVICES.batch(1, name=name, runtime=runtime, simulated=simulated, **identity, **where)
        )

    def op(self, rank, name="aten::mm", took=MS, finished=True, pid=None, parent=None):
        id = next(self._ids)
        self.record(OPS, rank, took, pid, id=id, parent=parent, name=name, self_ns=took, finished=finished, tid=1)
        return id

    def call(self, rank, name):
        self.record(RUNTIME_CALLS, rank, 1000, id=next(self._ids), name=name, finished=True, tid=2)

    def kernel(self, rank, name="gemm", took=MS, op=None, timing="device"):
        is_collective = name.startswith(("nccl", "gloo"))
        details = {"device": rank, "stream": 0, "engine": "gpu", "timing": timing, "communication": is_collective}
        self.record(KERNELS, rank, took, name=name, op=op, **details)

    def step(self, rank, took=100 * MS, source="optimizer"):
        self.record(STEPS, rank, took, step=next(self._steps[rank]), source=source)

    def sample(self, rank, pid, tid, blocked_in, *frames):
        """A thread's last second."""
        own = [file for file, _, _ in frames if "/lib/" not in file]
        state = {"state": "blocked" if blocked_in else "running", "blocked_in": blocked_in, "holds_gil": False}
        stack = {"python_stack": json.dumps(frames), "file": own[-1] if own else None}
        self.record(SAMPLES, rank, SECOND, pid, tid=tid, sample_count=100, **state, **stack)

    def stand(self, rank, seconds, *threads):
        for _ in range(seconds):
            self.pass_time(1)
            for thread in threads:
                self.sample(rank, *thread)
        return self.pass_time(0)

    def train(self, steps=3, took=100 * MS):
        for _ in range(steps):
            self.pass_time(took / SECOND)
            for rank in self.ranks:
                self.op(rank)
                self.step(rank, took)
        self.pass_time(0)
        return self

    def enter(self, rank, name, frame=OPS):
        self._open.setdefault(rank, []).append((frame, name, self.now + len(self._open.get(rank, [])), next(self._ids)))

    def leave(self, rank):
        del self._open[rank]

    def end(self, rank, life="died", pid=None):
        if pid is None:
            self._harvest.batches += self._open_rows(rank)
            self._open.pop(rank, None)
        self._harvest.processes.append(Process(pid or 100 + rank, rank, life))
        self.pass_time(0)

    def see(self, pid, rank):
        self._harvest.processes.append(Process(pid, rank, "alive"))

    def pass_time(self, seconds):
        until = self.now + int(seconds * SECOND)
        while True:
            self._harvest.stuck = self._stuck = [batch for rank in self._open for batch in self._open_rows(rank)]
            self._tracker.take([self._harvest], self.now, paused=self.paused)
            self._harvest = Harvest()
            if self.now == until:
                return self
            self.now = min(until, self.now + SECOND)

    def status(self, **fields):
        stuck = {}
        for frame, table in self._stuck:
            stuck.setdefault(frame.name, []).extend(table.to_pylist())
        health = msgspec.structs.replace(self._tracker.health(has_ended="state" in fields), at_ns=self.now)
        known = {"host": self.name, "started_ns": self.started, "collected_until_ns": self.now, "paused": self.paused}
        return Status(**{"command": ["python", "train.py"], "stuck": stuck, "health": health, **known, **fields})

    def _open_rows(self, rank):
        batches, parent = [], None
        for frame, name, start, id in self._open.get(rank, []):
            own = {} if frame is RANGES else {"id": id, "parent": parent, "self_ns": 0} if frame is OPS else {"id": id}
            where = {"rank_id": rank, "pid": 100 + rank, "tid": 1, "finished": False}
            batches.append(
                frame.batch(1, name=name, start_ns=start, duration_ns=max(0, self.now - start), **own, **where)
            )
            parent = id if frame is OPS else parent
        return batches


def hung_host(ranks=(0, 1), culprit=1, name="aten::mm"):
    host = Host(ranks=ranks).train()
    for rank in ranks:
        host.enter(rank, *((name,) if rank == culprit else ("gloo:all_reduce", RANGES)))
    return host.pass_time(30)


def verdict(*producers):
    """Of statuses, each perhaps with its age in seconds."""
    pairs = [each if isinstance(each, tuple) else (each, 0) for each in producers]
    diagnosis = diagnose([(status, age * SECOND) for status, age in pairs])
    return diagnosis, in_words(diagnosis)


def info_of(status, name="job", sequence=1):
    return SessionInfo(name=name, producers={"p": ProducerInfo(status=status, sequence=sequence)})


def packet(sequence, content, session="job", producer="p"):
    return f"optap/1/packets/daemon/{session}/{producer}", encode_packet(session, producer, sequence, content)


@asynccontextmanager
async def bus():
    """A real broker, and a client on it."""
    async with embedded_broker() as address, aiomqtt.Client(address.host, transport="unix") as client:
        yield address, client
