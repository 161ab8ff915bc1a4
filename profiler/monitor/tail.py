"""Follows a session folder as it grows."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from optap.errors import OptapError
from optap.monitor.hangs import Silences
from optap.records import FRAMES, Frame
from optap.store.manifest import MANIFEST
from optap.store.snapshot import Snapshot


class Tail:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._read: Counter[str] = Counter()
        self._stamp = self._read_stamp()
        self.snapshot = Snapshot(directory)
        self.silences = Silences(fresh=False)
        self.silences.update(self.snapshot.info)

    def has_news(self) -> bool:
        return self._read_stamp() != self._stamp

    def refresh(self) -> None:
        self._stamp = self._read_stamp()
        snapshot = Snapshot(self._directory)
        if not self._is_continued_by(snapshot):
            raise OptapError(f"{self._directory} now holds another session")
        self.snapshot = snapshot
        self.silences.update(snapshot.info)

    def skip(self, frame: Frame, keep: int) -> int:
        """Passes over all but the last `keep` unread rows, and returns how many that was."""
        skipped = max(0, self.snapshot.rows(frame) - self._read[frame.name] - keep)
        self._read[frame.name] += skipped
        return skipped

    def unread(self, frame: Frame, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        for table in self.snapshot.scan(
            frame, columns, row_range=range(self._read[frame.name], self.snapshot.rows(frame))
        ):
            self._read[frame.name] += table.num_rows
            yield table

    def _is_continued_by(self, snapshot: Snapshot) -> bool:
        """A daemon gives the folder, and the name, to the next job of that name."""
        old, new = self.snapshot.info, snapshot.info
        has_shrunk = any(snapshot.rows(frame) < self.snapshot.rows(frame) for frame in FRAMES.values())
        return old.name == new.name and old.producers.keys() <= new.producers.keys() and not has_shrunk

    def _read_stamp(self) -> tuple[int, int] | None:
        try:
            status = (self._directory / MANIFEST).stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns
