"""How many events a query has and when, and excerpts of it that are small enough to hold in memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from optap.query.filters import EARLIEST, LATEST, Filter
from optap.query.query import Query
from optap.records import (
    GARBAGE_COLLECTIONS,
    KERNELS,
    MEMORY,
    OFF_CPU,
    OPS,
    RANGES,
    RUNTIME_CALLS,
    SAMPLES,
    STEPS,
    TRANSFERS,
    Frame,
)
from optap.util.arrays import Integers

EVENT_FRAMES = (OPS, RUNTIME_CALLS, KERNELS, TRANSFERS, MEMORY, RANGES)
HOST_FRAMES = (SAMPLES, OFF_CPU, GARBAGE_COLLECTIONS)

_MAX_SAMPLES = 1 << 16


@dataclass(frozen=True, eq=False)
class EventStats:
    rows: dict[str, int]  # by frame
    first_ns: int
    last_ns: int  # the latest end
    sampled_starts: Integers  # sorted starts, of about every `stride`th event
    stride: int

    @property
    def events(self) -> int:
        return sum(self.rows.values())

    def samples_for(self, events: int) -> int:
        return max(1, events // self.stride)


def event_stats(query: Query, frames: Sequence[Frame] = EVENT_FRAMES) -> EventStats:
    stride = 1 + sum(map(query.stored_rows, frames)) // _MAX_SAMPLES
    rows, first_ns, last_ns, sampled_starts = {}, LATEST, EARLIEST, [np.empty(0, np.int64)]
    for frame in frames:
        rows[frame.name] = 0
        for table in query.scan(frame, ["start_ns", "duration_ns"]):
            starts = table["start_ns"].to_numpy()
            sampled_starts.append(starts[-rows[frame.name] % stride :: stride].copy())
            rows[frame.name] += len(starts)
            first_ns = int(starts.min(initial=first_ns))
            last_ns = int((starts + table["duration_ns"].to_numpy()).max(initial=last_ns))
    if not any(rows.values()):
        first_ns = last_ns = query.origin_ns
    return EventStats(rows, first_ns, last_ns, np.sort(np.concatenate(sampled_starts)), stride)


def excerpt(query: Query, stats: EventStats, max_events: int) -> Filter:
    """All of it, if small enough. Otherwise whole steps from the middle, past any warm-up, or a time span."""
    if stats.events <= max_events:
        return Filter()
    sampled_starts, max_samples = stats.sampled_starts, stats.samples_for(max_events)
    steps = _steps(query, stats)
    before, through = steps["before"].to_numpy(), steps["through"].to_numpy()
    if len(before) and through.max() - before.min() >= max_samples:
        centred = np.searchsorted(before, (before.min() + through.max() - max_samples) // 2)
        first = min(int(centred), len(before) - 1)
        count = int(
            (np.maximum.accumulate(through[first:]) - np.minimum.accumulate(before[first:]) <= max_samples).sum()
        )
        if count and through[first + count - 1] - before[first] >= max_samples // 8:
            return Filter(steps=tuple(steps.index[first : first + count].tolist()))
    first = max(0, len(sampled_starts) - max_samples) // 2
    return Filter(
        span=(int(sampled_starts[first]), int(sampled_starts[min(first + max_samples, len(sampled_starts)) - 1]))
    )


def last_excerpt(query: Query, stats: EventStats, max_events: int, not_before_ns: int) -> Filter:
    """The last whole steps. Or a time span if most of the work came after them, as a long evaluation does."""
    if stats.events > max_events:
        not_before_ns = max(not_before_ns, int(stats.sampled_starts[-stats.samples_for(max_events) :][0]))
    steps = _steps(query, stats)
    steps = steps[steps["start_ns"] >= not_before_ns]
    if (
        len(steps)
        and steps["through"].max() - steps["before"].min() >= len(stats.sampled_starts) - steps["through"].max()
    ):
        return Filter(steps=tuple(steps.index.tolist()))
    return Filter(span=(not_before_ns, LATEST) if not_before_ns > EARLIEST else None)


def _steps(query: Query, stats: EventStats) -> pd.DataFrame:
    """By number, over all processes: its start, and how many sampled starts come `before` it and `through` its end."""
    steps: pd.DataFrame = query.table(STEPS).select(["step", "start_ns", "duration_ns"]).to_pandas()
    steps = steps.assign(end_ns=steps["start_ns"] + steps["duration_ns"])
    steps = steps.groupby("step").agg({"start_ns": "min", "end_ns": "max"})
    before, through = (np.searchsorted(stats.sampled_starts, steps[edge]) for edge in ("start_ns", "end_ns"))
    return steps.assign(before=before, through=through)
