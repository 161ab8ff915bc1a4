"""Drives the real probe core from the test process, and reads it back through the real collector."""

import ctypes
import os
from contextlib import contextmanager

import pyarrow as pa

from optap.collectors.probe.compiler import build_core
from optap.collectors.ring.drain import Drain
from optap.collectors.ring.folder import RingFolder


class Probe:
    def __init__(self, folder):
        self.core = core = ctypes.CDLL(str(build_core()))
        core.optap_intern.argtypes = [ctypes.c_char_p, ctypes.c_size_t]
        core.optap_intern.restype = ctypes.c_uint32
        core.optap_begin_op.argtypes = [ctypes.c_uint32, ctypes.c_uint32, ctypes.c_int64]
        core.optap_begin_op.restype = core.optap_begin_range.restype = ctypes.c_void_p
        core.optap_end.argtypes = [ctypes.c_void_p]
        self.folder, self.drain = folder, Drain(folder, build_core())
        self.tables, self.dropped, self.invalid = {}, 0, 0

    def begin(self, name):
        raw = name.encode()
        return self.core.optap_begin_op(self.core.optap_intern(raw, len(raw)), 0, -1)

    def end(self, scope):
        self.core.optap_end(scope)

    def op(self, name):
        self.end(self.begin(name))

    def collect(self, final=False):
        while True:
            harvest = self.drain.collect(final)
            self.dropped += harvest.dropped
            self.invalid += harvest.invalid
            for frame, table in harvest.batches:
                self.tables.setdefault(frame.name, []).append(table)
            if not harvest.more:
                return

    def rows(self, frame="ops"):
        return pa.concat_tables(self.tables[frame]).to_pylist() if frame in self.tables else []


@contextmanager
def attached_probe(slots=1 << 16):
    folder = RingFolder()
    folder.control.ring_slots, folder.control.patience_ns = slots, 0
    probe = Probe(folder)
    probe.core.optap_attach(os.fsencode(folder.address))
    try:
        yield probe
    finally:
        probe.collect(final=True)
        probe.core.optap_detach()
        folder.remove()
