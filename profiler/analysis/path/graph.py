"""The dependency graph, and its replay.

There is a node only where something crosses from one lane to another, so any number of ops between two launches are
one edge. An edge's length is the last so many nanoseconds of its target's lane, and a change to the program is a
change to how long parts of the lanes take.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pandas as pd

from optap.analysis.activity import LONG_GAP_NS
from optap.analysis.explain.pieces import NONE, merged
from optap.analysis.path.lanes import Kind, Lanes, joined
from optap.query.grouping import pick
from optap.query.intervals import NEVER, Intervals
from optap.util.arrays import Integers

Floats = npt.NDArray[np.float64]

# Where no wait of a kind shows how long it takes to end: by the kind, and whether the lane's own work came last.
_USUAL_LAG_NS = {
    (Kind.LAUNCH, True): 2_000,
    (Kind.LAUNCH, False): 5_000,
    (Kind.EVENT, False): 5_000,
    (Kind.BATCH, True): 1_500_000,
    **{(kind, True): 5_000 for kind in (Kind.SYNC, Kind.QUEUE, Kind.THREAD, Kind.COLLECTIVE)},
}
_ROUNDS, _EDGES_REPLAYED = (3, 25), 100_000
_AS_SLOW = 0.998


class Scaling(NamedTuple):
    """Parts of the lanes, in order and apart, each of which takes its share of the time that it did."""

    starts: Integers
    ends: Integers
    shares: Floats

    @classmethod
    def of(cls, parts: Intervals, share: float) -> Scaling:
        return cls(parts.starts, parts.ends, np.full(len(parts.starts), share))

    def times(self, other: Scaling) -> Scaling:
        edges = merged(self.starts, self.ends, other.starts, other.ends)
        shares = self._share_at(edges[:-1]) * other._share_at(edges[:-1])
        return Scaling(edges[:-1][shares != 1], edges[1:][shares != 1], shares[shares != 1])

    def lengths(self, starts: Integers, ends: Integers) -> Floats:
        return np.maximum(ends - starts - (self._saved_before(ends) - self._saved_before(starts)), 0.0)

    def _share_at(self, positions: Integers) -> Floats:
        last = np.searchsorted(self.starts, positions, "right") - 1
        return np.where(positions < pick(self.ends, last), np.append(self.shares, 1)[last], 1.0)

    def _saved_before(self, positions: Integers) -> Floats:
        last = np.searchsorted(self.starts, positions, "right") - 1
        rates = np.append(1 - self.shares, 0)
        through = np.append(np.cumsum((self.ends - self.starts) * rates[:-1]), 0)
        saved: Floats = through[last] - np.maximum(pick(self.ends, last) - positions, 0) * rates[last]
        return saved


UNCHANGED = Scaling.of(NEVER, 1)


class Replay(NamedTuple):
    length_ns: float
    path: Intervals  # positions


class Graph:
    """Nodes are numbered by their recorded time. Every edge goes forward in time, so that is an order to replay in."""

    def __init__(self, lanes: Lanes) -> None:
        stride, self._first = lanes.stride, lanes.first_ns - lanes.origin_ns
        self.waits, wait_kinds = _apart(*joined(lanes.waits, 3))
        sources, targets, kinds = joined(lanes.links, 3)
        targets = self._outside_waits(targets, self.waits.ends)
        # Clocks disagree a little, and a thread may wake before the end of what it waited for is recorded.
        sources = self._outside_waits(sources - np.maximum(sources % stride - targets % stride + 1, 0))
        earlier, later = joined(lanes.wraps, 2)
        wraps = self._outside_waits(earlier), self._outside_waits(later, self.waits.ends)
        marks = [self._outside_waits(it, self.waits.ends) for it in (*lanes.marks, *lanes.exits)]
        self._sorted = positions = merged(self.waits.starts, self.waits.ends, sources, targets, *wraps, *marks)
        order = np.argsort(positions % stride, kind="stable")
        self.positions, self._numbers = positions[order], np.argsort(order)
        self._times = self.positions % stride
        self._wraps = self.nodes(wraps[0]), self.nodes(wraps[1])

        follows = np.flatnonzero(np.diff(positions // stride) == 0)
        wait = np.searchsorted(self.waits.ends, positions[follows + 1])
        own_kinds = np.where(pick(np.append(self.waits.ends, 0), wait) == positions[follows + 1], wait, NONE)
        targets = np.r_[self._numbers[follows + 1], self.nodes(targets)]
        order = np.argsort(targets, kind="stable")  # a node's edge along its own lane comes first
        self._targets, self._sources = targets[order], np.r_[self._numbers[follows], self.nodes(sources)][order]
        self._kinds, self._is_own = np.r_[pick(wait_kinds, own_kinds), kinds][order], order < len(follows)
        self._is_entry = np.bincount(self._targets, minlength=len(positions)) == 0
        self._find_lags()

    def nodes(self, positions: Integers) -> Integers:
        """The last node at or before each."""
        return self._numbers[np.maximum(np.searchsorted(self._sorted, positions, "right") - 1, 0)]

    def _outside_waits(self, positions: Integers, instead: Integers | None = None) -> Integers:
        """One that is inside a wait moves to its start, or to `instead`."""
        last = np.searchsorted(self.waits.starts, positions) - 1
        is_inside = positions < pick(self.waits.ends, last)
        return np.where(is_inside, pick(self.waits.starts if instead is None else instead, last), positions)

    def _find_lags(self) -> None:
        """What came last before a node has all the time until it. The rest would need as long as is usual for them."""
        slack = self._times[self._targets] - self._times[self._sources]
        slack[self._kinds == Kind.OUTSIDE] = 0
        classes = 2 * (self._kinds + 1) + self._is_own
        usual = np.zeros(len(slack), np.int64)
        for _ in range(2):  # what came last depends a little on what is usual
            last = self._last_of_each(usual - slack)
            chosen = last[last >= 0]
            # A device that is this late was busy with something unseen, which is no latency.
            chosen = chosen[(slack[chosen] < LONG_GAP_NS) | (self._kinds[chosen] > Kind.QUEUE)]
            medians: dict[Hashable, int] = {2 * (kind + 1) + own: ns for (kind, own), ns in _USUAL_LAG_NS.items()}
            medians |= pd.Series(slack[chosen]).groupby(classes[chosen]).median().astype(np.int64).to_dict()
            usual = np.array([medians.get(it, NONE) for it in range(2 * len(Kind) + 2)])[classes]
            least = slack[self._last_of_each(-slack)[self._targets]]
            usual = np.where(self._kinds == NONE, slack, np.where(usual == NONE, least, usual))
        self._last = last
        is_last = last[self._targets] == np.arange(len(slack))
        self._usual, self._recorded = usual, np.where(is_last, slack, np.minimum(usual, slack))

    def _last_of_each(self, arrivals: npt.NDArray[np.int64 | np.float64]) -> Integers:
        """For each node, the edge that arrives last, or NONE."""
        latest = np.full(len(self.positions), -np.inf)
        np.maximum.at(latest, self._targets, arrivals.astype(np.float64))
        edges = np.flatnonzero(arrivals == latest[self._targets])[::-1]
        last = np.full(len(self.positions), NONE)
        last[self._targets[edges]] = edges
        return last

    def recorded_path(self, nodes: Integers, since: Integers) -> list[tuple[Integers, Integers]]:
        """For each node, the positions between which the path to it runs, in order, from that time on the axis."""
        before, times, paths = pick(self._sources, self._last).tolist(), self._times.tolist(), []
        for node, since_ns in zip(nodes.tolist(), since.tolist(), strict=True):
            passed = []
            while node != NONE and times[node] > since_ns:
                passed.append(node)
                node = before[node]
            found = np.array(passed[::-1], np.int64)
            ends = self.positions[found]
            paths.append((ends - np.diff(self._times[found], prepend=since_ns), ends))
        return paths

    def at_work(self) -> Intervals:
        """All that a change can act on: each lane from its first node to its last, less the waits for other lanes."""
        own = self.positions[self._sources[self._is_own]], self.positions[self._targets[self._is_own]]
        idle = Intervals.between(self.waits.starts, self.waits.ends - self.lags(self.waits.ends))
        return Intervals.between(*own) - idle

    def lags(self, positions: Integers) -> Integers:
        """How long after the last thing that it waited for each of these nodes was reached."""
        return pick(self._recorded, self._last[self.nodes(positions)], 0)

    def replay(
        self,
        ends: Integers,
        scaling: Scaling = UNCHANGED,
        *,
        repeats: bool,
        holds: Mapping[Kind, float] | None = None,
        derived: bool = False,
    ) -> Replay:
        """How long it takes until all of the positions `ends` are reached.

        With `repeats`, the steps are run round after round, and this is the time for a round of the slowest lane. A
        host's lead over its device, or a loader's store of batches, would hide a slower lane for only so long.
        `holds` gives the share of each kind of wait that is left. `derived` forgets how long each wait took to end.
        """
        lags = self._usual if derived else self._recorded
        targets, exits = self.positions[self._targets], self.nodes(ends)
        lengths = scaling.lengths(targets - lags, targets)
        shares = np.array([*((holds or {}).get(kind, 1.0) for kind in Kind), 1.0])[self._kinds]
        shares = np.where(self._is_own, 1.0, shares)
        edges = [column.data for column in (self._sources, self._targets, lengths, shares)]
        entries = np.maximum(self._times - self._first, 0.0) * (self._is_entry & (not repeats))
        times = _run(entries, *edges)
        reached = [times[exits]]
        # Workers that take turns make some rounds longer than others, so a small graph gets many.
        for _ in range(np.clip(_EDGES_REPLAYED // len(lengths), *_ROUNDS) - 1 if repeats else 0):
            entries = np.zeros(len(times))
            np.maximum.at(entries, self._wraps[1], times[self._wraps[0]])
            times = _run(entries, *edges)
            reached.append(times[exits])
        settled = len(reached) // 2
        took = (reached[-1] - reached[-1 - settled]) / settled if repeats else reached[0]
        arrivals = np.where(shares > 0, np.minimum(times[self._sources] + lengths, times[self._targets]), -1)
        last = np.where(entries < times, self._last_of_each(arrivals), NONE)
        node = int(exits[np.argmax(np.where(took >= _AS_SLOW * took.max(), times[exits], -1))])
        passed, edge_of, source_of = [], last.data, edges[0]
        while (edge := edge_of[node]) != NONE:
            passed.append(edge)
            node = source_of[edge]
        return Replay(float(took.max()), Intervals.ending_at(targets[passed], lags[passed]))


def _run(entries: Floats, *edges: memoryview) -> Floats:
    times = entries.tolist()
    for source, target, length, share in zip(*edges, strict=True):
        if (late := times[source] + length - times[target]) > 0:
            times[target] += late * share
    return np.array(times)


def _apart(starts: Integers, ends: Integers, kinds: Integers) -> tuple[Intervals, Integers]:
    """Waits that overlap become one, of the first one's kind. Those that only touch stay apart."""
    order = np.argsort(starts, kind="stable")
    starts, reach = starts[order], np.maximum.accumulate(ends[order])
    is_first = starts >= np.r_[0, reach][:-1]
    return Intervals(starts[is_first], reach[np.roll(is_first, -1)]), kinds[order][is_first]
