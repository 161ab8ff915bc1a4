"""What each trace format provides, and what it is given to read with."""

from __future__ import annotations

import gzip
import io
import os
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Protocol

from optap.collectors.importers import limits
from optap.collectors.importers.limits import Codes, LimitError
from optap.errors import OptapError, describe
from optap.records import Batch

HEAD_BYTES = 1 << 16


class NoEventsError(OptapError):
    """A file has no events that can be read. The message names the file to give instead."""


@dataclass(frozen=True)
class TraceFile:
    path: Path
    head: bytes  # its first bytes, after gunzipping


class Format(Protocol):
    """The module importer.py of a folder here."""

    def recognizes(self, file: TraceFile) -> bool:
        """By content, not by name."""

    def read(self, files: Sequence[TraceFile], context: ImportContext) -> Iterator[Batch]:
        """Gets all its files at once, sorted, since several may describe one run. Batches are of bounded size.

        Raises OptapError, naming file, line and cause, rather than guess.
        """


class ImportContext:
    """Hands out numbers that are unique in the session, and keeps what the user must be told."""

    def __init__(self, on_bytes_read: Callable[[int], None] = lambda _count: None, file_bytes: int = 0) -> None:
        self.on_bytes_read, self._file_bytes = on_bytes_read, file_bytes
        self.path: Path | None = None  # the file that was opened last
        self.warnings: list[str] = []
        self._warned: set[str] = set()
        self.invalid = 0  # events with impossible times, which go in no frame
        self.checks: tuple[str, ...] = ()  # the sanitizer's checks that the files are good for
        self.truncated = False  # a file was cut off, so the session is unfinished
        self.world_size = 0  # how many ranks the job had, if a file says
        self.unread: list[OptapError] = []  # why files gave nothing: an error if all did, and otherwise warnings
        self._next_id, self._next_device = 1, 0

    def reserve_ids(self, count: int) -> int:
        """Returns the first of `count` ids for ops and runtime calls."""
        self._next_id += count
        return self._next_id - count

    def codes(self, what: str, most: int | None = None) -> Codes[Any]:
        """For the distinct values that a reader holds on to. `what` names them in a refusal."""
        return Codes(what, self._file_bytes, most)

    def new_device(self) -> int:
        if self._next_device == limits.MAX_DEVICES:
            raise LimitError("there are more devices", f"{limits.MAX_DEVICES:,}")
        self._next_device += 1
        return self._next_device - 1

    def warn(self, warning: str) -> None:
        if warning not in self._warned:
            self._warned.add(warning)
            self.warnings.append(warning)

    def note_cut(self, path: Path, line: int | None = None) -> None:
        self.truncated = True
        self.warn(f"{path} is cut off{f' in line {line}' if line else ''}; what precedes the cut is kept")

    @contextmanager
    def open(self, path: Path) -> Iterator[io.BufferedReader[Any]]:
        """The file's bytes, gunzipped if need be. A gzip that is cut off just ends early, with a warning."""
        self.path = path
        with io.BufferedReader(_Counted(path, self.on_bytes_read)) as file:
            if file.peek(2)[:2] != b"\x1f\x8b":
                yield file
                return
            with io.BufferedReader(_Gunzipped(file, path, self), 1 << 20) as unzipped:
                yield unzipped


class _Counted(io.FileIO):
    def __init__(self, path: Path, on_read: Callable[[int], None]) -> None:
        super().__init__(os.fspath(path))
        self._on_read = on_read

    def readinto(self, buffer: Any, /) -> int:
        count = super().readinto(buffer) or 0
        self._on_read(count)
        return count


class _Gunzipped(io.RawIOBase):
    def __init__(self, file: IO[bytes], path: Path, context: ImportContext) -> None:
        self._gzip, self._path, self._context = gzip.GzipFile(fileobj=file), path, context
        self._file, self._unpacked = file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any, /) -> int:
        try:
            count = self._gzip.readinto1(buffer)
        except EOFError:
            self._context.note_cut(self._path)
            return 0
        except (gzip.BadGzipFile, zlib.error) as error:
            raise OptapError(f"{self._path} is a damaged gzip file: {describe(error)}") from None
        self._unpacked += count
        limits.check_unpacking(self._unpacked, self._file.tell())
        return count
