"""The texts that one process has defined, and columns made from their ids."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from optap.collectors.ring.layout import TEXT
from optap.collectors.ring.reader import Records, payloads
from optap.collectors.ring.shared import PAYLOAD_BYTES, TEXT_LIFETIME
from optap.util import text
from optap.util.arrays import factorize, int_array, text_array

FORGOTTEN = "(name lost)"

# A probe reuses an id for one lifetime; the rest is slack for records that a device holds back.
_KEPT_AGE = 3 * TEXT_LIFETIME
_INPUT_COLUMNS = ("input_shapes", "input_dtypes", "input_values", "module", "module_classes", "line", "file")
_CALLER_COLUMNS = ("line", "function", "file", "library_line", "library_file")
_ID_MASK = 2**32 - 1

T = TypeVar("T")


class Texts:
    def __init__(self) -> None:
        self._raw: dict[int, bytes] = {}
        self._last_spelled: dict[str, dict[int, Any]] = {}
        self._newest = self._slots_since_sweep = 0

    def define(self, slots: Records, firsts: npt.NDArray[np.intp]) -> None:
        data = payloads(slots)
        self._last_spelled.clear()  # a text may have been asked for before it came
        for first in firsts.tolist():
            self._newest, length = struct.unpack_from("=II", data[first])
            count = -(-(TEXT.itemsize + length) // PAYLOAD_BYTES)
            self._raw[self._newest] = data[first : first + count].tobytes()[TEXT.itemsize : TEXT.itemsize + length]
            self._slots_since_sweep += count

    def forget_old(self, still_needed: Callable[[], Iterable[int]]) -> None:
        if self._slots_since_sweep < TEXT_LIFETIME:
            return
        self._slots_since_sweep = 0
        needed = set(still_needed())
        horizon = self._newest + TEXT_LIFETIME  # threads define their texts slightly out of order
        self._raw = {
            id: raw
            for id, raw in self._raw.items()
            if (horizon - id) & _ID_MASK < _KEPT_AGE + TEXT_LIFETIME or id in needed
        }

    def raw(self, id: int) -> bytes:
        return self._raw.get(id, b"")

    def optional(self, id: int) -> str | None:
        return text.from_bytes(self._raw[id]) if id in self._raw else None

    def name(self, id: int) -> str:
        return text.from_bytes(self._raw[id]) if id in self._raw else FORGOTTEN

    def stack(self, id: int) -> tuple[str, ...]:
        return tuple(self.name(name) for (name,) in struct.iter_unpack("=I", self.raw(id)))

    def names(self, ids: npt.NDArray[Any]) -> pa.Array:
        return text_array(*self._spell(ids, self.name))

    def optionals(self, ids: npt.NDArray[Any]) -> pa.Array:
        codes, texts = self._spell(ids, self.optional)
        return text_array(codes, [each or None for each in texts])

    def inputs(self, ids: npt.NDArray[Any]) -> dict[str, pa.Array]:
        codes, fields = self._spell(ids, self._input_fields)
        return {
            column: _numbers(codes, values) if column == "line" else text_array(codes, values)
            for column, values in zip(_INPUT_COLUMNS, zip_longest(*fields), strict=False)
        }

    def callers(self, ids: npt.NDArray[Any]) -> dict[str, pa.Array]:
        codes, fields = self._spell(ids, self._caller_fields)
        return {
            column: _numbers(codes, values) if column.endswith("line") else text_array(codes, values)
            for column, values in zip(_CALLER_COLUMNS, zip_longest(*fields), strict=False)
        }

    def op_names_and_stacks(self, ids: npt.NDArray[Any]) -> tuple[pa.Array, pa.Array]:
        codes, pairs = self._spell(ids, self._name_and_stack)
        return text_array(codes, [name for name, _ in pairs]), text_array(codes, [stack for _, stack in pairs])

    def _spell(self, ids: npt.NDArray[Any], spell: Callable[[int], T]) -> tuple[npt.NDArray[np.int32], list[T]]:
        """Each row's place among the distinct ids, and what those spell. Most were in the last batch."""
        codes, distinct = factorize(ids)
        known = self._last_spelled.get(spell.__name__, {})
        spelled = {id: known[id] if id in known else spell(id) for id in distinct.tolist()}
        self._last_spelled[spell.__name__] = spelled
        return codes, list(spelled.values())

    def _input_fields(self, id: int) -> list[str | None]:
        # A file's name may have newlines of its own, so it comes last.
        return [field or None for field in (self.optional(id) or "").split("\n", len(_INPUT_COLUMNS) - 1)]

    def _caller_fields(self, id: int) -> list[str | None]:
        return [field or None for field in (self.optional(id) or "").split("\x1f", len(_CALLER_COLUMNS) - 1)]

    def _name_and_stack(self, id: int) -> tuple[str | None, str | None]:
        return name_and_stack(self.stack(id))


def name_and_stack(stack: Sequence[str]) -> tuple[str | None, str | None]:
    return (stack[-1], json.dumps(stack, ensure_ascii=False)) if stack else (None, None)


def _numbers(codes: npt.NDArray[np.int32], spelled: Sequence[str | None]) -> pa.Array:
    numbers = np.array([int(each[:10]) if each and each.isdecimal() else 0 for each in spelled], np.int64).take(codes)
    return int_array(numbers, numbers > 0)
