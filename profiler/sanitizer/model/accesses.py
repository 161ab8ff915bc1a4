"""Every read and write of a session's records, as arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, fields

import numpy as np
import pyarrow as pa

from optap.sanitizer.arrays import Numbers, first_of_each, number_distinct, places_in_runs
from optap.sanitizer.limits import TooTangled
from optap.sanitizer.model.columns import FARTHEST, TextNumbers, clamped, numbers
from optap.sanitizer.model.operands import GM, OPERANDS, Operand
from optap.sanitizer.model.shapes import BadInstruction, Shape
from optap.sanitizer.model.strides import Strided
from optap.util.arrays import Flags, Integers

READ, WRITE, ATOMIC = 0, 1, 2

_TYPES = ("i8", "i1", "i1", "i1", "i4", "i8", "i8", "i8", "u4", "i8")
_MOST_SEGMENTS_AT_ONCE = 2_000_000


@dataclass
class Accesses:
    row: Integers  # of its record
    mode: Numbers
    space: Numbers
    pipe: Numbers
    shape: Numbers  # its place among the Shapes
    start: Integers  # its first byte
    end: Integers  # just past its last
    address: Integers  # of its operand, as recorded
    alignment: Numbers  # that the address needs
    tensor_end: Integers  # FARTHEST where no tensor bounds it

    def __len__(self) -> int:
        return len(self.row)

    def take(self, chosen: Numbers) -> Accesses:
        return Accesses(*(getattr(self, field.name)[chosen] for field in fields(self)))


class Shapes:
    def __init__(self) -> None:
        self._numbers: dict[Shape, int] = {}
        self._shapes: list[Shape] = []

    def __getitem__(self, number: int | np.integer) -> Shape:
        return self._shapes[number]

    def number(self, shape: Shape) -> int:
        if (number := self._numbers.setdefault(shape, len(self._shapes))) == len(self._shapes):
            self._shapes.append(shape)
        return number

    def solid(self) -> Flags:
        """By number, whether a shape is one unbroken run."""
        return np.array([isinstance(shape, Strided) and shape.runs == 1 for shape in self._shapes], np.bool_)

    def strides(self) -> Integers:
        """By number, the lengths, steps and counts of evenly spaced runs. All are 0 for another shape."""
        are_spaced = (isinstance(shape, Strided) and shape.runs > 1 and shape.end < FARTHEST for shape in self._shapes)
        sizes = [shape[1:] if spaced else (0, 0, 0) for shape, spaced in zip(self._shapes, are_spaced, strict=True)]
        return np.array(sizes, np.int64).reshape(-1, 3).T


class AccessReader:
    """Works out each distinct pattern once, in Python, and spreads the result over its records."""

    def __init__(self) -> None:
        self.shapes = Shapes()
        self.bad: list[tuple[Integers, str]] = []  # rows that no chip would run, and why
        self._found = [Accesses(*(np.empty(0, kind) for kind in _TYPES))]

    def read(self, table: pa.Table, kinds: Numbers, first_row: int) -> None:
        for interface, operands in OPERANDS.items():
            if len(rows := np.flatnonzero(kinds == interface.id)):
                column = functools.cache(functools.partial(_chosen, table, rows))
                for operand in operands:
                    self._found.append(self._accesses(operand, column, rows + first_row))

    def finish(self) -> Accesses:
        found, self._found = self._found, []
        joined = (np.concatenate([vars(part).pop(field.name) for part in found]) for field in fields(Accesses))
        accesses = Accesses(*joined)
        return accesses.take(np.argsort(accesses.row, kind="stable"))

    def _accesses(self, operand: Operand, column: Callable[[str], Integers], rows: Integers) -> Accesses:
        patterns = number_distinct(*map(column, operand.columns))
        firsts = first_of_each(patterns)
        segments: list[tuple[int, ...]] = []
        counts: list[int] = []
        bad: dict[str, list[int]] = {}
        for values in zip(*(column(name)[firsts].view(np.uint64).tolist() for name in operand.columns), strict=True):
            before = len(segments)
            try:
                touch = operand.touch(*values)
                for at, shape in touch.segments:
                    segments.append(
                        (*touch[:3], self.shapes.number(shape), min(at, FARTHEST), min(shape.end, FARTHEST))
                    )
            except BadInstruction as error:
                bad.setdefault(str(error), []).append(len(counts))
            counts.append(len(segments) - before)
        self.bad += [(rows[np.isin(patterns, which)], reason) for reason, which in bad.items()]
        each = np.array(counts)[patterns]
        if each.sum() > max(len(rows), _MOST_SEGMENTS_AT_ONCE):
            raise TooTangled(int(rows[each.argmax()]), "too many collectives are strided by both rank and repeat")
        records = np.repeat(np.arange(len(rows)), each)
        places = (np.cumsum(counts) - counts)[patterns][records] + places_in_runs(each)
        space, pipe, alignment, shapes, offset, extent = np.array(segments, np.int64).reshape(-1, 6).T[:, places]
        address = column(f"{operand.prefix}address")[records]
        start = np.minimum(clamped(address) + offset, FARTHEST)
        tensor_end = np.full(len(records), FARTHEST)
        if operand.is_tensor:  # in global memory its size is not to be trusted
            size = np.minimum(clamped(column(f"{operand.prefix}size")[records]), 2**50)
            own_end = clamped(address) - (-size * column(f"{operand.prefix}bits")[records] // 8)
            tensor_end = np.where(space == GM, tensor_end, own_end)
        return Accesses(
            rows[records],
            np.full(len(records), WRITE if operand.writes else READ, np.int8),
            space.astype(np.int8),
            pipe.astype(np.int8),
            shapes.astype(np.int32),
            start,
            start + extent,
            address,
            alignment.astype(np.uint32),
            tensor_end,
        )


def _chosen(table: pa.Table, rows: Integers, name: str) -> Integers:
    return numbers(table, name, TextNumbers())[rows].astype(np.int64, copy=False)
