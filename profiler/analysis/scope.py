"""Chooses the steps and processes to examine, and holds their rows in memory, of which there is a bounded number."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from optap.analysis.steps import between_steps
from optap.analysis.windows import Windows
from optap.frameworks.framework import Role
from optap.frameworks.ops import matcher
from optap.query.columns import read, read_tasks
from optap.query.excerpts import HOST_FRAMES, event_stats, last_excerpt
from optap.query.filters import EARLIEST, LATEST, PROCESS, Filter
from optap.query.grouping import matches
from optap.query.intervals import Intervals, bounds
from optap.query.query import Query
from optap.query.rows import Filtered
from optap.records import DEVICES, KERNELS, OPS, RANGES, RUNTIME_CALLS, SERVING_SOURCES, STEPS, TRANSFERS, Frame
from optap.store.manifest import Part
from optap.store.snapshot import Snapshot
from optap.util.arrays import with_shared_nulls

MOST_EXAMINED = 1_000_000  # events

_DEVICE_COLUMNS = (
    *("device", "ordinal", "name", "vendor", "family", "runtime", "cores", "memory_bytes", "simulated", "rank_id"),
)


@dataclass(frozen=True, eq=False)
class Scope:
    query: Query  # in memory
    source: Query  # the same rows where they are stored, among all the others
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

    @cached_property
    def is_unrecorded(self) -> bool:
        """Whether its steps are some that a budget left out, which are known only from samples."""
        return bool(self.steps) and self.query.values(STEPS, "recorded") == {False}

    @property
    def needs_no_windows(self) -> bool:
        """Under a budget, samples go on between the windows. They are all there is if no window caught anything."""
        has_events = any(map(self.query.stored_rows, (OPS, RUNTIME_CALLS, KERNELS, TRANSFERS)))
        return bool(self.query.info.budgets) and (self.is_unrecorded or not has_events)

    @property
    def period(self) -> Intervals:
        """From the earliest moment that it can hold to the latest."""
        first, last = self.source.row_filter.span or (0, LATEST)
        period = Intervals.between([max(first, 0)], [last])
        if self.source.row_filter.steps is None:
            return period
        steps = Intervals.of(read(self.query, STEPS, "start_ns", "duration_ns"))
        return period & Intervals.between(steps.starts[:1], steps.ends[-1:])

    def overlapping(self, frame: Frame, rank: int | None, during: Intervals, *columns: str) -> pd.DataFrame:
        """With their times. Unlike `query`, this has the rows that began earlier and went on into that time."""
        times, stored = ["start_ns", "duration_ns"], self.source.at_any_time()
        stored = stored if rank is None else stored.within(Filter(ranks=(rank,)))
        return read(Filtered(stored, times, lambda rows: during.within(*bounds(rows)) > 0), frame, *times, *columns)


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
        if len(table := table if row_range is None else table.slice(row_range.start, len(row_range))):
            yield table

    def _table(self, frame: Frame) -> pa.Table:
        if frame.name not in self._tables:
            tables = map(with_shared_nulls, self._tables_of(frame))
            self._tables[frame.name] = pa.concat_tables([frame.no_rows, *filter(len, tables)])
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
    host, first_ns = event_stats(query, HOST_FRAMES), warm_ns
    if host.events > most_events:
        first_ns = max(first_ns, int(host.sampled_starts[-host.samples_for(most_events) :][0]))
    row_filter = last_excerpt(query, stats, most_events, not_before_ns=first_ns)
    source, is_cut_short = query.within(row_filter), stats.events > most_events or first_ns > warm_ns
    in_memory, steps = Query(_InMemory(query.snapshot, source.as_stored), Filter()), tuple(row_filter.steps or ())
    return Scope(in_memory, source, query.row_filter, Windows(query), steps, warm_ns > EARLIEST, is_cut_short)


def outside_steps_ns(query: Query, scope: Scope, rank: int, pid: int) -> int:
    """A process's time between the scope's steps, and from those to its last op. A server's waits do not count."""
    steps = read(scope.query, STEPS, "step", "start_ns", "duration_ns", "source", "rank_id", "pid")
    steps = steps[(steps["rank_id"] == rank) & (steps["pid"] == pid) & ~steps["source"].isin(SERVING_SOURCES)]
    if not scope.steps or steps.empty or scope.asked.ranges or query.info.budgets:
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


class ExaminedProcess(NamedTuple):
    rank: int
    pid: int
    device: pd.Series[Any] | None  # its accelerator's row in the devices frame, or None if it runs on the CPU


def find_processes(scope: Scope) -> list[ExaminedProcess]:
    """Leaves out processes that only serve another of their rank, as a loader's do."""
    query = scope.query
    devices = read(query, DEVICES, *_DEVICE_COLUMNS)
    accelerators = devices[devices["runtime"] != "host"].drop_duplicates("device").set_index("device", drop=False)
    tasks = read_tasks(query, *PROCESS, "device", "timing")
    tasks = tasks[tasks["device"].isin(accelerators.index) & (tasks["timing"] != "enqueue")].drop_duplicates("device")
    ranges = read(query, RANGES, *PROCESS, "name")
    loading = ranges[matches(ranges["name"], matcher(Role.FETCH_FROM_WORKERS))]
    users = tasks[[*PROCESS, "device"]].to_numpy().tolist()
    processes = [ExaminedProcess(rank, pid, accelerators.loc[device]) for rank, pid, device in users]
    for rows in (read(query, STEPS, *PROCESS), loading, read(query, OPS, *PROCESS)):
        if scope.asked.devices is not None:
            rows = rows[rows["rank_id"].isin(devices.loc[devices["runtime"] == "host", "rank_id"])]
        rows = rows[~rows["rank_id"].isin([process.rank for process in processes])]
        processes += [ExaminedProcess(rank, pid, None) for rank, pid in rows[PROCESS].value_counts().index]
    return sorted(processes, key=lambda process: process.rank)


def choose_processes(processes: list[ExaminedProcess], ranks: pd.DataFrame, most: int) -> list[ExaminedProcess]:
    """The stragglers first, since they decide the job's speed, then others spread evenly over the ranks."""
    late = set(ranks.loc[ranks["straggler"].astype(bool), "rank_id"])
    evenly = np.linspace(0, len(processes) - 1, min(most, len(processes))).round().astype(int).tolist()
    order = dict.fromkeys([*(at for at, process in enumerate(processes) if process.rank in late), *evenly])
    return [processes[at] for at in list(order)[:most]]
