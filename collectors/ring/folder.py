"""The private folder through which a session's processes find its control file and its inbox."""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import secrets
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from optap.collectors.ring.inbox import Inbox
from optap.collectors.ring.shared import MIN_RING_SLOTS, RING_VERSION, SLOT_BYTES, Control
from optap.errors import OptapError, describe

_PREFIX = "optap-rings-"
_DEFAULT_RING_BYTES = 16 << 20
_DEFAULT_PATIENCE_MS = 2000
_MOST_PATIENCE_MS = 10**9
_START_IN_PATIENCES = 15  # the collector loads its libraries while the program may already fill every core

_POOL_RINGS = 16
_POOL_SHARE_OF_MEMORY = 1 / 16
_MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))

# Every process writes to the control file all the time, so it is best kept off a disk. It takes one page.
_SHARED_MEMORY = Path("/dev/shm")
_ROOMY_BYTES = 1 << 20


class RingFolder:
    def __init__(self, *, lossless: bool = False) -> None:
        """With `lossless`, a program waits for room in its ring as long as optap lives."""
        slots = _setting("OPTAP_RING_BYTES", _DEFAULT_RING_BYTES, 1 << 34) // SLOT_BYTES
        usual_ms = _MOST_PATIENCE_MS if lossless else _DEFAULT_PATIENCE_MS
        patience_ms = _setting("OPTAP_RING_WAIT_MS", usual_ms, _MOST_PATIENCE_MS)
        parent = _choose_parent()
        _remove_abandoned(parent)
        try:
            self._path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            self.address = self._path / f"control-{secrets.token_hex(16)}"
            # Locked before it gets its name, so that no other optap finds it unlocked and sweeps it away.
            self._file = (self._path / "draft").open("w+b", buffering=0)
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self._file.write(bytes(ctypes.sizeof(Control)))
            self.control = Control.from_buffer(mmap.mmap(self._file.fileno(), 0))
            (self._path / "draft").rename(self.address)
            self.inbox = Inbox(self.address, self._file.fileno())
        except (OSError, ValueError) as error:
            raise OptapError(f"cannot create rings in {parent}: {describe(error)}") from None
        self.control.version = RING_VERSION
        self.control.ring_slots = 1 << (max(slots, MIN_RING_SLOTS).bit_length() - 1)
        self.control.pool_slots = self.control.spare_slots = _pool_slots(self.control.ring_slots)
        self.control.patience_ns = patience_ms * 1_000_000
        self.control.recording = 1
        self.created_ns = time.monotonic_ns()
        self.control.at_work_until_ns = self.created_ns + _START_IN_PATIENCES * self.control.patience_ns
        # Fixed for the session, so that a step of the wall clock cannot reorder records.
        self.epoch_offset_ns = time.time_ns() - time.monotonic_ns()

    @property
    def pauses_everything(self) -> bool:
        """A budget switches only ops and device work, and not what is seen from outside the program."""
        return bool(self.control.switches and not self.control.has_budget)

    @property
    def is_paused(self) -> bool:
        return self.pauses_everything and bool(self.control.switches & 1)

    def show_progress(self) -> None:
        self.control.at_work_until_ns = time.monotonic_ns() + self.control.patience_ns

    def remove(self) -> None:
        self.control.recording = 0
        self.inbox.close()
        shutil.rmtree(self._path, ignore_errors=True)
        self._file.close()


def is_locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _setting(variable: str, default: int, limit: int) -> int:
    value = os.environ.get(variable) or str(default)
    if not value.isdecimal() or int(value) > limit:
        raise OptapError(f"{variable} must be a whole number up to {limit}, not {value!r}")
    return int(value)


def _pool_slots(ring_slots: int) -> int:
    """At least enough for one ring to reach its full size."""
    limits = [os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE]
    for file in _MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # "max" is no limit
            limits.append(int(file.read_text()))
    affordable = int(min(limits) * _POOL_SHARE_OF_MEMORY) // SLOT_BYTES
    return max(2 * ring_slots, min(_POOL_RINGS * ring_slots, affordable))


def _choose_parent() -> Path:
    with suppress(OSError):
        if shutil.disk_usage(_SHARED_MEMORY).free >= _ROOMY_BYTES and os.access(_SHARED_MEMORY, os.W_OK):
            return _SHARED_MEMORY
    return Path(tempfile.gettempdir())


def _remove_abandoned(parent: Path) -> None:
    """Removes the folders of runs whose optap was killed."""
    for control in parent.glob(f"{_PREFIX}*/control*"):
        with suppress(OSError):
            if control.parent.lstat().st_uid == os.geteuid():
                with control.open("rb") as file:
                    if not is_locked(file.fileno()):
                        shutil.rmtree(control.parent)
