"""Chooses the stretch of a session to examine, and holds it in memory. Its size is bounded, however long the run."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa

from optap.advice.stretches import both
from optap.analysis.columns import read
from optap.analysis.extent import extent_of, last_excerpt
from optap.analysis.intervals import Intervals, bounds
from optap.analysis.narrowing import EARLIEST, Narrowing
from optap.analysis.steps import between_steps
from optap.analysis.view import View
from optap.analysis.windows import Windows
from optap.records import DEVICES, OPS, STEPS, Frame
from optap.store.engines import Threads
from optap.store.manifest import Part
from optap.store.snapshot import Snapshot


@dataclass(frozen=True, eq=False)
class Scope:
    view: View
    asked: Narrowing
    windows: Windows
    steps: tuple[int, ...]  # empty unless the stretch is made of whole steps
    skips_warm_up: bool
    is_cut_short: bool

    @property
    def begins_with_run(self) -> bool:
        """Otherwise, work launched earlier may still have been running on the device at the start."""
        asked = self.asked
        return not any([self.skips_warm_up, self.is_cut_short, self.windows, asked.steps, asked.span, asked.ranges])


class _Held(Snapshot):
    """Some of a snapshot's rows, each frame read on first use, so that analyses do not go back to the disk."""

    def __init__(self, source: Snapshot, pieces_of: Callable[[Frame], Iterable[pa.Table]]) -> None:
        vars(self).update(vars(source))
        self.engine = Threads()
        self._pieces_of = pieces_of
        self._tables: dict[str, pa.Table] = {}

    def rows(self, frame: Frame) -> int:
        return len(self._table(frame))

    def scan(
        self,
        frame: Frame,
        columns: Sequence[str] | None = None,
        wanted: Callable[[Part], bool] = lambda _part: True,
        run: range | None = None,
    ) -> Iterator[pa.Table]:
        table = self._table(frame).select(columns or frame.schema.names)
        if len(table):
            yield table if run is None else table.slice(run.start, len(run))

    def _table(self, frame: Frame) -> pa.Table:
        if frame.name not in self._tables:
            self._tables[frame.name] = pa.concat_tables([frame.schema.empty_table(), *self._pieces_of(frame)])
        return self._tables[frame.name]


def last_stored(view: View, most_rows: int) -> View:
    """The last rows of each frame. In a recorded session, as opposed to an imported one, those are the latest."""
    snapshot = view.snapshot

    def pieces_of(frame: Frame) -> Iterator[pa.Table]:
        rows = snapshot.rows(frame)
        return snapshot.scan(frame, run=range(0 if frame is DEVICES else max(0, rows - most_rows), rows))

    return View(_Held(snapshot, pieces_of), view.narrowing)


def choose_scope(view: View, most_events: int) -> Scope:
    extent, warm_ns = extent_of(view), _end_of_warm_up(view)
    narrowing = last_excerpt(view, extent, most_events, not_before_ns=warm_ns)
    held = View(_Held(view.snapshot, view.within(narrowing).scan), Narrowing())
    steps = tuple(narrowing.steps or ())
    return Scope(held, view.narrowing, Windows(view), steps, warm_ns > EARLIEST, extent.events > most_events)


def outside_steps_ns(view: View, scope: Scope, rank: int, pid: int) -> int:
    """A process's time between the scope's steps, and from those to its last op. A server's waits do not count."""
    steps = read(scope.view, STEPS, "step", "start_ns", "duration_ns", "source", "rank_id", "pid")
    steps = steps[(steps["rank_id"] == rank) & (steps["pid"] == pid) & (steps["source"] != "decoding")]
    if not scope.steps or steps.empty or scope.asked.ranges:
        return 0
    until_ns = EARLIEST
    for ops in view.within(Narrowing(ranks=(rank,))).scan(OPS, ["start_ns", "duration_ns", "pid"]):
        until_ns = int(bounds(ops)[1][ops["pid"].to_numpy() == pid].max(initial=until_ns))
    gaps, windows = between_steps(steps, until_ns), scope.windows.frame
    return (both(gaps, Intervals.of(windows[windows["rank_id"] == rank])) if scope.windows else gaps).total_ns


def _end_of_warm_up(view: View) -> int:
    """A live run's first step holds the imports, the building of the model and every lazy initialization."""
    steps = read(view, STEPS, "step", "start_ns", "duration_ns", "source")
    first = steps[(steps["step"] == 0) & steps["source"].isin(["optimizer", "decoding", "loader", "explicit"])]
    return int(bounds(first)[1].min()) if 0 < len(first) < len(steps) else EARLIEST
