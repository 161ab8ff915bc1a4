"""One column as compressed little-endian buffers. docs/wire.md gives the format."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import numpy.typing as npt
import pyarrow as pa

from optap.records import Column
from optap.util.arrays import (
    Flags,
    Integers,
    Type,
    bool_array,
    int_array,
    presence,
    present_values,
    raw_values,
    text_array,
    text_lengths,
)

MAX_ROWS = 1 << 17

_SMALL_DICTIONARY_BYTES = 64 << 10
_ZSTD = pa.Codec("zstd", 1)


class EncodedColumn(msgspec.Struct, omit_defaults=True):
    type: Type
    base: int = 0
    first: int | None = None  # when set, the numbers are differences from the row before
    width: Literal[0, 1, 2, 3, 4, 5, 6, 7, 8] = 0
    planes: bytes = b""
    present: bytes | None = None
    dictionary: Annotated[list[str], msgspec.Meta(max_length=MAX_ROWS)] = []


def encode_column(column: Column, array: pa.Array) -> EncodedColumn:
    encoded = EncodedColumn(column.type)
    if column.type == "text":
        # As in a slice, whose other rows' texts need not travel.
        if len(array.dictionary) > len(array) or array.dictionary.nbytes > _SMALL_DICTIONARY_BYTES:
            used = array.indices.dictionary_encode()
            array = pa.DictionaryArray.from_arrays(used.indices, array.dictionary.take(used.dictionary))
        encoded.dictionary = array.dictionary.to_pylist()
    numbers = raw_values(array)
    if (present := presence(array)) is not None:
        encoded.present = _ZSTD.compress(np.packbits(present, bitorder="little"), asbytes=True)
        numbers = numbers.compress(present)
    if len(numbers) == 0:
        return encoded
    if column.climbs:
        encoded.first, numbers = int(numbers[0]), _zigzag_steps(numbers)
    encoded.base = int(numbers.min())
    width: Any = ((int(numbers.max()) - encoded.base).bit_length() + 7) // 8
    if width:
        # Byte planes: all the lowest bytes, then the next. The high planes compress to almost nothing.
        planes = (numbers - encoded.base if encoded.base else numbers).view(np.uint8).reshape(len(numbers), -1)
        encoded.width, encoded.planes = width, _ZSTD.compress(planes[:, :width].T.ravel(), asbytes=True)
    return encoded


def decode_column(column: Column, encoded: EncodedColumn, rows: int, limit: int | None = None) -> pa.Array:
    """Raises ValueError for anything malformed, or outside 0 to `limit`. Never allocates more than `rows` calls for."""
    if encoded.type != column.type:
        raise ValueError(f"is {encoded.type}, not {column.type}")
    present: Flags | None = None
    if encoded.present is not None:
        bits = _decompress(encoded.present, (rows + 7) // 8)
        present = np.unpackbits(bits, count=rows, bitorder="little").view(np.bool_)
    numbers = _decode_numbers(encoded, rows if present is None else int(np.count_nonzero(present)))
    if column.type == "text" and not _below(numbers, encoded, len(encoded.dictionary)):
        raise ValueError("points outside its dictionary")
    if limit is not None and not _below(numbers, encoded, limit):
        raise ValueError("is out of range")
    if present is not None:
        spread = np.zeros(rows, np.int64)
        spread[np.flatnonzero(present)] = numbers  # a third of the time that a mask takes
        numbers = spread
    if column.type == "int":
        return int_array(numbers, present)
    if column.type == "float":
        return int_array(numbers, present).view(pa.float64())
    if column.type == "bool":
        return bool_array(numbers != 0, present)
    return text_array(numbers, encoded.dictionary, present)


def spells_out_more_than(limit: int, arrays: Sequence[pa.Array]) -> bool:
    """Whether a text column would exceed `limit` bytes with every row's text spelled out."""
    arrays = [array for array in arrays if array.null_count < len(array)]
    lengths = [text_lengths(array.dictionary) for array in arrays]
    pairs = list(zip(arrays, lengths, strict=True))
    if sum(len(array) * int(each.max()) for array, each in pairs) <= limit:
        return False
    return sum(int(each.take(present_values(array)).sum(dtype=np.int64)) for array, each in pairs) > limit


def _zigzag_steps(numbers: Integers) -> Integers:
    """Each number's difference from the one before, coded so that small steps back stay small."""
    steps = np.empty_like(numbers)
    steps[0] = 0
    np.subtract(numbers[1:], numbers[:-1], out=steps[1:])
    signs = steps >> 63
    steps <<= 1
    steps ^= signs
    return steps


def _below(numbers: Integers, encoded: EncodedColumn, limit: int) -> bool:
    """The encoding often says so without a look at the numbers. A negative one, seen as unsigned, is too large."""
    if encoded.first is None and 0 <= encoded.base <= limit - (1 << 8 * encoded.width):
        return True
    return not len(numbers) or int(numbers.view(np.uint64).max()) < limit


def _decode_numbers(encoded: EncodedColumn, count: int) -> Integers:
    if max(encoded.base, encoded.first or 0) >= 2**63:  # msgpack has nothing below -2**63
        raise ValueError("holds a number beyond 64 bits")
    if not encoded.width and encoded.first is None:
        return np.full(count, encoded.base, np.int64)
    numbers: Integers = np.zeros(count, "<i8")
    if encoded.width:
        planes = _decompress(encoded.planes, count * encoded.width).reshape(encoded.width, count)
        as_bytes = numbers.view(np.uint8).reshape(count, 8)
        for index, plane in enumerate(planes):
            as_bytes[:, index] = plane
    if encoded.base:
        numbers += encoded.base
    if encoded.first is not None:
        signs = -(numbers & 1)
        np.right_shift(numbers.view(np.uint64), 1, out=numbers.view(np.uint64))
        numbers ^= signs
        numbers[:1] += encoded.first
        numbers.cumsum(out=numbers)
    return numbers


def _decompress(data: bytes, size: int) -> npt.NDArray[np.uint8]:
    try:
        return np.frombuffer(_ZSTD.decompress(data, size), np.uint8)
    except (OSError, pa.ArrowException):
        raise ValueError(f"does not decompress to {size} bytes") from None
