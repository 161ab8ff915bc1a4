"""Keeps a summary small when a program generates very many names: the costliest stay, and the rest share a row."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from optap.query.columns import MISSING, warn
from optap.query.grouping import pick, sum_by
from optap.query.query import Query, Rewritten
from optap.query.rows import Scannable
from optap.query.totals import OTHER_NAMES
from optap.records import Frame
from optap.util.arrays import Flags, Integers, factorize, text_bytes

MOST_KEYS = 100_000
MOST_KEY_BYTES = 16 << 20

_CANDIDATES_PER_KEY = 20  # among more keys than this, one whose time is spread thinly over the run may be missed

Keys = Mapping[Frame, Sequence[str]]  # for each frame, the columns whose values make up a row's key


class _KeyCosts(NamedTuple):
    hashes: Integers
    time_ns: Integers
    text_bytes: Integers


class Limit:
    """The costliest keys of some queries together. Keys are known by their hash, so no text is held."""

    def __init__(self, queries: Sequence[Query], keys: Keys, noun: str) -> None:
        self._keys = keys
        self._kept: pd.Index[int] = pd.Index([], dtype=np.int64)
        self.is_reached = False
        if _is_under_limit(queries, keys):
            return
        costs = _merged(*(query.map_partitions(list(keys), partial(_costs, keys), _merged) for query in queries))
        order = _costliest(costs, MOST_KEYS)
        order = order[np.cumsum(costs.text_bytes[order]) <= MOST_KEY_BYTES]
        if len(order) < len(costs.hashes):
            self._kept, self.is_reached = pd.Index(costs.hashes[order]), True
            self._kept.get_indexer(self._kept[:1])  # builds its table, which threads must not do at once
            _warn(noun, len(order), "costliest")

    def keeps(self, columns: Sequence[pa.ChunkedArray]) -> Flags:
        return np.asarray(self._kept.get_indexer(pd.Index(_hashes(columns))) >= 0)

    def applied(self, query: Query, replacements: Mapping[str, str | None] | None = None) -> Query:
        """Rows with another key get `replacements` in these columns, or by default OTHER_NAMES as their whole key."""
        if not self.is_reached:
            return query
        replacements = replacements or {name: OTHER_NAMES for names in self._keys.values() for name in names}
        return Rewritten(query, self._keys, partial(_replaced, self.keeps, replacements), replacements)


def limited(query: Query, keys: Keys, noun: str, replacements: Mapping[str, str | None] | None = None) -> Query:
    return Limit([query], keys, noun).applied(query, replacements)


def heaviest(texts: pd.Series[Any], weights: npt.ArrayLike, noun: str) -> pd.Series[Any]:
    """The same limit, for texts that are already in memory."""
    texts = texts.cat.remove_unused_categories()
    names = texts.cat.categories
    if len(names) <= MOST_KEYS:
        return texts
    order = names.argsort()
    kept = order[np.argsort(-sum_by(texts.cat.codes, weights, len(names))[order], kind="stable")[:MOST_KEYS]]
    _warn(noun, MOST_KEYS, "largest")
    fewer = texts.cat.set_categories(pd.Index([*names[kept].tolist(), OTHER_NAMES]).unique())
    return fewer.mask(fewer.isna() & texts.notna(), OTHER_NAMES)


def replaced_unless(keep: Flags, column: pa.ChunkedArray, replacement: str | None) -> pa.Array:
    """A null stays null."""
    values = column.combine_chunks()
    if not _is_text(values):
        return pc.if_else(keep, values, None)
    codes, used = factorize(np.where(keep, values.indices.fill_null(-1), -1))
    texts = values.dictionary.take(pa.array(used, mask=used < 0)).fill_null(pa.scalar(replacement, pa.string()))
    encoded = texts.dictionary_encode()
    return encoded.take(pa.array(codes, mask=np.asarray(values.is_null())))


def _warn(noun: str, kept: int, superlative: str) -> None:
    warn(f"there are more {noun} than the limit, so only the {kept:,} {superlative} are told apart")


def _replaced(
    keeps: Callable[[Sequence[pa.ChunkedArray]], Flags], replacements: Mapping[str, str | None], keys: pa.Table
) -> dict[str, pa.Array]:
    keep = keeps(keys.columns)
    return {
        name: replaced_unless(keep, keys[name], replacements[name])
        for name in keys.column_names
        if name in replacements
    }


def _is_under_limit(queries: Sequence[Query], keys: Keys) -> bool:
    """Judged by the sizes of the dictionaries, so that most sessions need no pass to add up each key's time."""
    count = size = 0
    for query in queries:
        for frame, columns in keys.items():
            for table in query.scan(frame, columns):
                values = [_distinct(column) for column in table.columns]
                most = min(table.num_rows, math.prod(len(each) + 1 for each in values))
                count += most
                size += sum(each.nbytes * most // max(1, len(each)) for each in values)
                if count > MOST_KEYS or size > MOST_KEY_BYTES:
                    return False
    return True


def _distinct(column: pa.ChunkedArray) -> pa.Array:
    return column.combine_chunks().dictionary if _is_text(column) else column.unique()


def _costs(keys: Keys, rows: Scannable) -> _KeyCosts:
    costs = _KeyCosts(*np.zeros((3, 0), np.int64))
    for frame, names in keys.items():
        for table in rows.scan(frame, [*names, "duration_ns"]):
            hashes = _hashes(table.select(names).columns)
            costs = _merged(costs, _KeyCosts(hashes, table["duration_ns"].to_numpy(), text_bytes(table)))
    return costs


def _merged(*parts: _KeyCosts) -> _KeyCosts:
    rows = _KeyCosts(*map(np.concatenate, zip(*parts, strict=True)))
    codes, hashes = pd.factorize(rows.hashes)
    sizes = np.empty(len(hashes), np.int64)
    sizes[codes] = rows.text_bytes
    costs = _KeyCosts(hashes, sum_by(codes, rows.time_ns, len(hashes)), sizes)
    if len(hashes) <= (most := _CANDIDATES_PER_KEY * MOST_KEYS):
        return costs
    kept = _costliest(costs, most // 2)
    return _KeyCosts(*(column[kept] for column in costs))


def _costliest(costs: _KeyCosts, count: int) -> Integers:
    """Ties go by hash, so that the choice does not depend on the order of the rows."""
    least_ns = np.sort(costs.time_ns)[-count:][:1]
    rows = np.flatnonzero(costs.time_ns >= least_ns)
    return rows[np.lexsort((costs.hashes[rows], -costs.time_ns[rows]))][:count]


def _hashes(columns: Sequence[pa.ChunkedArray]) -> Integers:
    """The same in every process, unlike Python's own."""
    hashes = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        values = column.combine_chunks()
        if _is_text(values):
            of_texts = pd.util.hash_array(values.dictionary.to_numpy(zero_copy_only=False), categorize=False)
            numbers = pick(of_texts.view(np.int64), values.indices.fill_null(-1))
        else:
            numbers = values.fill_null(MISSING).to_numpy()
        hashes = pd.util.hash_array(hashes ^ numbers).view(np.int64)
    return hashes


def _is_text(column: pa.Array | pa.ChunkedArray) -> bool:
    return bool(pa.types.is_dictionary(column.type))
