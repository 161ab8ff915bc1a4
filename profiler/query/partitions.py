"""Splits a session into partitions of bounded size: by position in storage, or by time."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import numpy.typing as npt
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from optap.query.engines import Engine
from optap.query.filters import EARLIEST, LATEST
from optap.query.intervals import bounds
from optap.query.rows import Filtered, Scannable, having
from optap.records import FRAMES, KERNELS, OPS, RUNTIME_CALLS, TRANSFERS, Frame
from optap.store.snapshot import Snapshot, once_per_snapshot
from optap.util.arrays import Flags, Integers

Links = Mapping[Frame, str]  # for each frame, the column of ids by which a time slice finds related rows of any time

PARTITION_ROWS = 1 << 21
TASKS_BY_OP: Links = {KERNELS: "op", TRANSFERS: "op"}
LAUNCHERS_BY_ID: Links = {RUNTIME_CALLS: "id", OPS: "id"}

_SAMPLES_PER_PARTITION = 2048
_ID_PAGE_BITS = 16  # ids that are close were given out at about the same time


class _Partitioned(Protocol):
    """What this module needs of a Query."""

    snapshot: Snapshot
    engine: Engine

    def scan(self, frame: Frame, columns: Sequence[str], *, row_range: range) -> Iterator[pa.Table]: ...


@dataclass(frozen=True)
class Partition:
    """The rows of a query that are stored at some positions."""

    query: _Partitioned
    row_ranges: Mapping[str, Sequence[range]]  # by frame

    def scan(self, frame: Frame, columns: Sequence[str]) -> Iterator[pa.Table]:
        for row_range in self.row_ranges[frame.name]:
            yield from self.query.scan(frame, columns, row_range=row_range)


class _IndexEntry(NamedTuple):
    """What some consecutive rows hold, in enough detail to tell which time slices need them."""

    frame: str
    row_range: range
    first_ns: int = EARLIEST
    last_ns: int = LATEST
    sampled_starts: Integers = np.zeros(0, np.int64)
    id_pages: Integers | None = None


@dataclass(frozen=True)
class TimeSlice:
    """The time from `begin` up to `end`: the rows that start in it, and earlier ones still running when it begins."""

    query: _Partitioned
    index: Sequence[_IndexEntry]
    begin: int = EARLIEST
    end: int = LATEST

    def scan(self, frame: Frame, columns: Sequence[str]) -> Iterator[pa.Table]:
        stored = self._partition(entry for entry in self.index if self._overlaps(entry.first_ns, entry.last_ns))
        rows = self._only(stored, ["start_ns", "duration_ns"], lambda table: self._overlaps(*bounds(table)))
        return rows.scan(frame, columns)

    @property
    def own(self) -> Scannable:
        """Only the rows that start in this slice, so that each row belongs to exactly one."""
        return self._only(self, ["start_ns"], lambda table: self.owns(table["start_ns"].to_numpy()))

    def owns(self, starts: npt.ArrayLike) -> Flags:
        return self._overlaps(np.asarray(starts), np.asarray(starts))

    def between(self, first_ns: int, last_ns: int) -> TimeSlice:
        """Another slice of the same frames, which includes both moments."""
        return replace(self, begin=int(first_ns), end=int(last_ns) + 1)

    def near(self, ids: npt.ArrayLike) -> Scannable:
        """The rows of any time that are linked to these ids, and others that are stored beside them."""
        pages = pd.unique(np.asarray(ids) >> _ID_PAGE_BITS)
        candidates = self.index if len(pages) else []
        return self._partition(it for it in candidates if it.id_pages is None or np.isin(it.id_pages, pages).any())

    def having(self, column: str, ids: npt.ArrayLike) -> Scannable:
        """The rows of any time that are linked to these ids."""
        return having(self.near(ids), column, ids)

    def _only(self, rows: Scannable, by: Sequence[str], keeps: Callable[[pa.Table], Flags]) -> Scannable:
        return rows if (self.begin, self.end) == (EARLIEST, LATEST) else Filtered(rows, by, keeps)

    def _overlaps(self, starts: Integers | int, ends: Integers | int) -> Flags:
        return np.asarray((starts < self.end) & (ends >= self.begin))

    def _partition(self, entries: Iterable[_IndexEntry]) -> Partition:
        chosen = list(entries)
        by_frame = {name: _joined(it.row_range for it in chosen if it.frame == name) for name in FRAMES}
        return Partition(self.query, by_frame)


def split_by_position(query: _Partitioned, frames: Iterable[Frame]) -> list[Partition]:
    splits = _even_splits(query.snapshot, frames, PARTITION_ROWS)
    return [Partition(query, {name: [rows] for name, rows in split.items()}) for split in splits]


def split_by_time(query: _Partitioned, frames: Sequence[Frame], links: Links, weight: int) -> list[TimeSlice]:
    max_rows = max(1, PARTITION_ROWS // weight)
    splits = _even_splits(query.snapshot, [*frames, *links], max_rows)
    if len(splits) == 1:
        return [TimeSlice(query, [_IndexEntry(name, rows) for name, rows in splits[0].items()])]
    stride = max(1, PARTITION_ROWS // _SAMPLES_PER_PARTITION)
    index = [
        entry
        for frame in dict.fromkeys([*frames, *links])
        for entry in _index_of(query.snapshot, frame.name, links.get(frame), stride, engine=query.engine)
    ]
    starts = np.sort(np.concatenate([entry.sampled_starts for entry in index]))
    every = max(1, max_rows // stride)
    cuts = [EARLIEST, *np.unique(starts[every::every]).tolist(), LATEST]
    return [TimeSlice(query, index, begin, end) for begin, end in itertools.pairwise(cuts)]


def near_launchers(
    snapshot: Snapshot, frame: Frame, rows: range, launchers: Mapping[str, Integers], span: tuple[int, int]
) -> list[range]:
    """The parts of these rows that may start in the span, or have one of the ids that `launchers` gives by column."""
    if len(rows) <= (block := max(1, PARTITION_ROWS // 4)):
        return [rows]
    pages = {column: pd.unique(ids >> _ID_PAGE_BITS) for column, ids in launchers.items()}
    near = [
        range(max(found.start, rows.start), min(found.stop, rows.stop))
        for first in range(rows.start - rows.start % block, rows.stop, block)
        for found, (first_ns, last_ns), own in _launch_index(snapshot, frame, first, block)
        if (first_ns <= span[1] and last_ns >= span[0]) or any(np.isin(own[it], pages[it]).any() for it in pages)
    ]
    return _joined(filter(None, near))


@once_per_snapshot
def _launch_index(
    snapshot: Snapshot, frame: Frame, first: int, count: int
) -> list[tuple[range, tuple[int, int], dict[str, Integers]]]:
    entries, rows = [], range(first, min(first + count, snapshot.rows(frame)))
    for table in snapshot.scan(frame, ["start_ns", "op", "call"], row_range=rows):
        starts, pages = table["start_ns"].to_numpy(), {it: _id_pages(table[it]) for it in ("op", "call")}
        entries.append((range(first, first := first + len(starts)), (int(starts.min()), int(starts.max())), pages))
    return entries


def _id_pages(ids: pa.ChunkedArray) -> Integers:
    return np.asarray(pc.shift_right(ids.drop_null(), _ID_PAGE_BITS).unique())


def _joined(ranges: Iterable[range]) -> list[range]:
    joined: list[range] = []
    for rows in ranges:
        joined.append(range(joined.pop().start, rows.stop) if joined and joined[-1].stop == rows.start else rows)
    return joined


def _even_splits(snapshot: Snapshot, frames: Iterable[Frame], max_rows: int) -> list[dict[str, range]]:
    """Each has the same fraction of every frame. There is one even when there are no rows."""
    sizes = {frame.name: snapshot.rows(frame) for frame in frames}
    count = max(1, -(-sum(sizes.values()) // max_rows))
    return [
        {name: range(rows * index // count, rows * (index + 1) // count) for name, rows in sizes.items()}
        for index in range(count)
    ]


@once_per_snapshot
def _index_of(snapshot: Snapshot, frame: str, link: str | None, stride: int, *, engine: Engine) -> list[_IndexEntry]:
    splits = [split[frame] for split in _even_splits(snapshot, [FRAMES[frame]], max(1, PARTITION_ROWS // 2))]
    index = engine.fold(functools.partial(_index, snapshot, frame, link, stride), splits, operator.add)
    return sorted(index, key=lambda entry: entry.row_range.start)


def _index(snapshot: Snapshot, frame: str, link: str | None, stride: int, rows: range) -> list[_IndexEntry]:
    entries, position = [], rows.start
    for table in snapshot.scan(FRAMES[frame], ["start_ns", "duration_ns", *([link] if link else [])], row_range=rows):
        starts, ends = bounds(table)
        own, sample = range(position, position + len(starts)), starts[-position % stride :: stride].copy()
        pages = _id_pages(table[link]) if link else None
        entries.append(_IndexEntry(frame, own, int(starts.min()), int(ends.max()), sample, pages))
        position = own.stop
    return entries
