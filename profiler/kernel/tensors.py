"""Consecutive elements in one of a device's memories."""

from __future__ import annotations

import operator
from dataclasses import dataclass

from optap.errors import OptapError

_BITS = {
    **dict.fromkeys(("bool", "int8", "uint8", "float8"), 8),
    **dict.fromkeys(("float16", "bfloat16", "int16", "uint16"), 16),
    **dict.fromkeys(("float32", "int32", "uint32"), 32),
    **dict.fromkeys(("float64", "int64", "uint64"), 64),
}


@dataclass(frozen=True)
class Tensor:
    space: str
    address: int
    size: int  # in elements
    dtype: str = "float16"

    def __post_init__(self) -> None:
        if self.dtype not in _BITS:
            raise OptapError(f"dtype must be one of {', '.join(_BITS)}, not {self.dtype!r}")
        if operator.index(self.size) < 0:
            raise OptapError(f"a tensor cannot have {self.size} elements")

    @property
    def itemsize(self) -> int:
        return _BITS[self.dtype] // 8

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    def __getitem__(self, index: int | slice) -> Tensor:
        """Pointer arithmetic, as in a real kernel: it may pass either end, and -1 is the element before the first."""
        if not isinstance(index, slice):
            index = slice(index, index + 1)
        if index.step not in (None, 1):
            raise OptapError("a tensor is contiguous: give the instruction a gap or a stride instead")
        start = operator.index(index.start or 0)
        stop = max(self.size, start) if index.stop is None else operator.index(index.stop)
        return Tensor(self.space, self.address + start * self.itemsize, stop - start, self.dtype)

    __iter__ = None  # indexing never ends

    def view(self, dtype: str) -> Tensor:
        """The same bytes as elements of another type."""
        return Tensor(self.space, self.address, self.nbytes // Tensor(self.space, 0, 0, dtype).itemsize, dtype)


def operand(side: str, tensor: Tensor) -> dict[str, int | str]:
    return {
        f"{side}_space": tensor.space,
        f"{side}_address": tensor.address % 2**64,
        f"{side}_size": tensor.size,
        f"{side}_bits": _BITS[tensor.dtype],
    }
