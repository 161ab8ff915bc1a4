"""Finds the ops that are inside another of their name, for rows that were stored without the column `repeated`.

Autocast, dispatch modes, vmap and overloads all make one call pass the dispatcher twice.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from optap.records import OPS
from optap.store.snapshot import Snapshot
from optap.util.arrays import Flags, Integers, bool_array

_COLUMNS = ["id", "parent", "name", "repeated"]
_DEEPEST = 128  # ancestors looked at, which also ends the walk round a damaged session's cycle

_found: weakref.WeakKeyDictionary[Snapshot, pd.Index[int] | None] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


class _Walks(NamedTuple):
    """Ops on their way up to the outermost."""

    ids: Integers
    names: Integers
    ancestors: Integers  # the next to look at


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
    return _filled(ops, pd.Index(_climb(_unknown(ops), ops)[0]).unique())


def unmarked_repeats(snapshot: Snapshot) -> pd.Index[int] | None:
    """The ids of the repeats that the column lacks. None if it has no nulls."""
    with _lock:
        if snapshot not in _found:
            has_nulls = any(ops["repeated"].null_count for ops in snapshot.scan(OPS, ["repeated"]))
            _found[snapshot] = ids = pd.Index(_search(snapshot)).unique() if has_nulls else None
            if ids is not None:
                ids.get_indexer(ids[:1])  # builds its table, which threads must not do at once
        return _found[snapshot]


def marked(ops: pa.Table, repeats: pd.Index[int]) -> pa.Table:
    column = bool_array(_filled(ops, repeats))
    return ops.set_column(ops.column_names.index("repeated"), OPS.schema.field("repeated"), column)


def _search(snapshot: Snapshot) -> Integers:
    """Most ops are stored beside their ancestors. The few others take further passes."""
    found, left = [np.empty(0, np.int64)], [_Walks(*np.empty((3, 0), np.int64))]
    for ops in snapshot.scan(OPS, _COLUMNS):
        repeated, rest = _climb(_unknown(ops), ops)
        found.append(repeated)
        left.append(rest)
    walks = _Walks(*map(np.concatenate, zip(*left, strict=True)))
    for _ in range(_DEEPEST):
        if not len(before := walks.ancestors):
            break
        for ops in snapshot.scan(OPS, _COLUMNS[:3]):
            repeated, walks = _climb(walks, ops)
            found.append(repeated)
        if np.array_equal(before, walks.ancestors):  # these ancestors were never stored
            break
    return np.concatenate(found)


def _climb(walks: _Walks, ops: pa.Table) -> tuple[Integers, _Walks]:
    """The ids found to be repeats, and the walks that lead out of these rows."""
    ids, parents, names = ops["id"].to_numpy(), ops["parent"].fill_null(-1).to_numpy(), _name_hashes(ops)
    distinct = np.flatnonzero(~pd.Index(ids).duplicated())
    index, places = pd.Index(ids[distinct]), np.append(distinct, -1)
    above = places[index.get_indexer(pd.Index(parents))]
    at, ancestors = places[index.get_indexer(pd.Index(walks.ancestors))], walks.ancestors.copy()
    repeated, climbing = np.zeros(len(at), np.bool_), np.flatnonzero(at >= 0)
    for _ in range(_DEEPEST):
        rows = at[climbing]
        repeated[climbing] = names[rows] == walks.names[climbing]
        ancestors[climbing], at[climbing] = parents[rows], above[rows]
        if not len(climbing := climbing[~repeated[climbing] & (above[rows] >= 0)]):
            break
    leads_out = ~repeated & (at < 0) & (ancestors >= 0)
    return walks.ids[repeated], _Walks(walks.ids[leads_out], walks.names[leads_out], ancestors[leads_out])


def _unknown(ops: pa.Table) -> _Walks:
    rows = ops.select(_COLUMNS).filter(pc.and_(ops["repeated"].is_null(), ops["parent"].is_valid()))
    return _Walks(rows["id"].to_numpy(), _name_hashes(rows), rows["parent"].to_numpy())


def _filled(ops: pa.Table, repeats: pd.Index[int]) -> Flags:
    found = repeats.get_indexer(pd.Index(ops["id"].to_numpy())) >= 0 if len(repeats) else False
    return np.asarray(np.asarray(ops["repeated"].fill_null(False)) | found)


def _name_hashes(ops: pa.Table) -> Integers:
    names = ops["name"].combine_chunks()
    hashes = pd.util.hash_array(names.dictionary.to_numpy(zero_copy_only=False), categorize=False)
    return np.asarray(hashes.view(np.int64).take(names.indices.to_numpy()))
