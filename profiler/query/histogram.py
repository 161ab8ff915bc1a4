"""Durations by name, with sums and a histogram. Partial tallies merge in any order."""

from __future__ import annotations

import copy
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from optap.util.arrays import Integers, factorize, raw_values

# Each bucket is 1% wider than the last, so any value in a bucket is within 1% of any other.
_BUCKETS_PER_LOG = 1 / np.log(1.01)
_BUCKET_BITS = 13
_MERGE_ROWS = 1 << 18
_EXTREMES = {"min_ns": (np.minimum, 2**63 - 1), "max_ns": (np.maximum, -(2**63))}

OTHER_NAMES = "(other names)"

_Columns = dict[str, Integers]


class DurationHistogram:
    """Past `max_names`, further names are counted together, which bounds the memory of a live tally."""

    def __init__(self, sums: Sequence[str] = (), max_names: int | None = None) -> None:
        self._sums = ["calls", "total_ns", *sums]
        self._max_names = max_names
        self._codes: dict[str, int] = {}
        self._partials: list[_Columns] = []
        self._merge_at = _MERGE_ROWS

    def add(self, names: pa.DictionaryArray, durations: Integers, **sums: Integers) -> None:
        """A row whose `calls` is 0 adds only to the other sums, and its duration should be 0."""
        if len(durations) == 0:
            return
        codes = np.array([self._code(name) for name in names.dictionary.to_pylist()], np.int64)
        keys = (codes << _BUCKET_BITS).take(raw_values(names)) | _buckets(durations)
        rows = {"key": keys, "total_ns": durations, **sums, "min_ns": durations, "max_ns": durations}
        self._keep(_by_key(rows))

    def __add__(self, other: DurationHistogram) -> DurationHistogram:
        merged = copy.copy(self)
        merged._codes, merged._partials = dict(self._codes), list(self._partials)
        recoded = np.array([merged._code(name) for name in other._codes], np.int64) << _BUCKET_BITS
        for partial in other._partials:
            codes, buckets = np.divmod(partial["key"], 1 << _BUCKET_BITS)
            merged._keep({**partial, "key": recoded[codes] | buckets})
        return merged

    def frame(self) -> pd.DataFrame:
        """A row per name, indexed by it: calls, the sums, min_ns, max_ns, p50_ns and p99_ns."""
        columns = [*self._sums, "min_ns", "max_ns", "p50_ns", "p99_ns"]
        if not self._partials:
            return pd.DataFrame(columns=columns, dtype=np.int64)
        merged = self._merged()
        order = np.argsort(merged["key"])
        buckets = {name: values.take(order) for name, values in merged.items()}
        codes, firsts = np.unique(buckets["key"] >> _BUCKET_BITS, return_index=True)
        result = {name: np.add.reduceat(buckets[name], firsts) for name in self._sums}
        result["min_ns"] = np.minimum.reduceat(buckets["min_ns"], firsts)
        result["max_ns"] = np.maximum.reduceat(buckets["max_ns"], firsts)
        calls_so_far = np.cumsum(buckets["calls"])
        calls_before = calls_so_far[firsts] - buckets["calls"][firsts]
        for percent in (50, 99):
            nearest_rank = -(-result["calls"] * percent // 100)
            bucket = np.searchsorted(calls_so_far, calls_before + nearest_rank)
            mean_ns = buckets["total_ns"][bucket] // np.maximum(buckets["calls"][bucket], 1)
            result[f"p{percent}_ns"] = np.where(result["calls"] > 0, mean_ns, 0)
        names = list(self._codes)
        return pd.DataFrame(result, index=[names[code] for code in codes], columns=columns)

    def _keep(self, partial: _Columns) -> None:
        self._partials.append(partial)
        if sum(len(each["key"]) for each in self._partials) > self._merge_at:
            self._partials = [self._merged()]
            self._merge_at = max(_MERGE_ROWS, 2 * len(self._partials[0]["key"]))

    def _code(self, name: str) -> int:
        if name not in self._codes and self._max_names is not None and len(self._codes) >= self._max_names:
            name = OTHER_NAMES
        return self._codes.setdefault(name, len(self._codes))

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
        combine, neutral = _EXTREMES.get(name, (np.add, 0))
        grouped[name] = np.full(len(keys), neutral, np.int64)
        combine.at(grouped[name], places, rows[name])
    return grouped
