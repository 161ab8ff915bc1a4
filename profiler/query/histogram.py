"""Percentiles of durations in bounded memory."""

from __future__ import annotations

import numpy as np

from optap.util.arrays import Integers, factorize

# Each bucket is 1% wider than the last, so any value in a bucket is within 1% of any other.
_BUCKETS_PER_LOG = 1 / np.log(1.01)
_BUCKET_BITS = 13
_MERGE_ROWS = 1 << 18
_COMBINE = {"min_ns": (np.minimum, 2**63 - 1), "max_ns": (np.maximum, -(2**63))}

_Columns = dict[str, Integers]


class DurationHistogram:
    """One for each of some numbered groups. Only the buckets that are in use take memory."""

    def __init__(self) -> None:
        self._partials: list[_Columns] = []
        self._merge_at = _MERGE_ROWS

    def add(self, codes: Integers, durations: Integers) -> None:
        if len(durations):
            keys = _buckets(durations)
            keys |= codes << _BUCKET_BITS
            self._keep(_by_key({"key": keys, "total_ns": durations, "min_ns": durations, "max_ns": durations}))

    def add_histogram(self, other: DurationHistogram, codes: Integers) -> None:
        """`codes` has this histogram's number for each of the other's groups."""
        for partial in other._partials:
            theirs, buckets = np.divmod(partial["key"], 1 << _BUCKET_BITS)
            self._keep({**partial, "key": codes[theirs] << _BUCKET_BITS | buckets})

    def stats(self, groups: int) -> _Columns:
        """A value for each group, which is 0 if it has no durations."""
        names = ["calls", "total_ns", "min_ns", "max_ns", "p50_ns", "p99_ns"]
        stats = {name: np.zeros(groups, np.int64) for name in names}
        if not self._partials:
            return stats
        merged = self._merged()
        order = np.argsort(merged["key"])
        buckets = {name: values.take(order) for name, values in merged.items()}
        codes, firsts = np.unique(buckets.pop("key") >> _BUCKET_BITS, return_index=True)
        for name, values in buckets.items():
            stats[name][codes] = _COMBINE.get(name, (np.add, 0))[0].reduceat(values, firsts)
        calls_so_far = np.cumsum(buckets["calls"])
        calls_before = calls_so_far[firsts] - buckets["calls"][firsts]
        for percent in (50, 99):
            nearest_rank = -(-stats["calls"][codes] * percent // 100)
            bucket = np.searchsorted(calls_so_far, calls_before + nearest_rank)
            stats[f"p{percent}_ns"][codes] = buckets["total_ns"][bucket] // buckets["calls"][bucket]
        return stats

    def _keep(self, partial: _Columns) -> None:
        self._partials.append(partial)
        if sum(len(each["key"]) for each in self._partials) > self._merge_at:
            self._partials = [self._merged()]
            self._merge_at = max(_MERGE_ROWS, 2 * len(self._partials[0]["key"]))

    def _merged(self) -> _Columns:
        return _by_key({name: np.concatenate([each[name] for each in self._partials]) for name in self._partials[0]})


def _buckets(durations: Integers) -> Integers:
    scaled = np.maximum(durations, 0.5)
    np.log(scaled, out=scaled)
    scaled *= _BUCKETS_PER_LOG
    scaled += 100
    return scaled.astype(np.int64)


def _by_key(rows: _Columns) -> _Columns:
    """A row for each key, in a third of the time that Arrow's group_by takes. Without `calls`, each row is one."""
    codes, keys = factorize(rows["key"])
    places = codes.astype(np.intp)
    grouped = {"key": keys} if "calls" in rows else {"key": keys, "calls": np.bincount(places)}
    for name in rows.keys() - {"key"}:
        combine, neutral = _COMBINE.get(name, (np.add, 0))
        grouped[name] = np.full(len(keys), neutral, np.int64)
        combine.at(grouped[name], places, rows[name])
    return grouped
