"""Works out a process's steps from what its optimizers, data loaders and `generate` calls do.

The probe only reports events (see probe/step.h). Where a step ends often shows later than it does.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from itertools import groupby, takewhile
from typing import NamedTuple

import numpy as np

from optap.collectors.ring.reader import Records
from optap.util.arrays import Flags

SOURCES = ("optimizer", "decoding", "loader")  # in order of priority

STAGES = (None, "prefill", "decode")

_FIELDS = ("step", "start_ns", "duration_ns", "source", "tid", "stage", "batch_size", "prompt_tokens", "new_tokens")
_STEP = np.dtype([(name, "i8") for name in _FIELDS])
_NO_TOKENS = (0, -1, -1, -1)
_LENGTHS = 1 << 24
_MOST_REMEMBERED = 1 << 16  # optimizers in a round, loaders, and threads
_MOST_HELD = 64  # turns
_MOST_IN_A_ROW = 16  # so many turns of one optimizer are a loop of their own


class LoopEventKind(IntEnum):
    STEPPED = 16
    STEPPED_ALONE = 17
    OPTIMIZER_GONE = 18
    FETCH = 19
    LOADER_EXHAUSTED = 20
    LOADER_GONE = 21
    REQUEST = 22
    TOKEN = 23
    OPTIMIZER_MADE = 24
    FETCH_BY_CALL = 25
    ONE_LOOP = 26
    PROMPT = 27


class Work(IntEnum):
    """The most that the program has done since the last event."""

    NONE = 0
    INFERENCE = 1
    FORWARD = 2  # with an autograd graph
    BACKWARD = 3


class LoopEvent(NamedTuple):
    kind: int
    time_ns: int
    object_id: int = 0  # which optimizer or loader
    work: int = Work.NONE
    tid: int = 0
    window: int = 0  # changes with a pause or a lost event, and is odd during a pause


@dataclass
class _Sequence:
    """What a thread is generating. A size is zero if it is unknown."""

    latest: LoopEvent  # where its next step begins
    batch_size: int = 0
    prompt_length: int = 0
    length: int = 0

    def advance(self, token: LoopEvent) -> tuple[int, int, int, int]:
        """The stage, batch size, prompt tokens and new tokens of the step that this token ends."""
        is_first, grown = self.latest.kind == LoopEventKind.REQUEST, token.object_id - self.length
        self.latest, self.length = token, token.object_id
        prompt_tokens = (self.batch_size * self.prompt_length or -1) if is_first else 0
        stage = STAGES.index("prefill" if is_first else "decode")
        return stage, self.batch_size or -1, prompt_tokens, self.batch_size * max(grown, 0) or -1


_STEPPED = (LoopEventKind.STEPPED, LoopEventKind.STEPPED_ALONE)
_LOADER_ENDED = (LoopEventKind.LOADER_EXHAUSTED, LoopEventKind.LOADER_GONE)


def is_loop_event(rows: Records) -> Flags:
    return np.asarray(rows["detail"] >= min(LoopEventKind))


class Loop:
    def __init__(self, start_ns: int | None = None) -> None:
        self._numbers: Counter[str] = Counter()
        self._priority = len(SOURCES)
        self._steps: list[tuple[int, ...]] = []
        self._start = None if start_ns is None else LoopEvent(0, start_ns)  # of the next training step
        self._round: dict[int, LoopEvent] = {}  # the optimizers that have stepped since, in order
        self._turns = _Turns(self._take_turns)
        self._validation = _Validation()
        self._sequences: dict[int, _Sequence] = {}  # by thread
        self._batch: LoopEvent | None = None  # the fetch that began the open loader step
        self._fetched: set[int] = set()  # the loaders that have given it a batch
        self._latest: LoopEvent | None = None
        self._is_first_batch = True
        self._has_optimizer = False

    def follow(self, rows: Records) -> Records:
        """The steps that these events complete."""
        if self._start is None and len(rows):
            self._start = LoopEvent(0, int(rows["parent"][0]))
        for fields in rows[["detail", "start_ns", "id", "value", "name", "children_ns"]].tolist():
            self.note(LoopEvent(*fields))
        return self._take_steps()

    def note(self, event: LoopEvent) -> None:
        previous, self._latest = self._latest, event
        if previous and previous.kind == event.kind == LoopEventKind.STEPPED_ALONE and previous is self._start:
            self._turns.pass_by(event)  # the commonest case, in which nothing is pending
            self._add("optimizer", previous, event)
            self._start = event
            return
        is_in_for_loop = event.kind == LoopEventKind.FETCH
        if event.kind == LoopEventKind.FETCH_BY_CALL:
            event = event._replace(kind=LoopEventKind.FETCH)
        self._follow_training(event, is_in_for_loop)
        self._follow_decoding(event)
        self._follow_loaders(event)

    def finish(self) -> Records:
        """The remaining steps, once no event can follow."""
        self._end_training()
        return self._take_steps()

    def _take_steps(self) -> Records:
        steps, self._steps = np.array(self._steps, _STEP), []
        return steps

    def _follow_training(self, event: LoopEvent, is_in_for_loop: bool) -> None:
        """A step is a round in which each optimizer steps at most once, or else one iteration's turns."""
        if event.kind in (LoopEventKind.FETCH, *_LOADER_ENDED):
            self._turns.end_batch(is_in_for_loop, begins_another=event.kind == LoopEventKind.FETCH)
        if self._validation.ends_at(event):
            self._end_training()
            self._start = event
        if event.kind in _STEPPED:
            self._priority = 0
            self._turns.add(event)
        is_gone = event.kind == LoopEventKind.OPTIMIZER_GONE
        if is_gone or (event.kind == LoopEventKind.ONE_LOOP and not self._turns.on_one_batch):
            self._turns.settle()
        if event.kind == LoopEventKind.STEPPED_ALONE or (
            is_gone and (not event.object_id or event.object_id in self._round)
        ):
            self._end_training()

    def _end_training(self) -> None:
        self._turns.settle()
        self._end_round()

    def _take_turns(self, turns: list[LoopEvent]) -> None:
        """A whole iteration, or a single turn, which joins the round if it can."""
        if len(turns) > 1:
            self._end_round()
        elif turns[0].object_id in self._round or len(self._round) == _MOST_REMEMBERED:
            # Optimizers that came before this one's last turn, and not again, belong to an earlier phase.
            self._end_round(before=turns[0].object_id)
            self._end_round()
        self._round.update((turn.object_id, turn) for turn in turns)

    def _end_round(self, before: int | None = None) -> None:
        ended = [self._round.pop(optimizer) for optimizer in takewhile(lambda it: it != before, list(self._round))]
        last = max(reversed(ended), key=lambda turn: turn.time_ns, default=None)
        if last and self._start:
            self._add("optimizer", self._start, last)
            self._start = last

    def _follow_decoding(self, event: LoopEvent) -> None:
        if event.kind not in (LoopEventKind.REQUEST, LoopEventKind.PROMPT, LoopEventKind.TOKEN):
            return
        sequence = self._sequences.pop(event.tid, None) or _Sequence(self._start or event)
        self._sequences[event.tid] = _Sequence(event) if event.kind == LoopEventKind.REQUEST else sequence
        if len(self._sequences) > _MOST_REMEMBERED:
            del self._sequences[next(iter(self._sequences))]
        if event.kind == LoopEventKind.PROMPT:
            prompts, sequence.length = divmod(event.object_id, _LENGTHS)
            sequence.batch_size, sequence.prompt_length = divmod(prompts, _LENGTHS)
        elif event.kind == LoopEventKind.TOKEN:
            self._add("decoding", sequence.latest, event, event.tid, sequence.advance(event))

    def _follow_loaders(self, event: LoopEvent) -> None:
        """A step lasts from asking for a batch until one of its loaders is asked again, or is dropped."""
        self._has_optimizer |= event.kind == LoopEventKind.OPTIMIZER_MADE
        if self._has_optimizer and event.work == Work.BACKWARD:  # gradients are accumulating for its first step
            self._batch = None
        if event.kind not in (LoopEventKind.FETCH, *_LOADER_ENDED):
            return
        if self._batch and event.object_id in self._fetched:
            # next(iter(loader)) is only a look at the data.
            is_dropped_in_use = event.kind == LoopEventKind.LOADER_GONE and (event.work or not self._is_first_batch)
            if event.kind == LoopEventKind.FETCH or is_dropped_in_use:
                self._add("loader", self._batch, event)
            self._batch, self._is_first_batch = None, event.kind != LoopEventKind.FETCH
            self._fetched.clear()
        if event.kind == LoopEventKind.FETCH and len(self._fetched) < _MOST_REMEMBERED:
            self._batch = self._batch or event
            self._fetched.add(event.object_id)

    def _add(
        self, source: str, start: LoopEvent, end: LoopEvent, tid: int = 0, tokens: tuple[int, ...] = _NO_TOKENS
    ) -> None:
        priority = SOURCES.index(source)
        if priority > self._priority:
            return
        self._priority = priority
        if start.window == end.window and end.window % 2 == 0:
            duration_ns = max(0, end.time_ns - start.time_ns)
            self._steps.append((self._numbers[source], start.time_ns, duration_ns, priority, tid, *tokens))
        self._numbers[source] += 1


class _Turns:
    """Holds the optimizers' turns until it shows which are one iteration: those on a batch, or a recurring order."""

    def __init__(self, take: Callable[[list[LoopEvent]], None]) -> None:
        self._take = take
        self._held: list[LoopEvent] = []
        self._order: list[int] = []  # of the optimizers, as it last recurred
        self.on_one_batch = False
        self._latest: deque[int] = deque(maxlen=_MOST_IN_A_ROW)

    def add(self, turn: LoopEvent) -> None:
        is_own_loop = len(self._latest) == _MOST_IN_A_ROW and len(set(self._latest)) == 1
        self._held.append(turn)
        self._latest.append(turn.object_id)
        self.on_one_batch &= not is_own_loop and len(self._held) <= _MOST_HELD
        if not self.on_one_batch:
            self._release(keep=0 if is_own_loop else _MOST_HELD)

    def pass_by(self, turn: LoopEvent) -> None:
        self._latest.append(turn.object_id)

    def end_batch(self, is_in_for_loop: bool, begins_another: bool) -> None:
        """An inner loop, such as a critic's, may fetch batches of its own with next()."""
        if is_in_for_loop or (self.on_one_batch and len({turn.object_id for turn in self._held}) > 1):
            self.settle()
        self.on_one_batch = begins_another and not self._held

    def settle(self) -> None:
        """A batch is one iteration, unless all its optimizers keep coming back, as in inner epochs."""
        runs = Counter(optimizer for optimizer, _ in groupby(turn.object_id for turn in self._held))
        if self.on_one_batch and len(runs) > 1 and 1 in runs.values():
            self._take(self._held)
            self._held = []
        self._release(keep=0)
        self.on_one_batch = False

    def _release(self, keep: int) -> None:
        while self._held and (count := self._count_first() or int(len(self._held) > keep)):
            turns, self._held = self._held[:count], self._held[count:]
            for iteration in [[turn] for turn in turns] if _share_passes(turns) else [turns]:
                self._take(iteration)

    def _count_first(self) -> int:
        """How many of the first turns go together, or zero if that does not show yet."""
        held, size = [turn.object_id for turn in self._held], len(self._order)
        if size and self._order in (held[:size], held[1 : size + 1]):
            return size if held[:size] == self._order else 1
        for size in range(2, len(held) // 2 + 1):
            if held[size] == held[0] and held[:size] == held[size : 2 * size] and len(set(held[:size])) > 1:
                self._order = held[:size]
                return size
        return 0


def _share_passes(turns: list[LoopEvent]) -> bool:
    """Whether one optimizer steps after each of several passes. Then the others only step on some iterations."""
    passes: list[set[int]] = []
    for turn in turns:
        if turn.work >= Work.FORWARD or not passes:  # a backward pass is not seen during a pause
            passes.append(set())
        passes[-1].add(turn.object_id)
    return len(passes) > 1 and bool(set.intersection(*passes))


@dataclass
class _Pass:
    """Batches in a row from one loader, with no backward pass after any."""

    loader: int
    used_batches: int = 0
    has_graph: bool = False


class _Validation:
    """Finds the passes over a loader that train nothing."""

    def __init__(self) -> None:
        self._pass: _Pass | None = None
        self._training_loaders: set[int] = set()
        self._may_be_trained_on = False  # a pass has ended, and has left a graph that backward() could still use

    def ends_at(self, event: LoopEvent) -> bool:
        current = self._pass
        if event.work == Work.BACKWARD or event.kind in _STEPPED:
            if current and len(self._training_loaders) < _MOST_REMEMBERED:
                self._training_loaders.add(current.loader)
            current, self._pass, self._may_be_trained_on = None, None, False
        elif current and event.work:
            current.used_batches += 1
            current.has_graph |= event.work == Work.FORWARD

        if event.kind == LoopEventKind.FETCH and not (current and current.loader == event.object_id):
            # With one batch only, the two loaders may be zipped.
            has_ended = self._may_be_trained_on or bool(current and current.used_batches > 1)
            self._pass = None if event.object_id in self._training_loaders else _Pass(event.object_id)
            self._may_be_trained_on = False
            return has_ended
        if event.kind in _LOADER_ENDED:
            self._training_loaders.discard(event.object_id)
            if current and current.loader == event.object_id:
                self._pass, self._may_be_trained_on = None, current.has_graph
                return current.used_batches > 0 and not current.has_graph
        return False
