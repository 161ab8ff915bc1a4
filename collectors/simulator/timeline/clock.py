"""Moves a process's rows from the times at which they were recorded to the predicted ones."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa

from optap.query.grouping import locate, ratio, sum_by
from optap.query.intervals import bounds
from optap.records import OFF_CPU, OPS, SAMPLES, Frame
from optap.util.arrays import Integers, int_array

_MOST_KNOTS = 1 << 18
_LONG_WAIT_NS = 1_000_000
_SAMPLED_NS = 10_000_000


def is_unseen_wait(recorded_ns: Any, predicted_ns: Any) -> Any:
    """A wait that the recorded run hardly made, so that no sample says what the program was doing in it."""
    return (recorded_ns < _SAMPLED_NS) & (predicted_ns - recorded_ns > _LONG_WAIT_NS)


class Clock:
    """Linear between its knots, and at the recorded pace before the first and after the last."""

    def __init__(self) -> None:
        self._knots = np.empty((2, 0), np.int64)  # recorded and predicted

    @property
    def last_ns(self) -> int:
        """The latest knot's recorded time."""
        return int(self._knots[0, -1]) if self._knots.size else 0

    def extend(self, recorded: Integers, predicted: Integers) -> None:
        knots = self._knots
        while knots.shape[1] > _MOST_KNOTS:  # only the ends of long rows still refer to old times
            half = knots.shape[1] // 2
            knots = np.hstack([knots[:, :half:4], knots[:, half:]])
        added = np.vstack([recorded, predicted])
        self._knots = np.hstack([knots, added[:, recorded > self.last_ns]])

    def retime(self, frame: Frame, table: pa.Table) -> pa.Table:
        if "duration_ns" not in table.column_names:
            return with_columns(table, start_ns=self.predict(table["start_ns"].to_numpy()))
        starts, ends = bounds(table)
        new_starts, new_ends = self.predict(starts), self.predict(ends)
        lengths = new_ends - new_starts
        moved = with_columns(table, start_ns=new_starts, duration_ns=lengths)
        if frame is OPS:
            return with_columns(moved, self_ns=_self_times(table, lengths))
        if frame is SAMPLES:
            leads = self.predict(starts + table["lead_ns"].fill_null(0).to_numpy()) - new_starts
            counts = _scaled(table["sample_count"].to_numpy(), np.minimum(lengths, ends - starts), ends - starts)
            return self._around_waits(with_columns(moved, lead_ns=leads, sample_count=counts), "sample_count")
        if frame is OFF_CPU:
            off_ns = _scaled(table["off_cpu_ns"].to_numpy(), lengths, ends - starts)
            return self._around_waits(with_columns(moved, off_cpu_ns=off_ns).filter(off_ns > 0), "off_cpu_ns")
        return moved

    def predict(self, moments: Integers) -> Integers:
        recorded, values = self._knots
        if not len(recorded):
            return moments
        before = np.maximum(np.searchsorted(recorded, moments, "right") - 1, 0)
        after, passed = np.minimum(before + 1, len(recorded) - 1), moments - recorded[before]
        between = _scaled(passed, values[after] - values[before], recorded[after] - recorded[before])
        found: Integers = values[before] + np.where((passed < 0) | (after == before), passed, between)
        return found

    def _around_waits(self, table: pa.Table, amount: str) -> pa.Table:
        """Cuts out the unseen waits, which would take the line and the state of whatever came just before."""
        predicted = self._knots[1]
        waits = np.flatnonzero(is_unseen_wait(*np.diff(self._knots)))
        starts, ends = bounds(table)
        firsts = np.searchsorted(predicted[waits + 1], starts, "right")
        counts = np.maximum(np.searchsorted(predicted[waits], ends) - firsts, 0) + 1
        rows = np.repeat(np.arange(len(table)), counts)
        following = firsts[rows] + np.arange(len(rows)) - (np.cumsum(counts) - counts)[rows]
        new_starts = np.maximum(starts[rows], np.r_[0, predicted[waits + 1]][following])
        lengths = np.minimum(ends[rows], np.r_[predicted[waits], ends.max(initial=0)][following]) - new_starts
        rows, new_starts, lengths = (values[lengths > 0] for values in (rows, new_starts, lengths))
        shares = _scaled(table[amount].to_numpy()[rows], lengths, sum_by(rows, lengths, len(table))[rows])
        columns = {"start_ns": new_starts, "duration_ns": lengths, amount: np.clip(shares, 1, lengths)}
        if "lead_ns" in table.column_names:
            columns["lead_ns"] = np.minimum(table["lead_ns"].to_numpy()[rows], lengths // 2)
        return with_columns(table.take(rows), **columns)


def with_columns(table: pa.Table, **columns: Integers | pa.Array) -> pa.Table:
    for name, values in columns.items():
        array = int_array(values) if isinstance(values, np.ndarray) else values
        table = table.set_column(table.column_names.index(name), table.field(name), array)
    return table


def _scaled(amounts: Integers, times: Integers, over: Integers) -> Integers:
    return np.rint(amounts * np.nan_to_num(ratio(times, over))).astype(np.int64)


def _self_times(ops: pa.Table, lengths: Integers) -> Integers:
    """Children that are not among these rows are taken to have changed as their parent did."""
    parents, recorded = locate(ops["id"], ops["parent"].fill_null(-1)), ops["duration_ns"].to_numpy()
    elsewhere = recorded - ops["self_ns"].to_numpy() - sum_by(parents, recorded, len(ops))
    own = lengths - sum_by(parents, lengths, len(ops)) - _scaled(np.maximum(elsewhere, 0), lengths, recorded)
    return np.maximum(own, 0)
