"""Calls and time by name, for views that must stay small whatever names a program makes up."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from optap.frameworks.kernel_names import short_name
from optap.query.histogram import OTHER_NAMES
from optap.query.repeats import repeated_in
from optap.recording.batch_rows import clipped
from optap.records import KERNELS, OPS, Frame
from optap.util.arrays import raw_values

RECENT_S = 10
COST_COLUMNS = {OPS: "self_ns", KERNELS: "duration_ns"}

_NAMES_PER_SECOND = 256
_LONGEST_NAME = 4096  # short_name keeps what it is given


class NamedCost(NamedTuple):
    name: str
    calls: int
    time_ns: int


class Costs:
    """The first `limit` names have their own totals, and the rest share one. Kernels go by their short names."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._totals: dict[str, tuple[int, int]] = {}

    def __iter__(self) -> Iterator[NamedCost]:
        return (NamedCost(name, *totals) for name, totals in self._totals.items())

    def add_rows(self, frame: Frame, table: pa.Table) -> None:
        for rows in table.to_batches():
            codes, times = rows["name"].indices.to_numpy(), rows[COST_COLUMNS[frame]].to_numpy()
            is_call = ~repeated_in(pa.Table.from_batches([rows])) if frame is OPS else np.ones(len(rows), np.bool_)
            if frame is OPS and rows["finished"].false_count:
                codes, times, is_call = (each[raw_values(rows["finished"])] for each in (codes, times, is_call))
            calls, sums = np.bincount(codes, is_call), np.bincount(codes, times)
            used = np.flatnonzero(calls + sums)
            used = used[np.argsort(-sums[used], kind="stable")]  # the costliest get the places that are left
            named, rest = used[: 2 * self._limit], used[2 * self._limit :]
            for code, name in zip(named, rows["name"].dictionary.take(named).to_pylist(), strict=True):
                shown = short_name(name[:_LONGEST_NAME]) if frame is KERNELS else name
                self.add(NamedCost(clipped(shown), int(calls[code]), int(sums[code])))
            if len(rest):
                self.add(NamedCost(OTHER_NAMES, int(calls[rest].sum()), int(sums[rest].sum())))

    def add(self, cost: NamedCost) -> None:
        name = cost.name if cost.name in self._totals or len(self._totals) < self._limit else OTHER_NAMES
        calls, time_ns = self._totals.get(name, (0, 0))
        self._totals[name] = calls + cost.calls, time_ns + cost.time_ns


class RecentCosts:
    """The last seconds in which there were any rows, so a job that has stopped still shows what it did last."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._seconds: deque[tuple[int, Costs]] = deque()

    def add(self, table: pa.Table, second: int) -> None:
        if not self._seconds or second > self._seconds[-1][0]:
            self._seconds.append((second, Costs(_NAMES_PER_SECOND)))
        while self._seconds[0][0] <= second - RECENT_S:
            self._seconds.popleft()
        self._seconds[-1][1].add_rows(self._frame, table)

    def ranked(self) -> list[NamedCost]:
        together = Costs(RECENT_S * (_NAMES_PER_SECOND + 1))
        for _, costs in self._seconds:
            for cost in costs:
                together.add(cost)
        return sorted(together, key=lambda cost: (-cost.time_ns, cost.name))
