"""The tensors and other arguments of an op, from the JSON that a session stores."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

Shape = Sequence[int]


class TensorSpec(NamedTuple):
    shape: Shape
    dtype: str

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        return self.elements * dtype_bytes(self.dtype)


_SPECIAL_TENSOR = re.compile(r"\b(Meta|Sparse|Nested|Batched|Wrapped)\b")
_SPARSE = re.compile(r"Sparse\[(\w+), (\d{1,18})\]")


def special_tensors(dtypes: str) -> set[str]:
    """The kinds of tensor among an op's `input_dtypes` whose shape does not tell the work done on them."""
    return set(_SPECIAL_TENSOR.findall(dtypes))


class MalformedInputs(ValueError):
    """The text is not what a session stores as shapes, dtypes or values."""


class OpArguments:
    """An op's arguments, from the JSON of `input_shapes`, `input_dtypes` and `input_values`."""

    def __init__(self, shapes: str, dtypes: str, values: str | None = None) -> None:
        try:
            self._shapes = msgspec.json.decode(shapes, type=list[list[int | list[int]] | None])
            self._dtypes = msgspec.json.decode(dtypes, type=list[str | None])
            self.values: list[Any] = msgspec.json.decode(values or "[]", type=list)
        except (msgspec.DecodeError, RecursionError) as error:
            raise MalformedInputs(str(error)) from None

    def __getitem__(self, position: int) -> TensorSpec:
        [tensor] = self.tensors_at(position)
        return tensor

    def tensors(self) -> list[TensorSpec]:
        return [tensor for position in range(len(self._shapes)) for tensor in self.tensors_at(position)]

    def tensors_at(self, position: int) -> list[TensorSpec]:
        """One for a tensor, several for a list of them, none for anything else."""
        if position >= min(len(self._shapes), len(self._dtypes)):
            return []
        shape: Any = self._shapes[position] or []
        dtype = self._dtypes[position] or ""
        is_list = dtype.startswith("TensorList[")
        dtype = dtype.removeprefix("TensorList[").removesuffix("]")
        tensors = [TensorSpec(each, dtype) for each in (shape if is_list else [shape])] if dtype_bytes(dtype) else []
        if any(size < 0 for tensor in tensors for size in tensor.shape):
            raise ValueError("a size is unknown")
        return tensors

    def stored_at(self, position: int) -> tuple[TensorSpec, int | None]:
        """A tensor, and if it is sparse, how many values it stores."""
        if sparse := _SPARSE.fullmatch(self._dtypes[position] or ""):
            shape: Any = self._shapes[position]
            return TensorSpec(shape, sparse[1]), int(sparse[2])
        return self[position], None

    def lists(self) -> list[list[TensorSpec]]:
        return [self.tensors_at(at) for at, dtype in enumerate(self._dtypes) if (dtype or "").startswith("TensorList[")]

    def flag(self, position: int) -> bool:
        return position < len(self.values) and bool(self.values[position])


@lru_cache(maxsize=256)
def dtype_bytes(dtype: str) -> int:
    """0 for what is not a tensor's dtype. Types narrower than a byte are stored packed, a byte an element."""
    bits = re.match(r"(?:b?float|q?u?int|complex)(\d{1,3})", dtype)
    return max(1, int(bits[1]) // 8) if bits else int(dtype == "bool")


def total_bytes(tensors: Sequence[TensorSpec]) -> int:
    return sum(tensor.bytes for tensor in tensors)
