"""A daemon's store: a folder per session, each with a lock that admits one writer on any host."""

from __future__ import annotations

import fcntl
import os
import re
import secrets
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from optap.errors import OptapError, describe
from optap.store.manifest import MANIFEST, Manifest, read_manifest, sync, write_manifest
from optap.store.metadata import SessionInfo

LOCK = ".daemon"  # also marks the folders that a daemon may write to, and says which one a daemon made
_TRASH = ".removed-"
_OLD_SUFFIX = re.compile(r"~[0-9]{8}-[0-9]{6}(-[0-9a-f]{6})?\Z")
_JOINING_NS = 60 * 10**9  # how long after the rest have ended a rank may start and still be of the same job


class TakenError(OptapError):
    """Another daemon has the session open."""


@dataclass(frozen=True)
class FolderClaim:
    directory: Path
    _lock: int

    @classmethod
    def take(cls, directory: Path) -> FolderClaim:
        path = directory / LOCK
        lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not os.path.samestat(os.fstat(lock), path.stat()):  # its last holder moved the folder away
                raise BlockingIOError
        except OSError as error:
            os.close(lock)
            if isinstance(error, BlockingIOError | FileNotFoundError):
                raise TakenError(f"another daemon has {directory} open") from None
            raise
        return cls(directory, lock)

    def is_intact(self) -> bool:
        """False once someone has moved or deleted the folder."""
        try:
            return os.path.samestat(os.fstat(self._lock), (self.directory / LOCK).stat())
        except OSError as error:
            return not isinstance(error, FileNotFoundError | NotADirectoryError)

    def mark(self, directory: Path) -> None:
        """Says that a daemon made the folder, which is at `directory` now."""
        mark = _mark_of(directory)
        os.pwrite(self._lock, mark, 0)
        os.ftruncate(self._lock, len(mark))
        os.fsync(self._lock)

    def release(self) -> None:
        os.close(self._lock)

    def remove(self) -> None:
        """Nobody sees half a session: it is renamed first."""
        try:
            trash = self.directory.rename(self.directory.with_name(f"{_TRASH}{secrets.token_hex(8)}"))
        finally:
            self.release()
        shutil.rmtree(trash, ignore_errors=True)


def is_daemons(directory: Path) -> bool:
    """Whether a daemon made this very folder. A copy has the lock file too, and so has one that the user renamed."""
    try:
        if directory.is_symlink():
            return False
        if mark := (directory / LOCK).read_bytes():
            return mark == _mark_of(directory)
        # Older daemons left it empty. A copy of theirs has another name, or a lock that is younger than it says.
        lock, name = (directory / LOCK).stat(), _OLD_SUFFIX.sub("", directory.name)
        return abs(lock.st_ctime - lock.st_mtime) < 1 and read_manifest(directory).session.name == name
    except (OSError, OptapError):
        return False


def _mark_of(directory: Path) -> bytes:
    """Without the device's number, which differs between hosts and boots."""
    return os.fsencode(f"{directory.name} {directory.stat().st_ino} {(directory / LOCK).stat().st_ino}\n")


def prepare_store(store: Path, *, private: bool) -> None:
    try:
        store.mkdir(0o700 if private else 0o777, parents=True, exist_ok=True)
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else describe(error)
        raise OptapError(f"cannot keep sessions in {store}: {cause}") from None
    if not os.access(store, os.W_OK | os.X_OK):
        raise OptapError(f"cannot keep sessions in {store}: it is not writable")
    if (store / MANIFEST).is_file():
        raise OptapError(f"{store} is a session, and a store is a folder of them")


def empty_trash(store: Path) -> None:
    for trash in store.glob(f"{_TRASH}*"):
        shutil.rmtree(trash, ignore_errors=True)


def claim_session(store: Path, name: str, producer: str, started_ns: int, abandoned_after_s: float) -> FolderClaim:
    """Resumes or creates the session. One that had ended long before this producer started is moved aside."""
    directory = store / name
    try:
        claim = _claim(directory)
        try:
            info = read_manifest(directory).session
            if producer in info.producers or not _is_over(directory, info, started_ns, abandoned_after_s):
                return claim
            was_ours = is_daemons(directory)
            old = directory.rename(_name_for_old(directory))
            if was_ours:
                claim.mark(old)
        except BaseException:
            claim.release()
            raise
        claim.release()
        return _claim(directory)
    except OSError as error:
        raise OptapError(f"cannot write to {directory}: {describe(error)}") from None


def _claim(directory: Path) -> FolderClaim:
    with suppress(FileExistsError):
        directory.mkdir(parents=True)
    is_folder = directory.is_dir() and not directory.is_symlink()
    if not is_folder or (any(directory.iterdir()) and not (directory / LOCK).exists()):
        raise OptapError(f"{directory} was not made by a daemon, so none will write there: choose another session name")
    claim = FolderClaim.take(directory)
    try:
        is_new = all(entry.name.startswith(".") for entry in directory.iterdir())
        if not (directory / MANIFEST).exists():
            if is_new:
                claim.mark(directory)
            write_manifest(directory, Manifest(session=SessionInfo(name=directory.name)))
        sync(directory)  # a daemon that was killed may not have, and what the manifest says is acknowledged next
        sync(directory.parent)
    except OSError:
        claim.release()
        raise
    return claim


def _is_over(directory: Path, info: SessionInfo, started_ns: int, abandoned_after_s: float) -> bool:
    written_ns = (directory / MANIFEST).stat().st_mtime_ns
    ended_ns = max((producer.status.collected_until_ns for producer in info.producers.values()), default=0)
    wait_ns = max(_JOINING_NS, abandoned_after_s * 1e9) if info.running else _JOINING_NS
    return bool(info.producers) and started_ns > (ended_ns or written_ns) + wait_ns


def _name_for_old(directory: Path) -> Path:
    """No session's own name has a tilde."""
    written = time.localtime((directory / MANIFEST).stat().st_mtime)
    old = directory.with_name(f"{directory.name}~{time.strftime('%Y%m%d-%H%M%S', written)}")
    return old.with_name(f"{old.name}-{secrets.token_hex(3)}") if old.exists() else old
