"""Reads the garbage collections that watcher/collections.c has timed."""

from __future__ import annotations

import os
import struct
from typing import TYPE_CHECKING

from optap.collectors.hijack.python.processes import HEADER, PythonProcess

if TYPE_CHECKING:
    from optap.records import Batch

_COUNTS = struct.Struct("QQQ")  # written, dropped and taken; they follow the header
_TAKEN_AT, _RECORDS_AT = HEADER.size + 16, HEADER.size + _COUNTS.size
_RECORD = [("start_ns", "i8"), ("duration_ns", "i8"), ("collected", "i8"), ("tid", "i4"), ("generation", "i4")]
RECORD_BYTES = 32


class CollectionReader:
    def __init__(self, process: PythonProcess) -> None:
        self._file, self._capacity = process.shared_file, process.capacity
        self._taken = self._dropped = 0

    def take(self) -> tuple[bytes, int]:
        """The new records, and how many more found no room."""
        written, dropped, _ = _COUNTS.unpack(os.pread(self._file, _COUNTS.size, HEADER.size))
        count, first = min(written - self._taken, self._capacity), self._taken % self._capacity
        if count <= 0:
            return b"", 0
        before_end = min(count, self._capacity - first)
        records = self._read(first, before_end) + self._read(0, count - before_end)
        os.pwrite(self._file, struct.pack("Q", written), _TAKEN_AT)
        newly_dropped, self._taken, self._dropped = dropped - self._dropped, written, dropped
        return records, newly_dropped

    def _read(self, first: int, count: int) -> bytes:
        return os.pread(self._file, count * RECORD_BYTES, _RECORDS_AT + first * RECORD_BYTES) if count else b""


def within(records: bytes, opened_ns: int, closed_ns: int) -> bytes:
    """Those that began in a window."""
    each = struct.iter_unpack(f"q{RECORD_BYTES - 8}s", records)
    return b"".join(struct.pack("q", start_ns) + rest for start_ns, rest in each if opened_ns <= start_ns < closed_ns)


def collection_rows(found: list[tuple[PythonProcess, bytes]], epoch_offset_ns: int) -> Batch:
    import numpy as np

    from optap.records import GARBAGE_COLLECTIONS

    rows = np.frombuffer(b"".join(records for _, records in found), _RECORD)
    counts = [len(records) // RECORD_BYTES for _, records in found]
    return GARBAGE_COLLECTIONS.batch(
        len(rows),
        start_ns=rows["start_ns"] + epoch_offset_ns,
        **{name: rows[name].astype(np.int64) for name, _ in _RECORD[1:]},
        rank_id=np.repeat([process.rank for process, _ in found], counts),
        pid=np.repeat([process.pid for process, _ in found], counts),
    )
