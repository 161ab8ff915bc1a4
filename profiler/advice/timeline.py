"""Which of a process's time the findings have claimed so far, and what more a change would gain."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import numpy.typing as npt
import pandas as pd

from optap.advice.findings import NO_SOURCE, SourceLine
from optap.analysis.activity import SOURCE, ProcessActivity
from optap.query.grouping import Groups, matches, pick
from optap.query.intervals import NEVER, Intervals, bounds
from optap.util.arrays import Flags

_BLOCKED_CALL_NS = 200_000
_FULL_QUEUE = 500
_FAR_AHEAD_NS = 20_000_000


class ProcessTimeline(ProcessActivity):
    claimed = NEVER

    @property
    def on_ascend(self) -> bool:
        return self.device is not None and (self.device["runtime"] == "ascend" or self.device["vendor"] == "huawei")

    def waiting_for_host(self) -> Intervals:
        """The unclaimed time in which nothing but the host was making progress."""
        whole = Intervals.of(self.late_launches) & self.examined if self.on_device else self.examined
        return whole - self.claimed

    @cached_property
    def on_critical_path(self) -> Flags:
        """For each task, whether a shorter one would shorten the run, rather than lengthen a wait for the host."""
        late = self.late_launches[self.late_launches["task"] > 0]
        if not (self.on_device and self.knows_launches and len(self.calls) and len(late)) or self.is_projected:
            return np.ones(len(self.tasks), np.bool_)
        # Between two such waits the device runs a burst of tasks. Its length matters only if the host waited for it.
        firsts = np.r_[0, late["task"]]
        sizes = np.diff(firsts, append=len(self.tasks))
        slow_calls = self.calls[self.calls["duration_ns"] > _BLOCKED_CALL_NS]
        blocked = Intervals.of(self.syncs) | Intervals.of(slow_calls)
        was_waited_for = blocked.within(self.tasks["start_ns"].to_numpy()[firsts[:-1]], late["start_ns"].to_numpy()) > 0
        critical = np.r_[was_waited_for, True] | (sizes >= _FULL_QUEUE)
        # Some traces are stripped of their syncs. There, a host that was far ahead and then fell behind has waited.
        if not matches(self.syncs["name"], lambda name: "Memcpy" not in name).any():
            delays = np.where(self.tasks["launched"], self.tasks["start_ns"] - self.tasks["launch_end_ns"], 0)
            critical |= np.maximum.reduceat(delays, firsts) > _FAR_AHEAD_NS
        return np.repeat(critical, sizes)

    def faster(self, rows: pd.DataFrame, by_ns: npt.ArrayLike) -> Intervals:
        """The time gained if these tasks, or on the CPU these ops, were each shorter by that much.

        Gains multiply: where an earlier finding has halved a task, this one gains half as much.
        """
        starts, ends = bounds(rows)
        taken_ns = self.claimed.within(starts, ends)
        gains_ns = np.asarray(by_ns) * (1 - taken_ns / np.maximum(ends - starts, 1))
        if not self.on_device:
            return Intervals.ending_at(ends - taken_ns, gains_ns)
        return Intervals.ending_at(ends - taken_ns, gains_ns * self.on_critical_path[rows.index]) - self.shared

    @cached_property
    def shared(self) -> Intervals:
        """When several kernels ran at once, so that making one of them faster would gain nothing."""
        return Intervals.overlaps(*bounds(self.kernels))

    def source(self, ops: npt.ArrayLike, weights: npt.ArrayLike = 1) -> SourceLine:
        """The line that called most of these ops, and its module if that is always the same."""
        positions = np.asarray(ops, np.int64)
        known = pick(self.tree.ops["file"].cat.codes, positions) >= 0
        if not known.any():
            return NO_SOURCE
        rows = self.tree.ops[SOURCE].take(positions[known])
        lines = Groups(rows, ["file", "line"])
        top = int(lines.sum(np.broadcast_to(weights, len(positions))[known]).argmax())
        modules = rows.loc[lines.codes == top, "module"].unique()
        module = modules[0] if len(modules) == 1 and isinstance(modules[0], str) else None
        return SourceLine(str(lines.keys["file"].iloc[top]), int(lines.keys["line"].iloc[top]), module)
