"""What a frame is made of, and how one is declared. records.py has the declarations."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from optap.util.arrays import ARROW_TYPES, Type, bool_array, int_array, null_array, text_array

MAX_ID = 2**53  # ids and device numbers are below it, so that a float holds them
MAX_TIME = 2**62  # as times are below this, so that a start and a duration add up in int64


@dataclass(frozen=True)
class Column:
    name: str
    type: Type = "int"
    nullable: bool = False
    climbs: bool = False  # neighbouring rows are close, so their differences are what gets stored
    refers_to: Literal["id", "device", None] = None  # the consumer renumbers these, to be unique in a session
    meaning: str = field(default="", compare=False)

    @property
    def limit(self) -> int | None:
        """If there is one, values are at least 0 and below it."""
        return MAX_ID if self.refers_to else MAX_TIME if self.type == "int" and self.name.endswith("_ns") else None


class OwnTrack(NamedTuple):
    """Puts a frame's rows on a track beside their process's threads, in an exported timeline."""

    title: str
    category: str  # of its events
    label: str  # the column that names each


@dataclass(frozen=True)
class Frame:
    name: str
    packet_kind: str
    columns: tuple[Column, ...]
    derived: tuple[Column, ...] = ()  # not stored: query/derived.py works them out on reading
    track: OwnTrack | None = None
    divisible: tuple[str, ...] = ()  # if any, a filter cuts a row at its edges, and these amounts go by the time
    about: str = field(default="", compare=False)

    @functools.cached_property
    def schema(self) -> pa.Schema:
        """Of what is sent and stored."""
        return _schema(self.columns)

    @functools.cached_property
    def full_schema(self) -> pa.Schema:
        """The stored columns, then the derived ones."""
        return _schema(self.columns + self.derived)

    @functools.cached_property
    def no_rows(self) -> pa.Table:
        return self.schema.empty_table()

    @functools.cached_property
    def is_timed(self) -> bool:
        return "start_ns" in self.schema.names

    @functools.cached_property
    def is_launched(self) -> bool:
        """Whether a filter places its rows by the op or call that launched them, and not by their own start."""
        return {"op", "call"} <= {*self.schema.names}

    def table(self, rows: int, /, **values: Any) -> pa.Table:
        """Builds rows from arrays, lists, or one value for all. A nullable column may be left out."""
        arrays = [_as_array(column, values.pop(column.name, None), rows) for column in self.columns]
        if values:
            raise ValueError(f"{self.name} has no column {', '.join(values)}")
        return pa.Table.from_arrays(arrays, schema=self.schema)

    def batch(self, rows: int, /, **values: Any) -> Batch:
        return Batch(self, self.table(rows, **values))


class Batch(NamedTuple):
    """Some rows of one frame."""

    frame: Frame
    table: pa.Table


FRAMES: dict[str, Frame] = {}  # in the order declared, which is the order sent


def declare(
    name: str,
    about: str,
    *columns: Column,
    derived: Iterable[Column] = (),
    track: OwnTrack | None = None,
    divisible: tuple[str, ...] = (),
    packet_kind: str | None = None,
) -> Frame:
    """Gives the frame its packets, Parquet files, Session attribute, SQL table, CSV file and section in the docs."""
    frame = Frame(name, packet_kind or name, columns, tuple(derived), track, divisible, about)
    names = frame.full_schema.names
    needed = {"rank_id", "pid", *(("start_ns", "duration_ns", track.label) if track else ())}
    if missing := needed - {*frame.schema.names}:
        raise ValueError(f"frame {name} needs the columns {', '.join(sorted(missing))}")
    if name in FRAMES or len({*names}) < len(names):
        raise ValueError(f"frame {name}, or one of its columns, is declared twice")
    FRAMES[name] = frame
    return frame


def ints(
    names: str, meaning: str, *, climbs: bool = False, refers_to: Literal["id", "device", None] = None
) -> list[Column]:
    """Columns that share a meaning, as in "grid_x? grid_y?". One that ends in ? can be null."""
    return _columns("int", names, meaning, climbs=climbs, refers_to=refers_to)


def ids(names: str, meaning: str) -> list[Column]:
    """Of ops or runtime calls."""
    return ints(names, meaning, climbs=True, refers_to="id")


def floats(names: str, meaning: str) -> list[Column]:
    """Any can be null, so that the open rows of a status can leave them out: an older optap takes no float there."""
    return _columns("float", " ".join(f"{name.rstrip('?')}?" for name in names.split()), meaning)


def texts(names: str, meaning: str) -> list[Column]:
    return _columns("text", names, meaning)


def flags(names: str, meaning: str) -> list[Column]:
    return _columns("bool", names, meaning)


def _columns(type: Type, names: str, meaning: str, **options: Any) -> list[Column]:
    return [Column(name.rstrip("?"), type, name.endswith("?"), meaning=meaning, **options) for name in names.split()]


def _schema(columns: Iterable[Column]) -> pa.Schema:
    return pa.schema([pa.field(column.name, ARROW_TYPES[column.type], column.nullable) for column in columns])


def _as_array(column: Column, value: Any, rows: int) -> pa.Array:
    if isinstance(value, pa.Array | pa.ChunkedArray):
        array = value
    elif value is None:
        array = null_array(column.type, rows)
    elif isinstance(value, str):
        array = text_array(np.zeros(rows, np.int32), [value])
    elif isinstance(value, int) and column.type == "int":
        array = int_array(np.full(rows, value, np.int64))
    elif isinstance(value, bool) and column.type == "bool":  # since pa.scalar and pa.array import pandas
        array = bool_array(np.full(rows, value))
    elif isinstance(value, int | float | np.floating):
        array = pa.repeat(pa.scalar(value, ARROW_TYPES[column.type]), rows)
    elif isinstance(value, np.ndarray) and column.type == "int":
        array = int_array(value)
    elif isinstance(value, np.ndarray) and value.dtype == np.bool_:
        array = bool_array(value)
    else:
        array = pa.array(value, ARROW_TYPES[column.type])
    if array.null_count and not column.nullable:
        raise ValueError(f"column {column.name} needs a value in every row")
    return array
