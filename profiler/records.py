"""The one schema: every frame and its columns. Packets, Parquet files and docs/frames.md follow it."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

# Collectors may import these from here, with the frames that they fill.
from optap.util.arrays import ARROW_TYPES as ARROW_TYPES
from optap.util.arrays import Flags as Flags
from optap.util.arrays import Integers as Integers
from optap.util.arrays import Type as Type
from optap.util.arrays import int_array as int_array
from optap.util.arrays import null_array
from optap.util.arrays import text_array as text_array

MAX_ID = 2**53  # ids and device numbers are below it, so that a float holds them
MAX_TIME = 2**62  # as times are below this, so that a start and a duration add up in int64


@dataclass(frozen=True)
class Column:
    name: str
    type: Type = "int"
    nullable: bool = False
    climbs: bool = False  # neighbouring rows are close, so their differences are what gets stored
    refers_to: Literal["id", "device", None] = None


@dataclass(frozen=True)
class Frame:
    name: str
    packet_kind: str
    columns: tuple[Column, ...]

    @functools.cached_property
    def schema(self) -> pa.Schema:
        return pa.schema([pa.field(column.name, ARROW_TYPES[column.type], column.nullable) for column in self.columns])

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


def timings_in(table: pa.Table) -> set[str]:
    """Where the device times in these rows, or on these devices, come from."""
    if "timing" in table.column_names:
        return set(table["timing"].unique().to_pylist())
    return {"simulated"} if "simulated" in table.column_names and any(table["simulated"].to_pylist()) else set()


def _as_array(column: Column, value: Any, rows: int) -> pa.Array:
    if isinstance(value, pa.Array | pa.ChunkedArray):
        array = value
    elif value is None:
        array = null_array(column.type, rows)
    elif isinstance(value, str):
        array = text_array(np.zeros(rows, np.int32), [value])
    elif isinstance(value, int) and column.type == "int":
        array = int_array(np.full(rows, value, np.int64))
    elif isinstance(value, int):
        array = pa.repeat(pa.scalar(value, ARROW_TYPES[column.type]), rows)
    elif isinstance(value, np.ndarray) and column.type == "int":
        array = int_array(value)
    else:
        array = pa.array(value, ARROW_TYPES[column.type])
    if array.null_count and not column.nullable:
        raise ValueError(f"column {column.name} needs a value in every row")
    return array


def _text(name: str, nullable: bool = False) -> Column:
    return Column(name, "text", nullable)


def _optional(name: str) -> Column:
    return Column(name, nullable=True)


def _reference(name: str) -> Column:
    return Column(name, nullable=True, climbs=True, refers_to="id")


def _other_device(name: str) -> Column:
    return Column(name, nullable=True, refers_to="device")


_ID = Column("id", climbs=True, refers_to="id")
_NAME = _text("name")
_TIMES = (Column("start_ns", climbs=True), Column("duration_ns"))
_PROCESS = (Column("rank_id"), Column("pid"))
_THREAD = (*_PROCESS, Column("tid"))
_DEVICE = Column("device", refers_to="device")
_FINISHED = Column("finished", "bool")
_ORIGIN = (_reference("op"), _text("op_name", True), _text("op_stack", True), _reference("call"))
_GRAPH = (
    _optional("graph"),
    _optional("graph_node"),
    _reference("capture_op"),
    _text("capture_module", True),
    _text("capture_file", True),
    _optional("capture_line"),
)

DEVICES = Frame(
    "devices",
    "device_summary",
    (
        _DEVICE,
        Column("ordinal"),
        _text("host"),
        _text("vendor"),
        _NAME,
        _text("arch"),
        _text("family"),
        _text("db_id"),
        Column("simulated", "bool"),
        _text("runtime"),
        _text("uuid", True),
        _optional("cores"),
        _optional("memory_bytes"),
        *_PROCESS,
    ),
)
OPS = Frame(
    "ops",
    "ops",
    (
        _ID,
        _reference("parent"),
        _NAME,
        *_TIMES,
        Column("self_ns"),
        _text("input_shapes", True),
        _text("input_dtypes", True),
        _text("input_values", True),
        Column("autograd_sequence", nullable=True, climbs=True),
        _text("file", True),
        _optional("line"),
        _text("module", True),
        _text("module_classes", True),
        Column("repeated", "bool", True),
        Column("after_python", "bool", True),
        _FINISHED,
        *_THREAD,
    ),
)
RUNTIME_CALLS = Frame(
    "runtime_calls",
    "runtime_calls",
    (_ID, _NAME, *_TIMES, _reference("op"), _optional("status"), _FINISHED, *_THREAD),
)
KERNELS = Frame(
    "kernels",
    "kernels",
    (
        _NAME,
        _text("op_type", True),
        *_TIMES,
        _DEVICE,
        Column("stream"),
        *_ORIGIN,
        _text("engine"),
        _text("timing"),
        Column("communication", "bool"),
        _text("group", True),
        _optional("sequence"),
        _optional("bytes"),
        *(_optional(f"{part}_{axis}") for part in ("grid", "block") for axis in "xyz"),
        _optional("block_dim"),
        _optional("mix_block_dim"),
        *(_text(f"{side}_{what}", True) for side in ("input", "output") for what in ("shapes", "dtypes")),
        _text("counters", True),
        _text("distribution", True),
        _text("random_dtype", True),
        _optional("seed"),
        _optional("random_count"),
        *map(_optional, ("registers", "shared_memory_bytes", "context")),
        *_GRAPH,
        *_PROCESS,
    ),
)
TRANSFERS = Frame(
    "transfers",
    "transfers",
    (
        _text("direction"),
        _optional("bytes"),
        _text("host_memory", True),
        *_TIMES,
        _DEVICE,
        Column("stream"),
        *_ORIGIN,
        _text("timing"),
        *map(_other_device, ("source_device", "destination_device")),
        _optional("context"),
        *_GRAPH,
        *_PROCESS,
    ),
)
SYNCS = Frame(
    "syncs",
    "syncs",
    (
        _text("kind"),
        *_TIMES,
        _DEVICE,
        *map(_optional, ("context", "stream")),
        _other_device("awaited_device"),
        *map(_optional, ("awaited_context", "awaited_stream")),
        *map(_reference, ("awaited_call", "op", "call")),
        *_PROCESS,
    ),
)
OVERHEADS = Frame(
    "overheads", "overheads", (_NAME, _text("cause"), *_TIMES, _reference("op"), _reference("call"), *_PROCESS)
)
MEMORY = Frame(
    "memory",
    "memory",
    (
        _text("event"),
        _optional("address"),
        _optional("bytes"),
        _optional("reserved_bytes"),
        _text("allocator", True),
        *_TIMES,
        _DEVICE,
        _reference("op"),
        *_PROCESS,
    ),
)
MEMORY_CALLS = Frame(
    "memory_calls",
    "memory_calls",
    (
        *map(_text, ("action", "name", "runtime", "space")),
        *map(Column, ("address", "offset")),
        *map(_optional, ("bytes", "owner", "status")),
        _text("file", True),
        _optional("line"),
        _text("library", True),
        _TIMES[0],
        Column("process"),
        *_THREAD,
    ),
)
RANGES = Frame("ranges", "ranges", (_NAME, *_TIMES, _FINISHED, *_THREAD))
WINDOWS = Frame("windows", "windows", (*_TIMES, *_PROCESS))
STEPS = Frame("steps", "steps", (Column("step", climbs=True), *_TIMES, _text("source"), *_PROCESS, _optional("tid")))
_OPERAND = ("address", "size", "bits", "block_stride", "repeat_stride")
MSTX = Frame(
    "mstx",
    "mstx",
    (
        _text("kind"),
        Column("error", "bool"),
        _text("kernel", True),
        _optional("launch"),
        _DEVICE,
        _optional("block"),
        _text("file", True),
        _optional("line"),
        Column("pc"),
        *(_text(name, True) for name in ("name", "dst_space", "src_space", "src1_space", "mask_mode")),
        *(_optional(f"{operand}_{part}") for operand in ("dst", "src", "src1") for part in _OPERAND),
        *map(
            _optional, ("block_count", "repeats", "mask0", "mask1", "burst_length", "bursts", "left_pad", "right_pad")
        ),
        *(_optional(f"{operand}_{part}") for operand in ("dst", "src") for part in ("gap", "stride", "type_bytes")),
        *(_text(name, True) for name in ("collective", "space", "on_pipe", "to_pipe", "comparison")),
        *map(
            _optional, ("ranks", "address", "bytes", "flag", "peer", "value", "cores", "cube_cores", "devices", "group")
        ),
        *(Column(name, "bool", True) for name in ("polls", "merges", "drains", "vector_only")),
        _TIMES[0],
        *_PROCESS,
    ),
)

FRAMES = {
    frame.name: frame
    for frame in (
        *(DEVICES, OPS, RUNTIME_CALLS, KERNELS, TRANSFERS, SYNCS, OVERHEADS),
        *(MEMORY, MEMORY_CALLS, RANGES, STEPS, WINDOWS, MSTX),
    )
}


def step_priorities(sources: pa.Array | pa.ChunkedArray) -> Integers:
    """Only a process's steps of the highest priority count: its own, the optimizer's, tokens, and last batches."""
    names = np.asarray(sources.cast(pa.string()))
    return np.select([names == "explicit", names == "decoding", names == "loader"], [3, 1, 0], 2)
