"""One rank's stack samples, time off the CPU and garbage collections, and how pieces get their samples."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from optap.analysis.explain.pieces import NONE, covering, in_order, share_out
from optap.analysis.scope import Scope
from optap.query.columns import MISSING
from optap.query.grouping import Groups, locate_rows, pick
from optap.query.intervals import Intervals, bounds
from optap.records import GARBAGE_COLLECTIONS, OFF_CPU, SAMPLES
from optap.util.arrays import Flags, Integers

OWN_FRAME = ["file", "line", "function"]
LIBRARY_FRAME = ["library_file", "library_line", "library_function"]

_MOST_MOMENTS = 1_000_000
_SAMPLES_TO_STAND_ALONE = 3


class HostRecords:
    def __init__(self, scope: Scope, rank: int, during: Intervals) -> None:
        thread = ("pid", "tid")
        described = ("count", "lead_ns", "state", "holds_gil", "blocked_in", *OWN_FRAME, *LIBRARY_FRAME)
        self.samples = scope.overlapping(SAMPLES, rank, during, *thread, *described)
        self.off_cpu = scope.overlapping(OFF_CPU, rank, during, *thread, "state", "off_cpu_ns")
        self.collections = scope.overlapping(GARBAGE_COLLECTIONS, rank, during, *thread, "generation")

    def of_samples(self, test: pd.Series[bool] | Flags, positions: pd.Series[int] | Integers) -> Flags:
        """Which of the samples at these positions meet a test of all of them. NONE does not."""
        found: Flags = np.append(np.asarray(test, np.bool_), False)[np.asarray(positions)]
        return found

    def with_samples(
        self,
        pieces: pd.DataFrame,
        chosen: pd.Series[bool],
        pools: Sequence[Sequence[str]],
        fits: Callable[[pd.DataFrame, Integers], Flags] | None = None,
    ) -> pd.DataFrame:
        """Sets `sample`: the pieces' exact time is divided among the chosen samples that were taken in them.

        A long piece has enough of its own. The others share theirs with all that are alike in the first of `pools`
        that any sample hit. `fits` rejects samples that contradict their piece, since their times are less exact.
        """
        samples, moments, weights = self._moments(np.flatnonzero(chosen), pieces)
        hit = covering(pieces, moments)
        kept = np.flatnonzero(hit >= 0)
        kept = kept[fits(pieces.take(hit[kept]), samples[kept])] if fits else kept
        samples, weights, hit = samples[kept], weights[kept], hit[kept]
        if not len(hit):
            return pieces.assign(sample=NONE)
        if "asleep" in pieces:  # one wait is at one line, and the sample in its middle is the surest to be its own
            middles = (np.searchsorted(hit, hit) + np.searchsorted(hit, hit, "right")) // 2
            samples = np.where(pieces["asleep"].to_numpy()[hit], samples[middles], samples)
        is_long = pieces["duration_ns"].to_numpy() >= _SAMPLES_TO_STAND_ALONE * np.median(weights)
        alone = np.where(is_long, np.arange(len(pieces)), NONE)
        left, done = np.ones(len(pieces), np.bool_), []
        for groups in (alone, *(Groups(pieces.assign(long=is_long), [*keys, "long"]).codes for keys in pools)):
            now = left & (groups >= 0) & np.isin(groups, groups[hit])
            shared, takers = share_out(pieces[now], groups[now], groups[hit], weights)
            done.append(shared.assign(sample=samples[takers]))
            left &= ~now
        return in_order(*done, pieces[left].assign(sample=NONE))

    def _moments(self, rows: Integers, pieces: pd.DataFrame) -> tuple[Integers, Integers, Integers]:
        """For each single sample near the pieces, in order: its row, when it was taken, and the time it stands for."""
        starts, ends = (edge[rows] for edge in bounds(self.samples))
        counts = np.maximum(self.samples["count"].to_numpy()[rows], 1)
        counts = -(-counts // (1 + counts.sum() // _MOST_MOMENTS)) * (len(pieces) > 0)
        each = np.repeat(np.arange(len(rows)), counts)
        periods = np.maximum((ends - starts) // np.maximum(counts, 1), 1)
        # Samples are taken at irregular times, and only a row's first and last are known. The rest are spread between.
        leads, tids = self.samples["lead_ns"].to_numpy()[rows], self.samples["tid"].to_numpy()[rows]
        following = locate_rows(pd.DataFrame({"tid": tids, "at": starts}), pd.DataFrame({"tid": tids, "at": ends}))
        lead, tail = (np.where(known == MISSING, periods // 2, known) for known in (leads, pick(leads, following)))
        apart = np.maximum(ends - starts - lead - tail, 0) // np.maximum(counts - 1, 1)
        moments = (starts + lead)[each] + apart[each] * (np.arange(len(each)) - (np.cumsum(counts) - counts)[each])
        order = np.argsort(moments, kind="stable")
        return rows[each][order], moments[order], periods[each][order]
