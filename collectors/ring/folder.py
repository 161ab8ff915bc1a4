"""The private folder that holds a session's control file, its rings and its probes' messages."""

from __future__ import annotations

import ctypes
import fcntl
import mmap
import os
import shutil
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from optap import text
from optap.collectors.ring.shared import MIN_RING_SLOTS, RING_VERSION, SLOT_BYTES, Control
from optap.errors import OptapError, describe

_PREFIX = "optap-rings-"
_DEFAULT_RING_BYTES = 16 << 20
_DEFAULT_PATIENCE_MS = 2000
_MOST_PATIENCE_MS = 10**9

# DataLoader workers fail when /dev/shm is full, so a small one (64 MB in Docker) is left to them.
_SHARED_MEMORY = Path("/dev/shm")
_ROOMY_BYTES = 1 << 30


class RingFolder:
    def __init__(self, *, lossless: bool = False) -> None:
        """With `lossless`, a program waits for room in its ring as long as optap lives."""
        slots = _setting("OPTAP_RING_BYTES", _DEFAULT_RING_BYTES, 1 << 34) // SLOT_BYTES
        usual_ms = _MOST_PATIENCE_MS if lossless else _DEFAULT_PATIENCE_MS
        patience_ms = _setting("OPTAP_RING_WAIT_MS", usual_ms, _MOST_PATIENCE_MS)
        parent = _choose_parent()
        _remove_abandoned(parent)
        try:
            self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
            # Locked before it gets its name, so that no other optap finds it unlocked and sweeps it away.
            self._file = (self.path / "draft").open("w+b", buffering=0)
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self._file.write(bytes(ctypes.sizeof(Control)))
            self.control = Control.from_buffer(mmap.mmap(self._file.fileno(), 0))
            (self.path / "draft").rename(self.path / "control")
        except (OSError, ValueError) as error:
            raise OptapError(f"cannot create rings in {parent}: {describe(error)}") from None
        self.control.version = RING_VERSION
        self.control.ring_slots = 1 << (max(slots, MIN_RING_SLOTS).bit_length() - 1)
        self.control.patience_ns = patience_ms * 1_000_000
        self.control.recording = 1
        self.created_ns = time.monotonic_ns()
        # Fixed for the session, so that a step of the wall clock cannot reorder records.
        self.epoch_offset_ns = time.time_ns() - time.monotonic_ns()
        self._seen: set[str] = set()

    def news(self) -> list[tuple[str, Path]]:
        """The kind and path of each ring and message that has appeared since the last call."""
        names = self._names()
        new, self._seen = names - self._seen, names
        return [(name.partition("-")[0], self.path / name) for name in sorted(new, key=lambda name: (len(name), name))]

    def has_news(self) -> bool:
        return not self._names() <= self._seen

    def remove(self) -> None:
        self.control.recording = 0
        shutil.rmtree(self.path, ignore_errors=True)
        self._file.close()

    def _names(self) -> set[str]:
        try:
            return set(os.listdir(self.path))  # noqa: PTH208
        except FileNotFoundError:
            return set()


def read_message(path: Path) -> str:
    return text.from_bytes(os.readlink(bytes(path)))  # noqa: PTH115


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


def _choose_parent() -> Path:
    with suppress(OSError):
        if shutil.disk_usage(_SHARED_MEMORY).free >= _ROOMY_BYTES and os.access(_SHARED_MEMORY, os.W_OK):
            return _SHARED_MEMORY
    return Path(tempfile.gettempdir())


def _remove_abandoned(parent: Path) -> None:
    """Frees the memory of rings whose optap was killed."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if folder.lstat().st_uid == os.geteuid():
                with (folder / "control").open("rb") as control:
                    if not is_locked(control.fileno()):
                        shutil.rmtree(folder)
