"""Works out from intervals on threads what a live probe sees directly: parents, self time and op stacks."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from optap.collectors.importers.limits import check_text
from optap.util.arrays import Integers, text_array

Numbers = npt.NDArray[np.integer[Any]]

NONE = -1
MAX_STACK = 64  # a deeper stack keeps its innermost ops

_MANY_STEPS = 200
_ROUNDING_NS = 1000


class Nesting:
    """Intervals are known by their index. A thread is any number, the same for intervals that may nest.

    A parent is the innermost interval that wholly contains another. Of two equal ones, the first contains the second.
    Profilers round starts and durations apart, so one that is mostly inside another may outlast it by a microsecond.
    """

    def __init__(self, threads: Numbers, starts: Integers, durations: Integers) -> None:
        self._order = np.lexsort((-durations, starts, threads)).astype(np.int32)
        self._durations = durations
        self._starts = starts[self._order]
        self._ends = durations[self._order]
        self._ends += self._starts
        self._threads, counts = np.unique(threads, return_counts=True)
        self._bounds = np.concatenate([[0], np.cumsum(counts)])
        self._above = np.arange(-1, len(starts) - 1, dtype=np.int32)  # parents, in sorted order
        self._above[self._bounds[:-1]] = NONE
        self._climb(self._above, self._ends - _slack(durations)[self._order])

    @functools.cached_property
    def parents(self) -> Numbers:
        """An index per interval, or NONE."""
        parents = np.empty_like(self._above)
        parents[self._order] = self._indices(self._above)
        return parents

    def self_ns(self) -> Integers:
        remaining: Integers = np.append(self._durations, 0)  # the last takes what NONE points at
        np.subtract.at(remaining, self.parents, self._durations)
        np.maximum(remaining, 0, out=remaining)
        return remaining[:-1]

    def enclosing(self, threads: Numbers, starts: Integers, durations: Integers | int = 0) -> Numbers:
        """The index of the innermost interval around each of these, such as calls, or NONE."""
        found = np.full(len(starts), NONE, np.int32)
        by_thread = np.argsort(threads, kind="stable")
        distinct, firsts = np.unique(threads[by_thread], return_index=True)
        for thread, rows in zip(distinct, np.split(by_thread, firsts[1:]), strict=False):
            index = np.searchsorted(self._threads, thread)
            if index < len(self._threads) and self._threads[index] == thread:
                low, high = self._bounds[index : index + 2]
                begun = np.searchsorted(self._starts[low:high], starts[rows], "right")
                found[rows] = np.where(begun > 0, low + begun - 1, NONE)
        self._climb(found, starts + durations - _slack(durations))
        return self._indices(found)

    def _climb(self, candidates: Numbers, ends: Integers) -> None:
        """Moves each candidate outwards until it lasts long enough. On `_above` itself, the jumps double."""
        for first in range(0, len(candidates), 1 << 18):  # in blocks, to keep the temporaries small
            rows = first + np.flatnonzero(candidates[first : first + (1 << 18)] != NONE)
            steps = 0
            while (rows := rows[self._ends[candidates[rows]] < ends[rows]]).size:
                if (steps := steps + 1) == _MANY_STEPS and candidates is not self._above:
                    candidates[rows] = self._last_too_short(candidates[rows], ends[rows])
                candidates[rows] = self._above[candidates[rows]]
                rows = rows[candidates[rows] != NONE]

    def _last_too_short(self, candidates: Numbers, ends: Integers) -> Numbers:
        """A binary search among the ancestors, for nesting that is too deep to climb a level at a time."""
        strides: list[Numbers] = [self._above]
        while (strides[-1] != NONE).any():
            strides.append(pick(strides[-1], strides[-1]))
        for stride in reversed(strides):
            further = stride[candidates]
            candidates = np.where((further != NONE) & (self._ends[further] < ends), further, candidates)
        return candidates

    def _indices(self, sorted_positions: Numbers) -> Numbers:
        return pick(self._order, sorted_positions)


def _slack(durations: Integers | int) -> Integers:
    """Less than half of each. One that is shorter than the rounding was not rounded so."""
    return np.where(durations > _ROUNDING_NS, np.minimum(_ROUNDING_NS, (durations - 1) // 2), 0)


def pick(values: Numbers, indices: Numbers) -> Numbers:
    """values[indices], with NONE passed through."""
    if not len(values):
        return np.full(len(indices), NONE, values.dtype)
    return np.where(indices == NONE, NONE, values[indices])


def compacted(codes: Numbers) -> tuple[list[int], Numbers]:
    """The distinct codes in order, which may include NONE, and each row's place among them."""
    is_used = np.bincount(codes + 1) > 0
    return (np.flatnonzero(is_used) - 1).tolist(), (np.cumsum(is_used) - 1)[codes + 1]


def pick_texts(codes: Numbers, texts: Sequence[str | None]) -> pa.Array:
    """Null where a code is NONE. The column holds only the texts that it uses."""
    used, places = compacted(codes)
    return text_array(places, [None if code == NONE else texts[code] for code in used])


def op_names_and_stacks(
    ops: Numbers, parents: Numbers, name_codes: Numbers, names: Sequence[str]
) -> tuple[pa.Array, pa.Array]:
    """The `op_name` and `op_stack` columns for rows launched by `ops`, which are indices or NONE.

    Op i is called names[name_codes[i]].
    """
    distinct, rows = np.unique(ops, return_inverse=True)
    # A stack is numbered by the stack inside it and its outermost name, a level at a time. Zero is the empty one.
    numbers, count = np.zeros(len(distinct), np.int64), 1
    levels = [distinct.astype(np.int32)]
    while (climbing := np.flatnonzero(levels[-1] != NONE)).size and len(levels) <= MAX_STACK:
        pairs, codes = np.unique(numbers[climbing] << 32 | name_codes[levels[-1][climbing]], return_inverse=True)
        numbers[climbing], count = count + codes, count + len(pairs)
        levels.append(pick(parents, levels[-1]).astype(np.int32))
    _, examples, places = np.unique(numbers, return_index=True, return_inverse=True)
    innermost: list[str | None] = []
    stacks: list[str | None] = []
    size = 0
    for chain in np.stack([pick(name_codes, level[examples]) for level in levels[:MAX_STACK][::-1]], axis=1):
        stack = [names[code] for code in chain.tolist() if code != NONE]
        check_text(size := size + sum(map(len, stack)) + 4 * len(stack), "stacks of ops")
        innermost.append(stack[-1] if stack else None)
        stacks.append(json.dumps(stack, ensure_ascii=False) if stack else None)
    return text_array(places[rows], innermost), text_array(places[rows], stacks)
