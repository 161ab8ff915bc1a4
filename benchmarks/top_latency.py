"""From the end of an op to its name on the terminal of a real `optap top`, and what a record costs that view."""

import os
import pty
import random
import select
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
from common import HERE, OPTAP, Figure, scratch

from optap.collectors.probe.compiler import CORE_FOLDER, build_core
from optap.monitor.job_sources import BusJobs
from optap.records import OPS
from optap.transport.address import BrokerAddress
from optap.transport.packets import encode_packet
from optap.util.arrays import text_array

OPS_PER_ROUND = 8
PACKET_ROWS, PACKETS = 1 << 15, 60


def measure(rounds):
    with scratch() as folder:
        program = folder / "named_ops"
        subprocess.run(["cc", f"-I{CORE_FOLDER}", HERE / "named_ops.c", build_core(), "-o", program], check=True)
        env = {**os.environ, "XDG_RUNTIME_DIR": str(folder), "TERM": "xterm", "LINES": "100", "COLUMNS": "80"}
        with started(["daemon", "--store", folder / "store"], env, stderr=subprocess.PIPE) as daemon:
            daemon.stderr.readline()
            on_bus = delays(["--broker", "local"], ["--broker", "local"], program, env, rounds)
        in_folder = delays(["-o", folder / "run"], [folder / "run"], program, env, rounds)
    yield Figure("Op to optap top through a daemon, worst", max(on_bus), "s", at_most=1, detail=spread(on_bus))
    yield Figure("Op to optap top DIR, worst", max(in_folder), "s", at_most=1, detail=spread(in_folder))
    yield Figure("optap top samples beyond", rows_per_cpu_second() / 2e6, "M records/s", detail="its half of a core")


def spread(seconds):
    return f"median {statistics.median(seconds):.2f} s of {len(seconds)}"


@contextmanager
def started(arguments, env, **streams):
    with subprocess.Popen([*OPTAP, *map(str, arguments)], env=env, text=True, **streams) as process:
        try:
            yield process
        finally:
            process.terminate()


def delays(run_flags, top_flags, program, env, rounds):
    screen, terminal = pty.openpty()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}

    def record(name):
        print(name, file=job.stdin, flush=True)
        return int(job.stdout.readline()) / 1e9

    def shows(text, within_s):
        deadline, drawn = time.monotonic() + within_s, b""
        while text.encode() not in drawn and select.select([screen], [], [], max(0, deadline - time.monotonic()))[0]:
            drawn += os.read(screen, 1 << 16)
        return text.encode() in drawn

    with started(["run", *run_flags, "--", program], env, **pipes) as job:
        record("first")
        with started(["top", *top_flags], env, stdin=terminal, stdout=terminal):
            if not any(record("warm-up") and shows("warm-up", 1) for _ in range(60)):
                sys.exit("optap top did not start")
            found = []
            for number in range(rounds * OPS_PER_ROUND):
                shows("nothing, only keep reading", random.uniform(0, 0.5))  # any phase of the polls and redraws
                ended = record(f"marker-{number}-")
                if not shows(f"marker-{number}-", 30):
                    sys.exit("optap top never showed an op")
                found.append(time.monotonic() - ended)
    os.close(screen)
    os.close(terminal)
    return found


def rows_per_cpu_second():
    ids, noise = np.arange(PACKET_ROWS), np.random.default_rng(0).integers(1, 5000, PACKET_ROWS)
    names = text_array(noise % 100, [f"aten::op{number}" for number in range(100)])
    times = {"start_ns": noise.cumsum(), "duration_ns": noise, "self_ns": noise}
    batch = OPS.batch(PACKET_ROWS, id=ids, parent=ids, name=names, finished=True, rank_id=0, pid=1, tid=1, **times)
    source, spent_s = BusJobs(BrokerAddress("unix", os.devnull), 10), 0
    for sequence in range(1, PACKETS + 1):
        payload = encode_packet("job", "p", sequence, batch)
        began = time.thread_time()
        source.listener.take("job/p", payload)
        spent_s += time.thread_time() - began
    return sum(cost.calls for cost in source.summaries()[0].ops) / spent_s
