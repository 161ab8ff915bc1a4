"""Spells whole columns as JSON text, with no Python per row."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeAlias

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from optap.util.arrays import Integers

Part: TypeAlias = str | pa.Array

_TEXT = pa.large_string()


def joined(*parts: Part) -> pa.Array:
    """Row by row. A null in any part makes the row null."""
    arrays = [pa.scalar(part, _TEXT) if isinstance(part, str) else part for part in parts]
    return pc.binary_join_element_wise(*arrays, pa.scalar("", _TEXT))


def value(column: pa.Array | pa.ChunkedArray | Integers) -> pa.Array:
    if isinstance(column, np.ndarray):
        column = pa.array(column)
    elif isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if pa.types.is_floating(column.type):  # JSON has no NaN or infinity
        column = pc.if_else(pc.is_finite(column), column, None)
    if not pa.types.is_dictionary(column.type):
        return column.cast(_TEXT)
    return pa.array(map(msgspec.json.encode, column.dictionary.to_pylist()), _TEXT).take(column.indices)


def microseconds(nanoseconds: Integers) -> pa.Array:
    """Exact, where a float would not be."""
    whole, fraction = np.divmod(nanoseconds, 1000)
    return joined(value(whole), ".", pc.ascii_lpad(value(fraction), 3, "0"))


def members(columns: Iterable[tuple[str, pa.Array | pa.ChunkedArray]]) -> list[pa.Array]:
    """Each with a leading comma, and empty where it is null."""
    return [
        joined(f',"{key}":', value(column)).fill_null("") for key, column in columns if column.null_count < len(column)
    ]


def concatenated(rows: pa.Array) -> pa.Buffer:
    """The rows that are not null, end to end."""
    rows = rows.drop_null()
    return pc.binary_join(pa.LargeListArray.from_arrays([0, len(rows)], rows), pa.scalar("", _TEXT))[0].as_buffer()
