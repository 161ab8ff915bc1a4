"""What a store holds."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from optap.daemon.finding import stored_session
from optap.daemon.store import is_daemons
from optap.errors import OptapError
from optap.monitor.hangs import diagnose_stored
from optap.store.manifest import MANIFEST, read_manifest
from optap.store.metadata import SessionInfo
from optap.transport.status import Status

CLOSED_AFTER_S = 60.0  # of silence, after which a daemon lets go of a session


@dataclass(frozen=True)
class StoredSession:
    directory: Path
    info: SessionInfo | None  # None if its manifest cannot be read
    written: float  # when it was last committed to
    records: int
    bytes: int
    is_daemons: bool

    @property
    def statuses(self) -> list[Status]:
        return [producer.status for producer in self.info.producers.values()] if self.info else []

    def state(self, now: float) -> str:
        if self.info is None:
            return "unreadable"
        if not self.info.has_ended:
            if now - self.written >= CLOSED_AFTER_S:
                return "silent"
            diagnosed = diagnose_stored(self.info).state
            return diagnosed if diagnosed in ("paused", "slow", "hung", "silent") else "running"
        return self.info.outcome


def session_folders(store: Path) -> Iterator[tuple[Path, float]]:
    """Each with the time of its last commit."""
    for directory in sorted(store.iterdir()):
        with suppress(OSError):  # not a session, or removed just now
            if not directory.name.startswith("."):
                yield directory, (directory / MANIFEST).stat().st_mtime


def inspect(directory: Path, written: float) -> StoredSession:
    info, records = None, 0
    with suppress(OptapError):
        manifest = read_manifest(directory)
        info, records = manifest.session, sum(part.rows for parts in manifest.parts.values() for part in parts)
    return StoredSession(directory, info, written, records, _size(directory), is_daemons(directory))


def stored_commands(session: str) -> dict[str, list[str]]:
    """By producer, if a daemon on this host stores the session."""
    with suppress(OptapError, RuntimeError):
        if directory := stored_session(session):
            return {name: each.status.command for name, each in read_manifest(directory).session.producers.items()}
    return {}


def _size(directory: Path) -> int:
    total = 0
    for folder, _, files in os.walk(directory):
        for file in files:
            with suppress(OSError):  # merged away just now
                total += os.lstat(f"{folder}/{file}").st_size
    return total
