"""Small sessions made without a bus."""

import os
from contextlib import suppress

import numpy as np

from optap.records import DEVICES, OPS
from optap.store.manifest import create_session
from optap.store.metadata import ProducerInfo, SessionInfo
from optap.store.writer import SessionWriter
from optap.transport.status import Status

FINISHED = SessionInfo(name="test", producers={"p": ProducerInfo(status=Status(state="finished"))})


def ops(first, count, **columns):
    ids = np.arange(first, first + count)
    defaults = {"name": "op", "start_ns": ids * 100, "duration_ns": 50, "self_ns": 50, "rank_id": 0, "pid": 1, "tid": 1}
    return OPS.batch(count, **{"id": ids, "finished": True, **defaults, **columns})


def noisy_ops(first, count):
    """They take about 10 bytes each on disk."""
    times = np.random.default_rng(first).integers(2**36, size=(2, count))
    return ops(first, count, duration_ns=times[0], self_ns=times[1])


def device(rank=0):
    texts = dict.fromkeys(("host", "vendor", "name", "arch", "family", "db_id", "runtime"), "x")
    return DEVICES.batch(1, device=0, ordinal=0, simulated=True, rank_id=rank, pid=1, **texts)


class Disk:
    """Has a folder's file system state any size, with `free` bytes less what is in the folder."""

    def __init__(self, monkeypatch, folder, size, free):
        self.folder, self.size, self.free = folder, size, free
        real = os.statvfs
        monkeypatch.setattr(
            os, "statvfs", lambda path: self._stat() if str(path).startswith(str(folder)) else real(path)
        )

    @property
    def used(self):
        total = 0
        for folder, _, files in os.walk(self.folder):
            for file in files:
                with suppress(FileNotFoundError):
                    total += os.stat(f"{folder}/{file}").st_size  # noqa: PTH116
        return total

    def _stat(self):
        free = max(0, self.free - self.used)
        return os.statvfs_result((1, 1, self.size, free, free, 0, 0, 0, 0, 255))


def open_sink(directory):
    create_session(directory, "test")
    return SessionWriter(directory)


def store(directory, *batches, info=FINISHED):
    sink = open_sink(directory)
    for batch in batches:
        sink.commit([batch], info)
    sink.close()
    return directory
