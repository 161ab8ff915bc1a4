"""What the stack samples say of each rank: when its threads last moved, and where they stand."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np
import pyarrow as pa

from optap.frameworks.pytorch import COLLECTIVES_FILE, LOADER_FOLDER, SPAWN_FOLDER
from optap.recording.batch_rows import RankWork, clipped, equals, groups
from optap.records import SAMPLES
from optap.transport.health import MAX_FRAMES, MAX_STACKS, Process, RankHealth, StackFrame, ThreadStack
from optap.util.arrays import raw_values
from optap.util.stacks import Site, frames_of, own_frames, short_file

_STILL_NS = 10**9  # in one stack
_SHOWN_AFTER_NS = 1_500_000_000  # so that a job which advances sends no stacks
_GONE_NS = 3 * 10**9  # a thread that lives has a row every second
_PRIVATE = re.compile(r"(^|\.)(_(?!_next__)|wrap|decorate)\w*$")
_JOINS = ("multiprocessing/process.py", SPAWN_FOLDER, "subprocess.py")
_WAITS_FOR_PROCESSES = (LOADER_FOLDER, "multiprocessing/", "concurrent/futures/", *_JOINS)


@dataclass
class _Stay:
    """A thread's time in one stack."""

    stack: str
    file: str | None
    state: str
    blocked_in: str
    start_ns: int
    end_ns: int

    @cached_property
    def frames(self) -> list[Site]:
        return frames_of(self.stack)

    @cached_property
    def own(self) -> list[Site]:
        return own_frames(self.frames, self.file)

    @property
    def is_still(self) -> bool:
        return self.state == "blocked" and self.end_ns - self.start_ns >= _STILL_NS


@dataclass
class _Thread:
    """Times named `_at` are by the tracker's clock."""

    pid: int
    tid: int
    stay: _Stay
    first_at: int
    seen_at: int
    still: _Stay | None = None  # the last in which it stood still

    @property
    def is_main(self) -> bool:
        return self.pid == self.tid

    @property
    def settled(self) -> _Stay:
        """A wait that wakes now and then, or that a signal has just ended, counts as going on."""
        return self.still if self.still and self.stay.end_ns - self.still.end_ns < _GONE_NS else self.stay


class _Rank:
    def __init__(self, now: int) -> None:
        self.threads: dict[int, _Thread] = {}
        self.moved_at = now  # when a main thread, or one in the program's own code, last ran
        self.worked_at = now  # when one was last seen to get on, and in native code, as an op is
        self.stalled: RankHealth | None = None  # as last reported with stacks
        self.stalled_at = now
        self.has_died = False  # in that stall, and no process has taken its place


class StackTracker:
    def __init__(self) -> None:
        self._ranks: dict[int, _Rank] = {}
        self.misses_ops = False  # under a budget, where samples must stand for them as a sign of progress

    def add(self, batches: list[pa.RecordBatch], now: int) -> None:
        """The latest row is taken to end now. Others may be seconds old, if they had to wait for their rank."""
        latest_ns = max((int(RankWork(SAMPLES, rows).ends.max()) for rows in batches), default=0)
        for rows in batches:
            self._add(rows, now, latest_ns - now)

    def _add(self, rows: pa.RecordBatch, now: int, offset_ns: int) -> None:
        work, stacks = RankWork(SAMPLES, rows), raw_values(rows["python_stack"])
        for tid, places in groups(work.numbers("tid")):
            own = np.arange(len(rows))[places]
            changes = np.flatnonzero(stacks[own] != stacks[own[-1]])
            row = rows.slice(own[-1], 1).to_pylist()[0]
            times = int(work.starts[own[changes[-1] + 1 if len(changes) else 0]]), int(work.ends[own[-1]])
            stay = _Stay(row["python_stack"], row["file"], row["state"], row["blocked_in"] or "", *times)
            rank = self._ranks.setdefault(row["rank_id"], _Rank(stay.start_ns - offset_ns))
            if tid not in rank.threads:
                rank.has_died &= tid != row["pid"]
                for other in self._ranks.values():  # a process counts as rank 0 until it learns its own
                    other.threads.pop(tid, None)
            thread = rank.threads.setdefault(tid, _Thread(row["pid"], tid, stay, now, now))
            has_moved = bool(len(changes)) or stay.stack != thread.stay.stack
            if not has_moved:
                stay.start_ns = thread.stay.start_ns
            thread.stay, thread.seen_at, thread.still = stay, now, stay if stay.is_still else thread.still
            # A helper that wakes now and then, as to send a heartbeat, gets no work done.
            if (has_moved or stay.state != "blocked") and (
                thread.is_main or (stay.own and not thread.settled.is_still)
            ):
                moved_ns = stay.start_ns if stay.state == "blocked" else stay.end_ns
                rank.moved_at = max(rank.moved_at, moved_ns - offset_ns)
                if has_moved and self.misses_ops:
                    is_native = equals(rows["state"], "running")[own] & ~raw_values(rows["holds_gil"])[own]
                    rank.worked_at = int((work.ends[own][is_native] - offset_ns).max(initial=rank.worked_at))

    def note_processes(self, seen: list[Process], now: int) -> None:
        """Only those that have a ring are told of."""
        for pid, number, life, _ in seen:
            if life == "died" and (rank := self._ranks.get(number)) and rank.stalled and rank.stalled.pid == pid:
                rank.has_died = now - rank.stalled_at < _GONE_NS

    def complete(self, with_ops: list[RankHealth], now: int, has_ended: bool) -> list[RankHealth]:
        """Adds stacks to the ranks that stand still, and adds the ranks that only the samples know."""
        known, found = {health.rank_id: health for health in with_ops}, []
        for number in sorted({*known, *self._ranks}):
            if rank := self._ranks.get(number):
                latest_at = max((thread.seen_at for thread in rank.threads.values()), default=0)
                rank.threads = {tid: it for tid, it in rank.threads.items() if latest_at - it.seen_at < _GONE_NS}
            health = known.get(number) or (
                rank and number >= 0 and _without_ops(number, rank, now, len(self._ranks) > 1)
            )
            if health and rank and self.misses_ops and number in known and health.life == "alive":
                health = msgspec.structs.replace(health, idle_ns=min(health.idle_ns, max(0, now - rank.worked_at)))
            if health:
                found.append(_with_stacks(health, rank, now, has_ended) if rank else health)
        return found


def _without_ops(number: int, rank: _Rank, now: int, has_peers: bool) -> RankHealth | None:
    """Its first process stands for it. But a launcher counts as rank 0 if its children recorded nothing."""

    def order(thread: _Thread) -> tuple[bool, bool, int, int]:
        called = _in_library(thread.settled)[:1]
        launches = has_peers and (
            not thread.settled.own or any(short_file(it.file).startswith(_JOINS) for it in called)
        )
        return not thread.is_main, launches, thread.first_at, thread.pid

    threads = rank.threads.values()
    first = min(threads, key=order, default=None)
    if first is None:
        return None
    seen_at = max(thread.seen_at for thread in threads)
    is_gone, stalled = now - seen_at >= _GONE_NS, rank.stalled
    if stalled and (rank.has_died or (is_gone and stalled.locked and seen_at - rank.stalled_at < _GONE_NS)):
        return msgspec.structs.replace(stalled, life="died", ended_ago_ns=now - rank.stalled_at)
    if is_gone:
        return RankHealth(rank_id=number, pid=first.pid, life="exited", ended_ago_ns=now - seen_at)
    return RankHealth(rank_id=number, pid=first.pid, idle_ns=now - rank.moved_at)


def _with_stacks(health: RankHealth, rank: _Rank, now: int, has_ended: bool) -> RankHealth:
    if health.life == "alive" and max(health.idle_ns, health.awaiting_ns) >= _SHOWN_AFTER_NS:
        own = [thread for thread in rank.threads.values() if thread.pid == health.pid]
        main = next((thread.settled for thread in own if thread.is_main), None)
        health = msgspec.structs.replace(
            health, stacks=_stacks(own, main, rank), locked=_is_locked(own, main, health.idle_ns)
        )
        if main and main.is_still and not (health.awaiting or health.inside) and (collective := _collective(main)):
            health = msgspec.structs.replace(health, awaiting=collective, awaiting_ns=health.idle_ns)
        rank.stalled, rank.stalled_at = health, now
        return health
    stalled = rank.stalled
    if not stalled or stalled.pid != health.pid or now - health.ended_ago_ns - rank.stalled_at >= _GONE_NS:
        return health
    if health.life == "alive" and not has_ended:
        return health
    if max(health.idle_ns, health.awaiting_ns) >= _SHOWN_AFTER_NS and (health.awaiting or not stalled.awaiting):
        return msgspec.structs.replace(health, stacks=stalled.stacks, locked=stalled.locked)
    if health.step != stalled.step:
        return health
    # Ctrl-C or a timeout unwinds the stack, which looks like a moment of progress.
    return msgspec.structs.replace(stalled, life=health.life, ended_ago_ns=health.ended_ago_ns)


def _is_locked(threads: list[_Thread], main: _Stay | None, idle_ns: int) -> bool:
    """Tells a deadlock from a server with no requests, and from a wait for a device, which is for a lock too."""
    stays = (thread.settled for thread in threads if thread.settled.is_still)
    waits = [it for it in stays if it.blocked_in == "lock" and it.end_ns - it.start_ns > idle_ns - _GONE_NS]
    if sum(stay.own[-1:] == stay.frames[-1:] for stay in waits) > 1:
        return True
    return main is not None and len(waits) == len(threads) and short_file(main.frames[-1].file) == "threading.py"


def _collective(stay: _Stay) -> str | None:
    """One that began during a pause has no op."""
    file, _, function = stay.frames[-1]
    return clipped(function) if file.endswith(COLLECTIVES_FILE) and not _PRIVATE.search(function) else None


def _stacks(threads: list[_Thread], main: _Stay | None, rank: _Rank) -> list[ThreadStack]:
    """The main thread's, and those that may be what it waits for. Equal ones are given once."""
    shown = [it for it in threads if it.is_main or it.settled.own or it.settled.state == "running"]
    if main and any(short_file(frame.file).startswith(_WAITS_FOR_PROCESSES) for frame in _in_library(main)):
        pid, first_at = threads[0].pid, min(thread.first_at for thread in threads)
        shown += [it for it in rank.threads.values() if it.pid != pid and it.first_at >= first_at and it.settled.own]
    alike: dict[ThreadStack, list[_Thread]] = defaultdict(list)
    for thread in shown:
        kind = "worker" if thread.pid != threads[0].pid else "main" if thread.is_main else "thread"
        stay = thread.settled
        stack = ThreadStack(kind=kind, state=stay.state, blocked_in=clipped(stay.blocked_in), frames=_telling(stay))
        alike[stack].append(thread)
    stacks = [msgspec.structs.replace(stack, tid=own[0].tid, count=len(own)) for stack, own in alike.items()]
    return sorted(stacks, key=lambda stack: (stack.kind != "main", stack.count, stack.tid))[:MAX_STACKS]


def _in_library(stay: _Stay) -> list[Site]:
    """The frames beyond the program's innermost."""
    return stay.frames[len(stay.frames) - stay.frames[::-1].index(stay.own[-1]) if stay.own else 0 :]


def _telling(stay: _Stay) -> tuple[StackFrame, ...]:
    """The program's own frames, the library function that it called, and the innermost of all."""
    inner = _in_library(stay)
    called = [frame for frame in inner[:-1] if stay.own and not _PRIVATE.search(frame.function)][:1]
    library = [frame._replace(file=short_file(frame.file)) for frame in called + inner[-1:]]
    return tuple(
        (clipped(file), max(line, 0), clipped(name)) for file, line, name in (stay.own + library)[-MAX_FRAMES:]
    )
