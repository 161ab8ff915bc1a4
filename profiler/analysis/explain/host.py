"""One rank's stack samples, time off the CPU and garbage collections, and how pieces get their samples."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from optap.analysis.explain.pieces import NONE, covering, in_order, share_out
from optap.analysis.scope import Scope
from optap.query.columns import MISSING
from optap.query.grouping import Groups, first_known, locate_rows, matches, pick, pick_text
from optap.query.intervals import Intervals, bounds
from optap.query.totals import categorical
from optap.records import GARBAGE_COLLECTIONS, OFF_CPU, SAMPLES
from optap.util.arrays import Flags, Integers

OWN_FRAME = ["file", "line", "function"]
LIBRARY_FRAME = ["library_file", "library_line", "library_function"]

_MOST_MOMENTS = 1_000_000
_SAMPLES_TO_STAND_ALONE = 3
_COMPREHENSION = re.compile(r"(\.<locals>)?\.?<(genexpr|listcomp|dictcomp|setcomp)>")


class HostRecords:
    def __init__(self, scope: Scope, rank: int, during: Intervals) -> None:
        thread = ("pid", "tid")
        described = (
            "sample_count",
            "lead_ns",
            "state",
            "holds_gil",
            "blocked_in",
            "python_stack",
            *OWN_FRAME,
            *LIBRARY_FRAME,
        )
        self.samples = _without_comprehensions(scope.overlapping(SAMPLES, rank, during, *thread, *described))
        self.off_cpu = scope.overlapping(OFF_CPU, rank, during, *thread, "state", "off_cpu_ns", "profiler_percent")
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
        if not len(samples):
            return pieces.assign(sample=NONE)
        is_long = pieces["duration_ns"].to_numpy() >= _SAMPLES_TO_STAND_ALONE * np.median(weights)
        hit = _pieces_hit(covering(pieces, moments), samples, is_long)
        kept = np.argsort(hit, kind="stable")[np.count_nonzero(hit < 0) :]
        kept = kept[fits(pieces.take(hit[kept]), samples[kept])] if fits else kept
        samples, weights, hit = samples[kept], weights[kept], hit[kept]
        if not len(hit):
            return pieces.assign(sample=NONE)
        if "asleep" in pieces:  # one wait is at one line, and the sample in its middle is the surest to be its own
            middles = (np.searchsorted(hit, hit) + np.searchsorted(hit, hit, "right")) // 2
            samples = np.where(pieces["asleep"].to_numpy()[hit], samples[middles], samples)
        alone = np.where(is_long, np.arange(len(pieces)), NONE)
        left, done = np.ones(len(pieces), np.bool_), []
        for groups in (alone, *(Groups(pieces.assign(long=is_long), [*keys, "long"]).codes for keys in pools)):
            now = left & (groups >= 0) & np.isin(groups, groups[hit])
            shared, takers = share_out(pieces[now], groups[now], groups[hit], weights)
            done.append(shared.assign(sample=samples[takers]))
            left &= ~now
        return in_order(*done, pieces[left].assign(sample=NONE))

    def _moments(self, rows: Integers, pieces: pd.DataFrame) -> tuple[Integers, Integers, Integers]:
        """For each single sample, row by row: its row, when it was taken, and the time it stands for."""
        starts, ends = (edge[rows] for edge in bounds(self.samples))
        counts = np.maximum(self.samples["sample_count"].to_numpy()[rows], 1)
        counts = -(-counts // (1 + counts.sum() // _MOST_MOMENTS)) * (len(pieces) > 0)
        each = np.repeat(np.arange(len(rows)), counts)
        periods = np.maximum((ends - starts) // np.maximum(counts, 1), 1)
        # Samples are taken at irregular times, and only a row's first and last are known. The rest are spread between.
        leads, tids = self.samples["lead_ns"].to_numpy()[rows], self.samples["tid"].to_numpy()[rows]
        following = locate_rows(pd.DataFrame({"tid": tids, "at": starts}), pd.DataFrame({"tid": tids, "at": ends}))
        lead, tail = (np.where(known == MISSING, periods // 2, known) for known in (leads, pick(leads, following)))
        apart = np.maximum(ends - starts - lead - tail, 0) // np.maximum(counts - 1, 1)
        moments = (starts + lead)[each] + apart[each] * (np.arange(len(each)) - (np.cumsum(counts) - counts)[each])
        return rows[each], moments, periods[each]


def _pieces_hit(guessed: Integers, rows: Integers, is_long: Flags) -> Integers:
    """A guessed time can tell only a long piece. Otherwise a sample goes with its equals, its row's first and last."""
    first, last = np.searchsorted(rows, rows), np.searchsorted(rows, rows, "right") - 1
    is_early = 2 * np.arange(len(rows)) <= first + last
    nearer, further = (guessed[np.where(is_early == it, first, last)] for it in (True, False))
    is_inner = (np.arange(len(rows)) > first) & (np.arange(len(rows)) < last)
    stays = ~is_inner | (pick(is_long, guessed, 0) > 0) | (guessed == NONE)
    guessed = np.where(~stays & (nearer == NONE) & (further == NONE), NONE, guessed)
    for end in (further, nearer):
        guessed = np.where(stays | (pick(is_long, end, 1) > 0), guessed, end)
    return guessed


def _without_comprehensions(samples: pd.DataFrame) -> pd.DataFrame:
    """To a reader, a comprehension is part of the function that it is written in."""
    functions = samples["function"]
    if not matches(functions, lambda name: bool(_COMPREHENSION.search(name))).any():
        return samples
    outer = categorical([_COMPREHENSION.sub("", name) or None for name in functions.cat.categories])
    samples = samples.assign(function=pick_text(pd.Series(outer), functions.cat.codes))
    # At the top of a module, and before Python 3.11, its name does not say which that is.
    named = samples[samples["function"].notna()].drop_duplicates(["file", "line"])
    on_same_line = pick_text(named["function"], locate_rows(named[["file", "line"]], samples))
    return samples.assign(function=first_known(samples["function"], on_same_line, functions))
