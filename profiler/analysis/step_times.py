"""The steps by which two runs are compared, and the time in each: in all, in ranges, and outside ops."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from optap.analysis.idle import read_syncs
from optap.analysis.ranges import with_few_range_names
from optap.analysis.steps import between_steps, step_of_tasks
from optap.frameworks.framework import Role
from optap.frameworks.ops import has_role
from optap.query.columns import read, read_tasks, warn
from optap.query.filters import EARLIEST, LATEST, PROCESS, THREAD
from optap.query.grouping import Groups, matches, stack
from optap.query.intervals import Intervals, bounds
from optap.query.query import Query
from optap.query.steps import read_steps, step_of
from optap.query.totals import OTHER_NAMES
from optap.records import KERNELS, OFF_CPU, OPS, RANGES, RUNTIME_CALLS, SERVING_SOURCES, STEPS, TRANSFERS
from optap.util.arrays import Integers

_TIMES = ["start_ns", "duration_ns", *PROCESS]
_STEPS_TO_SKIP_THE_FIRST = 3
_STILL_WARMING_UP = 1.25  # times the median step


@dataclass(frozen=True, eq=False)
class ComparedRun:
    """One side of a comparison. Without steps, each rank's whole run counts as one step."""

    whole: Query
    steps: pd.DataFrame  # of every process, with `time_ns` and, for real steps, `done_ns`
    has_steps: bool = True

    @cached_property
    def query(self) -> Query:
        return self.whole.in_steps(self.steps["step"].unique()) if self.has_steps else self.whole

    @cached_property
    def slowest(self) -> pd.DataFrame:
        """The steps of the slowest process. One with few steps, such as an evaluator, does not count."""
        times = self.steps.groupby(PROCESS)["time_ns"]
        counts = times.transform("size")
        medians = times.transform("median").where(2 * counts >= counts.max())
        processes = times.ngroup().to_numpy()
        return self.steps[processes == processes[medians.argmax()]] if len(self.steps) else self.steps

    @property
    def times(self) -> Integers:
        return self.slowest["time_ns"].to_numpy(np.int64)

    def by_number(self, values: Integers) -> Integers:
        """From a value for each of `steps`, the mean over processes for each of `slowest`."""
        means = pd.Series(values).groupby(self.steps["step"].to_numpy()).mean()
        return means.loc[self.slowest["step"].to_numpy()].to_numpy(np.int64)

    def per_step(self, calls: pd.DataFrame, kept: Integers) -> pd.Series[float]:
        """The mean time of each name in some of `slowest`, and in the other processes' steps of those numbers."""
        chosen = self.steps["step"].isin(self.slowest["step"].iloc[kept]).to_numpy()
        if self.has_steps:
            calls = calls[np.append(chosen, False)[step_of(self.steps, calls, calls["start_ns"])]]
        sums = calls.groupby("name", observed=True)["duration_ns"].sum()
        return sums.set_axis(sums.index.astype(str)) / max(1, chosen.sum())

    def covered(self, rows: pd.DataFrame, by: list[str] = PROCESS) -> Integers:
        """How much of each of `steps` these rows cover."""
        (starts, ends), covered = bounds(self.steps), np.zeros(len(self.steps), np.int64)
        places = self.steps.groupby(by).indices
        for place, positions in rows.groupby(by).indices.items():
            if (own := places.get(place)) is not None:
                covered[own] = Intervals.of(rows.take(np.asarray(positions))).within(starts[own], ends[own])
        return covered

    def outside_ops(self) -> Integers:
        """Each step's time in no op and no wait for a device. In a run that has no ops, its time in no task."""
        if len(ops := read(self.whole, OPS, *_TIMES)):
            covered = self.covered(stack(ops, read_syncs(self.whole, *_TIMES)[_TIMES]))
        else:
            covered = self.covered(read_tasks(self.whole, *_TIMES), ["rank_id"])
        return self.by_number(self.steps["duration_ns"].to_numpy() - covered)

    def blocked(self) -> Integers:
        """Each step's time in which the thread that runs most ops slept or waited, if the scheduler was watched."""
        waits = read(self.whole, OFF_CPU, "state", "off_cpu_ns", "start_ns", *THREAD)
        waits = waits[waits["state"] == "blocked"].rename(columns={"off_cpu_ns": "duration_ns"})
        if len(waits):
            busiest = read(self.whole, OPS, *THREAD).value_counts().index.to_frame(index=False).drop_duplicates(PROCESS)
            waits = waits.merge(busiest)
        return self.by_number(self.covered(waits))

    def outside_steps_ns(self) -> tuple[int, int]:
        """The time after the warm-up and in no step, as in validation: in all, and in ops and tasks."""
        steps, ops = read_steps(self.whole), read(self.whole, OPS, *_TIMES)
        tasks = read_tasks(self.whole, *_TIMES, "op", "call")
        ops = ops[step_of(steps, ops, ops["start_ns"]) < 0]
        work = stack(ops, tasks.loc[step_of_tasks(self.whole, steps, tasks) < 0, _TIMES])
        work = work[work["start_ns"] >= work["rank_id"].map(self.steps.groupby("rank_id")["start_ns"].min())]
        return _longest_rank_ns(stack(work, *self._gaps(steps, work))), _longest_rank_ns(work)

    def _gaps(self, all_steps: pd.DataFrame, work: pd.DataFrame) -> Iterator[pd.DataFrame]:
        """Between each process's steps, and until its last work. A server's are its waits for requests."""
        sources = read(self.whole, STEPS, "source", *PROCESS)
        servers = sources[sources["source"].isin(SERVING_SOURCES)].groupby(PROCESS).indices
        last_steps = all_steps.groupby(PROCESS)["step"].max().to_dict()
        ends = work.assign(end_ns=bounds(work)[1]).groupby(PROCESS)["end_ns"].max().to_dict()
        for process, own in self.steps.groupby(PROCESS):
            if process not in servers:
                until_ns = ends.get(process, EARLIEST) if own["step"].max() == last_steps[process] else EARLIEST
                gaps = between_steps(own.assign(duration_ns=own["done_ns"] - own["start_ns"]), until_ns)
                yield pd.DataFrame(dict(zip(_TIMES, [gaps.starts, gaps.ends - gaps.starts, *process], strict=True)))

    @cached_property
    def ranges(self) -> pd.DataFrame:
        """Those that were open in a compared step, without the profiler's own marks of steps."""
        ranges = read(with_few_range_names(self.whole), RANGES, "name", *_TIMES)
        ranges = ranges[Intervals.of(self.steps).within(*bounds(ranges)) > 0]
        return ranges[~matches(ranges["name"], lambda name: name == OTHER_NAMES or has_role(name, Role.STEP))]


def comparable_runs(queries: Iterable[Query]) -> list[ComparedRun]:
    """Runs are compared by their steps after the warm-up if both have steps, and otherwise as a whole."""
    runs = [ComparedRun(query, timed_steps(query)) for query in queries]
    if not all(len(run.steps) for run in runs):
        if any(len(run.steps) for run in runs):
            warn("only one of the two runs has steps, so the whole runs are compared")
        return [ComparedRun(run.whole, _whole_run(run.whole), has_steps=False) for run in runs]
    sources = [" and ".join(sorted(run.whole.values(STEPS, "source"))) for run in runs]
    if sources[0] != sources[1]:
        warn(f"the steps have different sources, {sources[0]} against {sources[1]}, and may not hold the same work")
    if all(map(_includes_warm_up, runs)) and min(len(run.times) for run in runs) == 1:
        warn("a run has only its first step, so the first steps are compared, with their warm-up")
        return [ComparedRun(run.whole, run.steps[run.steps["step"] == 0].reset_index(drop=True)) for run in runs]
    # As many on both sides, so that runs of one program are compared by the same steps.
    warm_up = max(map(_warm_up, runs))
    return [_without_first(run, min(warm_up, _most_to_skip(run))) for run in runs]


def _longest_rank_ns(rows: pd.DataFrame) -> int:
    return max((Intervals.of(own).total_ns for _, own in rows.groupby("rank_id")), default=0)


def _includes_warm_up(run: ComparedRun) -> bool:
    """Another profiler's steps are recorded after a warm-up."""
    return bool(run.slowest["step"].iloc[0] == 0) and not run.whole.values(STEPS, "source") <= {"profiler", "label"}


def _most_to_skip(run: ComparedRun) -> int:
    count = len(run.times)
    return count // 2 if count >= _STEPS_TO_SKIP_THE_FIRST or _includes_warm_up(run) else 0


def _warm_up(run: ComparedRun) -> int:
    """The first step, and those right after it that are slow, as while a model compiles."""
    times, most = run.times, _most_to_skip(run)
    is_slow = times[1:most] > _STILL_WARMING_UP * np.median(times[most:])
    return min(most, 1 + int(np.cumprod(is_slow).sum()))


def _without_first(run: ComparedRun, count: int) -> ComparedRun:
    return ComparedRun(
        run.whole, run.steps[run.steps["step"] >= run.slowest["step"].iloc[count]].reset_index(drop=True)
    )


def timed_steps(query: Query, steps: pd.DataFrame | None = None) -> pd.DataFrame:
    """A step lasts until its device work is done, or a host that runs ahead would hide a slower device."""
    steps = read_steps(query) if steps is None else steps
    if steps.empty:
        return steps.assign(time_ns=steps["duration_ns"])
    tasks = read_tasks(query, *_TIMES, "op", "call")
    (starts, ends), (task_starts, task_ends) = bounds(steps), bounds(tasks)
    positions = step_of_tasks(query, steps, tasks)
    first, last = np.full(len(steps) + 1, LATEST), np.full(len(steps) + 1, EARLIEST)
    np.minimum.at(first, positions, task_starts)
    np.maximum.at(last, positions, task_ends)
    processes = Groups(steps, PROCESS).codes
    done = np.maximum(pd.Series(last[:-1]).groupby(processes).cummax().to_numpy(), ends)
    own = pd.DataFrame({"step": steps["step"], "done": done, "overrun": done - ends})
    before = own.groupby(processes).shift(fill_value=-2)
    # The device may begin a step with work left over. If the step before is unknown, the first task tells how much.
    left_over = np.where(
        before["step"] == own["step"] - 1,
        np.clip(before["done"] - starts, 0, before["overrun"]),
        np.clip(np.minimum(first[:-1], done) - starts, 0, own["overrun"]),
    )
    return steps.assign(time_ns=np.maximum(done - starts - left_over, 0), done_ns=done)


def _whole_run(query: Query) -> pd.DataFrame:
    """From each rank's first record to its last, under the process that has most records."""
    rows = stack(*(read(query, frame, *_TIMES) for frame in (OPS, RUNTIME_CALLS, KERNELS, TRANSFERS, RANGES)))
    (starts, ends), ranks, processes = bounds(rows), Groups(rows, ["rank_id"]), Groups(rows, PROCESS)
    records = processes.sum(1)[processes.codes]
    length_ns = ranks.max(ends) - ranks.min(starts)
    pids = rows["pid"].to_numpy()[ranks.last_by(records)]
    return ranks.keys.assign(step=0, pid=pids, start_ns=ranks.min(starts), duration_ns=length_ns, time_ns=length_ns)
