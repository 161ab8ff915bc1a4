"""Whether every byte that is asked for had been covered by then."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from optap.sanitizer.arrays import (
    NEVER,
    Numbers,
    first_of_each,
    lowest_covering,
    number_distinct,
    on_one_axis,
    range_maxima,
    starts_of_runs,
)
from optap.sanitizer.limits import MOST_FINDINGS, PYTHON_STEP
from optap.sanitizer.model.program import KernelProgram
from optap.sanitizer.model.shapes import bitmap, first_run
from optap.sanitizer.model.strides import Run, Strided, first_uncovered
from optap.util.arrays import Flags, Integers

SOLID = -1  # in place of a shape's number

_MOST_COUNTED = 1000  # faults of one line that are each worked out


class Spans(NamedTuple):
    memory: Integers
    start: Integers
    end: Integers  # may cut the shape short
    shape: Integers
    time: Integers

    def take(self, chosen: Numbers | slice) -> Spans:
        return Spans(*(column[chosen] for column in self))

    def followed_by(self, others: Spans) -> Spans:
        return Spans(*map(np.concatenate, zip(self, others, strict=True)))


class Coverage:
    """Arrays settle most questions at once. The few that turn on the gaps in a shape are then settled one by one."""

    def __init__(self, program: KernelProgram, covers: Spans, asked: Spans, rows: Integers, on_chip: bool) -> None:
        self._program, self._asked, self._rows, self._on_chip = program, asked, rows, on_chip
        footprints = number_distinct(*map(np.concatenate, zip(covers[:4], asked[:4], strict=True)))
        covering, asking = footprints[: len(covers.time)], footprints[len(covers.time) :]
        first_covered = np.full(len(footprints), NEVER)
        np.minimum.at(first_covered, covering, covers.time)
        firsts = first_of_each(covering)
        covers = covers.take(firsts)._replace(time=first_covered[: len(firsts)])
        self._covers = covers.take(np.lexsort((covers.time, covers.memory)))
        self._doubts = np.flatnonzero(first_covered[asking] >= asked.time)
        self._doubts = self._doubts[~self._within_solid_covers(asked.take(self._doubts))]
        self._memory, self._first, self._last = -1, 0, 0  # the covers of the memory last asked about
        self._applied = self._bits = 0

    def faults(self, kind: str, lines: Integers) -> Iterator[tuple[int, Run, int]]:
        """For each line that has any: its first question that fails, the bytes it lacks, and how many fail."""
        asked, doubts = self._asked, self._doubts
        doubts = doubts[np.lexsort((asked.time[doubts], asked.memory[doubts]))]
        # Without gaps on either side, a doubt is a fault.
        has_gaps = np.isin(asked.memory[doubts], self._covers.memory[self._covers.shape != SOLID])
        is_sure = ~has_gaps & (asked.shape[doubts] == SOLID)
        counts: Counter[int] = Counter()
        firsts: dict[int, tuple[int, Run]] = {}
        for index, line, sure in zip(doubts.tolist(), lines[doubts].tolist(), is_sure.tolist(), strict=True):
            if sure and line in firsts:
                counts[line] += 1
            elif counts[line] < _MOST_COUNTED and (run := self._lacking(index)):
                if line not in firsts and len(firsts) == MOST_FINDINGS:
                    self._program.unlisted.add(kind)
                    break
                firsts.setdefault(line, (index, run))
                counts[line] += 1
        return ((index, run, counts[line]) for line, (index, run) in firsts.items())

    def _within_solid_covers(self, asked: Spans) -> Flags:
        covers = self._covers.take(self._covers.shape == SOLID).followed_by(self._side_by_side())
        count = len(covers.time)
        both = covers.followed_by(asked)
        low, high = on_one_axis(both.memory, both.start, both.end)
        edges = np.sort(np.concatenate([low, high]))
        edges = edges[starts_of_runs(edges)]
        low, high = np.searchsorted(edges, low), np.searchsorted(edges, high)
        first_covered = lowest_covering(len(edges), low[:count], high[:count], covers.time)
        return np.asarray(range_maxima(first_covered, low[count:], high[count:]) < asked.time)

    def _side_by_side(self) -> Spans:
        """The solid blocks that strided covers make together, as the column tiles of a matrix do."""
        strides = self._program.shapes.strides()
        covers = self._covers.take(np.isin(self._covers.shape, np.flatnonzero(strides[0])))
        length, step, runs = strides[:, covers.shape]
        order = np.lexsort((covers.start, runs, step, covers.memory))
        covers, length, step, runs = covers.take(order), length[order], step[order], runs[order]
        begins = starts_of_runs(number_distinct(covers.memory, step, runs))
        begins[1:] |= covers.start[1:] != (covers.start + length)[:-1]
        firsts = np.flatnonzero(begins)
        if not len(firsts):
            return covers
        blocks = covers.take(firsts)._replace(
            end=np.maximum.reduceat(covers.end, firsts), time=np.maximum.reduceat(covers.time, firsts)
        )
        return blocks.take(np.add.reduceat(length, firsts) >= step[firsts])

    def _lacking(self, index: int) -> Run | None:
        """Questions must come in order of memory and time."""
        memory, start, end, shape, time = (int(column[index]) for column in self._asked)
        covers, row = self._covers, int(self._rows[index])
        if memory != self._memory:
            self._first, self._last = np.searchsorted(covers.memory, [memory, memory + 1]).tolist()
            self._memory, self._applied, self._bits = memory, self._first, 0
        until = self._first + int(covers.time[self._first : self._last].searchsorted(time))
        if self._on_chip:
            for cover in range(self._applied, until):
                self._bits |= self._bitmap(*(int(column[cover]) for column in covers[1:4])) << int(covers.start[cover])
            self._applied = until
            return first_run(self._bitmap(start, end, shape) & ~(self._bits >> start), start)
        earlier = covers.take(slice(self._first, until))
        near = earlier.take(np.flatnonzero((earlier.start < end) & (earlier.end > start)))
        spend = functools.partial(self._spend, row)
        spend(len(near.time) + len(earlier.time) // 500)
        strides = map(self._strided, *(column.tolist() for column in near[1:4]))
        return first_uncovered(self._strided(start, end, shape), end, strides, spend)

    def _spend(self, row: int, steps: int) -> None:
        self._program.budget.spend(PYTHON_STEP * steps, row)

    def _bitmap(self, start: int, end: int, shape: int) -> int:
        whole = (1 << end - start) - 1
        return whole if shape == SOLID else whole & bitmap(self._program.shapes[shape])

    def _strided(self, start: int, end: int, shape: int) -> Strided:
        found = Strided(start, end - start, end - start, 1) if shape == SOLID else self._program.shapes[shape]
        assert isinstance(found, Strided)
        return found.at(start)
