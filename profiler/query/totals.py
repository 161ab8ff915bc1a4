"""Sums and duration statistics by key, for rows that come in batches or partitions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import numpy.typing as npt
import pandas as pd
import pyarrow as pa

from optap.query.grouping import Groups
from optap.query.histogram import DurationHistogram
from optap.util.arrays import Integers, raw_values

OTHER_NAMES = "(other names)"

Key = tuple[str | None, ...]


class Totals:
    """Each key, of one or more texts, gets a code, under which values are added. Totals merge with + in any order.

    Past `max_keys`, further keys share the key OTHER_NAMES, which bounds the memory of a live table.
    """

    def __init__(self, keys: Sequence[str], sums: Sequence[str] = (), max_keys: int | None = None) -> None:
        self._keys, self._max_keys = list(keys), max_keys
        self._codes: dict[Key, int] = {}
        self._sums = {name: np.zeros(0, np.int64) for name in sums}
        self._durations = DurationHistogram()

    def codes_of(self, keys: Iterable[Key]) -> Integers:
        keys, known = list(keys), self._codes
        codes = list(map(known.get, keys))
        if None in codes:
            codes = list(map(self._code, keys))
            for name, sums in self._sums.items():
                self._sums[name] = np.concatenate([sums, np.zeros(len(known) - len(sums), np.int64)])
        return np.array(codes, np.int64)

    def codes(self, rows: pd.DataFrame) -> Integers:
        """One for each row."""
        groups = Groups(rows, self._keys)
        return self.codes_of(groups.tuples())[groups.codes]

    def name_codes(self, names: pa.DictionaryArray) -> Integers:
        """The same for a key of one column with no nulls, at the speed that a live run needs."""
        indices, codes = raw_values(names).astype(np.intp), np.zeros(len(names.dictionary), np.int64)
        codes[indices] = 1
        used, texts = np.flatnonzero(codes), names.dictionary
        codes[used] = self.codes_of(zip((texts if len(used) == len(texts) else texts.take(used)).to_pylist()))
        return codes.take(indices)

    def add_durations(self, codes: Integers, durations: npt.ArrayLike) -> None:
        self._durations.add(codes, np.asarray(durations, np.int64))

    def add_sums(self, codes: Integers, **sums: npt.ArrayLike) -> None:
        for name, values in sums.items():
            np.add.at(self._sums[name], codes, np.asarray(values, np.int64))

    def __add__(self, other: Totals) -> Totals:
        merged = Totals(self._keys, list(self._sums), self._max_keys)
        for part in (self, other):
            codes = merged.codes_of(part._codes)
            merged.add_sums(codes, **part._sums)
            merged._durations.add_histogram(part._durations, codes)
        return merged

    def sums(self) -> Iterator[tuple[Key, list[int]]]:
        return zip(self._codes, np.column_stack(list(self._sums.values())).tolist(), strict=True)

    def frame(self) -> pd.DataFrame:
        """A row per key, in their order, with calls, total_ns, min_ns, max_ns, p50_ns, p99_ns and the sums."""
        keys = {name: categorical([key[place] for key in self._codes]) for place, name in enumerate(self._keys)}
        totals = pd.DataFrame({**keys, **self._durations.stats(len(self._codes)), **self._sums})
        return totals.sort_values(self._keys, na_position="first", ignore_index=True)

    def _code(self, key: Key) -> int:
        if self._max_keys is not None and len(self._codes) >= self._max_keys and key not in self._codes:
            key = (OTHER_NAMES,) * len(key)
        return self._codes.setdefault(key, len(self._codes))


def categorical(texts: Sequence[str | None]) -> pd.Categorical:
    return pd.Categorical(
        np.array(texts, object), pd.Index(sorted({text for text in texts if text is not None}), dtype=str)
    )
