"""The collector for processes that optap enters late, or can only watch from outside."""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Callable, Iterable, MutableMapping
from typing import TYPE_CHECKING

from optap.collectors.hijack import processes
from optap.collectors.hijack.attach.interpreter import Interpreter
from optap.collectors.hijack.collector import HijackCollector
from optap.collectors.hijack.python.processes import PythonProcess
from optap.collectors.hijack.python.ranks import NO_RANK
from optap.collectors.ring.inbox import Message
from optap.plugins import Harvest, Options

if TYPE_CHECKING:
    from optap.records import Batch

_PATIENCE_NS = 200_000_000  # for room in a full ring
_BOOTING = re.compile(r'\[\["<string>",\d+,"(<module>|_join)"\]')
_RANK = re.compile(rb"\0RANK=(\d{1,9})\0")


class _Unentered(PythonProcess):
    """All that the sampler needs to know."""

    def __init__(self, python: Interpreter, rank: int) -> None:
        self.memory = self._own(os.dup(python.memory.descriptor))
        self.pid = self.outer_pid = python.pid
        self.rank = int(found[1]) if (found := _RANK.search(b"\0" + processes.read(python.pid, "environ"))) else rank
        self.version, self.runtime_address = (*python.version, 0), python.runtime


class AttachingCollector(HijackCollector):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.own_threads: set[int] = set()  # optap's, in the program
        self._began_ns: dict[int, float] = {}  # when all of a process's probes were on
        self._ended_ns = math.inf
        self.find_pids: Callable[[], list[int]] = list
        self._unentered: dict[int, _Unentered] = {}
        if "OPTAP_RING_WAIT_MS" not in os.environ:
            self._folder.control.patience_ns = _PATIENCE_NS
            self._folder.show_progress()

    def prepare(self, environment: MutableMapping[str, str], carried: Iterable[str] = ()) -> None:
        super().prepare(environment, carried)
        if self._descendants:  # it would report each of them for lacking the watcher
            self._descendants.stop()
            self._descendants = None

    def sample_from_outside(self, python: Interpreter) -> None:
        if self._sampler and not self._pythons.follows(python.pid):
            ranks = {process.outer_pid: process.rank for process in self._pythons.live()}
            rank = ranks.get(processes.stat(python.pid).parent, NO_RANK if any(ranks.values()) else 0)
            self._unentered[python.pid] = process = _Unentered(python, rank)
            self._sampler.add(process)

    def note_probes(self, pid: int, *, are_on: bool) -> None:
        self._began_ns[pid] = time.time_ns() if are_on else math.inf

    def note_end(self) -> None:
        self._ended_ns = time.time_ns()

    def forget(self, pid: int) -> None:
        self._unentered.pop(pid, None)

    def note_unrecorded(self, pid: int, command: tuple[str, ...], reason: str) -> None:
        self._folder.inbox.put(Message("unrecorded", reason, pid, command))

    def collect(self, final: bool) -> Harvest:
        harvest = super().collect(final)
        harvest.batches = [self._of_the_program(batch) for batch in harvest.batches]
        harvest.silence = None
        return harvest

    def _pids(self) -> list[int]:
        return [*{*super()._pids(), *self.find_pids()}]

    def _follow(self, process: PythonProcess) -> None:
        if sampled := self._unentered.get(process.outer_pid):
            sampled.rank = process.rank
            self._ranks.add(process)
        else:
            super()._follow(process)

    def _of_the_program(self, batch: Batch) -> Batch:
        """Without optap's own thread, and without the steps at either end, of which only a part was recorded."""
        import numpy as np

        table = batch.table
        if batch.frame.name == "samples":  # a thread that was invited twice ends before it has said who it is
            rows = zip(*(table[name].to_pylist() for name in ("pid", "tid", "python_stack")), strict=True)
            self.own_threads.update(tid for pid, tid, stack in rows if tid != pid and _BOOTING.match(stack))
        if batch.frame.name in ("samples", "off_cpu"):
            is_left_out = np.isin(table["tid"].to_numpy(), list(self.own_threads))
        elif batch.frame.name == "steps":
            starts, began = table["start_ns"].to_numpy(), [self._began_ns.get(it, 0) for it in table["pid"].to_pylist()]
            is_left_out = (starts < began) | (starts + table["duration_ns"].to_numpy() > self._ended_ns)
        else:
            return batch
        return batch._replace(table=table.filter(~is_left_out))
