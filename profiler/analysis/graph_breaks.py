"""The host's time that each graph break costs: all that one unbroken graph would not spend."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pandas as pd

from optap.analysis.op_tree import OpTree
from optap.frameworks.framework import Role
from optap.frameworks.ops import compiled_region, matcher
from optap.query.columns import MISSING, read
from optap.query.filters import PROCESS
from optap.query.grouping import Groups, locate_rows, matches, pick, pick_text, sum_by
from optap.query.intervals import Intervals, bounds
from optap.query.query import Query
from optap.query.rows import Scannable
from optap.query.totals import categorical
from optap.records import COMPILATIONS, GENERATED_KERNELS, RANGES, SAMPLES
from optap.util.arrays import Flags, Integers
from optap.util.stacks import frames_of

PLACE = ["file", "line", "function", "library_file", "library_line", "library_function"]
EAGER_KINDS = ("fallback", "recompile_limit")

_LONGEST_EXIT_NS = 250_000  # leaving a graph takes less, so the rest is the work of the call that broke it
_LONGEST_CALL_NS = 30_000  # likewise, for the Python that calls an eager op
_DISPATCH_NS = 3_000
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+)_at_\d+$")  # what follows a break in that function


def read_compilations(query: Query) -> pd.DataFrame:
    """Those of any time, since the compiled code runs long after."""
    rows = read(query.at_any_time(), COMPILATIONS, *COMPILATIONS.schema.names)
    return with_process(rows).sort_values("start_ns", kind="stable", ignore_index=True)


def with_process(rows: pd.DataFrame) -> pd.DataFrame:
    """One key for each. Ranks on different hosts may have the same pid."""
    return rows.assign(process=rows["rank_id"] * 2**32 + rows["pid"])


def break_costs(query: Query, compilations: pd.DataFrame) -> pd.DataFrame:
    """A row per interval that is lost, with the `kind`, `reason` and place of the break or fallback that loses it."""
    compilations = compilations.reset_index(drop=True)  # they may be a selection
    lost = lost_intervals(query, compilations, generates_kernels(query))
    causes = (
        compilations[["kind", "reason", "compiled_function", *PLACE]]
        .take(lost["cause"].to_numpy())
        .reset_index(drop=True)
    )
    return pd.concat([lost, causes], axis=1)


def generates_kernels(query: Query) -> bool:
    """Other backends fuse nothing, and their graphs' ops look like eager ones."""
    return query.stored_rows(GENERATED_KERNELS) > 0


def lost_intervals(rows: Scannable, compilations: pd.DataFrame, fuses: bool) -> pd.DataFrame:
    """`cause` is a position in `compilations`. A row with `is_break` marks one time that a break was run."""
    pieces = [_intervals(pd.DataFrame({"pid": [], "tid": []}), [], [], [], [], [])]
    if compilations["kind"].isin(["graph_break", *EAGER_KINDS]).any():
        pieces += _Costs(rows, compilations, fuses).pieces()
    lost = pd.concat(pieces, ignore_index=True)
    return lost[lost["duration_ns"] > 0].reset_index(drop=True)


class _Costs:
    """Goes through each thread's work, which is the outermost operators and generated kernels, in pairs."""

    def __init__(self, rows: Scannable, compilations: pd.DataFrame, fuses: bool) -> None:
        self._rows, self._compilations, self._fuses = rows, compilations, fuses
        self._tree = tree = OpTree(rows, "start_ns", "duration_ns", "autograd_sequence", *PROCESS, "tid", "finished")
        self._ops = ops = with_process(tree.ops)
        self._starts, self._ends = bounds(ops)
        regions = categorical([compiled_region(name) for name in ops["name"].cat.categories])
        region = pick_text(pd.Series(regions), ops["name"].cat.codes)
        is_region = region.notna().to_numpy()
        breaks = compilations[compilations["kind"] == "graph_break"].drop_duplicates(["process", "region"], keep="last")
        own_break = pick(
            breaks.index, locate_rows(breaks[["process", "region"]], ops[["process"]].assign(region=region))
        )
        self._cause = pick(own_break, tree.nearest(own_break >= 0))
        self._region, self._outermost = tree.nearest(is_region), tree.nearest(tree.outermost(is_region))
        self._graph = tree.nearest(self._are(Role.COMPILED))
        self._is_generated, self._is_costly = self._are(Role.GENERATED), self._are(Role.TRANSCENDENTAL)
        work = np.flatnonzero(tree.outermost(self._are(Role.OPERATOR) | self._is_generated) & ops["finished"])
        self._work = work = work[
            np.lexsort([self._starts[work], ops["tid"].to_numpy()[work], ops["process"].to_numpy()[work]])
        ]
        threads = ops[["process", "tid"]].to_numpy()[work]
        paired = (threads[1:] == threads[:-1]).all(axis=1)
        compiling = Intervals.of(ops[self._are(Role.COMPILING)])
        paired &= compiling.within(self._ends[work[:-1]], self._starts[work[1:]]) <= 0
        self._before, self._after = work[:-1][paired], work[1:][paired]

    def pieces(self) -> list[pd.DataFrame]:
        before, after, cause = self._before, self._after, self._cause[self._before]
        in_one_call = (self._outermost[before] == self._outermost[after]) | self._is_called_in_loop(before, after)
        is_broken = (cause >= 0) & in_one_call
        crosses = is_broken & (self._graph[before] != self._graph[after])
        pieces = self._between_graphs(before[crosses], after[crosses])
        pieces += self._returns() + self._backward_graphs(before[crosses])
        if self._fuses:
            is_eager = self._are(Role.ELEMENTWISE) & (self._graph == self._region)
            can_fuse = is_eager | self._is_generated
            fused = can_fuse[before] & can_fuse[after] & (crosses | is_eager[before] | is_eager[after])
            pairs = fused & is_broken
            pieces += self._unfused(before[pairs], after[pairs], cause[pairs], with_gap=~crosses[pairs])
        return pieces + self._eager_functions()

    def _are(self, *roles: Role) -> Flags:
        return matches(self._ops["name"], matcher(*roles))

    def _is_called_in_loop(self, before: Integers, after: Integers) -> Flags:
        """A break in a loop's body leaves the loop to Python, which then calls one compiled region after another."""
        rows = self._compilations
        places = Groups(rows, ["process", *PLACE])
        ends_loop = (places.sum(rows["kind"] == "fallback") > 0)[places.codes]
        return (pick(ends_loop, self._cause[before], 0) > 0) & (self._outermost[after] >= 0)

    def _between_graphs(self, before: Integers, after: Integers) -> list[pd.DataFrame]:
        """Leaving one graph, and checking the guards of the next and entering it."""
        left, reached, cause = self._ends[before], self._starts[after], self._cause[before]
        entries = self._ops[self._are(Role.CACHE_LOOKUP)].sort_values("start_ns")[["start_ns", "process", "tid"]]
        wanted = (
            self._ops[["start_ns", "process", "tid"]]
            .take(after)
            .assign(pair=np.arange(len(after)))
            .sort_values("start_ns")
        )
        found = pd.merge_asof(
            wanted, entries.assign(entry=np.arange(len(entries))), on="start_ns", by=["process", "tid"]
        )
        last_entry = pick(entries["start_ns"], found.sort_values("pair")["entry"].fillna(-1).to_numpy(np.int64))
        enters = last_entry >= left
        entered = np.where(enters, last_entry, reached)
        return [
            _intervals(self._ops, before, left, np.minimum(entered, left + _LONGEST_EXIT_NS), cause, False),
            _intervals(self._ops, before, entered, reached, cause, self._outermost[before] == self._outermost[after]),
        ]

    def _returns(self) -> list[pd.DataFrame]:
        """What follows a break is called by what precedes it, and returns through it."""
        work = self._work[self._outermost[self._work] >= 0]
        last = work[np.diff(self._outermost[work], append=-1) != 0]
        last = last[(self._region[last] != self._outermost[last]) & (self._cause[last] >= 0)]
        left = self._ends[self._region[last]]
        ends = np.minimum(self._ends[self._outermost[last]], left + _LONGEST_EXIT_NS)
        return [_intervals(self._ops, last, left, ends, self._cause[last], False)]

    def _backward_graphs(self, ended: Integers) -> list[pd.DataFrame]:
        """Each further graph is a further node for autograd, which it enters and leaves."""
        graphs = self._graph[ended]
        tasks, causes = self._backward_tasks(graphs, self._cause[ended])
        inside = self._tree.nearest(np.isin(np.arange(len(self._tree)), tasks))[self._work]
        first, last = self._ends.copy(), self._starts.copy()
        np.minimum.at(first, inside[inside >= 0], self._starts[self._work[inside >= 0]])
        np.maximum.at(last, inside[inside >= 0], self._ends[self._work[inside >= 0]])
        compiling = Intervals.of(self._ops[self._are(Role.COMPILING)])
        kept = (first[tasks] < last[tasks]) & (compiling.within(self._starts[tasks], self._ends[tasks]) == 0)
        tasks, causes = tasks[kept], causes[kept]
        return [
            _intervals(self._ops, tasks, self._starts[tasks], first[tasks], causes, False),
            _intervals(self._ops, tasks, last[tasks], self._ends[tasks], causes, False),
        ]

    def _backward_tasks(self, forward: Integers, causes: Integers) -> tuple[Integers, Integers]:
        keys = self._ops[["process", "autograd_sequence"]]
        known = keys.take(forward).assign(cause=causes).query(f"autograd_sequence != {MISSING}")
        known = known.drop_duplicates(list(keys))
        task = self._tree.nearest(self._are(Role.BACKWARD_TASK))
        nodes = np.flatnonzero((task >= 0) & (pick(task, self._tree.parents) == self._tree.parents))
        cause = pick(known["cause"], locate_rows(known[list(keys)], keys.take(nodes)))
        tasks, firsts = np.unique(task[nodes][cause >= 0], return_index=True)
        return tasks, cause[cause >= 0][firsts]

    def _unfused(self, before: Integers, after: Integers, causes: Integers, with_gap: Flags) -> list[pd.DataFrame]:
        """One kernel would pass over the data once. That spares the shorter one, unless that computes much."""
        durations = self._ends - self._starts
        shorter, starts = np.minimum(durations[before], durations[after]), self._starts[after]
        is_costly = self._is_costly[np.where(durations[before] < durations[after], before, after)]
        dispatch = np.where(self._is_generated[after], 0, np.minimum(shorter, _DISPATCH_NS))
        spared = np.where(is_costly, dispatch, shorter)
        gaps = np.minimum(starts - self._ends[before], _LONGEST_CALL_NS) * with_gap
        pieces = [_intervals(self._ops, after, starts - gaps, starts + spared, causes, False)]
        is_eager = ~self._is_generated[after]
        tasks, causes = self._backward_tasks(after[is_eager], causes[is_eager])
        is_task = np.isin(np.arange(len(self._tree)), tasks)
        in_work = sum_by(self._tree.nearest(is_task)[self._work], durations[self._work], len(durations))[tasks]
        return [
            *pieces,
            _intervals(self._ops, tasks, self._starts[tasks], self._ends[tasks] - in_work // 2, causes, False),
        ]

    def _eager_functions(self) -> list[pd.DataFrame]:
        """No op marks a function that runs eagerly. The stack samples say how much of such work can be its."""
        eager = self._compilations[self._compilations["kind"].isin(EAGER_KINDS)]
        if eager.empty:
            return []
        samples = with_process(read(self._rows, SAMPLES, "python_stack", "duration_ns", *PROCESS, "tid"))
        functions = {
            (row.process, row.compiled_file, row.compiled_function): at
            for at, row in zip(eager.index, eager.itertuples(), strict=True)
        }
        stacks = Groups(samples, ["process", "python_stack"])
        innermost = [_innermost(functions, process, stack) for process, stack in stacks.tuples()]
        samples = samples.assign(cause=pick(innermost, stacks.codes)).query("cause >= 0")
        ranges = with_process(read(self._rows, RANGES, "name", "start_ns", "duration_ns", *PROCESS))
        ranges = ranges[matches(ranges["name"], matcher(Role.OPTIMIZER_STEP, Role.FETCH))]
        is_free = self._are(Role.ELEMENTWISE) & (self._tree.nearest(self._are(Role.COMPILED, Role.BACKWARD)) < 0)
        pieces = []
        for (process, tid), own in samples.groupby(["process", "tid"]):
            is_own = is_free & (self._ops["process"] == process).to_numpy() & (self._ops["tid"] == tid).to_numpy()
            is_own &= ~Intervals.of(ranges[ranges["process"] == process]).contains(self._starts)
            pairs = is_own[self._before] & is_own[self._after]
            before, after = self._before[pairs], self._after[pairs]
            # The pairs are dealt out to the functions in turn, up to the time that each was seen in.
            spans = (
                np.minimum(self._starts[after] - self._ends[before], _LONGEST_CALL_NS)
                + (self._ends - self._starts)[after]
            )
            seen = own.groupby("cause")["duration_ns"].sum()
            limits = seen.cumsum().to_numpy() / max(seen.sum(), spans.sum(), 1)
            causes = pick(seen.index, np.searchsorted(limits, np.arange(len(after)) * 0.618034 % 1, "right"))
            kept = causes >= 0
            pieces += self._unfused(before[kept], after[kept], causes[kept], with_gap=kept[kept])
        return pieces


def _innermost(functions: dict[tuple[Any, ...], Any], process: int, stack: str) -> int:
    """A row from before a `profile` block has its function's name without the class."""
    for file, _, sampled in frames_of(stack)[::-1]:
        name = _RESUMED.sub(r"\1", sampled)
        for key in ((process, file, name), (process, file, name.rpartition(".")[2])):
            if key in functions:
                return int(functions[key])
    return -1


def _intervals(
    ops: pd.DataFrame, at: object, starts: object, ends: object, causes: object, is_break: object
) -> pd.DataFrame:
    """On the threads of the ops at these positions."""
    threads = ops[["pid", "tid"]].take(np.asarray(at, np.int64)).astype(np.int64).reset_index(drop=True)
    begun, ended = np.asarray(starts, np.int64), np.asarray(ends, np.int64)
    causes, is_break = np.asarray(causes, np.int64), np.broadcast_to(np.asarray(is_break, np.bool_), len(threads))
    return threads.assign(start_ns=begun, duration_ns=ended - begun, cause=causes, is_break=is_break)
