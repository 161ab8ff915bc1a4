"""Anything that rows can be read from, and ways to read only some of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import numpy.typing as npt
import pandas as pd
import pyarrow as pa

from optap.records import Frame
from optap.util.arrays import Flags, kept_rows


class Scannable(Protocol):
    """A query, or a partition of one."""

    def scan(self, frame: Frame, columns: Sequence[str]) -> Iterator[pa.Table]: ...


@dataclass(frozen=True)
class Filtered:
    """Drops rows as they are read, so that only those kept are ever in memory together."""

    rows: Scannable
    by: Sequence[str]  # the columns that `keeps` looks at
    keeps: Callable[[pa.Table], Flags]

    def scan(self, frame: Frame, columns: Sequence[str]) -> Iterator[pa.Table]:
        for table in self.rows.scan(frame, list(dict.fromkeys([*columns, *self.by]))):
            yield kept_rows(table.select(columns), self.keeps(table))


def having(rows: Scannable, column: str, ids: npt.ArrayLike) -> Scannable:
    wanted = pd.Index(np.asarray(ids)).unique()
    return Filtered(rows, [column], lambda table: wanted.get_indexer(table[column].fill_null(-1).to_numpy()) >= 0)


def named(table: pa.Table, test: Callable[[str], object]) -> Flags:
    names = table["name"].combine_chunks()
    by_code = np.array([bool(test(name)) for name in names.dictionary.to_pylist()], np.bool_)
    found: Flags = by_code[names.indices.to_numpy()]
    return found
