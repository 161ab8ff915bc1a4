"""Reads a session as it stood at one moment, even while it is written and compacted."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

import numpy as np
import pyarrow as pa

from optap.errors import OptapError, describe
from optap.records import DEVICES, WINDOWS, Frame
from optap.store.manifest import Part, read_manifest
from optap.store.part_file import open_part, read_part, verify
from optap.store.scratch import ScratchFolder
from optap.util.arrays import int_array

P = ParamSpec("P")
T = TypeVar("T")


class Snapshot:
    """Frames only grow and compaction keeps their order, so a snapshot is just a row count per frame."""

    def __init__(self, directory: Path | ScratchFolder) -> None:
        self._location = directory  # keeps a scratch folder alive
        if isinstance(directory, ScratchFolder):
            directory = directory.path
        manifest = read_manifest(directory)
        self.directory = directory.absolute()
        self.info = manifest.session
        self._parts = manifest.parts
        self._verified: set[tuple[str, Part]] = set()
        self._rows = {name: sum(part.rows for part in parts) for name, parts in manifest.parts.items()}

    def rows(self, frame: Frame) -> int:
        return self._rows.get(frame.name, 0)

    def scan(
        self,
        frame: Frame,
        columns: Sequence[str] | None = None,
        wanted: Callable[[Part], bool] = lambda _part: True,
        row_range: range | None = None,
    ) -> Iterator[pa.Table]:
        """Yields the rows, or a range of them, in tables of bounded size, from the parts that are wanted.

        Where a frame's `id` is derived, it is the row's position, which nothing changes.
        """
        schema = frame.schema if columns is None else pa.schema([frame.full_schema.field(name) for name in columns])
        is_numbered = "id" in schema.names and "id" not in frame.schema.names
        position, end = (0, self.rows(frame)) if row_range is None else (row_range.start, row_range.stop)
        if position < end:
            self._refresh_parts()
        while position < end:
            part, offset = self._locate(frame, position)
            count = min(part.rows - offset, end - position)
            path = self.directory / frame.name / part.file
            try:
                if wanted(part):
                    with open_part(path) as file:
                        if (frame.name, part) not in self._verified:
                            verify(file, part)
                            self._verified.add((frame.name, part))
                        tables = read_part(file, part, schema, range(offset, offset + count))
                        yield from _numbered(tables, position) if is_numbered else tables
                position += count
            except FileNotFoundError:
                self._refresh_parts()
                if part in self._parts.get(frame.name, []):
                    raise OptapError(f"{path} is missing") from None
            except (OSError, ValueError, pa.ArrowException) as error:
                raise OptapError(f"{path} is damaged: {describe(error)[:200]}") from None

    def stuck(self, frame: Frame) -> pa.Table:
        """Rows that had long been open at the last status. They are in no part, since they may yet end."""
        rows = [
            row | {key: producer.session_id(id) for key in ("id", "parent", "op") if type(id := row.get(key)) is int}
            for producer in self.info.producers.values()
            for row in producer.status.stuck.get(frame.name, [])
        ]
        try:
            return frame.table(len(rows), **{name: [row.get(name) for row in rows] for name in frame.schema.names})
        except (ValueError, TypeError, OverflowError):
            raise OptapError(f"{self.directory} is damaged: its list of open {frame.name} is malformed") from None

    def open_windows(self) -> Iterator[pa.Table]:
        """A window gets its rows when it closes. Until then, or if optap was killed, only the status knows it."""
        for producer in self.info.producers.values():
            status = producer.status
            if status.switched_ns and not status.paused:
                devices = (row for table in self.scan(DEVICES) for row in table.to_pylist())
                own = set(producer.devices.values())
                pids = {row["rank_id"]: row["pid"] for row in devices if row["device"] in own}
                duration_ns = max(0, status.collected_until_ns - status.switched_ns)
                times = {"start_ns": status.switched_ns + producer.shift_ns, "duration_ns": duration_ns}
                yield WINDOWS.table(len(pids), rank_id=list(pids), pid=list(pids.values()), **times)

    def _refresh_parts(self) -> None:
        manifest = read_manifest(self.directory)
        if manifest.session.name != self.info.name:
            raise OptapError(f"{self.directory} was replaced after it was loaded")
        self._parts = manifest.parts

    def _locate(self, frame: Frame, position: int) -> tuple[Part, int]:
        for part in self._parts.get(frame.name, []):
            if position < part.rows:
                return part, position
            position -= part.rows
        raise OptapError(f"{self.directory} has lost rows since it was loaded")


def once_per_snapshot(work: Callable[Concatenate[Snapshot, P], T]) -> Callable[Concatenate[Snapshot, P], T]:
    """Like functools.cache, for as long as the snapshot lives. Keyword arguments must not change the result."""
    results: weakref.WeakKeyDictionary[Snapshot, dict[object, T]] = weakref.WeakKeyDictionary()

    def remembered(snapshot: Snapshot, /, *arguments: P.args, **named: P.kwargs) -> T:
        known = results.setdefault(snapshot, {})
        if arguments not in known:
            known[arguments] = work(snapshot, *arguments, **named)
        return known[arguments]

    return remembered


def _numbered(tables: Iterator[pa.Table], first: int) -> Iterator[pa.Table]:
    for table in tables:
        index = table.schema.get_field_index("id")
        yield table.set_column(index, table.field(index), int_array(np.arange(first, first + len(table))))
        first += len(table)
