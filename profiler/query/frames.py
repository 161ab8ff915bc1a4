"""A frame's rows as users get them."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from optap.query.repeats import repeated_in


def to_pandas(table: pa.Table) -> pd.DataFrame:
    # Stored in the order they ended. A parent sorts before a child that starts in the same nanosecond.
    keys = [table[name].to_numpy() for name in ("id", "start_ns") if name in table.column_names]
    order = np.lexsort(keys) if keys else np.arange(table.num_rows)
    table, columns = table.unify_dictionaries(), {}
    for column in table.schema:  # one at a time, since copies of the whole table took most of the time
        if column.name == "repeated":  # `watch` may bring rows that were stored without it
            values = pd.Series(repeated_in(table))
        elif pa.types.is_dictionary(column.type):
            values = tidy(table[column.name].to_pandas())
        else:
            nullable = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}.get if column.nullable else None
            values = table[column.name].to_pandas(types_mapper=nullable)
        columns[column.name] = values.array.take(order)
    return pd.DataFrame(columns, copy=False)


def tidy(texts: pd.Series[Any]) -> pd.Series[Any]:
    """Keeps only the categories in use, in alphabetical order."""
    is_used = np.zeros(len(texts.cat.categories) + 1, np.bool_)  # a null's code, -1, marks the extra one
    is_used[texts.cat.codes.to_numpy()] = True
    return texts.cat.set_categories(pd.Index(sorted(texts.cat.categories[is_used[:-1]]), dtype=str))
