"""The object that every analysis reads a session through."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from optap.frameworks.framework import Role
from optap.frameworks.ops import matcher, unnumbered
from optap.query.engines import Engine, Merge, Result, Threads
from optap.query.filters import (
    PROCESS,
    THREAD,
    Filter,
    Place,
    RangePeriods,
    Span,
    StepPeriods,
    cut_to,
    places_in,
    shared_bounds,
)
from optap.query.grouping import stack
from optap.query.partitions import Links, TimeSlice, near_launchers, split_by_position, split_by_time
from optap.query.repeats import marked, unmarked_repeats
from optap.query.rows import Scannable, named
from optap.records import (
    DEVICES,
    FRAMES,
    KERNELS,
    OPS,
    RANGES,
    RUNTIME_CALLS,
    STEPS,
    TRANSFERS,
    WINDOWS,
    Frame,
    step_priorities,
    timings_in,
)
from optap.store.manifest import Part
from optap.store.metadata import SessionInfo
from optap.store.scratch import ScratchFolder
from optap.store.snapshot import Snapshot, once_per_snapshot
from optap.util.arrays import Flags, Integers, kept_rows, trimmed

Columns = Sequence[str] | None

_FILTER_COLUMNS = {*THREAD, "device", "start_ns", "op", "call"}


class Query:
    """The rows of a snapshot that a filter keeps, as Arrow tables, and the engine that works on their partitions."""

    def __init__(self, snapshot: Snapshot, row_filter: Filter | None = None, engine: Engine | None = None) -> None:
        self.snapshot, self.row_filter, self.engine = snapshot, row_filter or Filter(), engine or Threads()

    @staticmethod
    def open(directory: Path | ScratchFolder, engine: Engine | None = None) -> Query:
        """All of a stored session, as it stands now."""
        return Query(Snapshot(directory), engine=engine)

    @property
    def directory(self) -> Path:
        return self.snapshot.directory

    @property
    def info(self) -> SessionInfo:
        return self.snapshot.info

    @property
    def is_filtered(self) -> bool:
        return self.row_filter != Filter()

    def stored_rows(self, frame: Frame) -> int:
        """Before filtering. Nothing is read."""
        return self.snapshot.rows(frame)

    @functools.cached_property
    def origin_ns(self) -> int:
        """When the session's first record starts, whatever the filter."""
        firsts: list[int] = []

        def is_unlisted(part: Part) -> bool:
            if part.first_ns is not None:
                firsts.append(part.first_ns)
            return part.first_ns is None

        for frame in FRAMES.values():
            for rows in self.snapshot.scan(frame, ["start_ns"], is_unlisted) if frame.is_timed else []:
                firsts += [pc.min(rows["start_ns"]).as_py()] if rows.num_rows else []
        return min(firsts, default=0)

    def within(self, row_filter: Filter) -> Query:
        return self.with_filter(self.row_filter & row_filter)

    def with_filter(self, row_filter: Filter) -> Query:
        """In place of this query's filter, where `within` adds to it."""
        return Query(self.snapshot, row_filter, self.engine)

    def unfiltered(self) -> Query:
        return self.with_filter(Filter())

    def at_any_time(self) -> Query:
        return self.with_filter(dataclasses.replace(self.row_filter, steps=None, span=None, ranges=()))

    def in_steps(self, steps: Iterable[int]) -> Query:
        return self.with_filter(dataclasses.replace(self.row_filter, steps=tuple(steps)))

    def with_unrecorded_steps(self) -> Query:
        """Under a budget a query otherwise has only its recorded steps, if any, as figures per step need."""
        return self.within(Filter(unrecorded_steps=True)) if self.info.budgets else self

    def map_partitions(
        self, frames: Sequence[Frame], work: Callable[[Scannable], Result], merge: Merge[Result]
    ) -> Result:
        """For sums over single rows, which are split into partitions in any order."""
        return self.engine.fold(work, split_by_position(self, frames), merge)

    def time_slices(self, frames: Sequence[Frame], links: Links | None = None, *, weight: int = 1) -> list[TimeSlice]:
        """In order of time, without gaps or overlaps. They hold these frames and the linked ones.

        `weight` is how many times the usual memory the work takes for a row.
        """
        return split_by_time(self, frames, links or {}, weight)

    def map_time_slices(
        self,
        frames: Sequence[Frame],
        work: Callable[[TimeSlice], Result],
        merge: Merge[Result],
        links: Links | None = None,
    ) -> Result:
        """For rows that must be seen together with the others of their time."""
        return self.engine.fold(work, self.time_slices(frames, links), merge)

    def map_steps(self, analysis: Callable[[Query], pd.DataFrame]) -> pd.DataFrame:
        """For an analysis whose rows each describe one step."""
        steps = np.unique(self.table(STEPS)["step"].to_numpy())
        count = min(len(steps), len(split_by_position(self, FRAMES.values())))
        queries = [self.in_steps(some.tolist()) for some in np.array_split(steps, count)] if count > 1 else [self]
        return self.engine.fold(analysis, queries, stack).sort_values("step", kind="stable", ignore_index=True)

    def during(self, rows: pd.DataFrame) -> Flags:
        """Which rows of `at_any_time` start in the chosen steps, ranges and span."""
        return self._in_periods(pa.table({name: rows[name] for name in ("start_ns", *PROCESS)}))

    def table(self, frame: Frame) -> pa.Table:
        return _join(frame, self.scan(frame))

    def values(self, frame: Frame, column: str) -> set[Any]:
        return {value for table in self.scan(frame, [column]) for value in table[column].unique().to_pylist()}

    def timings(self) -> set[str]:
        columns = {DEVICES: "simulated", KERNELS: "timing", TRANSFERS: "timing"}
        tables = (table for frame, column in columns.items() for table in self.scan(frame, [column]))
        return set().union(*map(timings_in, tables))

    def windows(self) -> pa.Table:
        """When a job that pauses was recording, up to now. Of the filter, only the ranks apply."""
        table = _join(WINDOWS, [*self.snapshot.scan(WINDOWS), *self.snapshot.open_windows()])
        return table.filter(self.row_filter.keeps(table))

    def unfinished(self, frame: Frame) -> pa.Table:
        tables = self._scan(frame, frame.schema.names, None, lambda part: part.unfinished > 0)
        stored = _join(frame, (table.filter(pc.invert(table["finished"])) for table in tables))
        if "id" not in stored.column_names:
            return stored
        stuck = self.snapshot.stuck(frame)
        keep = self.row_filter.keeps(stuck) & ~np.isin(stuck["id"].to_numpy(), stored["id"].to_numpy())
        return _join(frame, [stored, stuck.filter(keep & self._in_periods(stuck))])

    def scan(self, frame: Frame, columns: Columns = None, row_range: range | None = None) -> Iterator[pa.Table]:
        columns = list(columns or frame.schema.names)
        if "repeated" in columns and (repeats := unmarked_repeats(self.snapshot, self._op_slices)) is not None:
            for table in self._scan(frame, list(dict.fromkeys([*columns, "id"])), row_range):
                yield marked(table, repeats).select(columns)
        else:
            yield from self._scan(frame, columns, row_range)

    def as_stored(self, frame: Frame) -> Iterator[pa.Table]:
        """Every column, with `repeated` null where it was not recorded."""
        return self._scan(frame, frame.schema.names, None)

    def _op_slices(self) -> list[TimeSlice]:
        return Query(self.snapshot).time_slices([OPS], weight=4)

    def _scan(
        self, frame: Frame, columns: list[str], row_range: range | None, wanted: Callable[[Part], bool] = lambda _: True
    ) -> Iterator[pa.Table]:
        if frame is STEPS:
            yield self._chosen_steps.select(columns)
            return
        if not self.is_filtered:
            yield from self.snapshot.scan(frame, columns, wanted, row_range)
            return
        if frame.divisible and self._periods:
            needed = list(dict.fromkeys([*columns, *THREAD, "start_ns", "duration_ns"]))
            for table in self.snapshot.scan(frame, needed, wanted, row_range):
                kept = cut_to(self._periods, table.filter(self.row_filter.keeps(table)), frame.divisible)
                yield trimmed(kept.select(columns))
            return
        needed = list(dict.fromkeys([*columns, *self._filter_columns(frame)]))
        bounds = shared_bounds([it.bounds for it in self._periods] if frame.is_timed else [])
        ranges = [range(self.snapshot.rows(frame)) if row_range is None else row_range]
        if frame.is_launched and self._periods:  # a task's own start does not say whether it belongs
            ranges, bounds = near_launchers(self.snapshot, frame, ranges[0], self._launchers, bounds), shared_bounds([])
        for rows in ranges:
            for table in self.snapshot.scan(frame, needed, lambda it: wanted(it) and it.starts_within(bounds), rows):
                yield kept_rows(table.select(columns), self._keeps(frame, table))

    def _filter_columns(self, frame: Frame) -> list[str]:
        needed = _FILTER_COLUMNS if frame.is_timed and self._periods else ("rank_id", "device")
        return [name for name in frame.schema.names if name in needed]

    def _keeps(self, frame: Frame, table: pa.Table) -> Flags:
        keep = self.row_filter.keeps(table)
        if frame.is_timed and self._periods:
            keep &= self._launched_inside(table) if frame.is_launched else self._in_periods(table)
        return keep

    def _in_periods(self, table: pa.Table) -> Flags:
        inside = np.ones(table.num_rows, np.bool_)
        for periods in self._periods:
            inside &= periods.contains(table)
        return inside

    def _launched_inside(self, table: pa.Table) -> Flags:
        """Device work runs behind the host, so it belongs where it was launched, if that is known."""
        inside = np.zeros(table.num_rows, np.bool_) if self.row_filter.ranges else self._in_periods(table)
        for column, ids in self._launchers.items():
            launcher = table[column].fill_null(-1).to_numpy()
            found = np.isin(launcher, ids)
            inside = found | inside & ((launcher < 0) | self._lost(column, launcher, inside & ~found))
        return inside

    def _lost(self, column: str, launcher: Integers, asked: Flags) -> Flags:
        """Which of the asked launchers were never stored. That reads every id, so it is skipped if nothing was lost."""
        lost, info = asked & (launcher >= 0), self.snapshot.info
        if not lost.any() or (info.finished and not info.dropped):
            return np.zeros_like(lost)
        for table in self.snapshot.scan(OPS if column == "op" else RUNTIME_CALLS, ["id"]):
            lost[lost] = ~np.isin(launcher[lost], table["id"].to_numpy())
        return lost

    @functools.cached_property
    def _launchers(self) -> dict[str, Integers]:
        def ids(frame: Frame) -> Integers:
            return np.concatenate(
                [np.empty(0, np.int64), *(rows["id"].to_numpy() for rows in self.scan(frame, ["id"]))]
            )

        return {"op": ids(OPS), "call": ids(RUNTIME_CALLS)}

    @functools.cached_property
    def _chosen_steps(self) -> pa.Table:
        steps, span = _all_steps(self.snapshot), self.row_filter.span
        steps = steps.filter(self.row_filter.keeps(steps) & (Span(span).contains(steps) if span else True))
        if self.row_filter.unrecorded_steps or not pc.any(steps["recorded"]).as_py():
            return steps
        has_more_in_them = any(map(self.stored_rows, (OPS, RANGES, RUNTIME_CALLS, KERNELS, TRANSFERS)))
        return steps.filter(steps["recorded"].fill_null(True)) if has_more_in_them else steps

    @functools.cached_property
    def _periods(self) -> list[Span | StepPeriods | RangePeriods]:
        """A row must start inside each of these."""
        row_filter, steps = self.row_filter, _all_steps(self.snapshot)
        return [
            *([Span(row_filter.span)] if row_filter.span else []),
            *([] if row_filter.steps is None else [StepPeriods(steps.filter(row_filter.keeps(steps)), steps)]),
            *map(self._range_periods, row_filter.ranges),
        ]

    def _range_periods(self, names: tuple[str, ...]) -> RangePeriods:
        columns = ["name", "start_ns", "duration_ns", *THREAD]
        chosen, with_ranges = [RANGES.schema.empty_table().select(columns)], set()
        for ranges in self.snapshot.scan(RANGES, columns):
            with_ranges |= places_in(ranges, THREAD)
            chosen.append(ranges.filter(named(ranges, lambda name: name in names or unnumbered(name) in names)))
        ranges = pa.concat_tables(chosen)
        owners = places_in(ranges, THREAD)
        others = with_ranges - owners
        return RangePeriods(ranges, owners | (others and others - self._autograd_threads))

    @functools.cached_property
    def _autograd_threads(self) -> set[Place]:
        """These run the backward pass for the thread that opened a range and now waits."""
        backward, anything_else = set(), set()
        for ops in self.snapshot.scan(OPS, ["name", "parent", *THREAD]):
            outermost = ops.filter(ops["parent"].is_null())
            is_backward = named(outermost, matcher(Role.BACKWARD_TASK))
            backward |= places_in(outermost.filter(is_backward), THREAD)
            anything_else |= places_in(outermost.filter(~is_backward), THREAD)
        return backward - anything_else


class Rewritten(Query):
    """A query whose scans give other values in some columns. Filter first: filtering it drops the rewriting."""

    def __init__(
        self,
        query: Query,
        columns: Mapping[Frame, Sequence[str]],
        rewrite: Callable[[pa.Table], Mapping[str, pa.Array]],
        changing: Iterable[str] | None = None,
    ) -> None:
        """`rewrite` gets a frame's `columns`, and returns those of them that are `changing`: by default, all."""
        super().__init__(query.snapshot, query.row_filter, query.engine)
        self._query, self._columns, self._rewrite = query, columns, rewrite
        self._changing = {name for names in columns.values() for name in names} if changing is None else set(changing)

    def scan(self, frame: Frame, columns: Columns = None, row_range: range | None = None) -> Iterator[pa.Table]:
        columns, inputs = list(columns or frame.schema.names), self._columns.get(frame, ())
        if not self._changing.intersection(columns, inputs):
            yield from self._query.scan(frame, columns, row_range)
            return
        for table in self._query.scan(frame, list(dict.fromkeys([*columns, *inputs])), row_range):
            changed = self._rewrite(table.select(inputs))
            arrays = [changed.get(name, table[name]) for name in columns]
            yield pa.Table.from_arrays(arrays, schema=table.select(columns).schema)


@once_per_snapshot
def _all_steps(snapshot: Snapshot) -> pa.Table:
    """Less those that a process recorded before a source of higher priority took over."""
    steps = _join(STEPS, snapshot.scan(STEPS)).unify_dictionaries().combine_chunks()
    priorities = pd.Series(step_priorities(steps["source"]))
    if priorities.nunique() < 2:
        return steps
    processes = steps["rank_id"].to_numpy() << 32 | steps["pid"].to_numpy()
    return steps.filter((priorities == priorities.groupby(processes).transform("max")).to_numpy())


def _join(frame: Frame, tables: Iterable[pa.Table]) -> pa.Table:
    return pa.concat_tables([frame.no_rows, *tables])
