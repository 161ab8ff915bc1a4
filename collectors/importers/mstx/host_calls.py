"""A file's allocations, frees and host writes, as the evidence that the host-memory checks read."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from optap.records import MEMORY_CALLS, Batch
from optap.sanitizer import interfaces as mstx
from optap.sanitizer.interfaces import Interface, Site
from optap.util.arrays import int_array

_ACTIONS = {mstx.ALLOC: "allocate", mstx.FREE: "free", mstx.HOST_WRITE: "write"}
_LARGEST = 2**63 - 1


class HostCalls:
    """No call is said to return, so no runtime's answer excuses one. Nor does the process exit, so nothing leaks."""

    def __init__(self) -> None:
        self._calls: list[tuple[str, str, int, int, str | None, int]] = []
        self._empty: set[int] = set()  # allocations of no bytes, which the checks do not keep

    def add(self, site: Site, interface: Interface, buffer: bytes) -> None:
        fields = interface.unpack(buffer)
        address, size = fields["address"], min(fields.get("bytes", 0), _LARGEST)
        if interface is mstx.ALLOC and not size:
            self._empty.add(address)
        elif interface is mstx.FREE and address in self._empty:
            self._empty.remove(address)
        elif size or interface is mstx.FREE:
            self._calls.append((_ACTIONS[interface], interface.kind, address, size, site.file, site.line))

    def take(self, rank: int) -> Iterator[Batch]:
        if not self._calls:
            return
        (actions, names, addresses, sizes, files, lines), self._calls = zip(*self._calls, strict=True), []
        texts = {"action": actions, "name": names, "file": files}
        yield MEMORY_CALLS.batch(
            len(actions),
            **{column: pa.array(values, pa.string()).dictionary_encode() for column, values in texts.items()},
            runtime="ascend",
            space="device",
            address=np.array(addresses, np.uint64).view(np.int64),
            bytes=int_array(np.array(sizes), np.array(sizes) > 0),
            line=int_array(np.array(lines), np.array(lines) > 0),
            **dict.fromkeys(("offset", "start_ns", "pid", "tid"), 0),
            process=rank,
            rank_id=rank,
        )
