"""Gives the rows of Python processes their ranks, which may be known only after the rows are.

A process that torch.multiprocessing starts has no rank until it joins its group, seconds after its first sample. A
launcher never has one, which shows only when its children do. So rows wait while their rank is in doubt.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING

from optap.collectors.hijack import processes
from optap.plugins import Harvest

if TYPE_CHECKING:
    from optap.collectors.hijack.python.processes import PythonProcess
    from optap.records import Batch

NO_RANK = -1

_FRAMES = ("samples", "off_cpu", "garbage_collections", "metrics")
_LOADS_PYTORCH_WITHIN_S = 3.0
_LONGEST_DOUBT_S = 15.0
_REMEMBERED_S = 5.0  # after its end, for its last rows
_MOST_GENERATIONS = 8


@dataclass
class _Member:
    outer_pid: int
    rank: int
    parent: _Member | None  # the nearest that is Python
    is_certain: bool  # by its RANK, or by records in its ring
    arrived_s: float
    seen_s: float
    is_launcher: bool = False
    waiting: list[Batch] = field(default_factory=list)

    @property
    def best_rank(self) -> int:
        unsure = takewhile(lambda member: not member.is_certain, self._lineage())
        return NO_RANK if any(member.is_launcher or member.rank == NO_RANK for member in unsure) else self.rank

    def is_in_doubt(self, now_s: float) -> bool:
        for member in self._lineage():
            age_s = now_s - member.arrived_s
            if member.is_certain or age_s > _LONGEST_DOUBT_S or member.seen_s < now_s:
                break
            if (member.parent and age_s < _LOADS_PYTORCH_WITHIN_S) or member.has_pytorch:
                return True
        return False

    @cached_property
    def has_pytorch(self) -> bool:
        with suppress(OSError):
            return any(file.startswith("libtorch") for file in processes.running_files(self.outer_pid))
        return False

    def _lineage(self) -> Iterator[_Member]:
        member: _Member | None = self
        while member:
            yield member
            member = member.parent


class Ranks:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._members: dict[int, _Member] = {}  # by the pid in their rows

    def add(self, process: PythonProcess) -> None:
        has_variable, now_s = False, time.monotonic()
        with suppress(OSError):
            has_variable = b"\0RANK=" in b"\0" + processes.read(process.outer_pid, "environ")
        with self._lock:
            member = _Member(process.outer_pid, process.rank, self._parent_of(process), has_variable, now_s, now_s)
            if before_exec := self._members.get(process.pid):
                member.waiting = before_exec.waiting
            self._members[process.pid] = member
            if has_variable and member.parent:
                member.parent.is_launcher = True

    def best_known(self) -> dict[int, tuple[int, int]]:
        """Each one's own pid and its rank, by the pid that optap sees."""
        with self._lock:
            return {member.outer_pid: (pid, member.best_rank) for pid, member in self._members.items()}

    def assign(self, harvest: Harvest, live: list[PythonProcess], final: bool) -> None:
        """Takes the rows that must wait out of the harvest, and puts in those that have waited enough."""
        now_s = time.monotonic()
        with self._lock:
            members = self._members
            for pid in members.keys() & {process.pid for process in live}:
                members[pid].seen_s = now_s
            for ring in harvest.processes:
                if (member := members.get(ring.pid)) and (member.is_certain or _has_worked(ring.pid, harvest)):
                    member.rank, member.is_certain = ring.rank_id, True
                    if member.parent and member.parent.rank != member.rank:
                        member.parent.is_launcher = True
            doubted = {pid for pid, member in members.items() if not final and member.is_in_doubt(now_s)}
            if unusual := doubted | {pid for pid, member in members.items() if member.best_rank == NO_RANK}:
                harvest.batches = [self._set_aside(batch, unusual) for batch in harvest.batches]
            released: list[Batch] = []
            for pid in members.keys() - doubted:
                member = members[pid]
                released += (_with_rank(batch, member.best_rank) for batch in member.waiting)
                member.waiting = []
                if now_s - member.seen_s > _REMEMBERED_S:
                    member.rank, member.parent = member.best_rank, None
                    del members[pid]
            harvest.batches[:0] = released

    def _parent_of(self, process: PythonProcess) -> _Member | None:
        by_outer_pid = {member.outer_pid: member for member in self._members.values()}
        pid = process.outer_pid
        with suppress(OSError):
            for _ in range(_MOST_GENERATIONS):
                if (pid := processes.stat(pid).parent) in by_outer_pid:
                    return by_outer_pid[pid]
        return None

    def _set_aside(self, batch: Batch, pids: set[int]) -> Batch:
        """Returns the rest."""
        if batch.frame.name not in _FRAMES:
            return batch
        owners = batch.table["pid"].to_numpy()
        stays = owners == owners
        for pid in pids.intersection(owners.tolist()):
            self._members[pid].waiting.append(batch._replace(table=batch.table.filter(owners == pid)))
            stays &= owners != pid
        return batch._replace(table=batch.table.filter(stays))


def _has_worked(pid: int, harvest: Harvest) -> bool:
    """A launcher that has imported torch gets a ring too as it exits, and leaves it empty."""
    batches = (*harvest.batches, *harvest.stuck)
    tables = (table for frame, table in batches if frame.is_timed and frame.name not in (*_FRAMES, "windows"))
    return any(pid in table["pid"].to_numpy() for table in tables)


def _with_rank(batch: Batch, rank: int) -> Batch:
    columns = {name: batch.table[name] for name in batch.table.column_names}
    return batch.frame.batch(batch.table.num_rows, **{**columns, "rank_id": rank})
