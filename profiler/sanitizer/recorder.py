"""Turns one process's reports, each an interface id, a buffer and a site, into rows of the ``mstx`` frame."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from optap.records import Batch
from optap.sanitizer import CHECKS, needs_cross_syncs
from optap.sanitizer import interfaces as mstx
from optap.sanitizer.interfaces import FULL_MASK, Interface, Site
from optap.sanitizer.rows import ReportRows
from optap.util.text import from_bytes

_MASKS = struct.Struct("<QQ")
_BOUNDS = (mstx.KERNEL_BEGIN, mstx.KERNEL_END)


@dataclass
class _CoreState:
    fuse_depth: int = 0
    mask_mode: int = 0
    masks: bytes = _MASKS.pack(FULL_MASK, FULL_MASK)


@dataclass
class _Launch:
    number: int
    kernel: str
    cores: defaultdict[int, _CoreState] = field(default_factory=lambda: defaultdict(_CoreState))


class ReportRecorder:
    def __init__(self) -> None:
        self.checks: Collection[str] = CHECKS
        self._open: dict[tuple[int, int], _Launch] = {}
        self._launches = 0
        self._rows = ReportRows()

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, rank: int = 0, pid: int = 0) -> Batch:
        rows, self._rows = self._rows, ReportRows()
        return rows.batch(rank, pid)

    def report(self, site: Site, interface_id: int, length: int, buffer: bytes | None) -> None:
        """`length` is what the program claimed. `buffer` is None for a null pointer."""
        interface = mstx.BY_ID.get(interface_id)
        launch = self._open.get((site.device, site.launch))
        if launch and interface not in _BOUNDS and self._absorbs(launch.cores[site.block], interface, buffer):
            return
        fault: str | None
        if interface is None:
            fault = f"unknown interface id {interface_id}"
        elif interface.size and length != interface.size:
            fault = f"{interface.kind} of {length} bytes, not {interface.size}"
        elif interface.size and (buffer is None or len(buffer) < length):
            fault = f"{interface.kind} with a null buffer"
        elif not (fault := self._record(site, launch, interface, buffer or b"")):
            return
        self._add(site, launch, mstx.ERROR, mstx.ERROR.pack({"value": interface_id, "bytes": length, "name": fault}))

    def _absorbs(self, core: _CoreState, interface: Interface | None, buffer: bytes | None) -> bool:
        """Follows a core's state, and says whether the report yields no record."""
        if interface is mstx.FUSE_SCOPE_START:
            core.fuse_depth += 1
        elif interface is mstx.FUSE_SCOPE_END:
            core.fuse_depth = max(0, core.fuse_depth - 1)
        else:
            # A register that is set inside a fuse scope stays set after it.
            if interface is mstx.SET_MASK and buffer and len(buffer) == interface.size:
                core.masks = buffer
            elif interface is mstx.SET_MASK_MODE and buffer and len(buffer) == interface.size:
                core.mask_mode = min(int.from_bytes(buffer, "little"), mstx.MODE_FROM_REGISTER)
            elif interface in mstx.CROSS_SYNCS and not needs_cross_syncs(self.checks):
                return True
            return core.fuse_depth > 0
        return True

    def _record(self, site: Site, launch: _Launch | None, interface: Interface, buffer: bytes) -> str | None:
        """Returns what is wrong with the report, if anything."""
        if interface is mstx.KERNEL_BEGIN:
            self._launches += 1
            kernel = from_bytes(interface.unpack(buffer)["name"].partition(b"\0")[0])
            launch = self._open[site.device, site.launch] = _Launch(self._launches, kernel)
        elif interface in mstx.FROM_THE_HOST:
            launch = None
        elif launch is None:
            return f"{interface.kind} outside any kernel"
        elif interface is mstx.KERNEL_END:
            del self._open[site.device, site.launch]
        elif interface is mstx.HCCLV:
            return self._split_by_rank(site, launch, buffer)
        elif interface in mstx.VECTOR_OPS:
            buffer = _with_registers(interface, buffer, launch.cores[site.block])
        self._add(site, launch, interface, buffer[: interface.size])
        return None

    def _split_by_rank(self, site: Site, launch: _Launch, buffer: bytes) -> str | None:
        call = mstx.HCCLV.unpack(buffer)
        ranks = call["ranks"]
        if not 0 <= ranks <= mstx.MAX_HCCLV_RANKS:
            return f"hcclv with {ranks} ranks"
        if len(buffer) != mstx.HCCLV.size + 32 * ranks:
            return "hcclv with a null array"
        arrays = struct.unpack_from(f"<{4 * ranks}Q", buffer, mstx.HCCLV.size)
        src_width, dst_width = call["src_type_bytes"], call["dst_type_bytes"]
        for rank in range(ranks):
            src_count, dst_count, src_stride, dst_stride = arrays[rank::ranks]
            numbers = (
                call["src_address"] + src_stride * src_width,
                call["dst_address"] + dst_stride * dst_width,
                src_count * src_width,
                dst_count * dst_width,
            )
            # Clamped, since a number that wrapped around could land inside an allocation and pass.
            packed = mstx.HCCLV_RANK.layout.pack(*(min(n, FULL_MASK) for n in numbers), call["repeats"], rank)
            self._add(site, launch, mstx.HCCLV_RANK, packed)
        return None

    def _add(self, site: Site, launch: _Launch | None, interface: Interface, buffer: bytes) -> None:
        self._rows.add(site, launch.number if launch else 0, launch.kernel if launch else None, interface, buffer)


def _with_registers(interface: Interface, buffer: bytes, core: _CoreState) -> bytes:
    mode, masks, use_mask = (interface.fields[name].offset for name in ("mask_mode", "mask0", "use_mask"))
    filled = bytearray(buffer)
    if filled[mode] == mstx.MODE_FROM_REGISTER:
        filled[mode] = core.mask_mode
    if not filled[use_mask]:
        filled[masks : masks + _MASKS.size] = core.masks
    return bytes(filled)
