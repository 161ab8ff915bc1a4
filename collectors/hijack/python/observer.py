"""Gathers the garbage collections of a session's Python processes, and their threads' time off the CPU."""

from __future__ import annotations

import os
import threading
import time

from optap.collectors.hijack.python import garbage, scheduler
from optap.collectors.hijack.python.own_load import OwnLoad
from optap.collectors.hijack.python.processes import PythonProcess, PythonProcesses
from optap.collectors.ring.folder import RingFolder
from optap.plugins import Harvest
from optap.util.text import plural

_INTERVAL_S, _LONGEST_INTERVAL_S, _PAUSED_INTERVAL_S = 0.05, 0.25, 0.5
_SHARE_OF_EACH_CORE, _MOST_CORES_COUNTED = 0.003, 16  # once for main threads and once for the rest
_SHARE_IN_A_BUDGET = 0.0003
_MOST_WAITING = 1 << 17  # of each kind, while the pipeline is behind
_MOST_WAITING_COLLECTIONS = 8 * _MOST_WAITING


class Observer:
    """It has a thread of its own, since the kernel's totals must be read on time, however busy the pipeline is."""

    def __init__(self, pythons: PythonProcesses, folder: RingFolder) -> None:
        self._pythons, self._folder = pythons, folder
        self._readers: dict[PythonProcess, garbage.CollectionReader] = {}
        self._scheduler = (
            scheduler.Scheduler(is_thrifty=bool(folder.control.has_budget)) if scheduler.is_supported() else None
        )
        self._share = _SHARE_OF_EACH_CORE * min(len(os.sched_getaffinity(0)), _MOST_CORES_COUNTED)
        self._rest_due, self._own_load = 0.0, OwnLoad()
        self._collections: list[tuple[PythonProcess, bytes]] = []
        self._waits: list[scheduler.Wait] = []
        self._collection_count = self._dropped = 0
        self._lock, self._woken, self._stopped = threading.Lock(), threading.Event(), False
        self._thread = threading.Thread(target=self._keep_looking, name="optap-python", daemon=True)
        self._thread.start()

    def collect(self, harvest: Harvest, *, final: bool) -> None:
        if final and not self._stopped:
            self.stop()
            self._explain_gaps(harvest)
        with self._lock:
            collections, waits, harvest.dropped = self._collections, self._waits, harvest.dropped + self._dropped
            self._collections, self._waits, self._collection_count, self._dropped = [], [], 0, 0
        if collections:
            harvest.batches.append(garbage.collection_rows(collections, self._folder.epoch_offset_ns))
        if waits and self._scheduler:
            percent = self._own_load.percent(self._scheduler.demand.running_ns, self._scheduler.demand.ready_ns)
            harvest.batches.append(scheduler.off_cpu_rows(waits, self._folder.epoch_offset_ns, percent))

    def wake(self) -> None:
        """At a pause or its end."""
        self._woken.set()

    def stop(self) -> None:
        self._stopped = True
        self.wake()
        self._pythons.has_any.set()
        self._thread.join()

    def _keep_looking(self) -> None:
        while not self._stopped and self._pythons.has_any.wait():
            began_s = time.thread_time()
            followed = self._look(final=False)
            pause_s = (time.thread_time() - began_s) / self._share
            self._look_at_the_rest(followed)
            pause_s = min(max(_INTERVAL_S, pause_s), _LONGEST_INTERVAL_S)
            is_thrifty = self._folder.is_paused or self._folder.control.has_budget
            self._woken.wait(_PAUSED_INTERVAL_S if is_thrifty else pause_s)
            self._woken.clear()
        self._look(final=True)

    def _look(self, *, final: bool) -> list[PythonProcess]:
        """Returns the processes whose threads are to be followed."""
        ended = self._pythons.remove_ended()  # first, so that nothing can follow what is read of these
        live = self._pythons.live()
        for process in (*ended, *live):
            self._read_collections(process)
        for process in ended:
            del self._readers[process]
        followed = [] if final or self._folder.is_paused else live
        if self._scheduler:
            self._keep_waits(self._scheduler.look_at_main_threads(followed))
        return followed

    def _look_at_the_rest(self, followed: list[PythonProcess]) -> None:
        if self._scheduler and followed and time.monotonic() >= self._rest_due:
            began_s = time.thread_time()
            self._keep_waits(self._scheduler.look_at_the_rest(followed))
            share = _SHARE_IN_A_BUDGET if self._folder.control.has_budget else self._share
            self._rest_due = time.monotonic() + (time.thread_time() - began_s) / share

    def _read_collections(self, process: PythonProcess) -> None:
        if process not in self._readers:
            self._readers[process] = garbage.CollectionReader(process)
        records, dropped = self._readers[process].take()
        if self._folder.pauses_everything:
            records = garbage.within(records, self._folder.control.opened_ns, self._folder.control.closed_ns)
            dropped *= bool(records)
        count = len(records) // garbage.RECORD_BYTES
        with self._lock:
            self._dropped += dropped
            if self._collection_count + count > _MOST_WAITING_COLLECTIONS:
                self._dropped += count
            elif count:
                self._collection_count += count
                self._collections.append((process, records))

    def _keep_waits(self, waits: list[scheduler.Wait]) -> None:
        if self._folder.is_paused:
            waits = list(scheduler.until(waits, self._folder.control.closed_ns))
        with self._lock:
            room = _MOST_WAITING - len(self._waits)
            self._waits += waits[:room]
            self._dropped += len(waits[room:])

    def _explain_gaps(self, harvest: Harvest) -> None:
        if count := self._pythons.turned_away:
            harvest.warnings.append(
                f"{plural(count, 'Python process')} had no stack samples, garbage collections or time off the CPU "
                "recorded: raise the limit on open files (`ulimit -Hn`)"
            )
        if not self._scheduler and self._pythons.has_had_any:
            harvest.notices.append("time off the CPU is not recorded: this kernel has no /proc/PID/schedstat")
