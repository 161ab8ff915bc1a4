"""A queue of packets on disk. At every moment its file is a spool that `optap import` reads."""

from __future__ import annotations

import errno
import os
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from optap.errors import describe
from optap.transport.packets import Outgoing, as_outgoing, encode_dropped
from optap.transport.spool_file import LENGTH, MAGIC
from optap.transport.spool_room import SpoolRoom

_COPY_BYTES = 4 << 20
_NO_ROOM = "the rest of its disk is left to the program"


class Spool:
    """The file exists only while it holds a packet that has not been acknowledged."""

    def __init__(self, paths: Sequence[Path], limit_bytes: int, preamble: Sequence[Outgoing]) -> None:
        """Takes the first of `paths` that can be created. `preamble` is what later packets cannot be read without."""
        self._paths, self._limit_bytes, self._preamble = paths, limit_bytes, preamble
        self.path: Path | None = None
        self.failure: str | None = None  # why the last packet did not go in
        self.last = 0  # the last sequence appended
        self.rows = 0  # not acknowledged
        self.dropped = 0  # rows of which it holds only the count
        self._rooms = {path: SpoolRoom(path) for path in paths}
        self._file = -1
        self._released = 0
        self._taken: deque[tuple[int, int, int]] = deque()  # sequence, size and rows of those read and not released
        # Offsets, in order: the preamble's end, the first packet not released, the first not read, and the end.
        self._start = self._kept = self._unread = self._end = 0

    @property
    def has_unread(self) -> bool:
        return self._unread < self._end

    def append(self, packet: Outgoing, *, taken: bool = False, essential: bool = False) -> bool:
        """`taken` is for a packet that is already on its way, and so follows no unread one. Only the disk limits those.

        Nothing limits an `essential` one: the few kilobytes without which the rest could not be read or counted.
        """
        record = _framed(packet)
        try:
            if not (essential or taken or self._is_within_limit(len(record))):
                self.failure = f"the spool has reached its limit of {self._limit_bytes:,} bytes"
                return False
            if self.path is None:
                self._create(packet.sequence, 0 if essential else len(record))
            elif not essential and not self._has_room(len(record)):
                raise OSError(_NO_ROOM)
            _write(self._file, record, self._end)
        except OSError as error:
            self.failure = f"the spool {self.path or self._paths[0]} cannot be written: {describe(error)}"
            self._remove() if self._end == self._kept else os.ftruncate(self._file, self._end)
            return False
        self._end += len(record)
        self.last, self.failure = packet.sequence, None
        self.rows += packet.rows
        if taken:
            self._mark_taken(packet)
        return True

    def append_sent_at_last(self, packet: Outgoing) -> bool:
        """One that was sent keeps its number, since the consumer may have it. Without room, only its count goes in."""
        if not packet.rows or packet in self._preamble:
            return self.append(packet, taken=True, essential=True)
        if self.append(packet, taken=True):
            return True
        if not self.append(encode_dropped(packet)._replace(rows=0), taken=True, essential=True):
            return False
        self.dropped += packet.rows
        return True

    def take(self) -> Outgoing:
        (length,) = LENGTH.unpack(os.pread(self._file, LENGTH.size, self._unread))
        packet = as_outgoing(os.pread(self._file, length, self._unread + LENGTH.size))
        self._mark_taken(packet)
        return packet

    def release(self, through: int) -> None:
        while self._taken and self._taken[0][0] <= through:
            self._released, size, rows = self._taken.popleft()
            self._kept += size
            self.rows -= rows
        if self._kept == self._end:
            self._remove()

    def leave(self) -> None:
        """Closes the file for `optap import`."""
        if not self.path:
            return
        with suppress(OSError):  # packets that were acknowledged after all are harmless in it
            if not os.fstat(self._file).st_nlink:
                self._restore()
            elif self._kept > self._start and self._room_left() >= self._end - self._kept:
                self._rewrite(self.path)
            os.fsync(self._file)
        os.close(self._file)

    def _restore(self) -> None:
        """The program has cleared the folder, and the descriptor is all that is left."""
        for path in (path for path in self._paths if not os.path.lexists(path)):
            with suppress(OSError):
                self._rewrite(path)
                return
        self.failure = f"the spool {self.path} was deleted, and cannot be written again"
        self.path, self.rows, self.dropped = None, 0, self.dropped + self.rows

    def _is_within_limit(self, size: int) -> bool:
        if self._end + size > self._limit_bytes:
            self._trim()
        return max(self._end, len(MAGIC)) + size <= self._limit_bytes

    def _has_room(self, size: int) -> bool:
        if self._room_left() < size:
            self._trim()
        return self._room_left() >= size

    def _room_left(self) -> int:
        assert self.path
        return self._rooms[self.path].left(self._end)

    def _trim(self) -> None:
        """Only when most has been acknowledged, which keeps the copy small and rare."""
        if self.path and self._kept - self._start > self._end // 2:
            self._rewrite(self.path)

    def _mark_taken(self, packet: Outgoing) -> None:
        size = LENGTH.size + len(packet.payload)
        self._taken.append((packet.sequence, size, packet.rows))
        self._unread += size

    def _create(self, first: int, size: int) -> None:
        errors = []
        for path in self._paths:
            try:
                if self._rooms[path].left(0) < size:
                    raise OSError(_NO_ROOM)
                self._file, self.path = _create(path), path
                break
            except OSError as error:
                errors.append(error)
        else:
            raise errors[0]
        self._start = self._kept = self._unread = self._end = self._write_head(self._file, first)

    def _write_head(self, file: int, first: int) -> int:
        head = MAGIC + b"".join(_framed(packet) for packet in self._preamble if packet.sequence < first)
        _write(file, head, 0)
        return len(head)

    def _rewrite(self, path: Path) -> None:
        """Writes the file anew without the packets that have been acknowledged."""
        draft = path.with_name(f".{path.name}.draft")
        file = _create(draft)
        try:
            start = self._write_head(file, self._released + 1)
            moved = self._kept - start
            for offset in range(self._kept, self._end, _COPY_BYTES):
                _write(file, os.pread(self._file, _COPY_BYTES, offset), offset - moved)
            draft.replace(path)
        except OSError:
            os.close(file)
            draft.unlink(missing_ok=True)
            raise
        os.close(self._file)
        self._file, self.path, self._start, self._kept = file, path, start, start
        self._unread -= moved
        self._end -= moved

    def _remove(self) -> None:
        if self.path:
            os.close(self._file)
            with suppress(OSError):
                self.path.unlink()
            self.path, self._file = None, -1
            self._start = self._kept = self._unread = self._end = 0


def _framed(packet: Outgoing) -> bytes:
    return LENGTH.pack(len(packet.payload)) + packet.payload


def _create(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)


def _write(file: int, data: bytes, offset: int) -> None:
    if os.pwrite(file, data, offset) < len(data):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
