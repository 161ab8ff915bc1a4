"""64 producers on one daemon: its rate, its memory and its broker's, and summarizing what it stored.

The producers are real publishers in one process, on the same two cores as the daemon and the broker. Their packets are
encoded ahead and then renumbered, since real producers encode on their own hosts. Each packet is as small as a
producer's is at the target rate: the records between two statuses. On a machine that is too slow, the producers stop
early and the figures say how many records there were.

    python benchmarks/daemon_load.py [--records N] [--keep DIR]
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import msgpack
import numpy as np
import psutil
from common import OPTAP, Figure, scratch, size_on_disk

from optap.recording.poll_schedule import STATUS_INTERVAL_S
from optap.records import OPS
from optap.store.snapshot import Snapshot
from optap.transport.address import BrokerAddress, Topics
from optap.transport.packets import Outgoing, encode_packet
from optap.transport.publisher import Publisher
from optap.transport.status import Status
from optap.util.arrays import int_array, text_array

PRODUCERS = 64
RECORDS = 100_000_000
TARGET_RATE = 1.5e6
PACKET_ROWS = int(TARGET_RATE / PRODUCERS * STATUS_INTERVAL_S)
PACKET_NS = int(STATUS_INTERVAL_S * 1e9)
ONE_SESSION_S, MANY_SESSIONS_S = 125, 25  # how long the producers go on at most
PATIENCE_S = 60
UNSENT_PACKETS = 8  # what a producer has ready, so that the pipeline sets the pace

SUMMARY = """
import json, resource, sys, time
began = time.monotonic()
import optap
calls = int(optap.load(sys.argv[1]).op_summary()["calls"].sum())
peak = next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps({"calls": calls, "seconds": time.monotonic() - began, "bytes": peak * 1024}))
"""


class Load(NamedTuple):
    records: int
    seconds: float
    wire_bytes: int
    cpu_s: dict  # these three by process: daemon, broker
    peak_bytes: dict
    samples: dict

    def rate(self, name):
        cpu = ", ".join(f"{who} {seconds / self.records * 1e9:.0f}" for who, seconds in self.cpu_s.items())
        detail = f"{self.records / 1e6:.0f} M records; CPU ns per record: {cpu}"
        return Figure(name, self.records / self.seconds / 1e6, "M records/s", at_least=TARGET_RATE / 1e6, detail=detail)

    def memory(self, who, limit_mb):
        samples = self.samples[who]
        quarter = max(1, len(samples) // 4)
        early, late = max(samples[quarter : 2 * quarter] or samples), max(samples[-quarter:])
        yield Figure(f"Peak memory of the {who}", self.peak_bytes[who] / 1e6, "MB", at_most=limit_mb)
        yield Figure(f"The {who}'s memory, last quarter over second", late / early, "x", at_most=1.15)


def measure(_rounds, records=RECORDS, keep=None):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    try:
        with scratch() as folder:
            store = keep or folder / "store"
            one = load(folder, store, records, sessions=1, limit_s=ONE_SESSION_S)
            yield one.rate(f"{PRODUCERS} producers into one session")
            yield Figure("Records in that session", one.records / 1e6, "M", at_least=RECORDS / 1e6)
            yield from one.memory("daemon", 400)
            yield from one.memory("broker", 64)
            wire = f"{one.wire_bytes / one.records:.1f} on the wire"
            yield Figure("Stored size", size_on_disk(store / "load-0") / one.records, "bytes per record", detail=wire)
            summarize = [sys.executable, "-c", SUMMARY, store / "load-0"]
            summary = json.loads(subprocess.check_output(summarize, timeout=2 * PATIENCE_S))
            assert summary["calls"] == one.records
            yield Figure("op_summary of that session", summary["seconds"], "s", at_most=15, detail="imports included")
            yield Figure("Peak memory of that op_summary", summary["bytes"] / 1e6, "MB", at_most=1000)
            many = load(folder, folder / "many", records // 4, sessions=PRODUCERS, limit_s=MANY_SESSIONS_S)
            yield many.rate(f"{PRODUCERS} producers into a session each")
            yield Figure("Peak memory of that daemon", many.peak_bytes["daemon"] / 1e6, "MB", at_most=400)
    finally:
        os.sched_setaffinity(0, cores)


def load(folder, store, records, sessions, limit_s):
    settings, log = folder / "daemon.toml", folder / "daemon.log"
    settings.write_text('[listen]\nsocket = "broker.sock"\n')
    command, deadline = [*OPTAP, "daemon", "--config", settings, "--store", store], time.monotonic() + PATIENCE_S
    with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr) as process:
        try:
            while "storing sessions" not in log.read_text():
                assert process.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            daemon = psutil.Process(process.pid)
            watched = {"daemon": daemon, "broker": daemon.children()[0]}
            address = BrokerAddress("unix", str(folder / "broker.sock"))
            result = asyncio.run(drive(address, records // PRODUCERS // PACKET_ROWS + 1, sessions, watched, limit_s))
            process.terminate()
            process.wait(PATIENCE_S)
        finally:
            process.kill()
    stored = [Snapshot(store / f"load-{index}") for index in range(sessions)]
    assert sum(each.rows(OPS) for each in stored) == result.records and all(each.info.finished for each in stored)
    return result


async def drive(address, packets, sessions, watched, limit_s):
    templates = [template(seed) for seed in range(16)]
    samples = {who: [] for who in watched}
    everyone = {**watched, "producers": psutil.Process()}

    def cpu_s():
        return {who: sum(process.cpu_times()[:2]) for who, process in everyone.items()}

    began, cpu_before = time.monotonic(), cpu_s()
    producing = asyncio.gather(
        *(
            produce(address, f"load-{rank % sessions}", rank, packets, templates, began + limit_s)
            for rank in range(PRODUCERS)
        )
    )
    while not producing.done():
        assert time.monotonic() < began + limit_s + PATIENCE_S, "the daemon is stuck, or the machine is very busy"
        for who, process in watched.items():
            samples[who].append(process.memory_info().rss)
        await asyncio.wait([producing], timeout=0.2)
    seconds, used = time.monotonic() - began, {who: now - cpu_before[who] for who, now in cpu_s().items()}
    peaks = {who: peak_bytes(process) for who, process in watched.items()}
    records, wire_bytes = map(sum, zip(*producing.result(), strict=True))
    return Load(records, seconds, wire_bytes, used, peaks, samples)


async def produce(address, session, rank, packets, templates, deadline):
    name, began_ns, sent_bytes = f"rank{rank}", time.time_ns(), 0
    publisher = Publisher(address, Topics("daemon", session), name, started_ns=began_ns, measure_clock=True)
    backlog, connection = publisher.backlog, asyncio.create_task(publisher.run())

    def publish_status(state):
        status = Status(host=name, state=state, started_ns=began_ns, collected_until_ns=time.time_ns())
        publisher.publish(Outgoing(backlog.last + 1, encode_packet(session, name, backlog.last + 1, status), 0))

    for index in range(packets):
        if backlog.last - backlog.sent >= UNSENT_PACKETS:
            await publisher.wait_until(lambda: backlog.last - backlog.sent <= UNSENT_PACKETS // 2, PATIENCE_S)
        if time.monotonic() > deadline:
            break
        fields = templates[(index + rank) % len(templates)]
        moves = {"id": index * PACKET_ROWS, "parent": index * PACKET_ROWS, "start_ns": began_ns + index * PACKET_NS}
        columns = {**fields["columns"], "rank_id": {"type": "int", "base": rank}}
        columns |= {key: {**columns[key], "first": columns[key]["first"] + move} for key, move in moves.items()}
        payload = msgpack.packb(
            {**fields, "session": session, "producer": name, "sequence": backlog.last + 1, "columns": columns}
        )
        publisher.publish(Outgoing(backlog.last + 1, payload, PACKET_ROWS))
        sent_bytes += len(payload)
        publish_status("running")
    publish_status("finished")
    publisher.flush()
    await publisher.wait_until(lambda: publisher.idle, 3600)  # drive() bounds the wait
    connection.cancel()
    await asyncio.wait([connection])
    return backlog.stored_rows, sent_bytes


def template(seed):
    """Nested ops with noisy times, 200 names and 200 shapes."""
    generator, ids = np.random.default_rng(seed), np.arange(1, PACKET_ROWS + 1)
    names = generator.integers(200, size=PACKET_ROWS)
    durations = (generator.lognormal(8, 0.3, PACKET_ROWS) * (1 + names / 20)).astype(np.int64)
    batch = OPS.batch(
        PACKET_ROWS,
        id=ids,
        parent=int_array(ids - 1, ids % 3 != 1),
        name=text_array(names, [f"aten::op_{index}" for index in range(200)]),
        start_ns=np.cumsum(durations + generator.integers(2000, size=PACKET_ROWS)),
        duration_ns=durations,
        self_ns=np.where(ids % 3 == 0, durations, durations // 3),
        input_shapes=text_array(names, [f"[[{index}, 768], [768, {3 * index}]]" for index in range(200)]),
        input_dtypes='["float32", "float32"]',
        finished=True,
        rank_id=0,
        pid=1,
        tid=1,
    )
    return msgpack.unpackb(encode_packet("template", "template", 1, batch))


def peak_bytes(process):
    return 1024 * int(Path(f"/proc/{process.pid}/status").read_text().split("VmHWM:")[1].split()[0])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--records", type=int, default=RECORDS)
    parser.add_argument("--keep", type=Path, metavar="DIR", help="leave the large session in DIR/load-0")
    arguments = parser.parse_args()
    for figure in measure(1, arguments.records, arguments.keep):
        print(figure, flush=True)
