"""When each rank last advanced, where it is now, and whether it waits for the others."""

from __future__ import annotations

import statistics
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from optap.frameworks.communication import is_communication
from optap.frameworks.framework import Role
from optap.frameworks.ops import has_role
from optap.recording.batch_rows import Places, RankWork, clipped, equals, groups, place_of_max
from optap.records import DEVICES, KERNELS, OPS, RANGES, STEPS, TRANSFERS, Batch, Frame
from optap.transport.health import RECENT_STEPS, Life, Process, RankHealth
from optap.util.arrays import bool_array, raw_values

# Runtime calls are no sign of progress: NCCL's watchdog keeps polling in a job that hangs.
_SIGNS_OF_PROGRESS = (OPS, KERNELS, TRANSFERS, RANGES, STEPS)
_PID_BITS = 32
_MAX_OPEN = 256
_AFTERMATH_NS = 10**9


def is_collective(name: str) -> bool:
    return has_role(name, Role.COLLECTIVE) or is_communication(name)


class _Open(NamedTuple):
    start_ns: int
    duration_ns: int
    name: str
    thread: int = 0
    is_range: bool = False


@dataclass
class _TrackedProcess:
    """Times named `_at` are by RankTracker's clock. The others are by the records', which may be simulated."""

    advanced_at: int
    advanced_ns: int = 0
    last: str = ""
    life: Life = "alive"
    ended_at: int = 0
    open: list[_Open] = field(default_factory=list)
    never_ended: list[_Open] = field(default_factory=list)
    issued: str = ""  # the op that issued its latest collective
    issued_op: int = 0
    issued_ns: int = 0
    completed_op: int = 0  # the latest op whose collective is done
    completed_ns: int = 0  # the start of the latest collective that names no op, as a coalesced one does not
    last_wait: _Open | None = None
    step: int | None = None
    stepped_ns: int = 0
    steps_ns: deque[int] = field(default_factory=lambda: deque(maxlen=RECENT_STEPS))
    step_priority: int = 0
    callbacks_ns: int = 0

    @property
    def leads(self) -> bool:
        """True of a rank's training process, and not of its launcher or its loader workers."""
        return self.step is not None or bool(self.issued)

    def advance(self, work: RankWork, places: Places, now: int) -> None:
        self.advanced_at = now
        latest = place_of_max(work.ends, places)
        end_ns = int(work.ends[latest])
        if work.frame in (OPS, KERNELS) and (end_ns >= self.advanced_ns or not self.last):
            self.last = work.name(latest)
        self.advanced_ns = max(self.advanced_ns, end_ns)
        if work.frame is STEPS:
            self._note_steps(work, places)
            self.stepped_ns = end_ns

    def note_issued(self, ops: RankWork, places: Places) -> None:
        ids = ops.numbers("id")
        if ids[latest := place_of_max(ids, places)] > self.issued_op:
            self.issued, self.issued_op, self.issued_ns = ops.name(latest), int(ids[latest]), int(ops.starts[latest])

    def note_completed(self, kernels: RankWork, places: Places) -> None:
        ops, last = kernels.numbers("op")[places], place_of_max(kernels.ends, places)
        self.completed_op = max(self.completed_op, int(ops.max()))
        self.completed_ns = max(self.completed_ns, int(kernels.starts[places][ops == 0].max(initial=0)))
        self.last_wait = _Open(int(kernels.starts[last]), int(kernels.durations[last]), kernels.name(last))

    def health(self, rank: int, pid: int, now: int, horizon_ns: int) -> RankHealth:
        scopes = sorted(self.never_ended or self.open)
        if self.life == "alive":
            idle_ns = max(now - self.advanced_at, horizon_ns - self.advanced_ns if self.advanced_ns else 0)
        else:
            idle_ns = self.ended_at - self.advanced_at
        awaiting, awaiting_ns = self._awaited(scopes, idle_ns)
        calls = [each for each in scopes if not each.is_range]
        chain = [each.name for each in calls if each.thread == calls[-1].thread]
        regions = [each.name for each in scopes if each.is_range and not is_collective(each.name)]
        return RankHealth(
            rank_id=rank,
            pid=pid,
            life=self.life,
            ended_ago_ns=0 if self.life == "alive" else now - self.ended_at,
            idle_ns=idle_ns,
            last=clipped(self.last),
            inside=clipped(" > ".join(dict.fromkeys([*chain[:1], *chain[-1:]]))),
            region=clipped(regions[-1] if regions else ""),
            awaiting=clipped(awaiting),
            awaiting_ns=awaiting_ns,
            step=self.step,
            step_ns=self.steps_ns[-1] if self.steps_ns else 0,
            usual_step_ns=statistics.median_low(self.steps_ns or [0]),
            callbacks_ns=self.callbacks_ns,
        )

    def _awaited(self, scopes: list[_Open], idle_ns: int) -> tuple[str, int]:
        # One that has outlived a step, such as a receive posted in advance, holds nothing up.
        if joined := [each for each in scopes if is_collective(each.name) and each.start_ns >= self.stepped_ns]:
            return joined[0].name, joined[0].duration_ns
        # With NCCL the op returns, and it is the kernel that waits.
        reports_kernels = self.completed_op or self.completed_ns
        if reports_kernels and self.issued_op > self.completed_op and self.issued_ns > self.completed_ns:
            return self.issued, idle_ns
        # A wait that fails, by a timeout or a broken connection, ends like any other and takes its process with it.
        wait = self.last_wait
        was_last = wait and self.advanced_ns - wait.start_ns - wait.duration_ns < _AFTERMATH_NS
        if wait and was_last and self.life != "alive" and wait.start_ns >= self.stepped_ns:
            return wait.name, wait.duration_ns
        return "", 0

    def _note_steps(self, steps: RankWork, places: Places) -> None:
        priorities = steps.step_priorities[places]
        highest = int(priorities.max())
        counted = priorities == highest
        if highest > self.step_priority:  # those until now were not its steps
            self.step_priority = highest
            self.steps_ns.clear()
        self.step = int(steps.numbers("step")[places][counted][-1])
        self.steps_ns.extend(steps.durations[places][counted][-RECENT_STEPS:].tolist())


class RankTracker:
    def __init__(self) -> None:
        self._processes: dict[int, dict[int, _TrackedProcess]] = defaultdict(dict)  # by rank, then pid
        self._is_simulated = False
        self._horizon_ns = 0  # how far a simulator's time has got, by what it says is open

    def add(self, frame: Frame, rows: pa.RecordBatch, now: int) -> None:
        if frame is DEVICES:
            self._is_simulated |= bool(equals(rows["runtime"], "simulator").any())
        if "finished" in rows.schema.names and rows["finished"].false_count:
            for rank, pid, scope in self._scopes(frame, rows.filter(bool_array(~raw_values(rows["finished"])))):
                scopes = self._process(rank, pid, now).never_ended
                scopes += [scope][: _MAX_OPEN - len(scopes)]
            rows = rows.filter(rows["finished"])
        if frame not in _SIGNS_OF_PROGRESS:
            return
        work = RankWork(frame, rows)
        for process, places in self._by_process(work, now):
            process.advance(work, places, now)
        if collectives := work.collectives():
            for process, places in self._by_process(collectives, now):
                (process.note_issued if frame is OPS else process.note_completed)(collectives, places)

    def note_open(self, stuck: list[Batch], now: int) -> None:
        for processes in self._processes.values():
            for process in processes.values():
                process.open = []
        for frame, table in (batch for batch in stuck if "tid" in batch.table.column_names):
            for rank, pid, scope in self._scopes(frame, table):
                self._process(rank, pid, now - scope.duration_ns).open.append(scope)

    def note_processes(self, seen: list[Process], now: int) -> None:
        for pid, rank, life, callbacks_ns in {each.pid: each for each in seen}.values():
            # A process counts as rank 0 until it learns its own.
            if rank and pid in self._processes.get(0, ()):
                del self._processes[0][pid]
            if process := self._processes.get(rank, {}).get(pid):
                process.callbacks_ns = callbacks_ns or process.callbacks_ns
                if life != "alive":
                    process.life, process.ended_at = life, now

    def health(self, now: int) -> tuple[list[RankHealth], list[int]]:
        """Also returns the latest steps of the lowest rank."""
        chosen = [(rank, *self._representative(rank)) for rank in sorted(self._processes) if self._processes[rank]]
        ranks = [process.health(rank, pid, now, self._horizon_ns) for rank, pid, process in chosen]
        return ranks, list(chosen[0][2].steps_ns) if chosen else []

    def _representative(self, rank: int) -> tuple[int, _TrackedProcess]:
        """Picks the process that stands for a rank, and forgets the others that have ended."""
        processes = self._processes[rank]
        living_at = max((each.advanced_at for each in processes.values() if each.life == "alive"), default=-1)

        def claim(pid: int) -> tuple[bool, bool, int, int]:
            each = processes[pid]
            has_successor = each.life == "exited" and living_at > each.ended_at
            return each.leads and not has_successor, each.life == "alive", each.advanced_at, each.advanced_ns

        chosen = max(processes, key=claim)
        self._processes[rank] = {pid: each for pid, each in processes.items() if each.life == "alive" or pid == chosen}
        return chosen, processes[chosen]

    def _by_process(self, work: RankWork, now: int) -> Iterator[tuple[_TrackedProcess, Places]]:
        for key, places in groups(work.numbers("rank_id") << _PID_BITS | work.numbers("pid")):
            yield self._process(*divmod(key, 1 << _PID_BITS), now), places

    def _process(self, rank: int, pid: int, now: int) -> _TrackedProcess:
        processes = self._processes[rank]
        if pid not in processes or processes[pid].life != "alive":  # exec keeps the pid
            processes[pid] = _TrackedProcess(now)
        return processes[pid]

    def _scopes(self, frame: Frame, rows: pa.Table | pa.RecordBatch) -> list[tuple[int, int, _Open]]:
        found = []
        for row in rows.select(["rank_id", "pid", "tid", "start_ns", "duration_ns", "name"]).to_pylist():
            scope = _Open(row["start_ns"], row["duration_ns"], row["name"], row["tid"], frame is RANGES)
            if self._is_simulated:
                self._horizon_ns = max(self._horizon_ns, scope.start_ns + scope.duration_ns)
            found.append((row["rank_id"], row["pid"], scope))
        return found
