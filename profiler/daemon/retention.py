"""Removes old sessions, by age and by size. Never a live one, a copy, or a folder that no daemon made."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from optap.daemon.health import Health
from optap.daemon.inventory import inspect, session_folders
from optap.daemon.settings import Settings
from optap.daemon.store import FolderClaim, TakenError, empty_trash, is_daemons
from optap.errors import describe
from optap.store.manifest import MANIFEST


class _RemovalCandidate(NamedTuple):
    written: float
    directory: Path
    bytes: int
    running: bool  # or may be, for all that can be read


class Retention:
    def __init__(self, settings: Settings, health: Health, say: Callable[[str], None]) -> None:
        self._store, self._limits, self._share = settings.store_path, settings.store, settings.share
        self._health, self._say = health, say
        self._known: dict[
            Path, tuple[float, _RemovalCandidate | None]
        ] = {}  # so that a sweep reads only what has changed
        self._was_too_large = False

    def sweep(self, listening_s: float) -> None:
        """`listening_s` is how long the daemon has been on the bus: silence from before that proves nothing."""
        empty_trash(self._store)
        entries, limits, now = self._entries(), self._limits, time.time()
        total = sum(entry.bytes for entry in entries)
        room = limits.max_size_gib * 2**30 if limits.max_size_gib else float("inf")
        for entry in entries:
            age_s = now - entry.written
            is_old = limits.max_age_days is not None and age_s > limits.max_age_days * 86400
            is_live = entry.running and min(age_s, listening_s) < limits.abandoned_after_seconds
            if is_live or not (is_old or total > room):
                continue
            # Every daemon of a shared store comes to the same list, and removes its own part of it.
            is_ours = self._share.holds(entry.directory.name.partition("~")[0])
            if not is_ours or self._remove(entry, "max_age_days" if is_old else "max_size_gib"):
                total -= entry.bytes
        self._health.store_bytes = total
        if total > room and not self._was_too_large:
            self._say(f"{self._store} is over max_size_gib, and what is left in it is live")
        self._was_too_large = total > room

    def _entries(self) -> list[_RemovalCandidate]:
        known, self._known = self._known, {}
        for directory, written in session_folders(self._store):
            if directory in known and known[directory][0] == written and not _may_change(known[directory][1]):
                self._known[directory] = known[directory]
                continue
            session = inspect(directory, written)
            running = session.info is None or session.info.running
            entry = _RemovalCandidate(written, directory, session.bytes, running) if session.is_daemons else None
            self._known[directory] = (written, entry)
        return sorted(entry for _, entry in self._known.values() if entry)

    def _remove(self, entry: _RemovalCandidate, reason: str) -> bool:
        try:
            claim = FolderClaim.take(entry.directory)
            try:
                unchanged = (entry.directory / MANIFEST).stat().st_mtime == entry.written
                unchanged &= is_daemons(entry.directory)  # a copy in its place has the same times
            except OSError:
                unchanged = False
            if not unchanged:
                claim.release()
                return False
            claim.remove()
        except (TakenError, FileNotFoundError):
            return False
        except OSError as error:
            self._say(f"cannot remove {entry.directory}: {describe(error)}")
            return False
        self._health.removed_sessions += 1
        self._say(f"removed session {entry.directory.name}, for {reason}")
        return True


def _may_change(entry: _RemovalCandidate | None) -> bool:
    """A session that has just ended has yet to give up its reserve."""
    return entry is not None and time.time() - entry.written < 300
