"""Calls and time by name, for views that must stay small whatever names a program makes up."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from optap.frameworks.kernel_names import short_name
from optap.query.repeats import repeated_in
from optap.query.totals import OTHER_NAMES, Totals
from optap.recording.batch_rows import clipped
from optap.records import KERNELS, OPS, Frame
from optap.util.arrays import raw_values

RECENT_S = 10
COST_COLUMNS = {OPS: "self_ns", KERNELS: "duration_ns"}

_NAMES_PER_SECOND = 256
_NAMES_PER_BATCH = 2 * _NAMES_PER_SECOND
_LONGEST_NAME = 4096  # short_name keeps what it is given


class NamedCost(NamedTuple):
    name: str
    calls: int
    time_ns: int


def cost_totals(max_names: int | None) -> Totals:
    return Totals(["name"], ["calls", "time_ns"], max_names)


def add_costs(totals: Totals, frame: Frame, table: pa.Table) -> None:
    """Kernels go by their short names."""
    for rows in table.to_batches():
        codes, times = rows["name"].indices.to_numpy(), rows[COST_COLUMNS[frame]].to_numpy()
        is_call = ~repeated_in(pa.Table.from_batches([rows])) if frame is OPS else np.ones(len(rows), np.bool_)
        if frame is OPS and rows["finished"].false_count:
            codes, times, is_call = (each[raw_values(rows["finished"])] for each in (codes, times, is_call))
        calls, sums = np.bincount(codes, is_call), np.bincount(codes, times)
        used = np.flatnonzero(calls + sums)
        used = used[np.argsort(-sums[used], kind="stable")]  # the costliest get the places that are left
        names = rows["name"].dictionary.take(used[:_NAMES_PER_BATCH]).to_pylist()
        shown = [clipped(short_name(name[:_LONGEST_NAME]) if frame is KERNELS else name) for name in names]
        shown += [OTHER_NAMES] * (len(used) - len(shown))
        totals.add_sums(totals.codes_of(zip(shown)), calls=calls[used], time_ns=sums[used])


def costs_in(totals: Totals) -> list[NamedCost]:
    return [NamedCost(str(name), *sums) for (name,), sums in totals.sums()]


class RecentCosts:
    """The last seconds in which there were any rows, so a job that has stopped still shows what it did last."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame
        self._seconds: deque[tuple[int, Totals]] = deque()

    def add(self, table: pa.Table, second: int) -> None:
        if not self._seconds or second > self._seconds[-1][0]:
            self._seconds.append((second, cost_totals(_NAMES_PER_SECOND)))
        while self._seconds[0][0] <= second - RECENT_S:
            self._seconds.popleft()
        add_costs(self._seconds[-1][1], self._frame, table)

    def ranked(self) -> list[NamedCost]:
        together = sum((totals for _, totals in self._seconds), cost_totals(None))
        return sorted(costs_in(together), key=lambda cost: (-cost.time_ns, cost.name))
