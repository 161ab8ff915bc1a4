"""A trace's steps: the profiler's own, and those that its optimizers end or a server labels, as in a live run."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from optap.collectors.importers.kineto.events import Gathered
from optap.collectors.importers.kineto.inputs import SEPARATOR
from optap.collectors.ring.steps import SOURCES, Loop, LoopEvent, LoopEventKind, Work
from optap.frameworks.framework import Role
from optap.frameworks.ops import has_role, step_number
from optap.frameworks.serving import LabelledRange, step_label

_MOST_IN_TURN = 16


class Step(NamedTuple):
    number: int
    start_ns: int
    duration_ns: int
    pid: int


class _Turn(NamedTuple):
    """One call of an optimizer's step."""

    start: int
    end: int
    name: int


def profiler_steps(trace: Gathered) -> list[Step]:
    numbers = {code: number for name, code in trace.names.items() if (number := step_number(name)) is not None}
    return [Step(numbers[name], start, end - start, pid) for pid, start, end, name in _scopes(trace, list(numbers))]


def labelled_ranges(trace: Gathered, base_ns: int) -> dict[int, list[LabelledRange]]:
    """By process."""
    labels = {code: label for name, code in trace.names.items() if (label := step_label(name))}
    by_process: dict[int, list[LabelledRange]] = {}
    for pid, start, end, name in _scopes(trace, list(labels)):
        by_process.setdefault(pid, []).append(LabelledRange(base_ns + start, end - start, labels[name]))
    return by_process


def optimizer_steps(trace: Gathered, first_number: int) -> list[Step]:
    names = [code for name, code in trace.names.items() if has_role(name, Role.OPTIMIZER_STEP)]
    by_process: dict[int, list[_Turn]] = {}
    for pid, start, end, name in _scopes(trace, names):
        turns = by_process.setdefault(pid, [])
        if not turns or start >= turns[-1].end:  # or else it is inside an optimizer that wraps it
            turns.append(_Turn(start, end, name))
    loaders = [code for name, code in trace.names.items() if name.startswith("enumerate(DataLoader)#")]
    fetches = _scopes(trace, loaders if by_process else [])
    steps = []
    for pid, turns in by_process.items():
        loop = Loop(trace.outline.first_ns)
        events = [LoopEvent(LoopEventKind.FETCH, start) for owner, start, _, _ in fetches if owner == pid]
        for event in sorted([*_stepped(trace, pid, turns), *events], key=lambda event: event.time_ns):
            loop.note(event)
        found = loop.finish()
        rows = found[found["source"] == SOURCES.index("optimizer")][["step", "start_ns", "duration_ns"]].tolist()
        steps += [Step(first_number + number, start, duration, pid) for number, start, duration in rows]
    return steps


def _stepped(trace: Gathered, pid: int, turns: list[_Turn]) -> Iterator[LoopEvent]:
    """Which optimizer took each turn. A trace names only their classes.

    Two of one class are told apart if both step after one backward pass, or if they take turns at different work.
    """
    follows_backward, work = _survey(trace, pid, turns)
    trains, kinds = any(follows_backward), _recurring(work)
    since_backward: Counter[int] = Counter()
    known: dict[tuple[int, int, int], int] = {}
    for at, turn in enumerate(turns):
        if follows_backward[at] or not trains:
            since_backward.clear()
        optimizer = known.setdefault((turn.name, since_backward[turn.name], kinds[at % len(kinds)]), len(known))
        since_backward[turn.name] += 1
        yield LoopEvent(
            LoopEventKind.STEPPED, turn.end, optimizer, Work.BACKWARD if follows_backward[at] else Work.NONE
        )


def _survey(trace: Gathered, pid: int, turns: list[_Turn]) -> tuple[list[bool], list[int]]:
    """For each turn, whether a backward op has run since the last, and a checksum of its ops' shapes."""
    starts, ends, _ = np.array(turns, np.int64).T
    threads = [code for (owner, _), code in trace.threads.items() if owner == pid]
    backward = [code for name, code in trace.names.items() if has_role(name, Role.BACKWARD)]
    checksums = np.array([1 + zlib.crc32(key.split(SEPARATOR)[0]) for key in trace.inputs], np.int64)
    follows_backward, work = np.zeros(len(turns), np.bool_), np.zeros(len(turns), np.int64)
    for _, batch in trace.ops.batches():
        ops = batch[np.isin(batch["thread"], threads) & (batch["start"] < ends[-1])]
        turn = np.searchsorted(ends, ops["start"], "right")
        follows_backward[turn[np.isin(ops["name"], backward)]] = True
        inside = ops["start"] >= starts[turn]
        np.add.at(work, turn[inside], checksums[ops["inputs"][inside]])
    return follows_backward.tolist(), work.tolist()


def _recurring(work: list[int]) -> list[int]:
    """The work of one round, if all rounds are alike. The first may differ, as it makes the optimizers' state."""
    for period in range(1, min(_MOST_IN_TURN, len(work) // 3) + 1):
        if work[period:-period] == work[2 * period :]:
            return work[period : 2 * period]
    return [0]


def _scopes(trace: Gathered, names: list[int]) -> list[tuple[int, int, int, int]]:
    """Pid, start, end and name of each, outermost first. Before PyTorch 1.13, annotations were written as ops."""
    pids = [pid for pid, _ in trace.threads]
    found = [
        (pids[thread], start, start + duration, name)
        for buffer in ((trace.ranges, trace.ops) if names else ())
        for _, rows in buffer.batches()
        for thread, start, duration, name in rows[np.isin(rows["name"], names)][
            ["thread", "start", "duration", "name"]
        ].tolist()
    ]
    return sorted(found, key=lambda scope: (scope[0], scope[1], -scope[2]))
