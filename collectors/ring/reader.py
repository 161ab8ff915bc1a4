"""One process's ring, read a batch of slots at a time."""

from __future__ import annotations

import ctypes
import os
from pathlib import Path

import numpy as np
import numpy.typing as npt

from optap.collectors.ring.folder import is_locked
from optap.collectors.ring.inbox import RingFile
from optap.collectors.ring.layout import SLOT
from optap.collectors.ring.shared import OPEN_SCOPES, PAYLOAD_BYTES, SLOT_BYTES, Control, RingHeader

Records = npt.NDArray[np.void]

_LEAST_TIMED_OPS = 4


def load_core(path: Path) -> ctypes.CDLL:
    """Slots are copied out in C, because numpy cannot order its loads against the writers' stores."""
    core = ctypes.CDLL(str(path))
    core.optap_take.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool, ctypes.c_void_p]
    core.optap_take.restype = ctypes.c_size_t
    return core


class RingReader:
    def __init__(self, ring: RingFile, core: ctypes.CDLL) -> None:
        (self._file, self._mapping, self.command), self._core = ring, core
        self.header = RingHeader.from_buffer(self._mapping)
        self.pid: int = self.header.pid
        self.capacity: int = self.header.capacity

    @property
    def backlog(self) -> int:
        """Slots reserved and not yet taken, with any that a ring below its full size has skipped."""
        return min(self.capacity, int(self.header.head - self.header.tail))

    @property
    def usable(self) -> int:
        return int(self.header.usable)

    @property
    def callbacks_ns(self) -> int:
        """The probe's mean time for an op, or 0 if too few have been timed."""
        return max(0, int(self.header.callbacks_fs) // 10**6) if self.header.timed_ops >= _LEAST_TIMED_OPS else 0

    def writer_alive(self) -> bool:
        return is_locked(self._file.fileno())

    def take(self, limit: int, *, abandoned: bool = False) -> tuple[Records, int]:
        """Returns whole records, and how many half-written ones an abandoned ring had among them."""
        slots = np.empty(min(limit, self.backlog), SLOT)
        torn = ctypes.c_uint64()
        count = self._core.optap_take(
            ctypes.byref(self.header), slots.ctypes.data, len(slots), abandoned, ctypes.byref(torn)
        )
        return slots[:count], torn.value

    def open_scopes(self) -> Records:
        table = self._copy(0, OPEN_SCOPES)
        return table.compress(table["kind"] != 0)

    def texts_in_use(self) -> list[int]:
        """Of open scopes, and then of scopes that have ended but are still in the ring."""
        scopes = self.open_scopes()["scope"]
        places = (self.header.tail + np.arange(self.backlog)) % self.capacity
        slots = self._copy(OPEN_SCOPES, self.usable)
        waiting = slots["scope"][["name", "detail"]].take(places[places < len(slots)])
        ids = [rows[field] for rows in (scopes, waiting) for field in ("name", "detail")]
        return list(np.unique(np.concatenate(ids)).tolist())

    def close(self, control: Control) -> None:
        self._core.optap_release(ctypes.byref(control), ctypes.byref(self.header))
        del self.header
        self._mapping.close()
        self._file.close()

    def _copy(self, first: int, count: int) -> Records:
        """From the file, because reading through the mapping would bring its unwritten pages into being."""
        offset = ctypes.sizeof(RingHeader) + first * SLOT_BYTES
        return np.frombuffer(os.pread(self._file.fileno(), count * SLOT_BYTES, offset), SLOT)


def payloads(slots: Records) -> npt.NDArray[np.uint8]:
    return slots.view(np.uint8).reshape(-1, SLOT_BYTES)[:, SLOT_BYTES - PAYLOAD_BYTES :]


def gather(slots: Records, firsts: npt.NDArray[np.intp], layout: np.dtype[np.void]) -> Records:
    """Joins the slots of the records that begin at `firsts`."""
    places = np.stack([firsts + part for part in range(-(-layout.itemsize // PAYLOAD_BYTES))], axis=1)
    joined = payloads(slots).view(f"V{PAYLOAD_BYTES}")[:, 0][np.minimum(places, len(slots) - 1)]
    return np.ndarray(len(firsts), layout, joined, strides=joined.strides[:1])
