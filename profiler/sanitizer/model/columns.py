"""Reads the columns of the ``mstx`` frame as plain numbers."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from optap.sanitizer.arrays import Numbers
from optap.sanitizer.interfaces import BY_KIND, CHOICES, ERROR
from optap.util.arrays import Integers

FARTHEST = 2**61  # addresses and sizes stop here, so that sums of a few cannot overflow


class TextNumbers:
    """Numbers texts across tables. Null is 0."""

    def __init__(self) -> None:
        self.texts: list[str | None] = [None]
        self._numbers: dict[str, int] = {}

    def number(self, text: str) -> int:
        if text not in self._numbers:
            self._numbers[text] = len(self.texts)
            self.texts.append(text)
        return self._numbers[text]


def numbers(table: pa.Table, name: str, texts: TextNumbers) -> Numbers:
    """A kind reads as its interface id, a choice as its number or one past the last, and other nulls as 0."""
    array = table[name].combine_chunks()
    if name == "kind":
        return _recoded(array, lambda kind: BY_KIND.get(kind, ERROR).id, ERROR.id)
    if choices := CHOICES.get(name):
        return _recoded(array, lambda text: choices.index(text) if text in choices else len(choices), len(choices))
    if pa.types.is_dictionary(array.type):
        return _recoded(array, texts.number, 0)
    found: Numbers = array.fill_null(False if pa.types.is_boolean(array.type) else 0).to_numpy(zero_copy_only=False)
    return found


def clamped(unsigned: Numbers) -> Integers:
    return np.minimum(unsigned.view(np.uint64), FARTHEST).view(np.int64)


def _recoded(array: pa.Array, number: Callable[[str], int], null: int) -> Numbers:
    codes = np.array([*map(number, array.dictionary.to_pylist()), null], np.int32)
    found: Numbers = codes[array.indices.fill_null(len(array.dictionary)).to_numpy()]
    return found
