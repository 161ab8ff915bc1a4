"""Arithmetic on sets of moments, with which findings share out a run's time."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from optap.query.intervals import Intervals
from optap.util.arrays import Flags, Integers

NEVER = Intervals(np.empty(0, np.int64), np.empty(0, np.int64))


def between(starts: npt.ArrayLike, ends: npt.ArrayLike) -> Intervals:
    begun, ended = np.asarray(starts, np.int64), np.asarray(ends, np.int64)
    return Intervals.union(begun[ended > begun], ended[ended > begun])


def either(*sets: Intervals) -> Intervals:
    return between(np.concatenate([each.starts for each in sets]), np.concatenate([each.ends for each in sets]))


def doubled(starts: Integers, ends: Integers) -> Intervals:
    """The moments in which at least two of the stretches are open."""
    return between(np.sort(starts)[1:], np.sort(ends)[:-1])


def both(some: Intervals, others: Intervals) -> Intervals:
    return doubled(np.r_[some.starts, others.starts], np.r_[some.ends, others.ends])


def without(some: Intervals, others: Intervals) -> Intervals:
    if not len(some.starts) or not len(others.starts):
        return some
    return both(some, between(np.r_[some.starts[0], others.ends], np.r_[others.starts, some.ends[-1]]))


def last_parts(ends: npt.ArrayLike, lengths: npt.ArrayLike) -> Intervals:
    """Stands for making each of some tasks shorter by that much."""
    moments = np.asarray(ends, np.int64)
    return between(moments - np.asarray(lengths).astype(np.int64), moments)


def share_of(whole: Intervals, share: float) -> Intervals:
    return last_parts(whole.ends, (whole.ends - whole.starts) * share)


def first_of(whole: Intervals, starts: Integers, amounts: Integers) -> Integers:
    """The moment at which that much of the set has passed since each start, or the set's end."""
    if not len(whole.starts):
        return starts
    passed = np.cumsum(whole.ends - whole.starts)
    wanted = np.minimum(whole.within(np.full(len(starts), whole.starts[0]), starts) + amounts, passed[-1])
    piece = np.searchsorted(passed, wanted)
    reached: Integers = np.maximum(whole.ends[piece] - (passed[piece] - wanted), starts)
    return reached


def contains(whole: Intervals, moments: npt.ArrayLike) -> Flags:
    at = np.asarray(moments, np.int64)
    return np.searchsorted(whole.starts, at, "right") > np.searchsorted(whole.ends, at, "right")
