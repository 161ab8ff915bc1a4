"""Where built libraries are kept, and whose turn it is to build one. Needs only the standard library of 3.9."""

from __future__ import annotations

import fcntl
import itertools
import os
import stat
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

CACHE_VARIABLE = "OPTAP_CACHE"

_SYSTEM_CACHE = Path("/var/cache/optap")
_LOADER_SEPARATORS = " :$"
_POLL_S, _HEARTBEAT_S, _STALLED_AFTER_S = 0.05, 0.5, 4.0


def folders() -> Iterator[Path]:
    """Those from which a library can be loaded, best first. Each is made when its turn comes."""
    for choose in (_chosen, _usual, _temporary):
        with suppress(OSError, RuntimeError):  # a container's user often has no home
            folder = choose()
            if folder and not set(_LOADER_SEPARATORS) & set(str(folder)):
                folder.mkdir(mode=0o755 if folder == _SYSTEM_CACHE else 0o700, parents=True, exist_ok=True)
                if not os.statvfs(folder).f_flag & os.ST_NOEXEC:
                    yield folder


def _chosen() -> Path | None:
    return Path(os.environ[CACHE_VARIABLE]).absolute() if os.environ.get(CACHE_VARIABLE) else None


def _usual() -> Path:
    """Root's children may become users who cannot read its home."""
    if base := os.environ.get("XDG_CACHE_HOME"):
        return Path(base).absolute() / "optap"
    is_root = os.geteuid() == 0 and Path.home() == Path("/root") and os.access(_SYSTEM_CACHE.parent, os.W_OK)
    return _SYSTEM_CACHE if is_root else Path.home() / ".cache/optap"


def _temporary() -> Path | None:
    """Libraries in it get loaded into the user's programs, so it must not be another user's."""
    folder = Path(tempfile.gettempdir()) / f"optap-cache-{os.geteuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    is_private = found.st_uid == os.geteuid() and stat.S_ISDIR(found.st_mode) and not found.st_mode & 0o022
    return folder if is_private else None


@contextmanager
def turn_to_build(library: Path) -> Iterator[None]:
    """Ranks start together, so one builds and the others wait, but not for a builder that has been suspended."""
    for attempt in itertools.count():
        with library.with_suffix(f".{attempt}.lock").open("a") as lock:
            if _acquire(lock.fileno(), library):
                with _heartbeat(lock.fileno()):
                    yield
                return


def _acquire(lock: int, library: Path) -> bool:
    """False if its holder shows no sign of life. Judged by change, since hosts that share a cache have own clocks."""
    last_beat, changed_at = None, 0.0
    while not library.exists():
        with suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        if (beat := os.fstat(lock).st_mtime_ns) != last_beat:
            last_beat, changed_at = beat, time.monotonic()
        elif time.monotonic() - changed_at > _STALLED_AFTER_S:
            return False
        time.sleep(_POLL_S)
    return True


@contextmanager
def _heartbeat(lock: int) -> Iterator[None]:
    done = threading.Event()

    def beat() -> None:
        with suppress(OSError):
            while not done.wait(_HEARTBEAT_S):
                os.utime(lock)

    thread = threading.Thread(target=beat, name="optap-build", daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
