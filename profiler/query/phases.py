"""Works out which phase of training each thread was in at each moment. docs/frames.md gives the rules.

Some ops and ranges name their phase, and are called spans here. The gaps between spans get theirs from the ops in them
and the spans around them. Nothing carries over the end of a step, so a part of a session needs only its own steps.
"""

from __future__ import annotations

import functools
import itertools
import operator
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple, get_args

import numpy as np
import pandas as pd
import pyarrow as pa

from optap.frameworks.framework import Phase, Role
from optap.frameworks.ops import has_role, matcher, phase_of
from optap.query import partitions
from optap.query.columns import MISSING, read
from optap.query.filters import EARLIEST, LATEST, PROCESS, THREAD, Filter, Place, rows_by_place
from optap.query.grouping import locate, pick
from optap.query.intervals import bounds
from optap.query.query import Query
from optap.query.rows import Scannable, named
from optap.records import OPS, RANGES, STEPS
from optap.util.arrays import Integers, kept_rows

PHASES: tuple[Phase, ...] = get_args(Phase)

# The kinds of event. A span's kind is its phase, and an op with no role is _OTHER.
_DATA, _FORWARD, _BACKWARD, _OPTIMIZER, _OTHER, _LAYER, _COMPILED, _FIRST_GRADIENT, _COPY, _UPDATE, _ITEM = range(11)
_KINDS = 11
_BACKWARD_RANGE, _IGNORED = -1, -2
_KIND_OF_ROLE = {
    Role.LAYER: _LAYER,
    Role.COMPILED: _COMPILED,
    Role.FIRST_GRADIENT: _FIRST_GRADIENT,
    Role.COPY: _COPY,
    Role.IN_PLACE: _UPDATE,
    Role.ITEM: _ITEM,
    Role.TO_ARRAY: _ITEM,
    Role.NO_DATA: _IGNORED,
}
# As in `forward` or `## optimizer ##`.
_PHASE_RANGE = re.compile(r"\W*(?:(data(?:.?load(?:er|ing)?)?)|(forward)|(backward)|(optimizer(?:.?step)?))\W*", re.I)
_COLUMNS = ["name", "start_ns", "duration_ns", *THREAD]
_NO_STEPS = np.array([LATEST])
_SLICES_AT_ONCE = 4


class _PhaseEvent(NamedTuple):
    start: int
    end: int
    kind: int
    tid: int = MISSING


_Interval = tuple[int, int, int]  # start, end and phase
_Timelines = dict[Place, tuple[Integers, Integers]]  # by thread: when its phase changes, and to which, or MISSING


class Phases:
    def __init__(self, query: Query) -> None:
        self._whole, self._is_filtered = query.unfiltered(), query.is_filtered
        steps = read(self._whole, STEPS, *PROCESS, "start_ns", "duration_ns", "source")
        steps = steps[steps["source"] != "decoding"]  # those are a thread's, and all forward
        ends = bounds(steps)[1]
        self._step_ends = {it: np.r_[np.sort(ends[rows]), LATEST] for it, rows in rows_by_place(steps, PROCESS)}
        self._lock = threading.Lock()  # a SQL join scans its tables at the same time
        self._known: _Timelines = {}  # of the steps that had ended by `_known_until`
        self._known_until = EARLIEST
        self._waiting: list[tuple[Place, Integers]] = []  # the events so far of the steps that had not

    def at(self, rows: pd.DataFrame) -> Integers:
        """The position in PHASES for each row's thread at its `start_ns`."""
        phases, moments = np.full(len(rows), _OTHER), rows["start_ns"].to_numpy()
        threads = dict(rows_by_place(rows, THREAD))
        for thread in [it for it in threads if it[:2] not in self._step_ends and it[:2] in self._loader_workers]:
            phases[threads.pop(thread)] = _DATA
        timelines = self._timelines_for(threads, moments) if threads else {}
        for thread, own in threads.items():
            for place in ((*thread[:2], MISSING), thread):  # the main thread's, unless this one has its own
                if place in timelines:
                    changes, codes = timelines[place]
                    found = codes[np.searchsorted(changes, moments[own], "right") - 1]
                    phases[own] = np.where(found == MISSING, phases[own], found)
        return phases

    @functools.cached_property
    def _loader_workers(self) -> set[Place]:
        tables = self._whole.scan(RANGES, ["name", *PROCESS])
        batches = (table.filter(named(table, matcher(Role.WORKER_BATCH))) for table in tables)
        return {process for table in batches for process, _ in rows_by_place(table, PROCESS)}

    def _timelines_for(self, threads: Mapping[Place, Integers], moments: Integers) -> _Timelines:
        """Reads only the steps around these moments if they are few, and otherwise all up to them."""
        first, last = LATEST, EARLIEST
        for thread, own in threads.items():
            cuts = np.r_[EARLIEST, self._step_ends.get(thread[:2], _NO_STEPS)]
            earliest, latest = np.searchsorted(cuts, [moments[own].min(), moments[own].max()], "right")
            first, last = min(first, int(cuts[earliest - 1])), max(last, int(cuts[latest]))
        if self._is_filtered and not self._known:
            near = self._whole.with_filter(Filter(span=(first, last)))
            counts = itertools.accumulate(table.num_rows for table in near.scan(OPS, ["start_ns"]))
            if all(count <= partitions.PARTITION_ROWS for count in counts):
                return _timelines(self._step_ends, _read_events(self._step_ends, near))
        with self._lock:
            while self._known_until < last:
                self._read_further()
            return self._known

    def _read_further(self) -> None:
        """Of a step that has ended, only the changes of phase are kept, which take far less memory than its events."""
        slices = [it for it in self._slices if it.end > self._known_until][:_SLICES_AT_ONCE]
        events = self._whole.engine.fold(functools.partial(_read_events, self._step_ends), slices, operator.add)
        until, ended, waiting = slices[-1].end, [], []
        for process, rows in self._waiting + events:
            step_ends = self._step_ends.get(process, _NO_STEPS)[rows[:, 0]]
            ended.append((process, rows[(step_ends > self._known_until) & (step_ends <= until)]))
            waiting.append((process, rows[step_ends > until]))
        known = dict(self._known)
        for place, (changes, codes) in _timelines(self._step_ends, [it for it in ended if len(it[1])]).items():
            if place in known:  # each timeline begins at EARLIEST
                changes, codes = np.r_[known[place][0], changes[1:]], np.r_[known[place][1], codes[1:]]
            known[place] = changes, codes
        self._known, self._known_until, self._waiting = known, until, [it for it in waiting if len(it[1])]

    @functools.cached_property
    def _slices(self) -> list[partitions.TimeSlice]:
        return self._whole.time_slices([OPS, RANGES], weight=8)


def _op_kind(name: str) -> int:
    if phase := phase_of(name):
        return PHASES.index(phase)
    return next((kind for role, kind in _KIND_OF_ROLE.items() if has_role(name, role)), _OTHER)


def _range_kind(name: str) -> int:
    if found := _PHASE_RANGE.fullmatch(name):
        return (_DATA, _FORWARD, _BACKWARD_RANGE, _OPTIMIZER)[(found.lastindex or 0) - 1]
    return kind if (kind := _op_kind(name)) < _OTHER or kind == _LAYER else _IGNORED


def _kinds(table: pa.Table, kind_of: Callable[[str], int]) -> Integers:
    names = table["name"].combine_chunks()
    return pick([*map(kind_of, names.dictionary.to_pylist())], names.indices.to_numpy())


def _read_events(step_ends: Mapping[Place, Integers], rows: Scannable) -> list[tuple[Place, Integers]]:
    """For each process, a row per event that matters: its step's position, then the fields of a _PhaseEvent."""
    op_kind, range_kind = functools.cache(_op_kind), functools.cache(_range_kind)
    ops = list(rows.scan(OPS, [*_COLUMNS, "id", "parent"]))
    wrappers, wrapper_ends = _wrappers(step_ends, ops)
    by_process: dict[Place, list[Integers]] = defaultdict(list)
    for frame, tables in ((OPS, ops), (RANGES, rows.scan(RANGES, _COLUMNS))):
        for table in tables:
            kinds = _kinds(table, op_kind if frame is OPS else range_kind)
            kept = kinds != _IGNORED
            if frame is OPS:
                parents = table["parent"].fill_null(MISSING).to_numpy()
                is_outermost = parents == MISSING
                if wrappers:
                    until = pick(wrapper_ends, locate(wrappers, parents), EARLIEST)
                    is_outermost |= table["start_ns"].to_numpy() < until
                kept &= (kinds < _OTHER) | is_outermost
            table = kept_rows(table.select(_COLUMNS[1:]), kept)
            events = np.stack([*bounds(table), kinds[kept], table["tid"].to_numpy()])
            for process, own in rows_by_place(table, PROCESS):
                by_process[process].append(events[:, own])
    return [(it, _thinned(np.hstack(events), step_ends.get(it, _NO_STEPS))) for it, events in by_process.items()]


def _wrappers(step_ends: Mapping[Place, Integers], ops: list[pa.Table]) -> tuple[list[int], list[int]]:
    """The ids of ops that may be around a whole step, and that step's end. Until then, their children are outermost."""
    ids, ends = [], []
    for table in ops:
        table = table.filter(named(table, matcher(Role.STEP, Role.COMPILED)))
        for process, own in rows_by_place(table, PROCESS):
            cuts = step_ends.get(process, _NO_STEPS)
            ids += table["id"].to_numpy()[own].tolist()
            ends += cuts[np.searchsorted(cuts, table["start_ns"].to_numpy()[own], "right")].tolist()
    return ids, ends


def _thinned(events: Integers, step_ends: Integers) -> Integers:
    """Leaves a few events for each step, however many ops it has. What is dropped could not change the result."""
    starts, ends, kinds, tids = events[:, np.argsort(events[0], kind="stable")]
    steps = np.searchsorted(step_ends, starts, "right")
    ends = np.minimum(ends, step_ends[steps])
    threads, is_backward = pd.factorize(tids)[0], kinds == _BACKWARD
    kept = (kinds < _OTHER) & ~is_backward

    # Backward ops that follow one another on one thread, in one step, become one span.
    begins_run = np.r_[True, (np.diff(kinds) != 0) | (np.diff(threads) != 0) | (np.diff(steps) != 0)]
    firsts = np.flatnonzero(begins_run)
    ends[firsts] = np.where(is_backward[firsts], np.maximum.reduceat(ends, firsts), ends[firsts])
    kept |= begins_run & is_backward

    # Of the ops between two edges of spans, only the first of each kind matters, and the last before any such first.
    edges = np.sort(np.r_[starts[kept], ends[kept], step_ends[steps[0] : steps[-1]]])
    ops = np.flatnonzero(kinds >= _OTHER)
    ops = ops[np.argsort(threads[ops], kind="stable")]
    gaps = threads[ops] * (len(edges) + 1) + np.searchsorted(edges, starts[ops], "right")
    is_first = ~pd.Index(gaps * _KINDS + kinds[ops]).duplicated()
    is_last = ~pd.Index(np.cumsum(is_first) * _KINDS + kinds[ops]).duplicated("last")
    kept[ops[is_first | is_last]] = True
    # So does the last read of a value that is the first since a layer.
    is_mark = np.isin(kinds[ops], (_LAYER, _COMPILED, _ITEM))
    ops, gaps, is_item = ops[is_mark], gaps[is_mark], kinds[ops[is_mark]] == _ITEM
    reads = np.flatnonzero(is_item[1:] & ~is_item[:-1] & (gaps[1:] == gaps[:-1])) + 1
    kept[ops[reads[np.diff(gaps[reads], append=-1) != 0]]] = True
    return np.stack([steps, starts, ends, kinds, tids], axis=1).compress(kept, axis=0)


def _timelines(step_ends: Mapping[Place, Integers], thinned: Iterable[tuple[Place, Integers]]) -> _Timelines:
    by_process: dict[Place, list[Integers]] = defaultdict(list)
    for process, events in thinned:
        by_process[process].append(events)
    return {
        (*process, tid): timeline
        for process, parts in by_process.items()
        for tid, timeline in _timelines_of_process(np.vstack(parts), step_ends.get(process, _NO_STEPS))
    }


def _timelines_of_process(events: Integers, step_ends: Integers) -> Iterator[tuple[int, tuple[Integers, Integers]]]:
    events = events[np.lexsort((events[:, 3], -events[:, 2], events[:, 1]))]  # the outer one of two comes first
    first = max(0, events[0, 0] - 1)  # earlier and later steps' ends would only take time to sort
    step_ends, events[:, 0] = step_ends[first : events[-1, 0] + 1], events[:, 0] - first
    # Only the order of a step's events matters. With times replaced by their ranks, most steps are equal.
    times, ranks = np.unique(np.r_[EARLIEST, step_ends, events[:, 1:3].ravel()], return_inverse=True)
    cuts, steps = ranks[: len(step_ends) + 1], events[:, 0]
    events[:, 1:3] = ranks[len(cuts) :].reshape(-1, 2) - cuts[steps, None]
    firsts = np.flatnonzero(np.diff(steps, prepend=-1))
    begins, ends = cuts[steps[firsts]].tolist(), cuts[steps[firsts] + 1].tolist()
    by_thread: dict[int, list[Integers]] = defaultdict(lambda: [np.array([[0, MISSING]])])
    for step, begin, end in zip(np.split(events[:, 1:], firsts[1:]), begins, ends, strict=True):
        for tid, changes in _changes_in_step(step.tobytes(), end - begin):
            by_thread[tid].append(np.add(changes, (begin, 0)))
    for tid, parts in by_thread.items():
        positions, codes = np.vstack(parts).T
        yield tid, (times[positions], codes)


@functools.lru_cache(maxsize=256)
def _changes_in_step(events: bytes, length: int) -> list[tuple[int, Integers]]:
    """For each thread, rows of a time and the phase that begins then."""
    unpacked = [*map(_PhaseEvent._make, np.frombuffer(events, np.int64).reshape(-1, 4).tolist())]
    threads = []
    for tid, intervals in _phases_in_step(unpacked, length):
        codes = np.full(length + 1, MISSING)
        for start, end, phase in intervals:  # each covers those before it
            codes[start:end] = phase
        changes = np.flatnonzero(np.diff(codes, prepend=_IGNORED))
        threads.append((tid, np.stack([changes, codes[changes]], axis=1)))
    return threads


def _phases_in_step(events: list[_PhaseEvent], length: int) -> Iterator[tuple[int, list[_Interval]]]:
    """The intervals of each thread that has phases of its own, and those of the main thread again under MISSING."""
    if any(event.kind == _BACKWARD for event in events):  # the program's own range often includes the loss
        events = [event for event in events if event.kind != _BACKWARD_RANGE]
    events = [event._replace(kind=_BACKWARD) if event.kind == _BACKWARD_RANGE else event for event in events]
    by_thread: dict[int, list[_PhaseEvent]] = defaultdict(list)
    for event in events:
        by_thread[event.tid].append(event)
    kinds = {tid: {event.kind for event in own} for tid, own in by_thread.items()}
    # With a device, the thread that trains waits while the backward pass runs on others.
    training = {tid for tid, own in kinds.items() if own & {_FIRST_GRADIENT, _OPTIMIZER}}
    independent = [tid for tid, own in kinds.items() if tid in training or own - {_OTHER, _COPY, _UPDATE, _ITEM}]
    main = max(independent, key=lambda tid: (tid in training, _LAYER in kinds[tid]), default=None)
    backward = [event for event in events if event.kind == _BACKWARD and event.tid not in training]
    for tid in independent:
        own = sorted(by_thread[tid] + backward * (tid in training), key=lambda event: (event.start, -event.end))
        intervals = _phases_of_thread(own, length)
        yield tid, intervals
        if tid == main:
            yield MISSING, intervals


def _phases_of_thread(events: list[_PhaseEvent], length: int) -> list[_Interval]:
    spans = _spans(events)
    outer: list[_PhaseEvent] = []
    gaps: list[list[_PhaseEvent]] = [[]]  # the ops before each outer span, and those after the last
    for event in sorted([*spans, *(it for it in events if it.kind >= _OTHER)], key=lambda it: it.start):
        if outer and event.start < outer[-1].end:
            if event.kind < _OTHER:
                outer[-1] = outer[-1]._replace(end=max(event.end, outer[-1].end))
        elif event.kind < _OTHER:
            outer.append(event)
            gaps.append([])
        else:
            gaps[-1].append(event)
    around = [_PhaseEvent(0, 0, _OTHER), *outer, _PhaseEvent(length, length, _OTHER)]

    # The optimizer may clear the gradients between the forward pass and its backward pass.
    leads_to_backward, backward_ahead = [], False
    for ops, after in zip(gaps[::-1], around[::-1], strict=False):
        backward_ahead = after.kind == _BACKWARD or (backward_ahead and after.kind == _OPTIMIZER)
        leads_to_backward.append(backward_ahead)
        backward_ahead &= all(op.kind == _FIRST_GRADIENT for op in ops)

    intervals: list[_Interval] = []
    has_new_batch = False
    for ops, (before, after) in zip(gaps, itertools.pairwise(around), strict=True):
        has_new_batch = before.kind == _DATA or (has_new_batch and before.kind == _OPTIMIZER)
        intervals += _phases_of_gap(ops, before, after, has_new_batch, leads_to_backward.pop())
        has_new_batch &= all(op.kind == _COPY for op in ops)
    return intervals + [span[:3] for span in spans]


def _spans(events: list[_PhaseEvent]) -> list[_PhaseEvent]:
    """In order of their starts, with the two cases in which the innermost span does not tell the phase put right."""
    spans: list[_PhaseEvent] = []
    optimizers: list[int] = []  # the positions of those that are open
    backward_end = EARLIEST
    for span in (event for event in events if event.kind < _OTHER):
        optimizers = [at for at in optimizers if spans[at].end > span.start]
        if span.kind == _BACKWARD:
            backward_end = max(backward_end, span.end)
            for at in optimizers:  # a step that runs the model in a closure
                spans[at] = spans[at]._replace(start=min(backward_end, spans[at].end))
        elif span.kind == _OPTIMIZER and span.start >= backward_end:
            optimizers.append(len(spans))
        if span.kind != _FORWARD or span.start >= backward_end:  # or else it is a checkpoint's recomputation
            spans.append(span)
    return sorted(spans, key=lambda span: span.start)


def _phases_of_gap(
    ops: list[_PhaseEvent], before: _PhaseEvent, after: _PhaseEvent, has_new_batch: bool, leads_to_backward: bool
) -> Iterator[_Interval]:
    kinds = [op.kind for op in ops]
    begin, end = before.end, after.start
    starts_backward = after.kind == _BACKWARD and kinds[-1:] == [_FIRST_GRADIENT]
    follows_backward = before.kind == _BACKWARD and not starts_backward
    # Compiled code that follows the backward pass, and runs no layers, is a compiled optimizer.
    signs = (_LAYER,) if follows_backward else (_LAYER, _COMPILED)
    first_layer = next((at for at, kind in enumerate(kinds) if kind in signs), None)
    if first_layer is not None:
        # Up to its last update or read of a value, what precedes the layers is set-up or logging.
        updates = [op.end for op in ops[:first_layer] if op.kind in (_UPDATE, _ITEM)]
        first = max(updates) if updates and not has_new_batch and before.kind != _FORWARD else begin
        yield begin, end, _OTHER
        yield first, end if leads_to_backward or after.kind == _FORWARD else _end_of_inference(ops), _FORWARD
    elif follows_backward and after.kind == _BACKWARD:
        yield begin, end, _BACKWARD
    elif follows_backward:
        yield begin, end, _OPTIMIZER if after.kind == _OPTIMIZER or _COMPILED in kinds else _OTHER
    else:
        yield begin, end, _FORWARD if leads_to_backward else _OTHER
    if has_new_batch and (copies := [*itertools.takewhile(lambda op: op.kind == _COPY, ops)]):
        yield begin, copies[-1].end, _DATA
    if starts_backward:
        yield ops[-1].start, end, _BACKWARD


def _end_of_inference(ops: list[_PhaseEvent]) -> int:
    """What follows the last op, or the first read of a result, is such as logging or saving a checkpoint."""
    last_layer = max(at for at, op in enumerate(ops) if op.kind in (_LAYER, _COMPILED))
    return next((op.end for op in ops[last_layer:] if op.kind == _ITEM), max(op.end for op in ops))
