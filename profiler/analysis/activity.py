"""What one process and one of its devices did in the time examined."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from optap.analysis.graph_breaks import break_costs, read_compilations
from optap.analysis.idle import read_syncs
from optap.analysis.launches import with_launches
from optap.analysis.op_tree import OpTree
from optap.analysis.scope import ExaminedProcess, Scope
from optap.frameworks.framework import Role
from optap.frameworks.ops import matcher, unnumbered
from optap.hardware.catalog import DeviceModel, match_device
from optap.query.columns import MISSING, read, read_tasks
from optap.query.filters import LATEST, Filter
from optap.query.grouping import locate, matches, pick, pick_text
from optap.query.intervals import NEVER, Intervals, bounds
from optap.records import OVERHEADS, RANGES, RUNTIME_CALLS, STEPS, TRANSFERS
from optap.util.arrays import Flags, Integers

LONG_GAP_NS = 1_000_000  # from here on, the host is doing more than preparing the next launch

_TIMES = ("start_ns", "duration_ns")
SOURCE = ["file", "line", "module"]
_TASK_COLUMNS = (
    *("name", "op_type", *_TIMES, "device", "op", "call", "engine", "timing", "communication", "bytes", "pid"),
    *("context", "stream"),
    *("grid_x", "grid_y", "grid_z", "block_dim", "input_shapes", "input_dtypes", "output_shapes", "output_dtypes"),
)
_LAUNCHING = re.compile(r"Launch|EnqueueNDRange")
_BACK_TO_BACK_NS = 5_000  # queued tasks follow each other more closely than this


class ProcessActivity:
    def __init__(self, scope: Scope, process: ExaminedProcess, other_devices: Sequence[int] = ()) -> None:
        rank, pid, device = process
        self.rank, self.pid, self.device, self.scope = rank, pid, device, scope
        self.query = query = scope.query.within(Filter(ranks=(rank,)))

        def own(rows: pd.DataFrame) -> pd.DataFrame:
            return _in_order(rows[(rows["pid"] == pid) & rows.get("finished", True)])

        thread = (*_TIMES, "finished", "pid", "tid")
        self.tree = OpTree(
            query, *thread, "input_shapes", "input_dtypes", "input_values", "after_python", "self_ns", *SOURCE
        )
        self.ops = own(self.tree.ops)  # the index is each op's position in the tree
        self.top_ops = self.ops[self.tree.parents[self.ops.index] < 0]
        self.calls = own(read(query, RUNTIME_CALLS, "id", "name", "op", *thread))
        self.ranges = own(read(query, RANGES, "name", *thread))
        self.overheads = own(read(query, OVERHEADS, "name", "cause", "call", *_TIMES, "pid"))
        self.steps = own(read(query, STEPS, "step", *_TIMES, "pid", "tid", "source", "stage")).iloc[
            : None if scope.steps else 0
        ]

        tasks = read_tasks(query, *_TASK_COLUMNS)
        host_memory = read(query, TRANSFERS, "host_memory")["host_memory"]
        tasks["host_memory"] = pick_text(host_memory, np.maximum(np.arange(len(tasks)) - tasks["is_kernel"].sum(), -1))
        mine = tasks["pid"] == pid if device is None else tasks["device"].isin([device["device"], *other_devices])
        self._host_tasks = tasks.loc[~mine & (tasks["pid"] == pid) & (tasks["timing"] != "simulated"), list(_TIMES)]
        tasks = with_launches(query, tasks[mine & (tasks["timing"] != "enqueue")])
        self.tasks = _in_order(tasks.assign(op=self.tree.locate(tasks["op"]))).reset_index(names="row")

    @property
    def on_device(self) -> bool:
        return self.device is not None

    @property
    def begins_with_run(self) -> bool:
        return self.scope.begins_with_run

    @cached_property
    def on_cpu(self) -> bool:
        """Neither this nor `on_device` holds for a process whose device work was launched and not timed."""
        return not self.on_device and not matches(self.calls["name"], _LAUNCHING.search).any()

    @property
    def has_only_tasks(self) -> bool:
        """The host did the simulated device's work itself, so the gaps would not be there on a real one."""
        return self.device is not None and self.device["runtime"] == "simulator" and self.calls.empty

    @property
    def simulated(self) -> bool:
        return self.device is not None and bool(self.device["simulated"])

    @cached_property
    def is_projected(self) -> bool:
        """Whether the ops really ran on the CPU, and the kernels are what a simulated device would have run."""
        return self.simulated and len(self.ops) > 0 and not (self.tasks["call"] != MISSING).any()

    @cached_property
    def model(self) -> DeviceModel | None:
        if self.device is None:
            return None
        memory_bytes = int(self.device["memory_bytes"])
        return match_device(self.device["name"], None if memory_bytes == MISSING else memory_bytes)

    @cached_property
    def examined(self) -> Intervals:
        """The steps or, without any, all from the first record to the last; less what was not recorded or asked for."""
        if self.has_only_tasks:
            return self.busy
        whole = self.asked_for(Intervals.of(self.steps) if len(self.steps) else self._extent) - self.between_requests
        return whole - self._replaced() if self.is_projected else whole

    def asked_for(self, whole: Intervals) -> Intervals:
        """The part of some time that was recorded, and that the user's filter keeps."""
        asked, windows = self.scope.asked, self.scope.windows.frame
        if len(recorded := windows[windows["rank_id"] == self.rank]) and not self.scope.needs_no_windows:
            whole &= Intervals.of(recorded)
        if asked.span:
            whole &= Intervals.between(asked.span[:1], asked.span[1:])
        if asked.steps and not len(self.steps):
            whole &= Intervals.of(read(self.query, STEPS, *_TIMES))
        for names in asked.ranges:
            known = {name for name in self.ranges["name"].cat.categories if {name, unnumbered(name)} & {*names}}
            whole &= Intervals.of(self.ranges[self.ranges["name"].isin(known)])
        return whole

    def ranges_of(self, role: Role) -> pd.DataFrame:
        return self.ranges[matches(self.ranges["name"], matcher(role))]

    @cached_property
    def between_requests(self) -> Intervals:
        """A model that is run with no steps, loader or training may be a server's, which waits for its work."""
        ops, steps = self.top_ops, read(self.query, STEPS, *_TIMES, "source")  # whole or not
        is_loop = len(self.steps) or (steps["source"] != "decoding").any() or len(self.fetches)
        trains = self.in_optimizer.total_ns or matches(self.ops["name"], matcher(Role.BACKWARD)).any()
        if is_loop or trains or ops.empty:
            return NEVER
        # A range around most of the work is the server's, and not a request's.
        before, through = np.searchsorted(ops["start_ns"].to_numpy(), bounds(self.ranges))
        requests = self.ranges[(through - before) * 2 <= len(ops)]
        at_work = Intervals.of(ops) | Intervals.of(self.calls) | Intervals.of(requests) | Intervals.of(steps)
        gaps = self._extent - at_work
        is_wait = (gaps.ends - gaps.starts >= LONG_GAP_NS) & ~_is_steady_python(gaps, ops)
        if is_wait.sum() == 1 and ops["after_python"].isna().all():  # one pause in an imported trace shows no server
            return NEVER
        return Intervals(gaps.starts[is_wait], gaps.ends[is_wait]) - self.busy

    @cached_property
    def _extent(self) -> Intervals:
        everything = self.in_ops | Intervals.of(self.calls) | Intervals.of(self.ranges) | self.busy
        return Intervals.between(everything.starts[:1], everything.ends[-1:])

    def _replaced(self) -> Intervals:
        """The CPU's time in ops and collectives, of which a device would leave only the launches."""
        launch_ns = self.model.launch_call_ns if self.model else 0
        launches = Intervals.ending_at(self.tasks["start_ns"], np.full(len(self.tasks), launch_ns))
        work = self.in_ops | Intervals.of(self._host_tasks)
        return work - (launches | Intervals.of(self.fetches))

    @cached_property
    def fetches(self) -> pd.DataFrame:
        """The ranges in which a data loader was asked for a batch."""
        return self.ranges_of(Role.FETCH)

    @cached_property
    def batches(self) -> pd.DataFrame:
        """The ranges in which this rank's loader workers made a batch."""
        ranges = read(self.query, RANGES, "name", *_TIMES, "pid", "finished", only="finished")
        return ranges[matches(ranges["name"], matcher(Role.WORKER_BATCH))]

    @cached_property
    def busy(self) -> Intervals:
        return Intervals.of(self.tasks)

    @cached_property
    def kernels(self) -> pd.DataFrame:
        """Those that compute."""
        return self.tasks[self.tasks["is_kernel"] & ~self.tasks["communication"]]

    @cached_property
    def in_ops(self) -> Intervals:
        return Intervals.of(self.top_ops)

    @cached_property
    def knows_launches(self) -> bool:
        return bool(self.tasks["launched"].mean() >= 0.5)

    @cached_property
    def launching_threads(self) -> Integers:
        return np.unique(self.tasks.loc[self.tasks["launched"], "tid"].to_numpy())

    @cached_property
    def late_launches(self) -> pd.DataFrame:
        """A row per idle gap that the host caused: from `start_ns` until the `task` that ended it was queued.

        `lost_ns` is the part of it that is examined.
        """
        gaps = self.busy.gaps()
        if len(self.steps) and self.begins_with_run and len(self.tasks):
            gaps = Intervals(np.r_[self.steps["start_ns"].iloc[0], gaps.starts], self.busy.starts)
        tasks = np.searchsorted(self.tasks["start_ns"].to_numpy(), gaps.ends)
        if self.knows_launches:
            # Any task that was queued and had not begun, on whichever stream, shows that the host was ahead.
            launched = self.tasks["launched"].to_numpy()
            first_queued = np.minimum.accumulate(np.where(launched, self.tasks["launch_end_ns"], LATEST)[::-1])[::-1]
            queued = np.where(launched[tasks], np.minimum(first_queued[tasks], gaps.ends), gaps.starts)
        else:
            queued = gaps.ends - _BACK_TO_BACK_NS
        late = pd.DataFrame({"start_ns": gaps.starts, "duration_ns": queued - gaps.starts, "task": tasks})
        late = late[late["duration_ns"] > 0]
        return late.assign(lost_ns=self.examined.within(*bounds(late)))

    @cached_property
    def syncs(self) -> pd.DataFrame:
        """The calls in which a launching thread waited for the device. A copy to pageable memory always does."""
        tasks = self.tasks
        reading = tasks.loc[(tasks["name"] == "device_to_host") & (tasks["host_memory"] == "pageable"), "call"]
        blocking = locate(np.r_[read_syncs(self.query, "id")["id"], reading], self.calls["id"]) >= 0
        return self.calls[blocking & self.calls["tid"].isin(self.launching_threads)]

    @cached_property
    def in_optimizer(self) -> Intervals:
        return Intervals.of(self.ranges_of(Role.OPTIMIZER_STEP))

    @cached_property
    def compilations(self) -> pd.DataFrame:
        rows = read_compilations(self.scope.source)
        return rows[rows["pid"] == self.pid]

    @cached_property
    def lost_to_breaks(self) -> pd.DataFrame:
        """A row per interval that a graph break or a fallback costs this process."""
        lost = break_costs(self.query, self.compilations)
        return lost[lost["pid"] == self.pid]

    def called_op(self, ops: npt.ArrayLike) -> Integers:
        """For each op, the one that the program called: the outermost built-in operator around it, or else itself."""
        outermost = pick(self._outermost_built_in, ops)
        return np.where(outermost >= 0, outermost, ops)

    def op_names(self, ops: npt.ArrayLike) -> pd.Series[Any]:
        return pick_text(self.tree.ops["name"], ops)

    @cached_property
    def _outermost_built_in(self) -> Integers:
        return self.tree.nearest(self.tree.outermost(matches(self.tree.ops["name"], matcher(Role.BUILT_IN))))


def _in_order(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.sort_values("start_ns", kind="stable")


def _is_steady_python(gaps: Intervals, ops: pd.DataFrame) -> Flags:
    """The gaps in which the thread kept running, for about as long each time. A server that polls is not so regular."""
    following = ops[ops["after_python"].eq(True).to_numpy(np.bool_, na_value=False)]
    found = pd.DataFrame({"start_ns": gaps.ends, "length_ns": gaps.ends - gaps.starts}).merge(following, on="start_ns")
    lengths = found.groupby("name", observed=True)["length_ns"]
    is_steady = lengths.transform("quantile", 0.75) <= 3 * lengths.transform("quantile", 0.25)
    return np.isin(gaps.ends, found["start_ns"][is_steady])
