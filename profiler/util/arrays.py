"""Between numpy and Arrow without a copy, for code that sees every record."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, cast

import numpy as np
import numpy.typing as npt
import pyarrow as pa

Type = Literal["int", "float", "bool", "text"]
Integers = npt.NDArray[np.int64]
Flags = npt.NDArray[np.bool_]

ARROW_TYPES: dict[Type, pa.DataType] = {
    "int": pa.int64(),
    "float": pa.float64(),
    "bool": pa.bool_(),
    "text": pa.dictionary(pa.int32(), pa.string()),
}

_SHARED_NULLS = 1 << 17
_SMALL_DICTIONARY_BYTES = 1 << 16
_TABLE_ENTRIES_PER_ROW = 32  # up to here, clearing and scanning a lookup table costs less than hashing


def int_array(values: npt.NDArray[Any], present: Flags | None = None) -> pa.Array:
    return _from_numpy(pa.int64(), np.ascontiguousarray(values, np.int64), present)


def bool_array(values: Flags, present: Flags | None = None) -> pa.Array:
    return pa.Array.from_buffers(pa.bool_(), len(values), [_validity(present), _bitmap(values)])


def text_array(codes: npt.NDArray[Any], dictionary: Sequence[str | None], present: Flags | None = None) -> pa.Array:
    """Rows that pick from `dictionary`, which may hold repeats and None."""
    texts = dict.fromkeys(dictionary)
    texts.pop(None, None)
    if not texts and len(codes):
        return null_array("text", len(codes))
    if len(texts) < len(dictionary):
        places = {text: place for place, text in enumerate(texts)}
        codes = np.array([places.get(text, -1) for text in dictionary], np.int32).take(codes)
        if None in dictionary:
            present = codes >= 0 if present is None else present & (codes >= 0)
            codes = np.maximum(codes, 0)
    indices = _from_numpy(pa.int32(), np.ascontiguousarray(codes, np.int32), present)
    return pa.DictionaryArray.from_arrays(indices, _strings(cast("dict[str, None]", texts)), safe=False)


def map_texts(column: pa.ChunkedArray, function: Callable[[str], str | None]) -> pa.Array:
    """Applies a function to a text column, once for each distinct text."""
    texts = column.combine_chunks()
    return text_array(
        texts.indices.fill_null(0).to_numpy(), [*map(function, texts.dictionary.to_pylist())], presence(texts)
    )


def kept_rows(table: pa.Table, keep: Flags) -> pa.Table:
    return trimmed(table if keep.all() else table.filter(keep))


def trimmed(table: pa.Table) -> pa.Table:
    """Some rows of a table keep the dictionaries of all. This drops the unused texts where they are many."""
    for index, column in enumerate(table.columns):
        if pa.types.is_dictionary(column.type) and any(map(_is_sparse, column.chunks)):
            texts = column.combine_chunks()
            codes = texts.indices.dictionary_encode()
            used = pa.DictionaryArray.from_arrays(codes.indices, texts.dictionary.take(codes.dictionary))
            table = table.set_column(index, table.field(index), used)
    return table


def text_bytes(table: pa.Table) -> Integers:
    """Of each row, as if its texts were not dictionary-encoded."""
    total = np.zeros(table.num_rows, np.int64)
    for column in table.columns:
        if pa.types.is_dictionary(column.type) and column.null_count < len(column):
            lengths = (pa.array(text_lengths(chunk.dictionary)).take(chunk.indices) for chunk in column.chunks)
            total += np.concatenate([each.fill_null(0).to_numpy() for each in lengths])
    return total


def dictionary_bytes(table: pa.Table) -> int:
    columns = (column for column in table.columns if pa.types.is_dictionary(column.type))
    return sum(chunk.dictionary.nbytes for column in columns for chunk in column.chunks)


def text_lengths(texts: pa.Array) -> npt.NDArray[np.int32]:
    """Of each string, in bytes."""
    if not len(texts):
        return np.zeros(0, np.int32)
    offsets = np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1, 4 * texts.offset)
    return offsets[1:] - offsets[:-1]


def bounded_slices(table: pa.Table, most_rows: int, most_bytes: int = 16 << 20) -> Iterator[pa.Table]:
    """For work that decodes every row's texts. A slice's texts exceed `most_bytes` by at most one row's."""
    sizes, first = text_bytes(table), 0
    starts = np.cumsum(sizes) - sizes
    while first < table.num_rows:
        rows = min(most_rows, int(np.searchsorted(starts, starts[first] + most_bytes)) - first)
        yield trimmed(table.slice(first, rows))
        first += rows


def null_array(type: Type, rows: int) -> pa.Array:
    return _shared_nulls(type)[:rows] if rows <= _SHARED_NULLS else pa.nulls(rows, ARROW_TYPES[type])


def with_shared_nulls(table: pa.Table) -> pa.Table:
    """For rows that are kept: a column with no values then takes no memory."""
    sizes = np.diff([*range(0, len(table), _SHARED_NULLS), len(table)])
    nulls = {it: pa.chunked_array([null_array(name, size) for size in sizes], it) for name, it in ARROW_TYPES.items()}
    columns = [nulls[it.type] if it.null_count == len(it) else it for it in table.columns]
    return pa.Table.from_arrays(columns, schema=table.schema)


def presence(array: pa.Array) -> Flags | None:
    """Which rows are not null. None if none is."""
    return _flags(array.buffers()[0], array) if array.null_count else None


def raw_values(array: pa.Array) -> npt.NDArray[Any]:
    """Integers, the bits of floats, flags or a text column's codes, with anything at all in the place of a null."""
    if not len(array):
        return np.empty(0, np.bool_ if array.type == pa.bool_() else np.int64)
    if array.type == pa.bool_():
        return _flags(array.buffers()[1], array)
    width = array.type.bit_width // 8
    return np.frombuffer(array.buffers()[1], f"i{width}", len(array), array.offset * width)


def present_values(array: pa.Array) -> npt.NDArray[Any]:
    present = presence(array)
    return raw_values(array) if present is None else raw_values(array).compress(present)


def factorize(values: npt.NDArray[Any]) -> tuple[npt.NDArray[np.int32], Integers]:
    """Each row's place among the distinct integers, and those integers."""
    values = np.ascontiguousarray(values)
    low, high = (int(values.min()), int(values.max())) if len(values) else (0, 0)
    if low == high:
        return np.zeros(len(values), np.int32), values[:1].astype(np.int64)
    if high - low > _TABLE_ENTRIES_PER_ROW * len(values):
        encoded = pa.array(values).dictionary_encode()
        return encoded.indices.to_numpy(), encoded.dictionary.to_numpy().astype(np.int64)
    offsets, seen = np.subtract(values, low, dtype=np.int64), np.zeros(high - low + 1, np.bool_)
    seen[offsets] = True
    distinct, places = np.flatnonzero(seen), np.empty(len(seen), np.int32)
    places[distinct] = np.arange(len(distinct))
    return places.take(offsets), distinct + low


@functools.cache
def _shared_nulls(type: Type) -> pa.Array:
    """Most optional columns of most batches are empty, and can be slices of one array."""
    return pa.nulls(_SHARED_NULLS, ARROW_TYPES[type])


def _is_sparse(texts: pa.DictionaryArray) -> bool:
    return len(texts.dictionary) > len(texts) and bool(texts.dictionary.nbytes > _SMALL_DICTIONARY_BYTES)


def _from_numpy(type: pa.DataType, values: npt.NDArray[Any], present: Flags | None) -> pa.Array:
    return pa.Array.from_buffers(type, len(values), [_validity(present), pa.py_buffer(values)])


def _strings(texts: Iterable[str]) -> pa.Array:
    """pa.array would import pandas, which takes longer than all the rest of a short run."""
    encoded = [*map(str.encode, texts)]
    offsets = np.fromiter(itertools.accumulate(map(len, encoded), initial=0), np.int32, len(encoded) + 1)
    return pa.Array.from_buffers(pa.string(), len(encoded), [None, *map(pa.py_buffer, (offsets, b"".join(encoded)))])


def _validity(present: Flags | None) -> pa.Buffer | None:
    return None if present is None or present.all() else _bitmap(present)


def _bitmap(flags: Flags) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _flags(bitmap: pa.Buffer, array: pa.Array) -> Flags:
    bits = np.unpackbits(np.frombuffer(bitmap, np.uint8), count=array.offset + len(array), bitorder="little")
    return bits[array.offset :].view(np.bool_)
