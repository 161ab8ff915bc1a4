"""Samples the stacks of the session's Python processes, from outside. The loop itself is sampler.c."""

from __future__ import annotations

import ctypes
import itertools
import os
import struct
import threading
import time
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from optap.collectors.hijack.python.layouts import UnknownPython, find_layout
from optap.collectors.probe.compiler import build_library
from optap.collectors.ring.folder import RingFolder
from optap.errors import OptapError
from optap.plugins import Harvest, Options
from optap.recording.budget import SAMPLING_SHARE

if TYPE_CHECKING:
    from optap.collectors.hijack.python.processes import PythonProcess
    from optap.collectors.hijack.python.sample_rows import SampleDecoder

SOURCES = [Path(__file__).with_name(name) for name in ("sampler.c", "stacks.c", "lines.c", "tasks.c")]

_HIGHEST_RATE = 2000
_MOST_WAITING_BYTES = 16 << 20
_BATCH_S = 1.5  # storing a batch costs as much as half a second of sampling, however few its rows
# What the loop may take from a full machine, for every two cores. A rate above the default raises it in step.
_SHARE_OF_A_CORE = 0.005
_MOST_PAIRS_OF_CORES = 8

_Pointer = ctypes.c_void_p


def build_sampler() -> Path:
    return build_library("sampler", SOURCES)


def check_rate(rate: float) -> None:
    if isinstance(rate, bool) or not isinstance(rate, int | float) or not (rate == 0 or 1 <= rate <= _HIGHEST_RATE):
        raise OptapError(f"the sample rate must be from 1 to {_HIGHEST_RATE:,} a second, or 0 for none, not {rate!r}")


class Sampler:
    """Any thread may use it. Its own thread starts with the first process."""

    def __init__(self, folder: RingFolder, rate: float) -> None:
        """Raises BuildError."""
        self._folder, self._rate = folder, rate
        self._library = ctypes.CDLL(str(build_sampler()))
        self._library.optap_start_sampler.restype = self._library.optap_take_samples.restype = _Pointer
        self._library.optap_sample_process.restype = ctypes.c_bool
        self._loop = _Pointer()
        self._lock, self._stopped = threading.Lock(), False
        self._taken_s = 0.0
        self._keys = itertools.count(1)
        self._processes: dict[int, PythonProcess] = {}
        self._reasons: dict[str, bool] = {}  # why a process has no samples, and whether that has been said

    def add(self, process: PythonProcess) -> None:
        if process.memory is None:
            return self._leave_out("it may not open its own /proc/self/mem")
        try:
            layout = find_layout(process.version[:2], process.memory, process.runtime_address)
        except UnknownPython as python:
            return self._leave_out(f"optap cannot read the stacks of {python}")
        except (OSError, struct.error):
            return None
        with self._lock:
            if self._stopped:
                return None
            self._loop = self._loop or self._start()
            place = ctypes.c_uint64(process.runtime_address), (ctypes.c_int32 * len(layout))(*layout)
            identity = (key := next(self._keys)), process.pid, process.outer_pid
            if self._loop and self._library.optap_sample_process(self._loop, *identity, process.memory, *place):
                self._processes[key] = process
                return None
        return self._leave_out("optap has run out of threads or descriptors")

    def collect(self, harvest: Harvest, final: bool) -> None:
        length, dropped = ctypes.c_size_t(), ctypes.c_uint64()
        with self._lock:
            unsaid = [reason for reason, is_said in self._reasons.items() if not is_said]
            harvest.warnings += [f"a Python process has no stack samples: {reason}" for reason in unsaid]
            self._reasons.update(dict.fromkeys(unsaid, True))
            if final:
                self._stop()
            if not self._loop:
                return
            # A capture's window is taken to last as long as its records are complete.
            if not (final or self._folder.pauses_everything or time.monotonic() - self._taken_s >= _BATCH_S):
                harvest.holds_back = True
                return
            self._taken_s = time.monotonic()
            address = self._library.optap_take_samples(self._loop, ctypes.byref(length), ctypes.byref(dropped))
            records = ctypes.string_at(address, length.value) if length.value else b""
        batch, ended = self._decoder.decode(records, self._processes)
        harvest.batches += filter(None, [batch])
        harvest.dropped += dropped.value
        for key in ended:
            del self._processes[key]

    def close(self) -> None:
        with self._lock:
            self._stop()
            if self._loop:
                self._library.optap_free_sampler(self._loop)
                self._loop = _Pointer()

    def _start(self) -> _Pointer:
        cores = len(os.sched_getaffinity(0))
        share = (
            _SHARE_OF_A_CORE * min(max(1, cores / 2), _MOST_PAIRS_OF_CORES) * max(1, self._rate / Options.sample_rate)
        )
        if self._folder.control.has_budget:  # which pays for the samples, so it holds for any number of cores
            share = SAMPLING_SHARE * max(1, self._rate / Options.sample_rate)
        return _Pointer(
            self._library.optap_start_sampler(
                ctypes.byref(self._folder.control),
                ctypes.c_int64(round(1e9 / self._rate)),
                ctypes.c_double(share),
                cores,
                ctypes.c_size_t(_MOST_WAITING_BYTES),
            )
        )

    def _stop(self) -> None:
        if self._loop and not self._stopped:
            self._library.optap_stop_sampler(self._loop)
        self._stopped = True

    def _leave_out(self, reason: str) -> None:
        with self._lock:
            self._reasons.setdefault(reason, False)

    @cached_property
    def _decoder(self) -> SampleDecoder:
        from optap.collectors.hijack.python.sample_rows import SampleDecoder  # numpy loads after the program starts

        return SampleDecoder(self._folder.epoch_offset_ns)
