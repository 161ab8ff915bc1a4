"""Chooses the part of a session to examine, and holds it in memory. Its size is bounded, however long the run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from optap.analysis.steps import between_steps
from optap.analysis.windows import Windows
from optap.query.columns import read
from optap.query.excerpts import event_stats, last_excerpt
from optap.query.filters import EARLIEST, Filter
from optap.query.intervals import Intervals, bounds
from optap.query.query import Query
from optap.records import DEVICES, OPS, STEPS, Frame
from optap.store.manifest import Part
from optap.store.snapshot import Snapshot


@dataclass(frozen=True, eq=False)
class Scope:
    query: Query
    asked: Filter
    windows: Windows
    steps: tuple[int, ...]  # empty unless that part consists of whole steps
    skips_warm_up: bool
    is_cut_short: bool

    @property
    def begins_with_run(self) -> bool:
        """Otherwise, work launched earlier may still have been running on the device at the start."""
        asked = self.asked
        return not any([self.skips_warm_up, self.is_cut_short, self.windows, asked.steps, asked.span, asked.ranges])


class _InMemory(Snapshot):
    """Some of a snapshot's rows, each frame read on first use, so that analyses do not go back to the disk."""

    def __init__(self, source: Snapshot, tables_of: Callable[[Frame], Iterable[pa.Table]]) -> None:
        vars(self).update(vars(source))
        self._tables_of = tables_of
        self._tables: dict[str, pa.Table] = {}

    def rows(self, frame: Frame) -> int:
        return len(self._table(frame))

    def scan(
        self,
        frame: Frame,
        columns: Sequence[str] | None = None,
        wanted: Callable[[Part], bool] = lambda _part: True,
        row_range: range | None = None,
    ) -> Iterator[pa.Table]:
        table = self._table(frame).select(columns or frame.schema.names)
        if len(table):
            yield table if row_range is None else table.slice(row_range.start, len(row_range))

    def _table(self, frame: Frame) -> pa.Table:
        if frame.name not in self._tables:
            self._tables[frame.name] = pa.concat_tables([frame.schema.empty_table(), *self._tables_of(frame)])
        return self._tables[frame.name]


def last_stored(query: Query, most_rows: int) -> Query:
    """The last rows of each frame. In a recorded session, as opposed to an imported one, those are the latest."""
    snapshot = query.snapshot

    def tables_of(frame: Frame) -> Iterator[pa.Table]:
        rows = snapshot.rows(frame)
        return snapshot.scan(frame, row_range=range(0 if frame is DEVICES else max(0, rows - most_rows), rows))

    return Query(_InMemory(snapshot, tables_of), query.row_filter)


def choose_scope(query: Query, most_events: int) -> Scope:
    stats, warm_ns = event_stats(query), _end_of_warm_up(query)
    row_filter = last_excerpt(query, stats, most_events, not_before_ns=warm_ns)
    in_memory = Query(_InMemory(query.snapshot, query.within(row_filter).scan), Filter())
    steps = tuple(row_filter.steps or ())
    return Scope(in_memory, query.row_filter, Windows(query), steps, warm_ns > EARLIEST, stats.events > most_events)


def outside_steps_ns(query: Query, scope: Scope, rank: int, pid: int) -> int:
    """A process's time between the scope's steps, and from those to its last op. A server's waits do not count."""
    steps = read(scope.query, STEPS, "step", "start_ns", "duration_ns", "source", "rank_id", "pid")
    steps = steps[(steps["rank_id"] == rank) & (steps["pid"] == pid) & (steps["source"] != "decoding")]
    if not scope.steps or steps.empty or scope.asked.ranges:
        return 0
    until_ns = EARLIEST
    for ops in query.within(Filter(ranks=(rank,))).scan(OPS, ["start_ns", "duration_ns", "pid"]):
        until_ns = int(bounds(ops)[1][ops["pid"].to_numpy() == pid].max(initial=until_ns))
    gaps, windows = between_steps(steps, until_ns), scope.windows.frame
    return (gaps & Intervals.of(windows[windows["rank_id"] == rank]) if scope.windows else gaps).total_ns


def _end_of_warm_up(query: Query) -> int:
    """A live run's first step holds the imports, the building of the model and every lazy initialization."""
    steps = read(query, STEPS, "step", "start_ns", "duration_ns", "source")
    first = steps[(steps["step"] == 0) & steps["source"].isin(["optimizer", "decoding", "loader", "explicit"])]
    return int(bounds(first)[1].min()) if 0 < len(first) < len(steps) else EARLIEST
