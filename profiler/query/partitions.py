"""Cuts a session into pieces of bounded size, which the snapshot's engine works on apart and then merges."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from optap.query.filters import EARLIEST, LATEST
from optap.query.intervals import bounds
from optap.query.query import Filtered, Query, Rows, having
from optap.records import FRAMES, KERNELS, OPS, RUNTIME_CALLS, STEPS, TRANSFERS, Frame
from optap.store.snapshot import Snapshot
from optap.util.arrays import Flags, Integers

Result = TypeVar("Result")
Merge = Callable[[Result, Result], Result]
Links = Mapping[Frame, str]  # for each frame, the column of ids by which a stretch finds its rows of any time

PIECE_ROWS = 1 << 21
TASKS_BY_OP: Links = {KERNELS: "op", TRANSFERS: "op"}
LAUNCHERS_BY_ID: Links = {RUNTIME_CALLS: "id", OPS: "id"}

_SAMPLES_PER_PIECE = 256
_ID_PAGE_BITS = 16  # ids that are close were given out at about the same time


@dataclass(frozen=True)
class _Runs:
    query: Query
    runs: Mapping[str, Sequence[range]]

    def scan(self, frame: Frame, columns: Sequence[str]) -> Iterator[pa.Table]:
        for run in self.runs[frame.name]:
            yield from self.query.scan(frame, columns, run=run)


def over_runs(query: Query, frames: Sequence[Frame], work: Callable[[Rows], Result], merge: Merge[Result]) -> Result:
    """For sums over single rows. Each row is in one piece, in no particular company."""
    pieces = [_Runs(query, {name: [run] for name, run in share.items()}) for share in _shares(query.snapshot, frames)]
    return query.engine.fold(work, pieces, merge)


class _Extent(NamedTuple):
    """What a run of rows holds, in enough detail to tell which stretches need it."""

    frame: str
    run: range
    first_ns: int = EARLIEST
    last_ns: int = LATEST
    some_starts: Integers = np.zeros(0, np.int64)
    id_pages: Integers | None = None


@dataclass(frozen=True)
class Stretch:
    """The time from `begin` up to `end`: the rows that start in it, and earlier ones still running when it begins."""

    query: Query
    extents: Sequence[_Extent]
    begin: int = EARLIEST
    end: int = LATEST

    def scan(self, frame: Frame, columns: Sequence[str]) -> Iterator[pa.Table]:
        reaching = self._runs(extent for extent in self.extents if self._reaches(extent.first_ns, extent.last_ns))
        rows = self._only(reaching, ["start_ns", "duration_ns"], lambda table: self._reaches(*bounds(table)))
        return rows.scan(frame, columns)

    @property
    def own(self) -> Rows:
        """Without the earlier rows, so that each row is one stretch's own."""
        return self._only(self, ["start_ns"], lambda table: self.owns(table["start_ns"].to_numpy()))

    def owns(self, starts: npt.ArrayLike) -> Flags:
        return self._reaches(np.asarray(starts), np.asarray(starts))

    def between(self, first_ns: int, last_ns: int) -> Stretch:
        """Another stretch of the same frames, which includes both moments."""
        return replace(self, begin=int(first_ns), end=int(last_ns) + 1)

    def near(self, ids: npt.ArrayLike) -> Rows:
        """Rows of any time, among which are all that are linked to these ids."""
        pages = pd.unique(np.asarray(ids) >> _ID_PAGE_BITS)
        candidates = self.extents if len(pages) else []
        return self._runs(it for it in candidates if it.id_pages is None or np.isin(it.id_pages, pages).any())

    def having(self, column: str, ids: npt.ArrayLike) -> Rows:
        """Rows of any time that are linked to these ids."""
        return having(self.near(ids), column, ids)

    def _only(self, rows: Rows, by: Sequence[str], keeps: Callable[[pa.Table], Flags]) -> Rows:
        return rows if (self.begin, self.end) == (EARLIEST, LATEST) else Filtered(rows, by, keeps)

    def _reaches(self, starts: Integers | int, ends: Integers | int) -> Flags:
        return np.asarray((starts < self.end) & (ends >= self.begin))

    def _runs(self, extents: Iterable[_Extent]) -> _Runs:
        joined: dict[str, list[range]] = {name: [] for name in FRAMES}
        for extent in extents:
            runs, run = joined[extent.frame], extent.run
            runs.append(range(runs.pop().start, run.stop) if runs and runs[-1].stop == run.start else run)
        return _Runs(self.query, joined)


def stretches(query: Query, frames: Sequence[Frame], links: Links | None = None, *, weight: int = 1) -> list[Stretch]:
    """In order of time, with each moment in one. They hold these frames and the linked ones.

    `weight` is how many times the usual memory the work takes for a row.
    """
    rows = max(1, PIECE_ROWS // weight)
    snapshot, link_columns = query.snapshot, {frame.name: column for frame, column in (links or {}).items()}
    shares = _shares(snapshot, [*frames, *(links or {})], rows)
    if len(shares) == 1:
        return [Stretch(query, [_Extent(name, run) for name, run in shares[0].items()])]
    stride = max(1, rows // _SAMPLES_PER_PIECE)
    extents = query.engine.fold(functools.partial(_extents, snapshot, link_columns, stride), shares, operator.add)
    extents.sort(key=lambda extent: extent.run.start)
    starts = np.sort(np.concatenate([extent.some_starts for extent in extents]))
    every = rows // stride
    cuts = [EARLIEST, *np.unique(starts[every::every]).tolist(), LATEST]
    return [Stretch(query, extents, begin, end) for begin, end in itertools.pairwise(cuts)]


def over_stretches(
    query: Query,
    frames: Sequence[Frame],
    work: Callable[[Stretch], Result],
    merge: Merge[Result],
    links: Links | None = None,
) -> Result:
    """For rows that must be seen beside the others of their time."""
    return query.engine.fold(work, stretches(query, frames, links), merge)


def over_steps(query: Query, analysis: Callable[[Query], pd.DataFrame]) -> pd.DataFrame:
    """For an analysis whose rows each describe one step."""
    steps = np.unique(query.table(STEPS)["step"].to_numpy())
    count = min(len(steps), len(_shares(query.snapshot, FRAMES.values())))
    pieces = [query.in_steps(some.tolist()) for some in np.array_split(steps, count)] if count > 1 else [query]
    return query.engine.fold(analysis, pieces, _stacked).sort_values("step", kind="stable", ignore_index=True)


def _stacked(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    return pd.concat([first, second])


def _shares(snapshot: Snapshot, frames: Iterable[Frame], most_rows: int | None = None) -> list[dict[str, range]]:
    """Each share has the same part of every frame. There is one even when there are no rows."""
    sizes = {frame.name: snapshot.rows(frame) for frame in frames}
    count = max(1, -(-sum(sizes.values()) // (most_rows or PIECE_ROWS)))
    return [
        {name: range(rows * index // count, rows * (index + 1) // count) for name, rows in sizes.items()}
        for index in range(count)
    ]


def _extents(snapshot: Snapshot, links: Mapping[str, str], stride: int, share: Mapping[str, range]) -> list[_Extent]:
    extents = []
    for name, run in share.items():
        link, position = links.get(name), run.start
        for table in snapshot.scan(FRAMES[name], ["start_ns", "duration_ns", *([link] if link else [])], run=run):
            starts, ends = bounds(table)
            own, sample = range(position, position + len(starts)), starts[-position % stride :: stride].copy()
            pages = pc.shift_right(table[link].drop_null(), _ID_PAGE_BITS).unique().to_numpy() if link else None
            extents.append(_Extent(name, own, int(starts.min()), int(ends.max()), sample, pages))
            position = own.stop
    return extents
