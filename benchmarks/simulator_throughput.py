"""Records per second from `optap simulate` through the embedded broker to fsynced Parquet."""

import statistics
import subprocess
import time

from common import OPTAP, Figure, scratch

import optap
from optap.records import FRAMES

RANKS, STEPS = 8, 1500


def measure(rounds):
    with scratch() as folder:
        counts, times = zip(*(run(folder / str(round)) for round in range(rounds)), strict=True)
    records, seconds = counts[0], statistics.median(times)
    detail = f"{records / 1e6:.1f} M records, start and exit included"
    yield Figure("optap simulate, to Parquet", records / seconds / 1e6, "M records/s", at_least=1, detail=detail)


def run(session):
    command = [*OPTAP, "simulate", "transformer", "--ranks", RANKS, "--steps", STEPS, "-o", session]
    began = time.monotonic()
    subprocess.run([*map(str, command)], check=True, capture_output=True)
    seconds = time.monotonic() - began
    stored = optap.load(session)
    assert stored.integrity.finished and not stored.integrity.dropped
    tables = (table for frame in FRAMES.values() for table in stored.query.scan(frame, ["rank_id"]))
    return sum(map(len, tables)), seconds
