"""Appends batches to a session: parts, fsync, then the manifest that makes them count."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from optap.errors import OptapError
from optap.records import DEVICES, FRAMES, Batch, Frame
from optap.store.compaction import choose_merge, merge
from optap.store.frame_folder import link_parts, reconcile, surviving
from optap.store.manifest import MANIFEST, Manifest, Part, read_manifest, sync, write_manifest
from optap.store.metadata import SessionInfo
from optap.store.part_encoding import commits_of, encode_part, part_name
from optap.store.part_file import draft_of
from optap.store.snapshot import Snapshot

# Given up when the disk is full, so that the manifest can still say what was lost.
_RESERVE, _RESERVE_BYTES = ".reserve", 256 << 10

_BLOCK_BYTES = 4096
_KEPT_DEVICE_BYTES = 4 << 20

# A daemon has many sessions, and memory for few merges.
_MERGE_SLOTS = threading.Semaphore(2)


Room = Callable[[int], int]  # from the bytes that a session holds to those that it may add


class NoRoomError(OSError):
    def __init__(self, share: float) -> None:
        super().__init__("no room, since the rest of the disk's free space is left to other programs")
        self.share = share  # of the rows, about, that would fit


class _Merge(NamedTuple):
    frame: Frame
    inputs: list[Part]
    result: Future[Part]


class SessionWriter:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._parts = read_manifest(directory).parts
        self._commits = max((commits_of(part)[1] for parts in self._parts.values() for part in parts), default=0)
        self._merge: _Merge | None = None
        self._closing = threading.Event()
        self._has_failed = False
        self._room: Room = lambda _held: sys.maxsize
        self._reserved = 0
        self._unreconciled = set(FRAMES)  # whose folders may differ from the manifest, as after a killed writer
        self._manifest_stamp = self._stamp()
        # A copy of the devices, which later rows refer to, in case their files are removed.
        self._devices: pa.Table | None = None
        self._must_rewrite_devices = False
        self._reconcile()
        if DEVICES.name in self._parts:
            with suppress(OptapError):
                for table in Snapshot(directory).scan(DEVICES):
                    self._keep_devices(table)

    @property
    def stored_rows(self) -> dict[str, int]:
        return {name: _rows(parts) for name, parts in self._parts.items()}

    @property
    def held_bytes(self) -> int:
        parts = [part for parts in self._parts.values() for part in parts] + (self._merge.inputs if self._merge else [])
        return self._reserved + sum(map(_disk_bytes, parts))

    def limit_space(self, room: Room) -> None:
        """From now on, rows that do not fit raise NoRoomError. Devices and the manifest are always written."""
        self._room, self._reserved = room, 0
        with suppress(OSError):
            self._reserved = min(_RESERVE_BYTES, room(self.held_bytes) // 8)
            (self._directory / _RESERVE).write_bytes(b"\xff" * self._reserved)

    def is_intact(self) -> bool:
        """Whether all that it committed is still there."""
        return self._stamp() == self._manifest_stamp is not None and all(
            len(surviving(self._directory / name, parts)) == len(parts) for name, parts in self._parts.items()
        )

    def resume_in(self, directory: Path, source: Path) -> int:
        """Continues in `directory` with what is left in `source`, which may be the same. Returns the rows lost."""
        self._abandon_merge()
        self._closing = threading.Event()
        if directory != self._directory:
            for name, parts in self._parts.items():
                link_parts(source / name, directory / name, surviving(source / name, parts))
            with suppress(OSError):
                (source / _RESERVE).unlink()
        left = {name: surviving(directory / name, parts) for name, parts in self._parts.items()}
        lost = {name: _rows(parts) - _rows(left[name]) for name, parts in self._parts.items()}
        if lost.get(DEVICES.name) and self._devices and len(self._devices) == _rows(self._parts[DEVICES.name]):
            left[DEVICES.name], lost[DEVICES.name], self._must_rewrite_devices = [], 0, True
        self._directory, self._parts = directory, {name: parts for name, parts in left.items() if parts}
        self._unreconciled = set(FRAMES)
        return sum(lost.values())

    def commit(self, batches: list[Batch], info: SessionInfo) -> None:
        new_devices = [table for frame, table in batches if frame is DEVICES]
        if self._has_failed and not batches:
            (self._directory / _RESERVE).unlink(missing_ok=True)
            self._reserved = 0
        if self._must_rewrite_devices:
            others = [batch for batch in batches if batch.frame is not DEVICES]
            batches = [Batch(DEVICES, pa.concat_tables([self._devices, *new_devices])), *others]
        self._commits += 1
        file = part_name(self._commits, self._commits)
        encoded = [(frame, *encode_part(file, frame, table)) for frame, table in batches]
        needed = sum(_disk_bytes(part) for frame, part, _ in encoded if frame is not DEVICES)
        if needed and needed > (room := self._room(self.held_bytes)):
            raise NoRoomError(room / needed)
        self._write(encoded, info)
        self._must_rewrite_devices = False
        for table in new_devices:
            self._keep_devices(table)
        self._reconcile()
        self._start_merge()

    def close(self) -> None:
        self._abandon_merge()
        if not self._has_failed:
            self._reconcile()
        with suppress(OSError):
            (self._directory / _RESERVE).unlink()

    def _write(self, encoded: list[tuple[Frame, Part, pa.Buffer]], info: SessionInfo) -> None:
        parts = {name: list(existing) for name, existing in self._parts.items()}
        added: list[Path] = []
        try:
            for frame, part, content in encoded:
                path = self._directory / frame.name / part.file
                path.parent.mkdir(exist_ok=True)
                added.append(path)
                draft_of(path).write_bytes(content)
                sync(draft_of(path))
                parts.setdefault(frame.name, []).append(part)
            for path in added:
                draft_of(path).rename(path)
            merged = self._adopt_merge(parts)
            for folder in {path.parent for path in added + merged}:
                sync(folder)
            write_manifest(self._directory, Manifest(session=info, parts=parts))
        except Exception:
            self._has_failed = True
            self._roll_back(added)
            raise
        self._parts, self._has_failed, self._manifest_stamp = parts, False, self._stamp()

    def _stamp(self) -> tuple[int, int] | None:
        """Changes when anyone else replaces the manifest."""
        try:
            found = (self._directory / MANIFEST).stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        return found.st_ino, found.st_size

    def _keep_devices(self, table: pa.Table) -> None:
        if self._devices is None or self._devices.nbytes + table.nbytes < _KEPT_DEVICE_BYTES:
            self._devices = pa.concat_tables([self._devices or table[:0], table]).unify_dictionaries().combine_chunks()

    def _reconcile(self) -> None:
        for name in self._unreconciled - {self._merge.frame.name if self._merge else ""}:
            with suppress(OSError):  # the next commit tries again
                reconcile(self._directory / name, self._parts.get(name, []))
                self._unreconciled.remove(name)

    def _roll_back(self, added: list[Path]) -> None:
        self._unreconciled |= {path.parent.name for path in added}
        with suppress(Exception):
            # Only the last fsync failed if the manifest already names them; the retry will replace it.
            named = {
                (name, part.file) for name, parts in read_manifest(self._directory).parts.items() for part in parts
            }
            for path in added:
                draft_of(path).unlink(missing_ok=True)
                if (path.parent.name, path.name) not in named:
                    path.unlink(missing_ok=True)

    def _start_merge(self) -> None:
        for name, parts in self._parts.items():
            inputs = choose_merge(parts) if self._merge is None and name in FRAMES else []
            if inputs and self._has_room_for(inputs):
                if not _MERGE_SLOTS.acquire(blocking=False):
                    return
                merger = ThreadPoolExecutor(1, "optap-compaction")
                result = merger.submit(merge, self._directory / name, FRAMES[name], inputs, self._closing)
                result.add_done_callback(lambda _result: _MERGE_SLOTS.release())
                merger.shutdown(wait=False)  # its thread ends with the merge
                self._merge = _Merge(FRAMES[name], inputs, result)

    def _has_room_for(self, inputs: list[Part]) -> bool:
        try:
            return sum(part.bytes for part in inputs) < self._room(self.held_bytes)
        except OSError:
            return False

    def _adopt_merge(self, parts: dict[str, list[Part]]) -> list[Path]:
        """Lists a finished merge in place of its inputs. It stays a draft, or its rows would be in the folder twice."""
        if self._merge is None or not self._merge.result.done():
            return []
        (frame, inputs, result), self._merge = self._merge, None
        if result.exception():  # the small parts are still whole, and a later commit tries again
            return []
        self._unreconciled.add(frame.name)
        if not (draft := draft_of(self._directory / frame.name / result.result().file)).exists():
            return []
        start = parts[frame.name].index(inputs[0])
        parts[frame.name][start : start + len(inputs)] = [result.result()]
        return [draft]

    def _abandon_merge(self) -> None:
        self._closing.set()
        if self._merge and not self._merge.result.exception():
            with suppress(OSError):
                draft_of(self._directory / self._merge.frame.name / self._merge.result.result().file).unlink()
        self._merge = None


def _rows(parts: list[Part]) -> int:
    return sum(part.rows for part in parts)


def _disk_bytes(part: Part) -> int:
    return part.bytes + -part.bytes % _BLOCK_BYTES
