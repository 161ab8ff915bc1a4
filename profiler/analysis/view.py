"""The rows of a snapshot that a narrowing keeps, as Arrow tables."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import numpy.typing as npt
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from optap.analysis.narrowing import (
    PROCESS,
    THREAD,
    Narrowing,
    Place,
    RangeWindows,
    Span,
    StepWindows,
    places_in,
    shared_bounds,
    unnumbered,
)
from optap.analysis.repeats import marked, unmarked_repeats
from optap.arrays import Flags, Integers, trimmed
from optap.records import (
    DEVICES,
    FRAMES,
    KERNELS,
    OPS,
    OVERHEADS,
    RANGES,
    RUNTIME_CALLS,
    STEPS,
    SYNCS,
    TRANSFERS,
    Frame,
    step_priorities,
    timings_in,
)
from optap.store.manifest import Part
from optap.store.snapshot import Snapshot

AUTOGRAD = "autograd::engine::"

_NARROWING_COLUMNS = {*THREAD, "device", "start_ns", "op", "call"}
_PLACED_BY_LAUNCH = (KERNELS, TRANSFERS, SYNCS, OVERHEADS)


class Rows(Protocol):
    """A view, or a piece of one."""

    def scan(self, frame: Frame, columns: Sequence[str]) -> Iterator[pa.Table]: ...


@dataclasses.dataclass(frozen=True)
class Filtered:
    """Drops rows as they are read, so that only those kept are ever held together."""

    rows: Rows
    by: Sequence[str]  # the columns that `keeps` looks at
    keeps: Callable[[pa.Table], Flags]

    def scan(self, frame: Frame, columns: Sequence[str]) -> Iterator[pa.Table]:
        for table in self.rows.scan(frame, list(dict.fromkeys([*columns, *self.by]))):
            yield trimmed(table.select(columns).filter(self.keeps(table)))


def having(rows: Rows, column: str, ids: npt.ArrayLike) -> Rows:
    wanted = pd.Index(np.asarray(ids)).unique()
    return Filtered(rows, [column], lambda table: wanted.get_indexer(table[column].fill_null(-1).to_numpy()) >= 0)


class View:
    def __init__(self, snapshot: Snapshot, narrowing: Narrowing) -> None:
        self.snapshot, self.narrowing = snapshot, narrowing
        self._runs: dict[str, list[range]] = {}  # by frame, where known: no row outside them is kept

    @functools.cached_property
    def origin_ns(self) -> int:
        """When the session's first record starts, however this view is narrowed."""
        firsts: list[int] = []

        def is_unlisted(part: Part) -> bool:
            if part.first_ns is not None:
                firsts.append(part.first_ns)
            return part.first_ns is None

        for frame in FRAMES.values():
            for rows in self.snapshot.scan(frame, ["start_ns"], is_unlisted) if frame is not DEVICES else []:
                firsts += [pc.min(rows["start_ns"]).as_py()] if rows.num_rows else []
        return min(firsts, default=0)

    def within(self, narrowing: Narrowing) -> View:
        return View(self.snapshot, self.narrowing & narrowing)

    def located(self, frames: Iterable[Frame]) -> View:
        """The same rows. One pass finds where they are stored, so that many later scans read little else."""
        view = copy.copy(self)
        view._runs = {}
        for frame in frames:
            runs = view._runs[frame.name] = []
            position = 0
            for table in self.snapshot.scan(frame, [name for name in frame.schema.names if name in _NARROWING_COLUMNS]):
                kept = position + np.flatnonzero(self._keeps(frame, table))
                runs += [range(kept[0], kept[-1] + 1)] if len(kept) else []
                position += table.num_rows
        return view

    def at_any_time(self) -> View:
        return View(self.snapshot, dataclasses.replace(self.narrowing, steps=None, span=None, ranges=()))

    def in_steps(self, steps: Iterable[int]) -> View:
        return View(self.snapshot, dataclasses.replace(self.narrowing, steps=tuple(steps)))

    def during(self, rows: pd.DataFrame) -> Flags:
        """Which rows of `at_any_time` start in the chosen steps, ranges and span."""
        return self._in_windows(pa.table({name: rows[name] for name in ("start_ns", *PROCESS)}))

    def table(self, frame: Frame) -> pa.Table:
        return _join(frame, self.scan(frame))

    def values(self, frame: Frame, column: str) -> set[Any]:
        return {value for table in self.scan(frame, [column]) for value in table[column].unique().to_pylist()}

    def timings(self) -> set[str]:
        columns = {DEVICES: "simulated", KERNELS: "timing", TRANSFERS: "timing"}
        tables = (table for frame, column in columns.items() for table in self.scan(frame, [column]))
        return set().union(*map(timings_in, tables))

    def unfinished(self, frame: Frame) -> pa.Table:
        tables = self.scan(frame, wanted=lambda part: part.unfinished > 0)
        stored = _join(frame, (table.filter(pc.invert(table["finished"])) for table in tables))
        if "id" not in stored.column_names:
            return stored
        stuck = self.snapshot.stuck(frame)
        keep = self.narrowing.keeps(stuck) & ~np.isin(stuck["id"].to_numpy(), stored["id"].to_numpy())
        return _join(frame, [stored, stuck.filter(keep & self._in_windows(stuck))])

    def scan(
        self,
        frame: Frame,
        columns: Sequence[str] | None = None,
        wanted: Callable[[Part], bool] = lambda _part: True,
        run: range | None = None,
    ) -> Iterator[pa.Table]:
        columns = list(columns or frame.schema.names)
        if frame is STEPS:
            yield self._chosen_steps.select(columns)
        elif "repeated" in columns and (repeats := unmarked_repeats(self.snapshot)) is not None:
            for table in self._scan(frame, list(dict.fromkeys([*columns, "id"])), wanted, run):
                yield marked(table, repeats).select(columns)
        else:
            yield from self._scan(frame, columns, wanted, run)

    def _scan(
        self, frame: Frame, columns: list[str], wanted: Callable[[Part], bool], run: range | None
    ) -> Iterator[pa.Table]:
        if self.narrowing == Narrowing():
            yield from self.snapshot.scan(frame, columns, wanted, run)
            return
        needed = [name for name in frame.schema.names if name in columns or name in _NARROWING_COLUMNS]
        bounds = shared_bounds([] if frame in (DEVICES, *_PLACED_BY_LAUNCH) else [it.bounds for it in self._windows])
        asked = range(self.snapshot.rows(frame)) if run is None else run
        for known in self._runs.get(frame.name, [asked]):
            both = range(max(asked.start, known.start), min(asked.stop, known.stop))
            for table in self.snapshot.scan(frame, needed, lambda it: wanted(it) and it.starts_within(bounds), both):
                yield trimmed(table.select(columns).filter(self._keeps(frame, table)))

    def _keeps(self, frame: Frame, table: pa.Table) -> Flags:
        keep = self.narrowing.keeps(table)
        if frame is not DEVICES and self._windows:
            keep &= self._launched_inside(table) if frame in _PLACED_BY_LAUNCH else self._in_windows(table)
        return keep

    def _in_windows(self, table: pa.Table) -> Flags:
        inside = np.ones(table.num_rows, np.bool_)
        for windows in self._windows:
            inside &= windows.contains(table)
        return inside

    def _launched_inside(self, table: pa.Table) -> Flags:
        """Device work runs behind the host, so it belongs where it was launched, if that is known."""
        inside = np.zeros(table.num_rows, np.bool_) if self.narrowing.ranges else self._in_windows(table)
        for column, ids in self._launchers.items():
            launcher = table[column].fill_null(-1).to_numpy()
            found = np.isin(launcher, ids)
            inside = found | inside & ((launcher < 0) | self._lost(column, launcher, inside & ~found))
        return inside

    def _lost(self, column: str, launcher: Integers, asked: Flags) -> Flags:
        """Which of the asked launchers were never stored. Finding out reads every id, so a whole session is spared."""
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
    def _all_steps(self) -> pa.Table:
        """Less those that a process recorded before a source of higher priority took over."""
        steps = _join(STEPS, self.snapshot.scan(STEPS))
        priorities = pd.Series(step_priorities(steps["source"]))
        processes = steps["rank_id"].to_numpy() << 32 | steps["pid"].to_numpy()
        return steps.filter((priorities == priorities.groupby(processes).transform("max")).to_numpy())

    @functools.cached_property
    def _chosen_steps(self) -> pa.Table:
        steps, span = self._all_steps, self.narrowing.span
        return steps.filter(self.narrowing.keeps(steps) & (Span(span).contains(steps) if span else True))

    @functools.cached_property
    def _windows(self) -> list[Span | StepWindows | RangeWindows]:
        """A row must start inside each of these."""
        narrowing, steps = self.narrowing, self._all_steps
        return [
            *([Span(narrowing.span)] if narrowing.span else []),
            *([] if narrowing.steps is None else [StepWindows(steps.filter(narrowing.keeps(steps)), steps)]),
            *map(self._range_windows, narrowing.ranges),
        ]

    def _range_windows(self, names: tuple[str, ...]) -> RangeWindows:
        columns = ["name", "start_ns", "duration_ns", *THREAD]
        chosen, with_ranges = [RANGES.schema.empty_table().select(columns)], set()
        for ranges in self.snapshot.scan(RANGES, columns):
            with_ranges |= places_in(ranges, THREAD)
            chosen.append(ranges.filter(named(ranges, lambda name: name in names or unnumbered(name) in names)))
        ranges = pa.concat_tables(chosen)
        owners = places_in(ranges, THREAD)
        others = with_ranges - owners
        return RangeWindows(ranges, owners | (others and others - self._autograd_threads))

    @functools.cached_property
    def _autograd_threads(self) -> set[Place]:
        """These run the backward pass for the thread that opened a range and now waits."""
        backward, anything_else = set(), set()
        for ops in self.snapshot.scan(OPS, ["name", "parent", *THREAD]):
            outermost = ops.filter(ops["parent"].is_null())
            is_backward = named(outermost, lambda name: name.startswith(AUTOGRAD))
            backward |= places_in(outermost.filter(is_backward), THREAD)
            anything_else |= places_in(outermost.filter(~is_backward), THREAD)
        return backward - anything_else


class Rewritten(View):
    """A view whose scans give other values in some columns. Narrow before rewriting: a part of it is a plain view."""

    def __init__(
        self,
        view: View,
        columns: Mapping[Frame, Sequence[str]],
        rewrite: Callable[[pa.Table], Mapping[str, pa.Array]],
        changing: Iterable[str] | None = None,
    ) -> None:
        """`rewrite` gets a frame's `columns`, and returns those of them that are `changing`: by default, all."""
        super().__init__(view.snapshot, view.narrowing)
        self._view, self._columns, self._rewrite = view, columns, rewrite
        self._changing = {name for names in columns.values() for name in names} if changing is None else set(changing)

    def scan(
        self,
        frame: Frame,
        columns: Sequence[str] | None = None,
        wanted: Callable[[Part], bool] = lambda _part: True,
        run: range | None = None,
    ) -> Iterator[pa.Table]:
        columns, inputs = list(columns or frame.schema.names), self._columns.get(frame, ())
        if not self._changing.intersection(columns, inputs):
            yield from self._view.scan(frame, columns, wanted, run)
            return
        for table in self._view.scan(frame, list(dict.fromkeys([*columns, *inputs])), wanted, run):
            changed = self._rewrite(table.select(inputs))
            arrays = [changed.get(name, table[name]) for name in columns]
            yield pa.Table.from_arrays(arrays, schema=table.select(columns).schema)


def named(table: pa.Table, test: Callable[[str], object]) -> Flags:
    names = table["name"].combine_chunks()
    by_code = np.array([bool(test(name)) for name in names.dictionary.to_pylist()], np.bool_)
    found: Flags = by_code[names.indices.to_numpy()]
    return found


def _join(frame: Frame, tables: Iterable[pa.Table]) -> pa.Table:
    return pa.concat_tables([frame.schema.empty_table(), *tables])
