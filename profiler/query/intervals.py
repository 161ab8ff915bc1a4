"""Sets of moments, as sorted intervals that do not touch. All arithmetic is in int64."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from optap.util.arrays import Flags, Integers

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Intervals:
    starts: Integers
    ends: Integers

    @classmethod
    def union(cls, starts: Integers, ends: Integers) -> Intervals:
        # Sorted apart, an end that precedes the next start is a moment at which nothing is open.
        starts, ends = _sorted(starts), _sorted(ends)
        if len(starts) == 0:
            return cls(starts, ends)
        breaks = starts[1:] > ends[:-1]
        return cls(starts[np.r_[True, breaks]], ends[np.r_[breaks, True]])

    @classmethod
    def of(cls, rows: pd.DataFrame) -> Intervals:
        return cls.union(*bounds(rows))

    @classmethod
    def between(cls, starts: npt.ArrayLike, ends: npt.ArrayLike) -> Intervals:
        """Like `union`, but leaves out intervals that are empty or end before they start."""
        begun, ended = np.asarray(starts, np.int64), np.asarray(ends, np.int64)
        return cls.union(begun[ended > begun], ended[ended > begun])

    @classmethod
    def ending_at(cls, ends: npt.ArrayLike, lengths: npt.ArrayLike) -> Intervals:
        return cls.between(np.asarray(ends, np.int64) - np.asarray(lengths).astype(np.int64), ends)

    @classmethod
    def overlaps(cls, starts: Integers, ends: Integers) -> Intervals:
        """The moments that are in at least two of these intervals."""
        return cls.between(_sorted(starts)[1:], _sorted(ends)[:-1])

    def __or__(self, other: Intervals) -> Intervals:
        return self.between(np.r_[self.starts, other.starts], np.r_[self.ends, other.ends])

    def __and__(self, other: Intervals) -> Intervals:
        return self.overlaps(np.r_[self.starts, other.starts], np.r_[self.ends, other.ends])

    def __sub__(self, other: Intervals) -> Intervals:
        if not len(self.starts) or not len(other.starts):
            return self
        return self & self.between(np.r_[self.starts[0], other.ends], np.r_[other.starts, self.ends[-1]])

    @property
    def total_ns(self) -> int:
        return int((self.ends - self.starts).sum())

    def gaps(self) -> Intervals:
        return Intervals(self.ends[:-1], self.starts[1:])

    def within(self, starts: Integers, ends: Integers) -> Integers:
        """How much of each given interval lies in this set."""
        return self._before(ends) - self._before(starts)

    def overlap_ns(self, other: Intervals) -> int:
        return int(self.within(other.starts, other.ends).sum())

    def contains(self, moments: npt.ArrayLike) -> Flags:
        at = np.asarray(moments, np.int64)
        return np.searchsorted(self.starts, at, "right") > np.searchsorted(self.ends, at, "right")

    def advance(self, starts: Integers, amounts: Integers) -> Integers:
        """The moment at which that much of this set has passed since each start, or the set's end."""
        if not len(self.starts):
            return starts
        passed = np.cumsum(self.ends - self.starts)
        wanted = np.minimum(self._before(starts) + amounts, passed[-1])
        last = np.searchsorted(passed, wanted)
        reached: Integers = np.maximum(self.ends[last] - (passed[last] - wanted), starts)
        return reached

    def _before(self, moments: Integers) -> Integers:
        if len(self.starts) == 0:
            return np.zeros(len(moments), np.int64)
        last_begun = np.maximum(np.searchsorted(self.starts, moments, "right") - 1, 0)
        lengths = self.ends - self.starts
        before: Integers = (np.cumsum(lengths) - lengths)[last_begun]
        before += np.clip(moments - self.starts[last_begun], 0, lengths[last_begun])
        return before


NEVER = Intervals(np.empty(0, np.int64), np.empty(0, np.int64))


def bounds(rows: pd.DataFrame | pa.Table) -> tuple[Integers, Integers]:
    starts = np.asarray(rows["start_ns"].to_numpy(), np.int64)
    return starts, starts + np.asarray(rows["duration_ns"].to_numpy(), np.int64)


def _sorted(moments: Integers) -> Integers:
    return np.sort(moments, kind="stable")  # which merges the runs that are in order already
