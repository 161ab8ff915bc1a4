"""Which of a process's time the findings have claimed so far, and what more a change would gain."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from optap.advice.findings import NO_SOURCE, SourceLine
from optap.analysis.activity import SOURCE, ProcessActivity
from optap.analysis.explain.explanation import Explanation, explain_process
from optap.analysis.explain.pieces import cut, rows_of
from optap.analysis.path.gains import Gains
from optap.query.grouping import Groups, matches, pick
from optap.query.intervals import NEVER, Intervals, bounds
from optap.records import SAMPLES
from optap.util.stacks import is_importing


class ProcessTimeline(ProcessActivity):
    claimed = NEVER

    @cached_property
    def explanation(self) -> Explanation:
        return explain_process(self)

    @cached_property
    def waits_for_requests(self) -> Intervals:
        """Where samples show that the thread was at work between its ops, it was not waiting."""
        return self.between_requests - self.explanation.during("python", "gc", "gil")

    @cached_property
    def whole(self) -> Intervals:
        """The time that is explained, less a server's waits and the imports that come before any op."""
        whole = Intervals.of(self.explanation.pieces) - self.waits_for_requests
        if len(self.steps) or self.ops.empty:
            return whole
        return whole - self.importing(whole & Intervals.between([0], self.in_ops.starts[:1]))

    def importing(self, during: Intervals) -> Intervals:
        """The part of some time in which samples show an import on the thread that is explained."""
        samples = self.scope.overlapping(SAMPLES, self.rank, during, "tid", "python_stack")
        imports = matches(samples["python_stack"], is_importing)
        return Intervals.of(samples[imports & (samples["tid"] == self.explanation.tid)]) & during

    @property
    def length_ns(self) -> int:
        return self.whole.total_ns

    def pieces_in(self, during: Intervals, *causes: str) -> pd.DataFrame:
        """The explanation's pieces that have one of these causes, cut to that time."""
        pieces = self.explanation.pieces
        pieces = pieces[pieces["cause"].isin(causes).to_numpy() & (during.within(*bounds(pieces)) > 0)]
        pieces = cut(pieces, rows_of(during))
        return pieces[during.contains(pieces["start_ns"])]

    @property
    def on_ascend(self) -> bool:
        return self.device is not None and (self.device["runtime"] == "ascend" or self.device["vendor"] == "huawei")

    def waiting_for_host(self) -> Intervals:
        """The unclaimed time in which nothing but the host was making progress."""
        whole = Intervals.of(self.late_launches) & self.examined if self.on_device else self.examined
        return whole - self.claimed

    @cached_property
    def gains(self) -> Gains:
        return Gains(self.explanation)

    def faster(self, rows: pd.DataFrame, by_ns: npt.ArrayLike) -> Intervals:
        """The time taken away if these tasks, or on the CPU these ops, were each shorter by that much.

        Gains multiply: where an earlier finding has halved a task, this one gains half as much.
        """
        starts, ends = bounds(rows)
        if not self.on_device:  # an op gains only in the time in which it ran
            left = self.explanation.during("compute") - self.claimed
            gains_ns = np.asarray(by_ns) * left.within(starts, ends) / np.maximum(ends - starts, 1)
            return Intervals.between(starts, left.advance(starts, gains_ns.astype(np.int64))) & left
        taken_ns = self.claimed.within(starts, ends)
        gains_ns = np.asarray(by_ns) * (1 - taken_ns / np.maximum(ends - starts, 1))
        return Intervals.ending_at(ends - taken_ns, gains_ns) - self.shared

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


def hottest(pieces: pd.DataFrame) -> pd.Series[Any]:
    """One of the pieces, from the hottest line of the hottest function, and with that line's main cause and detail."""
    known = pieces[pieces["file"].notna()]
    # A few samples do not speak for kernels, which have none.
    pieces = known if known["duration_ns"].sum() * 4 > pieces["duration_ns"].sum() else pieces
    for keys in (["file", "function"], ["line"], ["cause", "detail", "worker"]):
        alike = Groups(pieces, keys)
        pieces = pieces[alike.codes == alike.sum(pieces["duration_ns"]).argmax()]
    return pieces.iloc[0]


def source_of(piece: pd.Series[Any]) -> SourceLine:
    if not isinstance(piece["file"], str):
        return NO_SOURCE
    return SourceLine(
        piece["file"], int(piece["line"]), None, piece["function"] if pd.notna(piece["function"]) else None
    )


def main_cause(pieces: pd.DataFrame) -> pd.DataFrame:
    """The pieces of the cause that has most time."""
    return pieces[pieces["cause"] == pieces.groupby("cause", observed=True)["duration_ns"].sum().idxmax()]
