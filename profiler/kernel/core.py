"""A kernel's side: the instructions of one block. Each is reported at its caller's file and line."""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from optap.errors import OptapError
from optap.kernel.tensors import Tensor, operand
from optap.sanitizer import interfaces as mstx
from optap.sanitizer.interfaces import BLOCK_BYTES, FULL_MASK, Interface, Site
from optap.util.text import valid

Report = Callable[[Site, int, int, bytes | None], None]


def site_of(frame: FrameType, device: int, launch: int, block: int) -> Site:
    file = frame.f_code.co_filename
    return Site(device, launch, block, file if file.isascii() else valid(file), frame.f_lineno, frame.f_lasti)


def packed(interface: Interface, fields: dict[str, Any]) -> bytes:
    try:
        return interface.pack(fields)
    except ValueError as error:
        raise OptapError(str(error)) from None


class Core:
    """Block number `block` of `blocks`, on device number `device` of a launch on `devices` of them."""

    def __init__(self, report: Report, launch: int, device: int, devices: int, block: int, blocks: int) -> None:
        self.device, self.devices, self.block, self.blocks = device, devices, block, blocks
        self._report, self._launch = report, launch
        self._used: dict[str, int] = {}

    def buffer(self, size: int, dtype: str = "float16", *, space: str = "UB") -> Tensor:
        """The next `size` elements of one of this core's buffers, aligned as that buffer needs."""
        if space not in mstx.SPACES[2:]:
            raise OptapError(f"a core's buffers are {', '.join(mstx.SPACES[2:])}, not {space!r}")
        alignment = mstx.ALIGNMENTS.get(space, BLOCK_BYTES)
        tensor = Tensor(space, -(-self._used.get(space, 0) // alignment) * alignment, size, dtype)
        self._used[space] = tensor.address + tensor.nbytes
        return tensor

    # Memory

    def copy(
        self,
        dst: Tensor,
        src: Tensor,
        *,
        length: int | None = None,
        bursts: int = 1,
        src_gap: int = 0,
        dst_gap: int = 0,
    ) -> None:
        """`length` and the gaps count 32-byte blocks. Without a length, the bursts share all of `src`."""
        if length is None:
            length = _share(src.nbytes, bursts * BLOCK_BYTES, "give copy a length, or use copy_pad")
        pattern = {"burst_length": length, "bursts": bursts, "src_gap": src_gap, "dst_gap": dst_gap}
        self._emit(mstx.DATA_COPY, **operand("dst", dst), **operand("src", src), **pattern, name="DataCopy")

    def copy_pad(
        self,
        dst: Tensor,
        src: Tensor,
        *,
        length: int | None = None,
        bursts: int = 1,
        src_gap: int = 0,
        dst_gap: int = 0,
        pad: tuple[int, int] = (0, 0),
    ) -> None:
        """`length` counts bytes, and `pad` elements to the left and right. A gap counts bytes in global memory."""
        length = _share(src.nbytes, bursts, "give copy_pad a length") if length is None else length
        pattern = {"burst_length": length, "bursts": bursts, "src_gap": src_gap, "dst_gap": dst_gap}
        pattern |= {"left_pad": pad[0], "right_pad": pad[1]}
        self._emit(mstx.DATA_COPY_PAD, **operand("dst", dst), **operand("src", src), **pattern, name="DataCopyPad")

    def vector(
        self,
        name: str,
        dst: Tensor,
        *sources: Tensor,
        count: int | None = None,
        repeats: int | None = None,
        mask: int | None = None,
        block_strides: int | Sequence[int] = 1,
        repeat_strides: int | Sequence[int] = 8,
    ) -> None:
        """An op on `count` elements, by default all of `dst`, from at most two sources.

        With `repeats` or `mask` instead, each repeat takes the elements whose bits are set in the mask, or as
        `set_mask` last said. Strides count 32-byte blocks: one for all, or one each for `dst` and the sources.
        """
        tensors = (dst, *sources)
        if len(sources) > 2 or any(tensor.space != "UB" for tensor in tensors):
            raise OptapError("a vector op writes a tensor in UB, from at most two others there")
        fields: dict[str, Any] = {"name": name, "block_count": 8, "repeats": 1 if repeats is None else repeats}
        if repeats is None and mask is None:
            fields |= {"mask_mode": "count", "mask0": dst.size if count is None else count, "use_mask": True}
        elif count is not None:
            raise OptapError("a vector op takes either a count, or repeats and a mask")
        elif mask is None:
            fields["mask_mode"] = mstx.MODE_FROM_REGISTER
        else:
            fields |= {"mask_mode": "normal", "mask0": mask & FULL_MASK, "mask1": mask >> 64, "use_mask": True}
        strides = [
            each if isinstance(each, Sequence) else [each] * len(tensors) for each in (block_strides, repeat_strides)
        ]
        if any(len(each) != len(tensors) for each in strides):
            raise OptapError(f"give one stride, or one for each of the {len(tensors)} tensors")
        for side, tensor, in_repeat, between in zip(("dst", "src", "src1"), tensors, *strides, strict=False):
            fields |= operand(side, tensor) | {f"{side}_block_stride": in_repeat, f"{side}_repeat_stride": between}
        self._emit(mstx.VECTOR_OPS[len(sources)], **fields)

    def load(self, tensor: Tensor) -> None:
        """The scalar unit reads the first element."""
        self._emit(mstx.LOAD, space=tensor.space, address=tensor.address % 2**64, bytes=tensor.itemsize)

    def store(self, tensor: Tensor) -> None:
        self._emit(mstx.STORE, space=tensor.space, address=tensor.address % 2**64, bytes=tensor.itemsize)

    def set_mask(self, mask: int, *, mode: str = "normal") -> None:
        """In mode "count", the mask is a number of elements."""
        self._emit(mstx.SET_MASK_MODE, mask_mode=mode)
        self._emit(mstx.SET_MASK, mask0=mask & FULL_MASK, mask1=mask >> 64)

    def set_atomic(self, on: bool = True) -> None:
        """Whether writes to global memory accumulate."""
        self._emit(mstx.SET_ATOMIC, value=on)

    # Between this core's pipes

    def set_flag(self, source: str, target: str, flag: int = 0) -> None:
        self._emit(mstx.SET_FLAG, on_pipe=source, to_pipe=target, flag=flag)

    def wait_flag(self, source: str, target: str, flag: int = 0) -> None:
        self._emit(mstx.WAIT_FLAG, on_pipe=source, to_pipe=target, flag=flag)

    def pipe_barrier(self, pipe: str = "ALL") -> None:
        self._emit(mstx.PIPE_BARRIER, on_pipe=pipe)

    # Between cores and devices. With `drain`, the core first waits for all of its own pipes.

    def barrier(self, cores: int | None = None, *, drain: bool = True) -> None:
        """Waits until that many of this device's blocks, or all, have arrived."""
        self._emit(mstx.CROSS_CORE_BARRIER, cores=cores or self.blocks, drains=drain)

    def device_barrier(self, *, drain: bool = True) -> None:
        """Waits for every block on every device of the launch."""
        self._emit(mstx.CROSS_NPU_BARRIER, devices=self.devices, cores=self.blocks, drains=drain)

    def set_core_flag(self, flag: int = 0, *, drain: bool = True) -> None:
        self._emit(mstx.CROSS_CORE_SET_FLAG, flag=flag, drains=drain)

    def wait_core_flag(self, block: int, flag: int = 0, *, drain: bool = False) -> None:
        self._emit(mstx.CROSS_CORE_WAIT_FLAG, flag=flag, peer=block, drains=drain)

    def set_cross_sync(self, at: Tensor, flag: int = 0, *, pipe: str = "S") -> None:
        self._emit(mstx.SET_CROSS_SYNC, address=at.address, flag=flag, on_pipe=pipe)

    def wait_cross_sync(self, at: Tensor, flag: int = 0, *, pipe: str = "S", poll: bool = False) -> None:
        self._emit(mstx.WAIT_CROSS_SYNC, address=at.address, flag=flag, on_pipe=pipe, polls=poll)

    def set_signal(self, at: Tensor, value: int) -> None:
        self._emit(mstx.SIGNAL_SET, address=at.address, value=value)

    def wait_signal(self, at: Tensor, comparison: str, value: int) -> None:
        self._emit(mstx.SIGNAL_WAIT, address=at.address, comparison=comparison, value=value)

    def collective(self, name: str, dst: Tensor, src: Tensor, *, ranks: int | None = None) -> None:
        """AllReduce, AllGather, ReduceScatter or AllToAll of all of `src`, among `ranks` or the launch's devices."""
        ranks = ranks or self.devices
        count = _share(src.size, ranks, "pad it") if name in ("ReduceScatter", "AllToAll") else src.size
        sizes = dict.fromkeys(("src_size", "dst_size", "src_stride", "dst_stride"), count)
        self._emit(mstx.HCCL, **_exchanged(dst, src), **sizes, ranks=ranks, collective=name)

    def all_to_all_v(
        self, dst: Tensor, src: Tensor, *, sends: Sequence[tuple[int, int]], receives: Sequence[tuple[int, int]]
    ) -> None:
        """For each rank, the (offset, count) of the elements that go to it from `src`, and come from it into `dst`."""
        try:
            rows = [(sent, got, source, target) for (source, sent), (target, got) in zip(sends, receives, strict=True)]
            arrays = struct.pack(
                f"<{4 * len(rows)}Q", *(number for column in zip(*rows, strict=True) for number in column)
            )
        except (ValueError, TypeError, struct.error):
            raise OptapError(
                "sends and receives each need an (offset, count) of whole numbers for every rank"
            ) from None
        call = packed(mstx.HCCLV, {**_exchanged(dst, src), "ranks": len(rows), "collective": "AllToAll"})
        self._report(self._site(1), mstx.HCCLV.id, len(call), call + arrays)

    # For libraries

    @contextmanager
    def fused(self) -> Iterator[None]:
        """Hides the instructions inside, as a library does once it has reported what they amount to."""
        self._emit(mstx.FUSE_SCOPE_START)
        try:
            yield
        finally:
            self._emit(mstx.FUSE_SCOPE_END)

    def report(self, interface_id: int, buffer: bytes | None) -> None:
        """Any struct, as device code would hand it over."""
        if not 0 <= interface_id < 2**32:
            raise OptapError(f"an interface id has 32 bits, so it cannot be {interface_id}")
        self._report(self._site(1), interface_id, len(buffer or b""), bytes(buffer) if buffer else None)

    def _emit(self, interface: Interface, /, **fields: Any) -> None:
        self._report(self._site(2), interface.id, interface.size, packed(interface, fields))

    def _site(self, calls_up: int) -> Site:
        return site_of(sys._getframe(calls_up + 1), self.device, self._launch, self.block)


def _share(total: int, parts: int, remedy: str) -> int:
    if parts <= 0 or total % parts:
        raise OptapError(f"the source's {total:,} is not a multiple of {parts:,}: {remedy}")
    return total // parts


def _exchanged(dst: Tensor, src: Tensor) -> dict[str, int]:
    if dst.space != "GM" or src.space != "GM":
        raise OptapError("a collective works on global memory")
    widths = {"src_type_bytes": src.itemsize, "dst_type_bytes": dst.itemsize}
    return {"src_address": src.address, "dst_address": dst.address, "repeats": 1, **widths}
