"""Records per second from the ring to fsynced Parquet, with the writer on the same two cores."""

import os
import statistics
import subprocess

from common import HERE, Figure, run, scratch

import optap
from optap.collectors.probe.compiler import CORE_FOLDER, build_core

RECORDS = 20_000_000


def measure(rounds):
    with scratch() as folder:
        writer = folder / "replay_ops"
        subprocess.run(["cc", "-O2", f"-I{CORE_FOLDER}", HERE / "replay_ops.c", build_core(), "-o", writer], check=True)
        rates = [rate(writer, folder / str(round)) for round in range(3 * rounds)]
    detail = f"{RECORDS // 10**6} M records, optap's start and exit included; "
    detail += f"{min(rates) / 1e6:.2f} to {max(rates) / 1e6:.2f} by round"
    yield Figure(
        "Ring to Parquet on two cores",
        statistics.median(rates) / 1e6,
        "M records/s",
        at_least=1.5,
        detail=detail,
        goal=3,
    )


def rate(writer, session):
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(cores)[:2])
    try:
        # The writer waits instead of dropping, so the pipeline sets the pace.
        done = run([writer, RECORDS], session=session, env={**os.environ, "OPTAP_RING_WAIT_MS": "1000000"})
    finally:
        os.sched_setaffinity(0, cores)
    return optap.load(session).op_summary()["calls"].sum() / (done.ended - done.result["began"])
