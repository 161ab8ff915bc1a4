"""What each kind of instruction reads and writes, and on which pipe, given the columns of its record."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from optap.sanitizer import interfaces as mstx
from optap.sanitizer.interfaces import ALIGNMENTS, BLOCK_BYTES, COLLECTIVES, PIPES, SPACES
from optap.sanitizer.model.shapes import BadInstruction, Segment, segments, vector_segments
from optap.sanitizer.model.strides import Strided, strided

PRIVATE, GM, UB = (SPACES.index(name) for name in ("PRIVATE", "GM", "UB"))
S, V, ALL = (PIPES.index(name) for name in ("S", "V", "ALL"))

_MOST_RANKS = 32
_ROUTES = {
    "MTE1": "L1>L0A L1>L0B L1>L0C L1>UB L1>BT",
    "MTE2": "GM>UB GM>L1 GM>L0A GM>L0B",
    "MTE3": "UB>GM UB>L1 UB>L0C L1>GM",
    "V": "UB>UB L0C>UB",
    "FIX": "L0C>L1 L1>FB",
}
COPY_PIPES = {tuple(route.split(">")): pipe for pipe, routes in _ROUTES.items() for route in routes.split()}


class Touch(NamedTuple):
    space: int
    pipe: int
    alignment: int
    segments: list[Segment]


class Operand(NamedTuple):
    prefix: str  # of its address column, and of its tensor's if it is one
    writes: bool
    is_tensor: bool
    columns: tuple[str, ...]
    touch: Callable[..., Touch]  # given those columns, unsigned; raises BadInstruction


def _space_name(space: int) -> str:
    return SPACES[space] if space < len(SPACES) else "an unknown space"


def _copied(writes: bool, src: int, dst: int, shape: Strided | None) -> Touch:
    route = (_space_name(src), _space_name(dst))
    if route not in COPY_PIPES:
        raise BadInstruction(f"copies from {route[0]} to {route[1]}, which no pipe does")
    return Touch(
        dst if writes else src, PIPES.index(COPY_PIPES[route]), ALIGNMENTS.get(route[writes], 1), segments(shape)
    )


def _copy(writes: bool, src: int, dst: int, length: int, bursts: int, gap: int) -> Touch:
    return _copied(writes, src, dst, strided(length * BLOCK_BYTES, (length + gap) * BLOCK_BYTES, bursts))


def _padded_copy(
    writes: bool, src: int, dst: int, length: int, bursts: int, gap: int, left: int, right: int, bits: int
) -> Touch:
    if length == 0:
        raise BadInstruction("has bursts of 0 bytes")
    if (dst if writes else src) == GM:
        return _copied(writes, src, dst, strided(length, length + gap, bursts))
    padding = -(-(left + right) * bits // 8) if writes else 0
    width = -(-(length + padding) // BLOCK_BYTES) * BLOCK_BYTES
    return _copied(writes, src, dst, strided(width if writes else length, width + gap * BLOCK_BYTES, bursts))


def _vector(*pattern: int) -> Touch:
    return Touch(UB, V, BLOCK_BYTES, vector_segments(*pattern))


def _collective(
    writes: bool, collective: int, ranks: int, count: int, width: int, stride: int, repeats: int, repeat_stride: int
) -> Touch:
    if collective >= len(COLLECTIVES):
        raise BadInstruction("is an unknown collective")
    by_rank = COLLECTIVES[collective] in ("AllToAll", "AllGather" if writes else "ReduceScatter")
    ranks = min(ranks, _MOST_RANKS) if by_rank else 1
    segment = strided(count * width, repeat_stride * count * width, repeats)
    if segment and segment.runs > 1:
        return Touch(GM, S, 1, [(rank * stride * width, segment) for rank in range(ranks)])
    return Touch(GM, S, 1, segments(segment and strided(segment.length, stride * width, ranks)))


def _ranks_share(_writes: bool, size: int, repeats: int) -> Touch:
    return Touch(GM, S, 1, segments(strided(size * repeats)))


def _scalar(space: int, size: int) -> Touch:
    if space >= len(SPACES):
        raise BadInstruction("is in an unknown space")
    return Touch(space, S, max(size, 1), [] if space == PRIVATE else segments(strided(size)))


def _both_sides(is_tensor: bool, columns: str, touch: Callable[..., Touch]) -> list[Operand]:
    return [
        Operand(f"{side}_", side == "dst", is_tensor, tuple(columns.replace("*", side).split()), partial(touch, writes))
        for side, writes in (("src", False), ("dst", True))
    ]


def _vector_operands(*sides: str) -> list[Operand]:
    columns = "*_bits mask_mode mask0 mask1 block_count *_block_stride repeats *_repeat_stride"
    return [Operand(f"{s}_", s == "dst", True, tuple(columns.replace("*", s).split()), _vector) for s in sides]


_BURSTS = "src_space dst_space burst_length bursts *_gap"
OPERANDS = {
    mstx.DATA_COPY: _both_sides(True, _BURSTS, _copy),
    mstx.DATA_COPY_PAD: _both_sides(True, f"{_BURSTS} left_pad right_pad dst_bits", _padded_copy),
    mstx.VEC_FILL: _vector_operands("dst"),
    mstx.VEC_UNARY_OP: _vector_operands("src", "dst"),
    mstx.VEC_BINARY_OP: _vector_operands("src", "src1", "dst"),
    mstx.HCCL: _both_sides(False, "collective ranks *_size *_type_bytes *_stride repeats *_repeat_stride", _collective),
    mstx.HCCLV: _both_sides(False, "*_size repeats", _ranks_share),
    mstx.LOAD: [Operand("", False, False, ("space", "bytes"), _scalar)],
    mstx.STORE: [Operand("", True, False, ("space", "bytes"), _scalar)],
}
