"""Cheap looks at a batch, for code that sees every record on its way out."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa

from optap.frameworks.framework import Role
from optap.frameworks.kernel_names import short_name
from optap.frameworks.ops import pattern
from optap.records import KERNELS, OPS, Frame, step_priorities
from optap.transport.health import MAX_TEXT
from optap.util.arrays import Flags, Integers, raw_values

Places = slice | Integers

_STARTS_COLLECTIVE = f"^({pattern(Role.COLLECTIVE_CALL)})"


class RankWork:
    """Finished rows as numpy arrays, which cost far less than Arrow's to look into once for each rank."""

    def __init__(self, frame: Frame, rows: pa.RecordBatch) -> None:
        self.frame, self._rows = frame, rows
        self._numbers: dict[str, Integers] = {}
        self.starts, self.durations = self.numbers("start_ns"), self.numbers("duration_ns")
        self.ends = self.starts + self.durations

    @cached_property
    def step_priorities(self) -> Integers:
        return step_priorities(self._rows["source"])

    def numbers(self, column: str) -> Integers:
        if column not in self._numbers:
            array = self._rows[column]
            self._numbers[column] = raw_values(array.fill_null(0) if array.null_count else array)
        return self._numbers[column]

    def name(self, row: int) -> str:
        name: str = self._rows["name"][row].as_py()
        return short_name(name) if self.frame is KERNELS else name

    def collectives(self) -> RankWork | None:
        """The ops that issue one, or the kernels that carry one out."""
        if self.frame is OPS:
            import pyarrow.compute as pc  # a run with no ops does not wait for it

            names = self._rows["name"]
            issuing = pc.match_substring_regex(names.dictionary, _STARTS_COLLECTIVE)
            chosen = issuing.take(names.indices) if issuing.true_count else issuing
        elif self.frame is KERNELS:
            chosen = self._rows["communication"]
        else:
            return None
        return RankWork(self.frame, self._rows.filter(chosen)) if chosen.true_count else None


def groups(keys: Integers) -> Iterator[tuple[int, Places]]:
    """Each key, and where its rows are, in their order."""
    if len(keys) == 0:
        return
    if (keys == keys[0]).all():  # as in any batch from a ring
        yield int(keys[0]), slice(0, len(keys))
        return
    order = None if (keys[1:] >= keys[:-1]).all() else np.argsort(keys, kind="stable")
    ordered = keys if order is None else keys[order]
    edges = [0, *(np.flatnonzero(np.diff(ordered)) + 1).tolist(), len(keys)]
    for first, end in itertools.pairwise(edges):
        yield int(ordered[first]), slice(first, end) if order is None else order[first:end]


def place_of_max(values: Integers, places: Places) -> int:
    found = int(values[places].argmax())
    return int(places.start + found if isinstance(places, slice) else places[found])


def equals(column: pa.DictionaryArray, text: str) -> Flags:
    matching = np.array([each == text for each in column.dictionary.to_pylist()], np.bool_)
    return np.asarray(matching.take(raw_values(column)))


def clipped(text: str) -> str:
    return text if len(text) <= MAX_TEXT else text[: MAX_TEXT - 2] + ".."
