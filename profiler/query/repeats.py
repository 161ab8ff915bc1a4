"""Finds the ops that are inside another of their name, for rows that were stored without the column `repeated`.

Autocast, dispatch modes, vmap and overloads all make one call pass the dispatcher twice.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd
import pyarrow as pa

from optap.query.grouping import locate
from optap.query.rows import Scannable
from optap.records import OPS
from optap.store.snapshot import Snapshot, once_per_snapshot
from optap.util.arrays import Flags, Integers, bool_array

_COLUMNS = ["id", "parent", "name"]
_DEEPEST = 128  # ancestors looked at, which also ends the walk round a damaged session's cycle

_lock = threading.Lock()


def ancestors_of(ops: npt.NDArray[Any], parents: npt.NDArray[Any]) -> Iterator[tuple[Integers, Integers]]:
    """A level at a time, from the inside: places among `ops`, and those ops' ancestors. A parent of -1 is none."""
    places, ancestors = np.arange(len(ops)), parents[ops]
    for _ in range(_DEEPEST):
        places, ancestors = places[ancestors >= 0], ancestors[ancestors >= 0]
        if not len(places):
            return
        yield places, ancestors
        ancestors = parents[ancestors]


def outermost_alike(ops: npt.NDArray[Any], parents: npt.NDArray[Any], kinds: npt.NDArray[Any]) -> Integers:
    """For each of `ops`, its outermost ancestor of the same kind, or else itself."""
    found, own_kinds = ops.astype(np.int64), kinds[ops]
    for places, ancestors in ancestors_of(ops, parents):
        alike = kinds[ancestors] == own_kinds[places]
        found[places[alike]] = ancestors[alike]
    return found


def repeated_in(ops: pa.Table) -> Flags:
    """The column, with its nulls worked out from these rows alone."""
    if not ops["repeated"].null_count:
        return np.asarray(ops["repeated"])
    return _filled(ops, _inside_own_name(ops))


def unmarked_repeats(snapshot: Snapshot, time_slices: Callable[[], Iterable[Scannable]]) -> pd.Index[int] | None:
    """The ids of all repeats, or None if the column has no nulls. An op's time slice also holds its ancestors."""
    with _lock:
        return _search(snapshot, time_slices=time_slices)


def marked(ops: pa.Table, repeats: pd.Index[int]) -> pa.Table:
    found = repeats.get_indexer(pd.Index(ops["id"].to_numpy())) >= 0 if len(repeats) else False
    column = bool_array(_filled(ops, found))
    return ops.set_column(ops.column_names.index("repeated"), OPS.schema.field("repeated"), column)


@once_per_snapshot
def _search(snapshot: Snapshot, *, time_slices: Callable[[], Iterable[Scannable]]) -> pd.Index[int] | None:
    if not any(ops["repeated"].null_count for ops in snapshot.scan(OPS, ["repeated"])):
        return None
    empty = OPS.schema.empty_table().select(_COLUMNS)
    tables = (pa.concat_tables([empty, *rows.scan(OPS, _COLUMNS)]) for rows in time_slices())
    ids: pd.Index[int] = pd.Index(np.concatenate([it["id"].to_numpy()[_inside_own_name(it)] for it in tables])).unique()
    ids.get_indexer(ids[:1])  # builds its table, which threads must not do at once
    return ids


def _inside_own_name(ops: pa.Table) -> Flags:
    rows, parents = np.arange(len(ops)), locate(ops["id"].to_numpy(), ops["parent"].fill_null(-1).to_numpy())
    return np.asarray(outermost_alike(rows, parents, ops["name"].combine_chunks().indices.to_numpy()) != rows)


def _filled(ops: pa.Table, found: Flags | bool) -> Flags:
    return np.where(ops["repeated"].is_null(), found, ops["repeated"].fill_null(False))
