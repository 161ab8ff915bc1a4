"""The host's side: simulated devices, their global memory, and launches."""

from __future__ import annotations

import itertools
import marshal
import sys
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from optap.errors import OptapError
from optap.hardware.identity import resolve
from optap.kernel.core import Core, packed, site_of
from optap.kernel.link import Link
from optap.kernel.tensors import Tensor
from optap.sanitizer import Names
from optap.sanitizer import interfaces as mstx
from optap.sanitizer.interfaces import Site

if TYPE_CHECKING:
    import pandas as pd

    from optap.session import Session

_MOST_BLOCKS = 65535
_MOST_DEVICES = 64
_CHUNK_REPORTS = 1 << 14
_LARGEST_ALLOCATION = 1 << 44
_GUARD_BYTES = 1 << 20  # between allocations, so that a stray access lands in none

_launch_numbers = itertools.count(1 << 30)  # apart from those of a C program in the same process


class _Journal:
    """A machine's reports, for its own checks. Compressed, since under `optap run` millions may go unasked for."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._recent: list[Any] = []

    def add(self, site: Site, interface_id: int, length: int, buffer: bytes | None) -> None:
        self._recent.append((*site, interface_id, length, buffer))
        if len(self._recent) == _CHUNK_REPORTS:
            self._chunks.append(zlib.compress(marshal.dumps(self._recent), 1))
            self._recent = []

    def chunks(self) -> Iterator[list[Any]]:
        yield from (marshal.loads(zlib.decompress(chunk)) for chunk in self._chunks)
        yield self._recent


class _AddressAllocator:
    """One for all the machines of a process, as a session sees them. No address is used twice."""

    def __init__(self) -> None:
        self._next, self._lock = 1 << 32, threading.Lock()

    def take(self, size: int) -> int:
        with self._lock:
            address = self._next
            self._next += (size // _GUARD_BYTES + 2) * _GUARD_BYTES
        return address


_addresses = _AddressAllocator()


class Machine:
    """Some simulated Ascend devices of one `chip`, which can reach each other's global memory."""

    def __init__(self, chip: str = "Ascend910B2", *, devices: int = 1) -> None:
        if resolve(chip, vendor="huawei").family == chip:
            raise OptapError(f"{chip!r} is not an Ascend chip: `optap devices` lists them")
        if not 0 < devices <= _MOST_DEVICES:
            raise OptapError(f"a machine has from 1 to {_MOST_DEVICES} devices, not {devices}")
        self.chip, self.devices = chip, devices
        self._journal, self._link = _Journal(), Link(chip, devices)
        self._live: dict[int, tuple[Site, bytes]] = {}

    def alloc(
        self, size: int, dtype: str = "float16", *, name: str = "", filled: bool = False, device: int = 0
    ) -> Tensor:
        """`size` elements of global memory. If `filled`, the host has written them, as it does a kernel's input."""
        if (nbytes := Tensor("GM", 0, size, dtype).nbytes) > _LARGEST_ALLOCATION:
            raise OptapError(f"no device has {nbytes:,} bytes")
        tensor, site = Tensor("GM", _addresses.take(nbytes), size, dtype), self._host_site(device)
        report = packed(mstx.ALLOC, {"address": tensor.address, "bytes": nbytes, "name": name})
        self._send(site, mstx.ALLOC, report)
        self._live[tensor.address] = (site, report)
        if filled:
            self._fill(site, tensor)
        return tensor

    def fill(self, tensor: Tensor) -> None:
        """The host writes these elements."""
        self._fill(self._host_site(0), tensor)

    def free(self, tensor: Tensor) -> None:
        if tensor.address not in self._live:
            raise OptapError(f"{tensor.address:#x} is not the start of a live allocation")
        site = self._host_site(self._live[tensor.address][0].device)
        self._send(site, mstx.FREE, packed(mstx.FREE, {"address": tensor.address}))
        del self._live[tensor.address]

    def launch(
        self, kernel: Callable[..., object], *arguments: Any, blocks: int = 1, devices: Iterable[int] | None = None
    ) -> None:
        """Calls ``kernel(core, *arguments)`` for each block of each of `devices`, or of all.

        Python runs the blocks one after another, and no wait blocks it. The checks take them to run all at once.
        """
        if not 0 < blocks <= _MOST_BLOCKS:
            raise OptapError(f"a launch has from 1 to {_MOST_BLOCKS:,} blocks, not {blocks}")
        chosen = range(self.devices) if devices is None else sorted(set(devices))
        number, sites = next(_launch_numbers), []
        for device in chosen:
            sites.append(self._host_site(device)._replace(launch=number))
        name = getattr(kernel, "__name__", type(kernel).__name__)
        for site in sites:
            self._send(
                site, mstx.KERNEL_BEGIN, packed(mstx.KERNEL_BEGIN, {"cores": blocks, "group": number, "name": name})
            )
        for site, block in itertools.product(sites, range(blocks)):
            kernel(Core(self._report, number, site.device, len(sites), block, blocks), *arguments)
        for site in sites:
            self._send(site, mstx.KERNEL_END, b"")

    def session(self) -> Session:
        """All that this machine has done so far, whether or not optap is recording the program."""
        from optap.kernel.sessions import temporary_session

        return temporary_session(self.chip, self.devices, self._journal.chunks())

    def check(self, checks: Names = None) -> pd.DataFrame:
        """The findings so far, as `Session.check` gives them."""
        return self.session().check(checks)

    def _host_site(self, device: int) -> Site:
        if not 0 <= device < self.devices:
            raise OptapError(f"this machine has no device {device}")
        if self._link.connect():  # a recording that began late is told what is allocated, and takes it all as written
            for site, report in self._live.values():
                self._link.send(site, mstx.ALLOC.id, len(report), report)
                self._link.send(site, mstx.HOST_WRITE.id, mstx.HOST_WRITE.size, report[: mstx.HOST_WRITE.size])
        return site_of(sys._getframe(2), device, 0, 0)

    def _fill(self, site: Site, tensor: Tensor) -> None:
        if tensor.space != "GM":
            raise OptapError(f"the host cannot reach {tensor.space}")
        self._send(site, mstx.HOST_WRITE, packed(mstx.HOST_WRITE, {"address": tensor.address, "bytes": tensor.nbytes}))

    def _send(self, site: Site, interface: mstx.Interface, buffer: bytes) -> None:
        self._report(site, interface.id, interface.size, buffer)

    def _report(self, site: Site, interface_id: int, length: int, buffer: bytes | None) -> None:
        self._journal.add(site, interface_id, length, buffer)
        self._link.send(site, interface_id, length, buffer)
