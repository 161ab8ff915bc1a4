"""Merges consecutive small parts, keeping their rows in order."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa

from optap.records import Frame
from optap.store.manifest import Part, sync
from optap.store.part_encoding import ROW_GROUP_ROWS, commits_of, part_name, with_checksum, write_part
from optap.store.part_file import draft_of, open_part, read_part, verify
from optap.util.arrays import dictionary_bytes

FAN_IN = 16
FULL_ROWS = 1 << 22
_TEXT_BYTES = 32 << 20  # of distinct names in one row group

# Parts of this size read as fast as larger ones. They are rewritten only to keep the manifest short.
_AMPLE_ROWS, _MANY_PARTS = 1 << 17, 1024


class Abandoned(Exception):
    """The session closed, and the user should not wait for a merge."""


def choose_merge(parts: Sequence[Part]) -> list[Part]:
    """Neighbours worth merging: none outweighs the rest, so each row is rewritten few times."""
    full_rows = FULL_ROWS if len(parts) > _MANY_PARTS else _AMPLE_ROWS
    latest: deque[int] = deque(maxlen=FAN_IN)
    for end, part in enumerate(parts, 1):
        if part.rows >= full_rows:
            latest.clear()
            continue
        latest.append(part.rows)
        if len(latest) == FAN_IN and (max(latest) * 4 <= sum(latest) or max(latest) < 4096):
            return list(parts[end - FAN_IN : end])
    return []


def merge(folder: Path, frame: Frame, inputs: Sequence[Part], closing: threading.Event) -> Part:
    """Leaves the merged part on disk under its draft name, or nothing at all."""
    name = part_name(commits_of(inputs[0])[0], commits_of(inputs[-1])[1])
    draft = draft_of(folder / name)
    try:
        with pa.OSFile(bytes(draft), "w") as file:
            part = write_part(file, name, frame, _row_groups(folder, frame, inputs, closing))
        sync(draft)
        with pa.OSFile(bytes(draft)) as file:
            return with_checksum(part, file)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def _row_groups(folder: Path, frame: Frame, inputs: Sequence[Part], closing: threading.Event) -> Iterator[pa.Table]:
    gathered: list[pa.Table] = []
    for part in inputs:
        with open_part(folder / part.file) as file:
            verify(file, part)  # or the merged part would give damaged rows a valid checksum
            for table in read_part(file, part, frame.schema, range(part.rows), use_threads=False):
                if closing.is_set():
                    raise Abandoned
                gathered.append(table)
                rows, text_bytes = sum(map(len, gathered)), sum(map(dictionary_bytes, gathered))
                if rows >= ROW_GROUP_ROWS // 4 or text_bytes >= _TEXT_BYTES:
                    yield pa.concat_tables(gathered)
                    gathered = []
    if gathered:
        yield pa.concat_tables(gathered)
