"""Time as pieces that do not overlap, in order: a frame of `start_ns`, `duration_ns` and integer labels.

Pieces are only ever cut and labelled, never dropped or resized, which is why the result adds up exactly.
"""

from __future__ import annotations

from enum import IntEnum, auto
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from optap.query.grouping import pick, sum_by
from optap.query.intervals import Intervals, bounds
from optap.util.arrays import Flags, Integers

NONE = -1


class Cause(IntEnum):
    """docs/explain.md says what each means."""

    COMPUTE = 0
    COMMUNICATION = auto()
    STRAGGLER = auto()
    COPY = auto()
    LAUNCH = auto()
    SYNC = auto()
    PYTHON = auto()
    GC = auto()
    GIL = auto()
    BLOCKED = auto()
    PREEMPTED = auto()
    COMPILE = auto()
    PROFILER = auto()
    HOST = auto()
    OTHER = auto()


CAUSES = tuple(cause.name.lower() for cause in Cause)


class Details:
    """Numbers the texts that pieces have as their `detail`."""

    def __init__(self) -> None:
        self.texts: dict[str, int] = {}

    def code(self, text: str) -> int:
        return self.texts.setdefault(text, len(self.texts))

    def codes(self, texts: pd.Series[Any]) -> Integers:
        """Of a categorical column."""
        return pick([*map(self.code, texts.cat.categories.tolist())], texts.cat.codes)


def rows_of(intervals: Intervals) -> pd.DataFrame:
    return pd.DataFrame({"start_ns": intervals.starts, "duration_ns": intervals.ends - intervals.starts})


def in_order(*parts: pd.DataFrame) -> pd.DataFrame:
    return pd.concat(parts).sort_values("start_ns", kind="stable", ignore_index=True)


def merged(*moments: npt.ArrayLike) -> Integers:
    """Like np.unique, but several times faster where each part is nearly in order."""
    edges: Integers = np.sort(np.concatenate(moments, dtype=np.int64), kind="stable")
    return np.delete(edges, np.flatnonzero(edges[1:] == edges[:-1]))


def cut(pieces: pd.DataFrame, *rows: pd.DataFrame) -> pd.DataFrame:
    """So that each piece is wholly inside or outside each of the rows."""
    edges = merged(*(edge for each in (pieces, *rows) for edge in bounds(each)))
    within = covering(pieces, edges[:-1])
    kept = within >= 0
    times, positions = {"start_ns": edges[:-1][kept], "duration_ns": np.diff(edges)[kept]}, within[kept]
    if np.array_equal(positions, np.arange(len(pieces))):
        return pieces.reset_index(drop=True)
    columns = {name: times[name] if name in times else pieces[name].array.take(positions) for name in pieces.columns}
    return pd.DataFrame(columns, copy=False)


def covering(rows: pd.DataFrame, moments: npt.ArrayLike) -> Integers:
    """The position of the row that is open at each moment, or NONE. Of several, the one that ends last."""
    starts, ends = bounds(rows)
    order = np.argsort(starts, kind="stable")
    reach = np.maximum.accumulate(ends[order])
    furthest = order[np.maximum.accumulate(np.where(np.diff(reach, prepend=0) > 0, np.arange(len(order)), 0))]
    moments = np.asarray(moments)
    begun = _count_up_to(starts[order], moments)
    return np.where(moments < np.r_[-1, reach].take(begun), np.r_[NONE, furthest].take(begun), NONE)


def _count_up_to(starts: Integers, moments: Integers) -> Integers:
    """Moments are mostly many and in order, and then it is faster to look the starts up among them."""
    if len(moments) <= len(starts) or (moments[1:] < moments[:-1]).any():
        return np.searchsorted(starts, moments, "right")
    return np.cumsum(np.bincount(np.searchsorted(moments, starts), minlength=len(moments) + 1)[:-1])


def label(pieces: pd.DataFrame, chosen: Flags, **labels: npt.ArrayLike) -> None:
    """Each label is one value, or one for every piece, chosen or not."""
    for name, values in labels.items():
        pieces[name] = np.where(chosen, np.asarray(values, np.int64), pieces[name].to_numpy())


def has_cause(pieces: pd.DataFrame, *causes: Cause) -> Flags:
    return np.isin(pieces["cause"].to_numpy(), causes)


def share_out(
    pieces: pd.DataFrame, groups: npt.ArrayLike, takers: npt.ArrayLike, weights: npt.ArrayLike
) -> tuple[pd.DataFrame, Integers]:
    """Divides each group's time among the takers of that group, in their order and by their weights.

    Returns the pieces, cut where the taker changes, and the position of each one's taker, or NONE.
    """
    groups, takers, weights = (np.asarray(each, np.int64) for each in (groups, takers, weights))
    # The pieces are laid end to end, group by group, and the takers' shares are marked off along that line.
    order = np.argsort(groups, kind="stable")
    groups, (starts, ends) = groups[order], (edge[order] for edge in bounds(pieces))
    along = np.r_[0, np.cumsum(ends - starts)]
    queue = np.flatnonzero((takers >= 0) & (weights > 0))
    queue = queue[np.argsort(takers[queue], kind="stable")]
    takers, taken = takers[queue], np.r_[0, np.cumsum(weights[queue])]
    first, after = (taken[np.searchsorted(takers, takers, side)] for side in ("left", "right"))
    begin, end = (along[np.searchsorted(groups, takers, side)] for side in ("left", "right"))
    marks = end - ((end - begin) * ((after - taken[1:]) / (after - first))).astype(np.int64)

    edges = merged(along, marks)
    piece, taker = np.searchsorted(along, edges[:-1], "right") - 1, np.searchsorted(marks, edges[:-1], "right")
    found = np.where(np.append(takers, -2)[taker] == groups[piece], np.append(queue, NONE)[taker], NONE)
    begun = starts[piece] + edges[:-1] - along[piece]
    by_time = np.argsort(begun, kind="stable")
    pieces = pieces.take(order[piece][by_time]).reset_index(drop=True)
    return pieces.assign(start_ns=begun[by_time], duration_ns=np.diff(edges)[by_time]), found[by_time]


def carve(pieces: pd.DataFrame, groups: Integers, amounts_ns: npt.ArrayLike) -> tuple[pd.DataFrame, Flags]:
    """Marks so much of each group's time, or all that it has. Each piece gives its share, from its start."""
    amounts = np.asarray(amounts_ns, np.int64)
    starts, ends = bounds(pieces)
    shares = np.minimum(amounts / np.maximum(sum_by(groups, ends - starts, len(amounts)), 1), 1)
    lengths = np.rint((ends - starts) * np.append(shares, 0)[groups]).astype(np.int64)
    marked = pd.DataFrame({"start_ns": starts, "duration_ns": lengths})[lengths > 0]
    pieces = cut(pieces, marked)
    return pieces, covering(marked, pieces["start_ns"]) >= 0
