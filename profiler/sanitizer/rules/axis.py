"""Places accesses on one axis, so that two which share a byte overlap there, and few others do."""

from __future__ import annotations

import numpy as np

from optap.sanitizer.arrays import on_one_axis
from optap.util.arrays import Flags, Integers


def cluster_starts(low: Integers, high: Integers) -> Flags:
    """Of ranges sorted by `low`, those that nothing before them reaches."""
    begins = np.ones(len(low), np.bool_)
    begins[1:] = low[1:] >= np.maximum.accumulate(high)[:-1]
    return begins


def lay_out(
    memories: Integers, starts: Integers, ends: Integers, lengths: Integers, steps: Integers
) -> tuple[Integers, Integers]:
    """`lengths` and `steps` are those of strided accesses' runs, and 0 for other accesses.

    The column tiles of a matrix all lie across each other, and trying each against each would take quadratic time.
    So where a cluster is nothing but such tiles, they are placed by their offset within a row.
    """
    low, high = on_one_axis(memories, starts, ends)
    if not steps.any():
        return low, high
    order = np.argsort(low)
    begins, clusters = cluster_starts(low[order], high[order]), np.empty(len(low), np.int64)
    firsts, clusters[order] = np.flatnonzero(begins), np.cumsum(begins) - 1

    def least(values: Integers) -> Integers:
        return np.minimum.reduceat(values[order], firsts)[clusters]

    offsets = (starts - least(starts)) % np.maximum(steps, 1)
    is_tile = (steps > 0) & (steps == least(steps)) & (offsets + lengths <= steps) & (starts < least(ends))
    if not (are_tiles := least(is_tile.astype(np.int64)) > 0).any():
        return low, high
    return on_one_axis(clusters, np.where(are_tiles, offsets, starts), np.where(are_tiles, offsets + lengths, ends))
