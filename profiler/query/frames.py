"""A frame's rows as users get them."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd
import pyarrow as pa

from optap.query.repeats import repeated_in
from optap.util.arrays import Integers, bool_array, presence, raw_values


def to_pandas(table: pa.Table) -> pd.DataFrame:
    # Stored in the order they ended. A parent sorts before a child that starts in the same nanosecond.
    keys = [table[name].to_numpy() for name in ("id", "start_ns") if name in table.column_names]
    order = np.lexsort(keys) if keys else np.arange(table.num_rows)
    if "repeated" in table.column_names:  # `watch` may bring rows that were stored without it
        field = table.field("repeated").with_nullable(False)
        table = table.set_column(table.column_names.index("repeated"), field, bool_array(repeated_in(table)))
    # One column at a time, since copies of the whole table took most of the time.
    return pd.DataFrame({it.name: _reordered(table[it.name], it.nullable, order) for it in table.schema}, copy=False)


def _reordered(column: pa.ChunkedArray, nullable: bool, order: Integers) -> Any:
    is_text, missing = pa.types.is_dictionary(column.type), np.zeros(len(order), np.bool_)
    if pa.types.is_floating(column.type):
        return column.to_numpy().take(order)
    texts: list[str] = []
    if column.null_count == len(column):  # as most optional ones are
        values = np.zeros(len(order), np.int8 if is_text else column.type.to_pandas_dtype())
        missing = ~missing
    else:
        array = column.combine_chunks()
        values, texts = raw_values(array).take(order), array.dictionary.to_pylist() if is_text else []
        if (present := presence(array)) is not None:
            missing = ~present.take(order)
    if is_text:
        values[missing] = -1
        return _categorical(values, texts)
    if not nullable:
        return values
    return (pd.arrays.BooleanArray if values.dtype == np.bool_ else pd.arrays.IntegerArray)(values, missing)


def tidy(texts: pd.Series[Any]) -> pd.Series[Any]:
    """Keeps only the categories in use, in alphabetical order."""
    return pd.Series(_categorical(texts.cat.codes.to_numpy(), texts.cat.categories.tolist()), texts.index)


def _categorical(codes: npt.NDArray[Any], texts: list[str]) -> pd.Categorical[str]:
    is_used = np.zeros(len(texts) + 1, np.bool_)  # a null's code, -1, marks the extra one
    is_used[codes if texts else -1] = True
    used = sorted(np.flatnonzero(is_used[:-1]).tolist(), key=texts.__getitem__)
    places = np.full(len(is_used), -1, np.min_scalar_type(-len(is_used)))
    places[used] = np.arange(len(used))
    categories = pd.Index([texts[code] for code in used], dtype=str)
    return pd.Categorical.from_codes(places[codes] if texts else codes, categories, validate=False)
