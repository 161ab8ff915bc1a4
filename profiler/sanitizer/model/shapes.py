"""The bytes that one operand of an instruction touches, counted from the first of them.

Global memory is only ever strided. What a vector op touches can be any shape, but it lies in a small buffer, so there
a shape is also a bitmap: an int with a bit per byte.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from optap.sanitizer.interfaces import BLOCK_BYTES, FULL_MASK, MASK_MODES
from optap.sanitizer.model.strides import Run, Strided, first_common, strided

LARGEST_BUFFER = 1 << 20  # of any chip; bitmaps stop here

_WHOLE_BLOCK = (1 << BLOCK_BYTES) - 1
_MASKED_BLOCKS = 8
_ELEMENT_BITS = (1, 4, 8, 16, 32, 64)


class BadInstruction(Exception):
    """No chip would run it. The message says why."""


class _Tile(NamedTuple):
    """The same bytes of one block, in some blocks of some repeats."""

    offset: int
    bits: int
    blocks: int
    repeats: int


class Scattered(NamedTuple):
    tiles: tuple[_Tile, ...]
    block_step: int
    repeat_step: int
    skipped: int  # masked bytes before the first
    end: int

    def run_from(self, offset: int) -> Run | None:
        if offset >= self.end:
            return None
        return first_run(bitmap(self) >> offset, offset) or (self.end - 1, self.end)  # past any buffer


Shape = Strided | Scattered
Segment = tuple[int, Shape]  # with its distance from the operand's address


def segments(shape: Strided | None) -> list[Segment]:
    return [(0, shape)] if shape else []


def vector_segments(
    element_bits: int, mode: int, mask0: int, mask1: int, blocks: int, block_stride: int, repeats: int, stride: int
) -> list[Segment]:
    if element_bits not in _ELEMENT_BITS:
        raise BadInstruction(f"has elements of {element_bits} bits")
    if mode >= len(MASK_MODES):
        raise BadInstruction("has an unknown mask mode")
    block_step, repeat_step = block_stride * BLOCK_BYTES, stride * BLOCK_BYTES
    if MASK_MODES[mode] == "count":
        tiles = _counted_tiles(-(-mask0 * element_bits // 8), blocks, block_step, repeat_step) if blocks else []
    elif mask0 == mask1 == FULL_MASK or blocks != _MASKED_BLOCKS or element_bits < 16:
        tiles = [_Tile(0, _WHOLE_BLOCK, blocks, repeats)]
    else:
        masks = _block_masks(mask1 << 64 | mask0, element_bits // 8)
        tiles = [_Tile(block * block_step, bits, 1, repeats) for block, bits in enumerate(masks)]
    if not (tiles := [tile for tile in tiles if tile.bits and tile.blocks and tile.repeats]):
        return []
    first = min(tile.offset + _lowest(tile.bits) for tile in tiles)
    end = max(
        tile.offset + (tile.blocks - 1) * block_step + (tile.repeats - 1) * repeat_step + tile.bits.bit_length()
        for tile in tiles
    )
    shape = Scattered(tuple(tiles), block_step, repeat_step, first, end - first)
    is_solid = shape.end <= LARGEST_BUFFER and bitmap(shape).bit_count() == shape.end
    return [(first, (is_solid and strided(shape.end)) or shape)]


def _counted_tiles(size: int, blocks: int, block_step: int, repeat_step: int) -> list[_Tile]:
    repeats, rest = divmod(size, blocks * BLOCK_BYTES)
    last_blocks, tail = divmod(rest, BLOCK_BYTES)
    return [
        _Tile(0, _WHOLE_BLOCK, blocks, repeats),
        _Tile(repeats * repeat_step, _WHOLE_BLOCK, last_blocks, 1),
        _Tile(repeats * repeat_step + last_blocks * block_step, (1 << tail) - 1, 1, 1),
    ]


def _block_masks(mask: int, element_bytes: int) -> list[int]:
    """Widens a bit per element into a bit per byte."""
    widened = int(f"{mask:b}".replace("0", "0" * element_bytes).replace("1", "1" * element_bytes), 2)
    return [widened >> block * BLOCK_BYTES & _WHOLE_BLOCK for block in range(_MASKED_BLOCKS)]


@functools.lru_cache(512)
def bitmap(shape: Shape) -> int:
    if isinstance(shape, Strided):
        bits = _repeated((1 << min(shape.length, LARGEST_BUFFER)) - 1, shape.step, shape.runs)
    else:
        bits = 0
        for offset, pattern, blocks, repeats in shape.tiles:
            if offset - shape.skipped < LARGEST_BUFFER:
                spread = _repeated(_repeated(pattern, shape.block_step, blocks), shape.repeat_step, repeats)
                bits |= (
                    spread << offset - shape.skipped if offset >= shape.skipped else spread >> shape.skipped - offset
                )
    return bits if shape.end <= LARGEST_BUFFER else bits & (1 << LARGEST_BUFFER) - 1


def _repeated(bits: int, step: int, count: int) -> int:
    count = min(count, (LARGEST_BUFFER + BLOCK_BYTES) // step + 1) if step else 1
    done = 1
    while done < count:
        more = min(done, count - done)
        bits |= bits << more * step
        done += more
    return bits


def first_run(bits: int, base: int) -> Run | None:
    if not bits:
        return None
    start = _lowest(bits)
    return base + start, base + start + _lowest(~(bits >> start))


def first_shared(a: Shape, b: Shape, distance: int) -> Run | None:
    """The first bytes of both, counted from a's start, when b starts `distance` after it."""
    if isinstance(a, Strided) and isinstance(b, Strided):
        return first_common(a, b.at(distance))
    return first_run(bitmap(a) & (bitmap(b) << distance if distance >= 0 else bitmap(b) >> -distance), 0)


def _lowest(bits: int) -> int:
    return (bits & -bits).bit_length() - 1
