"""Which rows belong to some steps, ranks, devices, ranges or time span."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, SupportsIndex

import numpy as np
import pandas as pd
import pyarrow as pa

from optap.errors import OptapError
from optap.query.grouping import rank_rows
from optap.query.intervals import Intervals, bounds
from optap.util.arrays import Flags, Integers

Numbers = SupportsIndex | Iterable[SupportsIndex] | None
Names = str | Iterable[str] | None
Seconds = tuple[float | None, float | None] | None
Place = tuple[int, ...]  # a rank and a pid, and for a thread its tid

PROCESS = ["rank_id", "pid"]
THREAD = [*PROCESS, "tid"]
EARLIEST, LATEST = -(2**63), 2**63 - 1


@dataclass(frozen=True)
class Filter:
    steps: tuple[int, ...] | None = None
    ranks: tuple[int, ...] | None = None
    devices: tuple[int, ...] | None = None
    span: tuple[int, int] | None = None  # both ends count
    ranges: tuple[tuple[str, ...], ...] = ()  # a row must be inside one of each tuple's names
    unrecorded_steps: bool = False  # see Query.with_unrecorded_steps

    @classmethod
    def from_arguments(
        cls, origin_ns: int, steps: Numbers, ranks: Numbers, devices: Numbers, time: Seconds, ranges: Names
    ) -> Filter:
        """From a user's arguments."""
        chosen = _numbers("steps", steps), _numbers("ranks", ranks), _numbers("devices", devices)
        return cls(*chosen, _span(time, origin_ns), () if ranges is None else (_names(ranges),))

    def __and__(self, other: Filter) -> Filter:
        spans = [span for span in (self.span, other.span) if span]
        return Filter(
            _common(self.steps, other.steps),
            _common(self.ranks, other.ranks),
            _common(self.devices, other.devices),
            shared_bounds(spans) if spans else None,
            self.ranges + other.ranges,
            self.unrecorded_steps or other.unrecorded_steps,
        )

    def keeps(self, table: pa.Table) -> Flags:
        """By the rows' own columns; a frame without one is not filtered by it. The classes below filter by time."""
        keep = np.ones(table.num_rows, np.bool_)
        for column, wanted in (("rank_id", self.ranks), ("device", self.devices), ("step", self.steps)):
            if wanted is not None and column in table.column_names:
                keep &= np.isin(table[column].to_numpy(), wanted)
        return keep


class Span:
    """One time span for every process."""

    def __init__(self, bounds: tuple[int, int]) -> None:
        self.bounds = bounds

    def contains(self, table: pa.Table) -> Flags:
        moments = table["start_ns"].to_numpy()
        if "step" in table.column_names:  # a step belongs to the span in which it ends
            moments = moments + table["duration_ns"].to_numpy()
        inside: Flags = (moments >= self.bounds[0]) & (moments <= self.bounds[1])
        return inside

    def intervals(self, _place: Place) -> Intervals:
        return Intervals.between([self.bounds[0]], [min(self.bounds[1] + 1, LATEST)])


class _Periods:
    """Periods of time, each of which applies to the rows of some processes or threads."""

    def __init__(self, periods: pa.Table) -> None:
        self._ranks, self._pids, self._begins = (periods[name].to_numpy() for name in (*PROCESS, "start_ns"))
        self._ends = self._begins + periods["duration_ns"].to_numpy()
        self.bounds = (int(self._begins.min()), int(self._ends.max())) if periods.num_rows else (0, -1)

    def contains(self, table: pa.Table) -> Flags:
        starts = table["start_ns"].to_numpy()
        inside = np.zeros(len(starts), np.bool_)
        near = np.flatnonzero((starts >= self.bounds[0]) & (starts <= self.bounds[1]))
        columns = [name for name in THREAD if name in table.column_names]
        for place, positions in rows_by_place(table.select(columns).take(near), columns):
            rows = near[positions]
            own = self._applying_to(place)
            begun = np.searchsorted(np.sort(self._begins[own]), starts[rows], "right")
            inside[rows] = begun > np.searchsorted(np.sort(self._ends[own]), starts[rows], "right")
        return inside

    def intervals(self, place: Place) -> Intervals:
        own = self._applying_to(place)
        return Intervals.between(self._begins[own], self._ends[own])

    def _applying_to(self, place: Place) -> Flags:
        in_process: Flags = (self._ranks == place[0]) & (self._pids == place[1])
        return in_process


class StepPeriods(_Periods):
    """When the chosen steps ran. A process with no steps, such as a loader worker, follows its rank's.

    A thread that has steps of its own is in no other's.
    """

    def __init__(self, chosen: pa.Table, all_steps: pa.Table) -> None:
        super().__init__(chosen)
        self._stepping = places_in(all_steps, PROCESS)
        self._threads, self._tids = places_in(all_steps, THREAD), chosen["tid"].fill_null(-1).to_numpy()

    def _applying_to(self, place: Place) -> Flags:
        if place in self._threads:
            return np.asarray(super()._applying_to(place) & (self._tids == place[2]))
        return super()._applying_to(place) if place[:2] in self._stepping else self._ranks == place[0]


class RangePeriods(_Periods):
    """When the chosen ranges were open. A thread that is not `independent` works for the others of its process."""

    def __init__(self, chosen: pa.Table, independent: Collection[Place]) -> None:
        super().__init__(chosen)
        self._tids, self._independent = chosen["tid"].to_numpy(), independent

    def _applying_to(self, place: Place) -> Flags:
        in_process = super()._applying_to(place)
        return in_process & (self._tids == place[2]) if place in self._independent else in_process


def cut_to(periods: Sequence[Span | _Periods], table: pa.Table, amounts: Sequence[str]) -> pa.Table:
    """The pieces of some threads' rows that are inside all these periods, each with its share of the amounts."""
    (starts, ends), found = bounds(table), [np.empty((3, 0), np.int64)]
    for place, rows in rows_by_place(table, THREAD):
        inside = functools.reduce(operator.and_, (each.intervals(place) for each in periods))
        first = np.searchsorted(inside.ends, starts[rows], "right")
        counts = np.maximum(np.searchsorted(inside.starts, ends[rows]) - first, 0)
        met = np.arange(counts.sum()) + np.repeat(first - np.cumsum(counts) + counts, counts)
        found.append(np.array([np.repeat(rows, counts), inside.starts[met], inside.ends[met]]))
    pieces = np.hstack(found)
    rows, begins, stops = pieces[:, np.argsort(pieces[0], kind="stable")]
    begins, stops, table = np.maximum(begins, starts[rows]), np.minimum(stops, ends[rows]), table.take(rows)
    before, through = ((edge - starts[rows]) / np.maximum(ends - starts, 1)[rows] for edge in (begins, stops))
    changed = {"start_ns": begins, "duration_ns": stops - begins}
    for name in set(amounts) & set(table.column_names):
        whole = table[name].to_numpy()
        changed[name] = (np.rint(whole * through) - np.rint(whole * before)).astype(np.int64)
    return pa.Table.from_arrays([changed.get(name, table[name]) for name in table.column_names], schema=table.schema)


def places_in(table: pa.Table, columns: list[str]) -> set[Place]:
    distinct = table.group_by(columns, use_threads=False).aggregate([])
    return set(zip(*(distinct[name].to_pylist() for name in columns), strict=True))


def shared_bounds(spans: Collection[tuple[int, int]]) -> tuple[int, int]:
    return max((first for first, _ in spans), default=EARLIEST), min((last for _, last in spans), default=LATEST)


def rows_by_place(rows: pa.Table | pd.DataFrame, columns: Sequence[str]) -> Iterator[tuple[Place, Integers]]:
    """The positions of each process's or thread's rows, in order. A null key is -1."""
    keys = [(rows[it].fill_null(-1) if isinstance(rows, pa.Table) else rows[it]).to_numpy() for it in columns]
    codes = rank_rows(keys)
    sizes = np.bincount(codes)
    order = np.argsort(codes.astype(np.min_scalar_type(len(sizes))), kind="stable")  # by radix, for narrow types
    for own in np.split(order, np.cumsum(sizes)[:-1]) if len(rows) else []:
        yield tuple(int(key[own[0]]) for key in keys), own


def _common(some: tuple[int, ...] | None, others: tuple[int, ...] | None) -> tuple[int, ...] | None:
    if some is None or others is None:
        return others if some is None else some
    return tuple(sorted({*some} & {*others}))


def _several(given: Any) -> tuple[Any, ...]:
    return tuple(given) if isinstance(given, Iterable) and not isinstance(given, str | bytes) else (given,)


def _numbers(name: str, given: Numbers) -> tuple[int, ...] | None:
    try:
        return None if given is None else tuple(map(operator.index, _several(given)))
    except TypeError:
        raise OptapError(f"{name} takes a whole number or several, not {given!r}") from None


def _names(given: Names) -> tuple[str, ...]:
    names = _several(given)
    if not all(isinstance(name, str) for name in names):
        raise OptapError(f"ranges takes a range's name or several, not {given!r}")
    return names


def _span(time: Seconds, origin_ns: int) -> tuple[int, int] | None:
    if time is None:
        return None
    ends = _several(time)
    if len(ends) != 2 or not all(end is None or (isinstance(end, numbers.Real) and float(end) >= 0) for end in ends):
        raise OptapError(f"time takes two numbers of seconds after the first record, such as (1.5, 2), not {time!r}")
    start, end = float(ends[0] or 0), math.inf if ends[1] is None else float(ends[1])
    if end < start:
        raise OptapError(f"time must not end before it starts, as {time!r} does")
    first, after = (min(origin_ns + round(min(seconds * 1e9, LATEST)), LATEST) for seconds in (start, end))
    return first, after - 1
