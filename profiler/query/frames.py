"""A frame's rows as users get them."""

from __future__ import annotations

from typing import Any

import pandas as pd
import pyarrow as pa

from optap.query.repeats import repeated_in


def to_pandas(table: pa.Table) -> pd.DataFrame:
    # Stored in the order they ended. A parent sorts before a child that starts in the same nanosecond.
    order = [(name, "ascending") for name in ("start_ns", "id") if name in table.column_names]
    table = table.unify_dictionaries().combine_chunks()
    if order:
        table = table.sort_by(order)
    columns = {}
    for column in table.schema:
        if column.name == "repeated":  # a live view may bring rows that were stored without it
            columns[column.name] = pd.Series(repeated_in(table), copy=True)
        elif pa.types.is_dictionary(column.type):
            columns[column.name] = tidy(table[column.name].to_pandas())
        else:
            nullable = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}.get if column.nullable else None
            columns[column.name] = table[column.name].to_pandas(types_mapper=nullable)
    return pd.DataFrame(columns)


def tidy(texts: pd.Series[Any]) -> pd.Series[Any]:
    used = texts.cat.remove_unused_categories()
    return used.cat.set_categories(pd.Index(sorted(used.cat.categories), dtype=str))
