"""Durations and sums under a key of several text columns. Partial totals merge in any order."""

from __future__ import annotations

import json
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt
import pandas as pd

from optap.query.grouping import Groups, sum_by
from optap.query.histogram import DurationHistogram
from optap.util.arrays import Integers, text_array


class Totals:
    def __init__(self, keys: Sequence[str], sums: Sequence[str]) -> None:
        self._keys = list(keys)
        self._codes: dict[str, int] = {}  # a key's values, as JSON, to its place in the sums
        self._sums = {name: np.zeros(0, np.int64) for name in sums}
        self._tally = DurationHistogram()

    def codes(self, rows: pd.DataFrame) -> Integers:
        groups = Groups(rows, self._keys)
        keys = groups.keys.astype(object).itertuples(index=False)
        labels = [json.dumps([text if isinstance(text, str) else None for text in key]) for key in keys]
        return self._codes_of(labels)[groups.codes]

    def add(self, rows: pd.DataFrame, durations: npt.ArrayLike, **sums: npt.ArrayLike) -> None:
        codes = self.codes(rows)
        self._tally.add(text_array(codes, list(self._codes)), np.asarray(durations, np.int64))
        self.add_sums(codes, **sums)

    def add_sums(self, codes: Integers, **sums: npt.ArrayLike) -> None:
        for name, values in sums.items():
            self._sums[name] += sum_by(codes, values, len(self._codes))

    def __add__(self, other: Totals) -> Totals:
        merged = Totals(self._keys, list(self._sums))
        merged._tally = self._tally + other._tally
        for part in (self, other):
            merged.add_sums(merged._codes_of(list(part._codes)), **part._sums)
        return merged

    def frame(self) -> pd.DataFrame:
        """In the order of the keys: they, the columns of `DurationHistogram.frame`, and the sums."""
        labels = list(self._codes)
        keys = pd.DataFrame([json.loads(label) for label in labels], columns=self._keys, dtype=object)
        totals = keys.astype("category").join(self._tally.frame().reindex(labels, fill_value=0).reset_index(drop=True))
        return totals.assign(**self._sums).sort_values(self._keys, na_position="first", ignore_index=True)

    def _codes_of(self, labels: Sequence[str]) -> Integers:
        codes = [self._codes.setdefault(label, len(self._codes)) for label in labels]
        self._sums = {name: np.pad(sums, (0, len(self._codes) - len(sums))) for name, sums in self._sums.items()}
        return np.array(codes, np.int64)
