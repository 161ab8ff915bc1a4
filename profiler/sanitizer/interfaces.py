"""Every report a kernel can make: its interface id, and its struct as the device lays it out.

A field is named after the column of the ``mstx`` frame that it fills. Ids below 0x10000 are MSTX's, the rest optap's.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

from optap.util.text import to_bytes

SPACES = ("PRIVATE", "GM", "L1", "L0A", "L0B", "L0C", "UB", "BT", "FB")
PIPES = ("S", "V", "M", "MTE1", "MTE2", "MTE3", "ALL", "MTE4", "MTE5", "V2", "FIX", "S_CAL")
COMPARISONS = ("EQ", "NE", "GT", "GE", "LT", "LE")
COLLECTIVES = ("AllReduce", "AllGather", "ReduceScatter", "AllToAll")
MASK_MODES = ("normal", "count")
MODE_FROM_REGISTER = 0xFF
FULL_MASK = 2**64 - 1
MAX_HCCLV_RANKS = 1024
BLOCK_BYTES = 32  # the unit of lengths, gaps and strides on the chip
ALIGNMENTS = {"UB": 32, "L1": 32, "L0A": 512, "L0B": 512, "L0C": 512}

# The fields that hold one of a few names, as its number.
CHOICES = {
    **dict.fromkeys(("space", "dst_space", "src_space", "src1_space"), SPACES),
    **dict.fromkeys(("on_pipe", "to_pipe"), PIPES),
    "comparison": COMPARISONS,
    "collective": COLLECTIVES,
    "mask_mode": MASK_MODES,
}


class Field(NamedTuple):
    code: str  # as in the struct module
    offset: int


class Interface:
    """`spelled` lists the struct as name:code, with a bare code for padding."""

    def __init__(self, id: int, kind: str, spelled: str = "") -> None:
        self.id, self.kind = id, kind
        self.fields: dict[str, Field] = {}
        codes = "<"
        for item in spelled.split():
            name, _, code = item.rpartition(":")
            if name:
                self.fields[name] = Field(code, struct.calcsize(codes))
            codes += code
        self.layout = struct.Struct(codes)
        self.size = self.layout.size
        self._blank: dict[str, Any] = {name: b"" if f.code.endswith("s") else 0 for name, f in self.fields.items()}

    def pack(self, values: dict[str, Any]) -> bytes:
        """A field that is left out is zero. Raises ValueError, naming the field, for one that does not fit."""
        fields = self._blank | values
        if len(fields) != len(self._blank):
            raise ValueError(f"{self.kind} has no field {next(name for name in values if name not in self._blank)!r}")
        for name, value in values.items():
            if type(value) is str:
                fields[name] = self._from_text(name, value)
        try:
            return self.layout.pack(*fields.values())
        except struct.error:
            name = next(name for name, value in fields.items() if not _fits(self.fields[name].code, value))
            raise self.misfit(name, values[name]) from None

    def unpack(self, buffer: bytes) -> dict[str, Any]:
        return dict(zip(self.fields, self.layout.unpack_from(buffer), strict=True))

    def _from_text(self, name: str, value: str) -> bytes | int:
        if self.fields[name].code.endswith("s"):
            return to_bytes(value)
        if value not in CHOICES.get(name, ()):
            raise self.misfit(name, value)
        return CHOICES[name].index(value)

    def misfit(self, name: str, value: object) -> ValueError:
        code = self.fields[name].code
        bits = 8 * struct.calcsize(f"<{code}")
        if name in CHOICES:
            wanted = f"one of {', '.join(CHOICES[name])}"
        elif code.endswith("s") or code == "?":
            wanted = "true or false" if code == "?" else "text"
        elif code.isupper():
            wanted = f"a whole number from 0 to {2**bits - 1}"
        else:
            wanted = f"a whole number from {-(2 ** (bits - 1))} to {2 ** (bits - 1) - 1}"
        return ValueError(f"{name} of {self.kind} must be {wanted}, not {repr(value)[:60]}")


def _fits(code: str, value: object) -> bool:
    try:
        struct.pack(f"<{code}", value)
    except struct.error:
        return False
    return True


def _tensors(*operands: str) -> str:
    return " ".join(f"{name}_space:i 4x {name}_address:Q {name}_size:Q {name}_bits:B 7x" for name in operands)


def _vector(*operands: str) -> str:
    wrapper = "mask_mode:B 7x mask0:Q mask1:Q 4x use_mask:? 3x"
    block_strides, repeat_strides = (
        " ".join(f"{name}_{unit}_stride:I" for name in operands) for unit in ("block", "repeat")
    )
    return f"{_tensors(*operands)} {wrapper} block_count:I {block_strides} repeats:I {repeat_strides} name:64s"


_CROSS_SYNC = "address:Q flag:H 2x on_pipe:I polls:? merges:? 6x"
_HCCL = (
    "src_address:Q dst_address:Q src_size:Q dst_size:Q src_stride:Q dst_stride:Q src_repeat_stride:Q "
    "dst_repeat_stride:Q src_type_bytes:Q dst_type_bytes:Q repeats:I ranks:i collective:i 4x"
)
_CORE_FLAG = "flag:i peer:i drains:? 3x"
_COPY = f"{_tensors('dst', 'src')} burst_length:I bursts:I src_gap:I dst_gap:I"
_PIPE_FLAG = "on_pipe:I to_pipe:I flag:I"

SET_CROSS_SYNC = Interface(0, "set_cross_sync", _CROSS_SYNC)
WAIT_CROSS_SYNC = Interface(1, "wait_cross_sync", _CROSS_SYNC)
HCCL = Interface(2, "hccl", _HCCL)
# Its sizes and strides are pointers. The four arrays travel after the struct, in the order of those fields.
HCCLV = Interface(3, "hcclv", _HCCL)
CROSS_CORE_BARRIER = Interface(4, "cross_core_barrier", "cores:I 12x vector_only:? drains:? 6x")
CROSS_CORE_SET_FLAG = Interface(5, "cross_core_set_flag", _CORE_FLAG)
CROSS_CORE_WAIT_FLAG = Interface(6, "cross_core_wait_flag", _CORE_FLAG)
SIGNAL_SET = Interface(7, "signal_set", "address:Q value:q")
SIGNAL_WAIT = Interface(8, "signal_wait", "address:Q value:q comparison:i 4x")
CROSS_NPU_BARRIER = Interface(9, "cross_npu_barrier", "devices:I 12x cores:I 12x vector_only:? drains:? 6x")
FUSE_SCOPE_START = Interface(1000, "fuse_scope_start")
FUSE_SCOPE_END = Interface(1001, "fuse_scope_end")
VEC_UNARY_OP = Interface(3000, "vec_unary_op", _vector("dst", "src"))
VEC_BINARY_OP = Interface(3001, "vec_binary_op", _vector("dst", "src", "src1"))
DATA_COPY = Interface(4001, "data_copy", f"{_COPY} name:64s")
DATA_COPY_PAD = Interface(4002, "data_copy_pad", f"{_COPY} left_pad:I right_pad:I name:64s")

KERNEL_BEGIN = Interface(0x10000, "kernel_begin", "cores:I group:I cube_cores:I name:244s")
KERNEL_END = Interface(0x10001, "kernel_end")
ALLOC = Interface(0x10002, "alloc", "address:Q bytes:Q name:64s")
FREE = Interface(0x10003, "free", "address:Q")
HOST_WRITE = Interface(0x10004, "host_write", "address:Q bytes:Q")
SET_FLAG = Interface(0x10010, "set_flag", _PIPE_FLAG)
WAIT_FLAG = Interface(0x10011, "wait_flag", _PIPE_FLAG)
PIPE_BARRIER = Interface(0x10012, "pipe_barrier", "on_pipe:I")
SET_MASK = Interface(0x10013, "set_mask", "mask0:Q mask1:Q")
SET_MASK_MODE = Interface(0x10014, "set_mask_mode", "mask_mode:I")
SET_ATOMIC = Interface(0x10015, "set_atomic", "value:I")
LOAD = Interface(0x10016, "load", "space:i bytes:I address:Q")
STORE = Interface(0x10017, "store", "space:i bytes:I address:Q")
VEC_FILL = Interface(0x10018, "vec_fill", _vector("dst"))

BY_ID = {interface.id: interface for interface in tuple(globals().values()) if isinstance(interface, Interface)}
BY_KIND = {interface.kind: interface for interface in BY_ID.values()}
FROM_THE_HOST = (ALLOC, FREE, HOST_WRITE)
CROSS_SYNCS = (SET_CROSS_SYNC, WAIT_CROSS_SYNC)
VECTOR_OPS = (VEC_FILL, VEC_UNARY_OP, VEC_BINARY_OP)  # by how many tensors they read

# What the recorder makes of reports. No program sends these.
HCCLV_RANK = Interface(HCCLV.id, "hcclv", "src_address:Q dst_address:Q src_size:Q dst_size:Q repeats:I peer:I")
ERROR = Interface(-1, "error", "value:I bytes:I name:64s")


class Site(NamedTuple):
    """Where a report was made."""

    device: int
    launch: int = 0  # tells a device's open launches apart; zero on the host
    block: int = 0
    file: str | None = None
    line: int = 0
    pc: int = 0
    start_ns: int = 0
