"""Array operations that the checks share."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from optap.util.arrays import Flags, Integers

Numbers = npt.NDArray[Any]

NEVER = np.iinfo(np.int64).max


def number_distinct(*columns: Numbers) -> Integers:
    """Numbers the distinct rows of these columns from 0, in order of first appearance."""
    codes, count = np.zeros(len(columns[0]), np.int64), 1
    for column in columns:
        if not len(column) or (low := int(column.min())) == (high := int(column.max())):
            continue
        if (span := high - low + 1) < 2**31:
            digits = column.astype(np.int64) - low
        else:
            digits, span = pd.factorize(column)[0], len(column)
        if count * span >= 2**63:
            codes, count = pd.factorize(codes)[0], len(codes)
        codes, count = codes * span + digits, count * span
    return pd.factorize(codes)[0] if count > 1 else codes


def first_of_each(numbers: Integers) -> Integers:
    """Where each number from `number_distinct` first appears."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(numbers), prepend=-1))


def starts_of_runs(values: Numbers) -> Flags:
    starts = np.ones(len(values), np.bool_)
    starts[1:] = values[1:] != values[:-1]
    return starts


def places_in_runs(counts: Numbers) -> Integers:
    """0, 1, ... for each count in turn: what tells apart the copies that np.repeat makes."""
    places: Integers = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
    return places


def on_one_axis(memories: Numbers, starts: Numbers, ends: Numbers) -> tuple[Integers, Integers]:
    """Lays the ranges of separate memories far apart on one axis. Order and overlap are kept, lengths are not."""
    codes, addresses = pd.factorize(np.concatenate([starts, ends]))
    ranks = np.empty(len(addresses), np.int64)
    ranks[np.argsort(addresses)] = np.arange(len(addresses))
    bases = memories.astype(np.int64) << 32
    return bases + ranks[codes[: len(starts)]], bases + ranks[codes[len(starts) :]]


def range_maxima(values: Integers, firsts: Integers, ends: Integers) -> Integers:
    """The largest of values[first:end] for each range. None may be empty."""
    maxima, table = np.empty(len(firsts), np.int64), values
    for width, chosen in _by_width(firsts, ends):
        if width > 1:
            table = np.maximum(table[: -width // 2], table[width // 2 :])
        maxima[chosen] = np.maximum(table[firsts[chosen]], table[ends[chosen] - width])
    return maxima


def lowest_covering(size: int, firsts: Integers, ends: Integers, values: Integers) -> Integers:
    """For each of `size` places, the lowest value among the ranges that hold it, or NEVER."""
    table = np.full(size, NEVER)
    for width, chosen in reversed(list(_by_width(firsts, ends))):
        np.minimum.at(table, firsts[chosen], values[chosen])
        np.minimum.at(table, ends[chosen] - width, values[chosen])
        if half := width // 2:
            table[half:] = np.minimum(table[half:], table[:-half])
    return table


def _by_width(firsts: Integers, ends: Integers) -> Iterator[tuple[int, Integers]]:
    """Each power of two, with the ranges that two blocks of that width cover exactly."""
    levels = np.frexp(ends - firsts)[1] - 1
    for level in range(levels.max(initial=-1) + 1):
        yield 1 << level, np.flatnonzero(levels == level)


def cluster_starts(low: Integers, high: Integers) -> Flags:
    """Of ranges sorted by `low`, those that nothing before them reaches."""
    begins = np.ones(len(low), np.bool_)
    begins[1:] = low[1:] >= np.maximum.accumulate(high)[:-1]
    return begins


def lay_out(
    memories: Integers, starts: Integers, ends: Integers, lengths: Integers, steps: Integers
) -> tuple[Integers, Integers]:
    """Places accesses on one axis, so that two which share a byte overlap there, and few others do.

    `lengths` and `steps` are those of strided accesses' runs, and 0 for other accesses.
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
