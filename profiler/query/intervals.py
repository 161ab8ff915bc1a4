"""Sets of moments, as sorted intervals that do not touch. All arithmetic is in int64."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from optap.util.arrays import Integers


@dataclass(frozen=True, eq=False)
class Intervals:
    starts: Integers
    ends: Integers

    @classmethod
    def union(cls, starts: Integers, ends: Integers) -> Intervals:
        # Sorted apart, an end that precedes the next start is a moment at which nothing is open.
        starts, ends = np.sort(starts), np.sort(ends)
        if len(starts) == 0:
            return cls(starts, ends)
        breaks = starts[1:] > ends[:-1]
        return cls(starts[np.r_[True, breaks]], ends[np.r_[breaks, True]])

    @classmethod
    def of(cls, rows: pd.DataFrame) -> Intervals:
        return cls.union(*bounds(rows))

    @property
    def total_ns(self) -> int:
        return int((self.ends - self.starts).sum())

    def gaps(self) -> Intervals:
        return Intervals(self.ends[:-1], self.starts[1:])

    def within(self, starts: Integers, ends: Integers) -> Integers:
        """How much of each given stretch lies in this set."""
        return self._before(ends) - self._before(starts)

    def overlap_ns(self, other: Intervals) -> int:
        return int(self.within(other.starts, other.ends).sum())

    def _before(self, moments: Integers) -> Integers:
        if len(self.starts) == 0:
            return np.zeros(len(moments), np.int64)
        last_begun = np.maximum(np.searchsorted(self.starts, moments, "right") - 1, 0)
        lengths = self.ends - self.starts
        before: Integers = (np.cumsum(lengths) - lengths)[last_begun]
        before += np.clip(moments - self.starts[last_begun], 0, lengths[last_begun])
        return before


def bounds(rows: pd.DataFrame | pa.Table) -> tuple[Integers, Integers]:
    starts = np.asarray(rows["start_ns"].to_numpy(), np.int64)
    return starts, starts + np.asarray(rows["duration_ns"].to_numpy(), np.int64)
