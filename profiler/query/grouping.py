"""Grouping and look-ups on frames that are in memory, exact in int64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from optap.query.histogram import DurationHistogram
from optap.query.intervals import bounds
from optap.util.arrays import Flags, Integers

_TABLE_ENTRIES_PER_ID = 4  # up to here, filling a lookup table costs less than hashing


class Groups:
    """`keys` has a row per distinct key, null included, and `codes` gives each row's position in it."""

    def __init__(self, rows: pd.DataFrame, keys: Sequence[str]) -> None:
        self.codes = rank_rows([_comparable(rows[key]) for key in keys])
        member = np.zeros(self.codes.max(initial=-1) + 1, np.int64)
        member[self.codes] = np.arange(len(rows))
        self.keys = rows[list(keys)].take(member).reset_index(drop=True)

    def __len__(self) -> int:
        return len(self.keys)

    def tuples(self) -> list[tuple[Any, ...]]:
        """The keys, with None for a null."""
        return list(self.keys.astype(object).where(self.keys.notna(), None).itertuples(index=False, name=None))

    def sum(self, values: npt.ArrayLike) -> Integers:
        return sum_by(self.codes, values, len(self))

    def max(self, values: npt.ArrayLike) -> Integers:
        largest = np.full(len(self), np.iinfo(np.int64).min)
        np.maximum.at(largest, self.codes, np.asarray(values, np.int64))
        return largest

    def min(self, values: npt.ArrayLike) -> Integers:
        return -self.max(-np.asarray(values, np.int64))

    def last_by(self, *order: npt.ArrayLike) -> Integers:
        """Each group's row with the largest values, the first of them deciding first."""
        rows = np.arange(len(self.codes))
        for values in (*order, rows):
            own, codes = np.asarray(values)[rows], self.codes[rows]
            largest = np.empty(len(self), own.dtype)
            largest[codes] = own
            np.maximum.at(largest, codes, own)
            rows = rows[~(own < largest[codes])]
        return rows[np.argsort(self.codes[rows])]

    def duration_stats(self, durations: npt.ArrayLike) -> pd.DataFrame:
        """Calls, total, extremes and percentiles, from the histogram that all summaries use."""
        histogram = DurationHistogram()
        histogram.add(self.codes, np.asarray(durations, np.int64))
        return pd.DataFrame(histogram.stats(len(self)))

    def first_covered(self, rows: pd.DataFrame) -> tuple[Integers, Integers]:
        """Cuts from each row's interval what earlier rows of its group cover, so the rest adds up to their union."""
        starts, ends = bounds(rows)
        order = np.lexsort((starts, self.codes))
        codes = self.codes[order]
        reached = pd.Series(ends[order]).groupby(codes).cummax().to_numpy()
        follows = np.flatnonzero(codes[1:] == codes[:-1])
        starts = starts.copy()
        starts[order[follows + 1]] = np.maximum(starts[order[follows + 1]], reached[follows])
        return starts, np.maximum(starts, ends)


def sum_by(codes: npt.ArrayLike, values: npt.ArrayLike, count: int) -> Integers:
    """Rows whose code is -1 count nowhere. np.bincount would go through float64."""
    sums = np.zeros(count + 1, np.int64)
    np.add.at(sums, np.asarray(codes), np.asarray(values, np.int64))
    return sums[:count]


def pick(values: npt.ArrayLike, positions: npt.ArrayLike, default: int = -1) -> Integers:
    """The values at some positions, where position -1 gives the default."""
    picked: Integers = np.append(np.asarray(values, np.int64), default)[np.asarray(positions)]
    return picked


def pick_text(texts: pd.Series[Any], positions: npt.ArrayLike) -> pd.Series[Any]:
    return pd.Series(pd.Categorical.from_codes(pick(texts.cat.codes, positions), texts.cat.categories))


def locate(ids: npt.ArrayLike, wanted: npt.ArrayLike) -> Integers:
    """The position of each wanted id, or -1."""
    ids, wanted = np.asarray(ids), np.asarray(wanted)
    low, high = (int(ids.min()), int(ids.max())) if len(ids) and ids.dtype == wanted.dtype == np.int64 else (-1, -1)
    if low >= 0 and high - low < _TABLE_ENTRIES_PER_ID * len(ids):
        table = np.full(high - low + 3, -1)  # the ends take whatever is out of range
        table[ids[::-1] - (low - 1)] = np.arange(len(ids))[::-1]
        return np.asarray(table.take(wanted - (low - 1), mode="clip"))
    index = pd.Index(ids)
    if index.is_unique:  # as ids are, unless the session is damaged
        return np.asarray(index.get_indexer(pd.Index(wanted)), np.int64)
    firsts = np.flatnonzero(~index.duplicated())
    return pick(firsts, index[firsts].get_indexer(pd.Index(wanted)))


def locate_rows(known: pd.DataFrame, wanted: pd.DataFrame) -> Integers:
    """The same for keys of several columns: those of `known`."""
    codes = rank_rows([_joined(known[key], wanted[key]) for key in known.columns])
    return locate(codes[: len(known)], codes[len(known) :])


def distinct(*frames: pd.DataFrame) -> pd.DataFrame:
    rows = stack(*frames)
    return Groups(rows, list(rows.columns)).keys


def matches(texts: pd.Series[Any], test: Callable[[str], object]) -> Flags:
    """Tests each distinct text once. A null matches nothing."""
    by_code = np.array([*(bool(test(text)) for text in texts.cat.categories.tolist()), False])
    found: Flags = by_code[texts.cat.codes.to_numpy()]
    return found


def first_known(*texts: pd.Series[Any], default: str | None = None) -> pd.Series[Any]:
    """Per row, the first of several categorical columns that is not null."""
    categories = _categories_of(texts, *([] if default is None else [default]))
    codes = np.full(len(texts[0]), -1 if default is None else categories.get_loc(default))
    for column in reversed(texts):
        recoded = pick(categories.get_indexer(column.cat.categories), column.cat.codes)
        codes = np.where(recoded >= 0, recoded, codes)
    return pd.Series(pd.Categorical.from_codes(codes, categories), index=texts[0].index)


def stack(*frames: pd.DataFrame) -> pd.DataFrame:
    """Like pd.concat, but text stays categorical when the frames have different categories."""
    texts = [name for name, dtype in frames[0].dtypes.items() if isinstance(dtype, pd.CategoricalDtype)]
    dtypes = {name: pd.CategoricalDtype(_categories_of([frame[name] for frame in frames])) for name in texts}
    recoded = [
        frame.assign(**{str(name): frame[name].cat.set_categories(dtype.categories) for name, dtype in dtypes.items()})
        for frame in frames
    ]
    return pd.concat(recoded, ignore_index=True)


def ratio(amounts: npt.ArrayLike, per: npt.ArrayLike) -> npt.NDArray[np.float64]:
    """NaN where there is nothing to divide by."""
    divisor = np.asarray(per, np.float64)
    return np.asarray(amounts, np.float64) / np.where(divisor > 0, divisor, np.nan)


def largest_first(summary: pd.DataFrame, weight: npt.ArrayLike) -> pd.DataFrame:
    return summary.take(np.argsort(-np.asarray(weight), kind="stable")).reset_index(drop=True)


def _categories_of(columns: Sequence[pd.Series[Any]], *more: str) -> pd.Index[str]:
    return pd.Index(sorted(set(more).union(*(column.cat.categories.tolist() for column in columns))), dtype=str)


def rank_rows(columns: Sequence[npt.NDArray[Any]]) -> Integers:
    """Numbers the distinct rows in sorted order, as groupby().ngroup() does after a millisecond of setting up."""
    codes, count = np.zeros(len(columns[0]), np.int64), 1
    for column in columns:
        ranks, size = _ranks(column)
        if size > 1:
            codes, count = ranks if count == 1 else codes * size + ranks, count * size
        if count >= 2**31:  # or the next column could overflow
            codes, count = _ranks(codes)
    if count > len(codes):
        return _ranks(codes, gaps=False)[0]
    is_used = np.bincount(codes) > 0
    return codes if is_used.all() else (np.cumsum(is_used) - 1).take(codes)


def _ranks(values: npt.NDArray[Any], gaps: bool = True) -> tuple[Integers, int]:
    """Small numbers in the order of the values, and a bound on them. Integers that lie close need no hashing."""
    if gaps and values.dtype.kind in "ib" and len(values):
        low, high = int(values.min()), int(values.max())
        if high - low < len(values):
            return np.subtract(values, low, dtype=np.int64), high - low + 1
    ranks, known = pd.factorize(values, sort=True, use_na_sentinel=False)
    return ranks, len(known)


def _joined(first: pd.Series[Any], second: pd.Series[Any]) -> npt.NDArray[Any]:
    """Values that are equal where those of two columns are."""
    if not isinstance(first.dtype, pd.CategoricalDtype):
        return np.concatenate([first.to_numpy(), second.to_numpy()])
    recoded = first.cat.categories.get_indexer(second.cat.categories)
    return np.concatenate([first.cat.codes, pick(np.where(recoded < 0, -2, recoded), second.cat.codes)])


def _comparable(column: pd.Series[Any]) -> npt.NDArray[Any]:
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return column.to_numpy()
    # Alphabetical, so that a result does not depend on the order in which the rows were stored.
    return pick(np.argsort(column.cat.categories.argsort()), column.cat.codes)
