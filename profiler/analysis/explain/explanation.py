"""Puts the explanation of one process together: each piece's phase, cause and line."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from optap.analysis.activity import ProcessActivity
from optap.analysis.explain.compiler import with_compiler
from optap.analysis.explain.device import as_delays, device_pieces
from optap.analysis.explain.examined import examined_time
from optap.analysis.explain.host import LIBRARY_FRAME, OWN_FRAME, HostRecords
from optap.analysis.explain.pieces import CAUSES, NONE, Cause, Details, has_cause, rows_of
from optap.analysis.explain.process import host_pieces, with_stragglers
from optap.analysis.explain.subject import driving_thread
from optap.analysis.explain.thread import Threads
from optap.analysis.scope import Scope
from optap.query.grouping import first_known, locate_rows, matches, pick, pick_text
from optap.query.intervals import Intervals, bounds
from optap.query.phases import PHASES, Phases
from optap.util.stacks import package_of

_HANDOVER_NS = 1_000_000


@dataclass(frozen=True, eq=False)
class Explanation:
    """`pieces` covers the time examined exactly, in order. Text is categorical, and an unknown number MISSING.

    Its columns are `start_ns`, `duration_ns`, `step`, `phase`, `cause`, `detail`, the user's and the library's frame,
    `worker` (the cause is a loader worker's) and `busy` (the device was running a task).
    """

    activity: ProcessActivity
    tid: int
    pieces: pd.DataFrame
    samples: pd.DataFrame  # of all the threads of its process
    off_cpu: pd.DataFrame
    sees_host: bool

    @property
    def is_sampled(self) -> bool:
        return len(self.samples) > 0

    def during(self, *causes: str) -> Intervals:
        return Intervals.of(self.pieces[self.pieces["cause"].isin(causes)])

    def meanwhile(self, waits: Intervals) -> pd.Series[Any] | None:
        """A sample of the line that another thread was at during these waits, if one function fills half of them."""
        others = self.samples[(self.samples["tid"] != self.tid) & (self.samples["blocked_in"] != "lock")]
        others = others.assign(overlap_ns=waits.within(*bounds(others)))[others["file"].notna()]
        in_function = others.groupby(["tid", "file", "function"], observed=True)["overlap_ns"].transform("sum")
        others = others[in_function * 2 > waits.total_ns]
        runs = others["state"] == "running"
        if runs.any():
            others = others[runs]
        else:
            others = others[others["tid"].isin([tid for tid in others["tid"].unique() if self._ends_waits(tid, waits)])]
        on_line = others.groupby(["file", "line"], observed=True)["overlap_ns"].transform("sum")
        return others.iloc[int(on_line.argmax())] if len(others) else None

    def _ends_waits(self, tid: int, waits: Intervals) -> bool:
        """Whether they mostly end as soon as this thread wakes. Any other that sleeps is a bystander."""
        woken = bounds(self.off_cpu[(self.off_cpu["tid"] == tid) & (self.off_cpu["state"] == "blocked")])[1]
        follows = Intervals.between(woken, woken + _HANDOVER_NS).contains(waits.ends)
        return bool((waits.ends - waits.starts)[follows].sum() * 2 > waits.total_ns)


def explain_process(activity: ProcessActivity) -> Explanation:
    details, tid = Details(), driving_thread(activity)
    during = examined_time(activity, tid)
    pieces, host = host_pieces(activity, tid, during, _phases(activity.scope), details)
    samples = host.samples[host.samples["pid"] == activity.pid]
    sees_host = len(samples) > 0 or len(activity.ops) > 0 or len(activity.calls) > 0
    pieces = device_pieces(pieces, activity, details, sees_host) if activity.on_device else pieces.assign(busy=False)
    pieces = _described(with_stragglers(pieces, activity, details), activity, host, details)
    return Explanation(activity, tid, with_compiler(pieces, activity), samples, host.off_cpu, sees_host)


def explain_threads(activity: ProcessActivity, during: pd.DataFrame) -> Iterator[tuple[int, int, pd.DataFrame]]:
    """What each `pid` and `tid` of `during` did then, whether or not the step waited for it. A wait is not followed."""
    details, host = Details(), HostRecords(activity.scope, activity.rank, Intervals.of(during))
    threads = Threads(activity, host, _phases(activity.scope), details)
    for pid, tid in during[["pid", "tid"]].drop_duplicates().to_numpy().tolist():
        own = rows_of(Intervals.of(during[(during["pid"] == pid) & (during["tid"] == tid)]))
        pieces = threads.pieces(pid, tid, own.assign(step=NONE, busy=False))
        if activity.on_device and pid == activity.pid:
            pieces = as_delays(pieces, activity, details)
        # The cost of recording an op belongs to the function that calls it, and has no sample of its own.
        following = pieces["sample"].mask(has_cause(pieces, Cause.PROFILER)).bfill().fillna(NONE).astype(np.int64)
        stacks = pick_text(host.samples["python_stack"], following).array
        yield pid, tid, with_compiler(_described(pieces, activity, host, details).assign(stack=stacks), activity)


def _phases(scope: Scope) -> Phases:
    """The rows of a range or a time span alone do not tell their phases."""
    return Phases(scope.source if scope.asked.ranges or scope.asked.span else scope.query)


def _described(pieces: pd.DataFrame, activity: ProcessActivity, host: HostRecords, details: Details) -> pd.DataFrame:
    """Turns the labels into text. Where an op knows its own line, as with --stacks, that is exact and comes first."""
    ops, samples = activity.tree.ops, host.samples
    has_line = pick(ops["line"], pieces["op"]) > 0
    has_line &= ~has_cause(pieces, Cause.PYTHON, Cause.BLOCKED, Cause.GC) | (pieces["sample"] == NONE).to_numpy()
    # An op's line may be an installed package's. That is the library's frame, unless the package is the program.
    programs = {None, *map(package_of, samples["file"].dropna().unique())}
    in_library = has_line & (pick(matches(ops["file"], lambda it: package_of(it) not in programs), pieces["op"], 0) > 0)
    is_exact = has_line & ~in_library
    exact = np.where(is_exact, pieces["op"], NONE)
    on_same_line = locate_rows(samples[["file", "line"]], ops) if is_exact.any() else np.empty(0, np.int64)
    sample = np.where(is_exact, pick(on_same_line, exact), pieces["sample"])

    def of_samples(name: str) -> Any:
        return pick(samples[name], sample) if name.endswith("line") else pick_text(samples[name], sample)

    frames = {name: of_samples(name) for name in (*OWN_FRAME, *LIBRARY_FRAME)}
    frames["file"] = first_known(pick_text(ops["file"], exact), frames["file"])
    frames["line"] = np.where(is_exact, pick(ops["line"], exact), frames["line"])
    sample = np.where(has_line, NONE, sample)  # another op on the same line may be in another library
    frames |= {name: of_samples(name) for name in LIBRARY_FRAME}
    if in_library.any():
        inner = np.where(in_library, pieces["op"], NONE)
        frames["library_file"] = first_known(pick_text(ops["file"], inner), frames["library_file"])
        frames["library_line"] = np.where(in_library, pick(ops["line"], inner), frames["library_line"])
    texts = {"phase": PHASES, "cause": CAUSES, "detail": tuple(details.texts)}
    return pieces[["start_ns", "duration_ns", "step", "busy"]].assign(
        **{name: pd.Categorical.from_codes(pieces[name], pd.Index(known, dtype=str)) for name, known in texts.items()},
        **frames,
        worker=pieces["pid"] != activity.pid,
    )
