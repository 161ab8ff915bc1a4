"""Finds accesses that share a byte with another, without trying every pair.

Accesses of one pipe to the very same bytes form a footprint, which is tried once for all of them. An access is tried
against the footprints near it in memory, or against the accesses that its core has not yet waited for, whichever are
fewer, and only until one fits.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from optap.sanitizer.arrays import (
    cluster_starts,
    first_of_each,
    lay_out,
    number_distinct,
    places_in_runs,
    range_maxima,
    starts_of_runs,
)
from optap.sanitizer.limits import PYTHON_STEP
from optap.sanitizer.model.operands import GM
from optap.sanitizer.model.program import KernelProgram
from optap.sanitizer.model.shapes import LARGEST_BUFFER, first_shared
from optap.sanitizer.model.strides import Run
from optap.sanitizer.order.ordering import Ordering
from optap.util.arrays import Flags, Integers

NONE = -1

_PAIRS_AT_ONCE = 1 << 18
_FEW = 16
_BITMAP_BITS_PER_UNIT = 512


class _Candidates(NamedTuple):
    """Query i is to be tried against listed[firsts[i]:ends[i]], which are places among the targets."""

    listed: Integers
    firsts: Integers
    ends: Integers
    are_footprints: bool


class Pairs:
    """It knows accesses by their place in `members`, which are sorted by memory, address, footprint and tick."""

    def __init__(
        self, program: KernelProgram, ordering: Ordering, members: Integers, memories: Integers, ends: Integers
    ):
        self._program, self._ordering, accesses = program, ordering, program.accesses
        starts, shapes = accesses.start[members], accesses.shape[members]
        low, high = lay_out(memories, starts, ends, *(column[shapes] for column in program.shapes.strides()[:2]))
        footprints = number_distinct(memories, starts, shapes, ordering.core[members], ordering.column[members])
        order = np.lexsort((footprints, low))  # accesses come by row, and so by tick within a footprint
        self.members, self._low, self._high, self._end = members[order], low[order], high[order], ends[order]
        self._footprint = np.cumsum(starts_of_runs(footprints[order]))
        self._tick, self._core = ordering.tick[self.members], ordering.core[self.members]
        # Cores are taken to issue in step, so the order of two accesses does not depend on which block ran first.
        self.issued = ordering.issue_time[self.members] << 32 | self._core
        self._solid = program.shapes.solid()[accesses.shape[self.members]]
        # Accesses in different clusters are far enough apart never to meet.
        begins_cluster = cluster_starts(self._low, self._high)
        self.cluster, firsts = np.cumsum(begins_cluster) - 1, np.flatnonzero(begins_cluster)
        alone = np.minimum.reduceat(self._core, firsts) == np.maximum.reduceat(self._core, firsts)
        self.of_one_core: Flags = alone[self.cluster]

    def first_shared(self, a: int, b: int) -> Run:
        """Of two that were found as a pair."""
        accesses, shapes = self._program.accesses, self._program.shapes
        (start, shape), (other_start, other_shape) = (
            (int(accesses.start[self.members[place]]), shapes[accesses.shape[self.members[place]]]) for place in (a, b)
        )
        run = first_shared(shape, other_shape, other_start - start)
        assert run
        return start + run[0], min(start + run[1], int(self._end[a]), int(self._end[b]))

    def partners(self, queries: Integers, targets: Integers, *, racing: bool) -> Integers:
        """For each query, a target that was issued before it and shares a byte with it, or NONE. Both are sorted.

        If `racing`, neither of the two is known to come first. If not, they are of different cores.
        """
        found = np.full(len(queries), NONE)
        if len(queries) and len(targets):
            self._program.budget.spend(len(queries) + len(targets), self._row(queries[0]))
            instances = self._footprint[targets] << 32 | self._tick[targets]
            for asking, candidates in self._candidates(queries, targets, racing):
                for chosen, tried in self._trials(queries, asking, candidates, found):
                    kept, others = self._fitting(queries[chosen], tried, targets, instances, candidates, racing)
                    found[chosen[kept][::-1]] = others[::-1]
        return found

    def _candidates(self, queries: Integers, targets: Integers, racing: bool) -> Iterator[tuple[Integers, _Candidates]]:
        nearby = list(self._nearby(queries, targets))
        counts = sum(each.ends - each.firsts for each in nearby)
        by_address = np.asarray(counts) > 0
        if racing and len(crowded := np.flatnonzero((np.asarray(counts) > _FEW) & self.of_one_core[queries])):
            pending = list(self._pending(queries[crowded], targets))
            are_fewer = sum(each.ends - each.firsts for each in pending) < np.asarray(counts)[crowded]
            by_address[crowded[are_fewer]] = False
            yield from ((crowded[are_fewer], _of_some(each, are_fewer)) for each in pending)
        yield from ((np.flatnonzero(by_address), _of_some(each, by_address)) for each in nearby)

    def _nearby(self, queries: Integers, targets: Integers) -> Iterator[_Candidates]:
        """Footprints of about one length at a time, so that those which reach a query are a run when sorted."""
        heads = np.flatnonzero(starts_of_runs(self._footprint[targets]))
        lows, lengths = self._low[targets[heads]], self._high[targets[heads]] - self._low[targets[heads]]
        scales = np.frexp(lengths)[1] // 2
        for scale in np.flatnonzero(np.bincount(scales)):
            alike = scales == scale
            firsts = np.searchsorted(lows[alike], self._low[queries] - lengths[alike].max(), "right")
            ends = np.searchsorted(lows[alike], self._high[queries])
            if len(crowded := np.flatnonzero(ends - firsts > _FEW)):
                earliest = -range_maxima(-self.issued[targets[heads[alike]]], firsts[crowded], ends[crowded])
                hopeless = crowded[earliest >= self.issued[queries[crowded]]]
                ends[hopeless] = firsts[hopeless]
            yield _Candidates(heads[alike], firsts, ends, True)

    def _pending(self, queries: Integers, targets: Integers) -> Iterator[_Candidates]:
        """A pipe at a time: the earlier accesses of the query's own core that it is not known to come after."""
        ordering = self._ordering
        columns = ordering.column[self.members[targets]]
        for column in np.unique(columns):
            listed = np.flatnonzero(columns == column)
            listed = listed[np.argsort(self._tick[targets[listed]])]
            ticks = self._tick[targets[listed]]
            ends = np.searchsorted(ticks, self._tick[queries])
            firsts = np.searchsorted(ticks, ordering.known[self.members[queries], column], "right")
            yield _Candidates(listed, np.minimum(firsts, ends), ends, False)

    def _trials(
        self, queries: Integers, asking: Integers, candidates: _Candidates, found: Integers
    ) -> Iterator[tuple[Integers, Integers]]:
        """Pairs of a query and a candidate: a few for each query, then more for those that still have no partner."""
        firsts, ends, most = candidates.firsts, candidates.ends, 2
        while (open := (firsts < ends) & (found[asking] == NONE)).any():
            asking, firsts, ends = asking[open], firsts[open], ends[open]
            counts = np.minimum(ends - firsts, most)
            cuts = np.flatnonzero(starts_of_runs(np.cumsum(counts) // _PAIRS_AT_ONCE))[1:]
            chunks = (np.split(array, cuts) for array in (asking, firsts, counts))
            for some, their_firsts, their_counts in zip(*chunks, strict=True):
                self._program.budget.spend(int(their_counts.sum()), self._row(queries[some[0]]))
                tried = np.repeat(their_firsts, their_counts) + places_in_runs(their_counts)
                yield np.repeat(some, their_counts), candidates.listed[tried]
            firsts, most = firsts + counts, min(most * 3, _PAIRS_AT_ONCE)

    def _fitting(
        self,
        queries: Integers,
        tried: Integers,
        targets: Integers,
        instances: Integers,
        candidates: _Candidates,
        racing: bool,
    ) -> tuple[Integers, Integers]:
        """Which of these pairs fit, and with which target."""
        members, ordering, others = self.members, self._ordering, targets[tried]
        fits = (self.issued[others] < self.issued[queries]) & (self._high[others] > self._low[queries])
        fits &= self._low[others] < self._high[queries] if racing else self._core[others] != self._core[queries]
        kept = np.flatnonzero(fits)
        queries, others = queries[kept], others[kept]
        if racing:
            known = ordering.last_before(members[queries], members[others])
            if candidates.are_footprints:
                # If the footprint's first access that the query does not follow follows the query, so do the rest.
                footprints, behind = self._footprint[others], np.flatnonzero(self._tick[others] <= known)
                places = np.searchsorted(instances, footprints[behind] << 32 | known[behind], "right")
                later = targets.take(places, mode="clip")
                others[behind] = np.where(self._footprint[later] == footprints[behind], later, others[behind])
            fits = (self._tick[others] > known) & (self.issued[others] < self.issued[queries])
            kept, queries, others = kept[fits], queries[fits], others[fits]
            fits = self._tick[queries] > ordering.last_before(members[others], members[queries])
            kept, queries, others = kept[fits], queries[fits], others[fits]
        fits = self._share_a_byte(queries, others)
        return kept[fits], others[fits]

    def _share_a_byte(self, a: Integers, b: Integers) -> Flags:
        """Of pairs that overlap on the axis."""
        share = self._solid[a] & self._solid[b]
        if not len(unsure := np.flatnonzero(~share)):
            return share
        accesses, shapes = self._program.accesses, self._program.shapes
        a, b = a[unsure], b[unsure]
        starts = accesses.start[self.members[a]]
        facts = (
            accesses.shape[self.members[a]],
            accesses.shape[self.members[b]],
            accesses.start[self.members[b]] - starts,
        )
        cases = number_distinct(*facts)
        firsts = first_of_each(cases)
        self._pay_for_cases(self.members[np.concatenate([a[firsts], b[firsts]])])
        listed = zip(*(fact[firsts].tolist() for fact in facts), strict=True)
        runs = (first_shared(shapes[shape], shapes[other], distance) for shape, other, distance in listed)
        offsets = np.array([min(run[0], 2**62) if run else 2**62 for run in runs])[cases]
        share[unsure] = offsets < np.minimum(self._end[a], self._end[b]) - starts
        return share

    def _pay_for_cases(self, involved: Integers) -> None:
        accesses = self._program.accesses
        on_chip = involved[accesses.space[involved] != GM]
        bits = int(np.minimum(accesses.end[on_chip] - accesses.start[on_chip], LARGEST_BUFFER).sum())
        units = 2 * PYTHON_STEP * len(involved) + bits // _BITMAP_BITS_PER_UNIT
        self._program.budget.spend(units, int(accesses.row[involved[0]]))

    def _row(self, place: int | np.integer) -> int:
        return int(self._program.accesses.row[self.members[place]])


def _of_some(candidates: _Candidates, chosen: Flags) -> _Candidates:
    return candidates._replace(firsts=candidates.firsts[chosen], ends=candidates.ends[chosen])
