"""Turns a running program's records into those of the predicted run. Each waits here until all before it has come."""

from __future__ import annotations

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from optap.collectors.simulator.programs.launched import LaunchedTasks
from optap.collectors.simulator.programs.shadow import ShadowDevices
from optap.collectors.simulator.timeline.clock import with_columns
from optap.collectors.simulator.timeline.host import EMULATION
from optap.collectors.simulator.timeline.timeline import Timeline
from optap.collectors.simulator.timeline.window import Window
from optap.frameworks.framework import Role
from optap.frameworks.ops import matcher
from optap.hardware.catalog import DeviceModel
from optap.plugins import Harvest
from optap.query.columns import read
from optap.query.filters import LATEST, PROCESS
from optap.query.grouping import locate, matches, pick
from optap.query.intervals import Intervals, bounds
from optap.records import DEVICES, KERNELS, OPS, RANGES, RUNTIME_CALLS, STEPS, SYNCS, TRANSFERS, Batch, Frame
from optap.util.arrays import Integers, int_array

_LAG_NS = 1_500_000_000  # by then a scope has ended, or is among the harvest's stuck ones
_ROUND_NS = 10**9
_MOST_HELD = 1 << 19  # rows
_MOST_WAITS = 64
_HANDS_ON = re.compile(r"aclnn|c10d::")  # ops whose task another thread records, maybe much later
_IN_ORDER = (OPS, RUNTIME_CALLS, KERNELS, TRANSFERS, SYNCS, RANGES)
_TIMES = ("start_ns", "duration_ns")
_SPANS = (Role.FETCH, Role.OPTIMIZER_STEP)  # ranges that say what the ops in them mean


class Predictor:
    def __init__(self, device: DeviceModel, stands_for: int | None = None) -> None:
        self.waits_for_optap: list[tuple[int, int]] = []  # a process, and a moment at which its ring was full
        self._stands_for = stands_for
        self._shadow, self._launched = ShadowDevices(device), LaunchedTasks(device)
        self._timeline = Timeline(device, is_emulated=True, keys=["pid"])  # a process may learn its rank late
        self._arrived, self._scheduled = Window(), Window()
        self._workers: set[int] = set()
        self._ended: list[tuple[int, int]] = []
        self._has_ops = self._has_steps = self._has_device = self._has_ended = False
        self._until_ns = self._round_ns = 0

    def rewrite(self, harvest: Harvest, now_ns: int, *, final: bool, workers: Collection[int] = ()) -> None:
        """`now_ns` is from before the harvest. `workers` holds the data loaders' processes."""
        self._note(harvest, now_ns, workers)
        for at, (frame, table) in enumerate(harvest.batches):
            if frame is DEVICES and self._stands_for:
                ranks = int_array(np.full(len(table), self._stands_for), table["simulated"].to_numpy())
                harvest.batches[at] = Batch(frame, with_columns(table, stands_for=ranks))
        if not self._has_ops:  # a program that calls the simulated runtime itself really waits for it
            return
        for batch in harvest.batches:
            if batch.frame.is_timed:
                self._arrived.add(batch)
        harvest.batches = [batch for batch in harvest.batches if not batch.frame.is_timed]
        self._take_out_waits()
        is_full = len(self._arrived) > _MOST_HELD
        if final or is_full or (not harvest.more and now_ns >= self._round_ns + _ROUND_NS):
            self._round_ns, moments = now_ns, {frame: self._moments(frame) for frame, _ in self._arrived}
            least_ns, until_ns = 0, LATEST if final else 0 if harvest.more else self._complete_until(harvest, now_ns)
            if is_full and not final:  # at least a quarter must go
                times = np.sort(np.concatenate([*moments.values()])) + 1
                least_ns, until_ns = int(times[len(times) // 4]), max(until_ns, int(times[3 * len(times) // 4]))
            self._schedule(harvest, moments, until_ns, self._cuts(until_ns, least_ns))
            must_empty = final or len(self._scheduled) > 2 * _MOST_HELD or (harvest.paused and not len(self._arrived))
            harvest.batches += self._timeline.advance(final=must_empty)
            harvest.batches += self._timeline.retime(self._scheduled, final=must_empty)
        harvest.holds_back |= len(self._arrived) + len(self._scheduled) > 0
        if final and not self._has_ended:
            self._has_ended = True
            harvest.warnings += self._shadow.coverage.warnings() + self._launched.coverage.warnings()

    def _note(self, harvest: Harvest, now_ns: int, workers: Collection[int]) -> None:
        self._workers.update(workers)
        self._ended += [(now_ns, process.pid) for process in harvest.processes if process.life != "alive"]
        for frame, table in harvest.batches:
            if frame in (OPS, DEVICES):  # so that no collective ends without a rank whose records are late
                self._timeline.ranks.update(table["rank_id"].unique().to_pylist())
            self._has_ops |= frame is OPS and len(table) > 0
            self._has_steps |= frame is STEPS and len(table) > 0
            self._has_device |= frame is DEVICES and any(runtime != "host" for runtime in table["runtime"].to_pylist())

    def _take_out_waits(self) -> None:
        """Each is emulation from the last op before it to the next, once that has arrived."""
        waits, self.waits_for_optap = self.waits_for_optap[-_MOST_WAITS:], []
        ops = read(self._arrived if waits else Window(), OPS, *_TIMES, *PROCESS)
        for pid, moment_ns in waits:
            own = ops[ops["pid"] == pid]
            edges = np.concatenate(bounds(own))
            before, after = edges[edges <= moment_ns], edges[edges > moment_ns]
            if not len(after):
                self.waits_for_optap.append((pid, moment_ns))
            elif len(before):
                times = {"start_ns": int(before.max()), "duration_ns": int(after.min() - before.max())}
                thread = {"rank_id": int(own["rank_id"].iloc[-1]), "pid": pid, "tid": pid}
                self._arrived.add(RUNTIME_CALLS.batch(1, id=0, name=EMULATION, finished=True, **times, **thread))

    def _schedule(self, harvest: Harvest, moments: dict[Frame, Integers], until_ns: int, cuts: dict[int, int]) -> None:
        window = Window()
        for frame, times in moments.items():
            ends = pick(
                [*cuts.values()], locate(np.array([*cuts], np.int64), self._arrived[frame]["rank_id"]), until_ns
            )
            window.add(self._arrived.take(frame, times < ends))
        self._until_ns = until_ns = max(self._until_ns, min(cuts.values(), default=until_ns))
        for rows in (window, self._arrived):
            self._timeline.take_preemption(rows)
        if self._has_device:
            self._launched.cost(window)
        else:
            self._shadow.add_launches(window, max(self._timeline.ranks, default=0) + 1, self._workers)
            self._shadow.move_memory(window, self._workers)
            harvest.batches.append(window.take(DEVICES))
        self._timeline.add(window, until_ns)
        for batch in window:
            self._scheduled.add(batch)
        for pid in (pid for seen_ns, pid in self._ended if seen_ns < until_ns):
            self._timeline.note_end((pid,))
            self._workers.discard(pid)
        self._ended = [end for end in self._ended if end[0] >= until_ns]

    def _moments(self, frame: Frame) -> Integers:
        """A call or a task goes with its op."""
        rows = self._arrived[frame]
        moments: Integers = rows["start_ns"].to_numpy()
        for column, of in (("call", RUNTIME_CALLS), ("op", OPS)):
            if frame in _IN_ORDER and column in rows.column_names:
                found = locate(self._arrived[of]["id"], rows[column].fill_null(-1))
                moments = np.where(found >= 0, pick(self._arrived[of]["start_ns"], found), moments)
        return moments

    def _complete_until(self, harvest: Harvest, now_ns: int) -> int:
        """The moment before which all has arrived."""
        # A model is built on the CPU before it is moved, so only a whole step shows that there will be no device.
        if not (self._has_device or self._has_steps or harvest.paused):
            return 0
        stuck = Window(harvest.stuck)
        scopes = (stuck[OPS], stuck[RUNTIME_CALLS], _ranges(stuck, *_SPANS, Role.WORKER_BATCH))
        opened = [np.asarray(rows["start_ns"]) for rows in scopes]
        return int(np.concatenate([*opened, _awaiting_tasks(self._arrived), [now_ns - _LAG_NS]]).min())

    def _cuts(self, until_ns: int, least_ns: int) -> dict[int, int]:
        """For each rank that is inside something at that moment, when it last was not, unless that is too early."""
        arrived, columns = self._arrived, (*_TIMES, *PROCESS)
        ops, tasks = read(arrived, OPS, *columns), read(arrived, KERNELS, "engine", *columns)
        ops = ops[~ops["pid"].isin(_ranges(arrived, Role.WORKER_BATCH)["pid"])]
        spans = (
            ops,
            read(arrived, RUNTIME_CALLS, *columns),
            tasks[tasks["engine"] == "cpu"],
            _ranges(arrived, *_SPANS),
        )
        cuts = {}
        for _, own in pd.concat(rows[list(columns)] for rows in spans).groupby("rank_id"):
            busy = Intervals.of(own)
            if busy.contains(until_ns) and (start_ns := busy.starts[np.searchsorted(busy.ends, until_ns)]) >= least_ns:
                cuts[int(own["rank_id"].iloc[0])] = int(start_ns)
        return cuts


def _ranges(window: Window, *roles: Role) -> pd.DataFrame:
    ranges = read(window, RANGES, "name", *_TIMES, *PROCESS)
    return ranges[matches(ranges["name"], matcher(*roles))]


def _awaiting_tasks(window: Window) -> Integers:
    """The starts of ops whose tasks are still to come. They come in order, so one that was overtaken has none."""
    ops, tasks = read(window, OPS, "id", "name", "start_ns", "pid"), read(window, KERNELS, "op")
    handing = ops[matches(ops["name"], _HANDS_ON.match)]
    answered = handing["start_ns"] * handing["id"].isin(tasks["op"])
    return np.asarray(handing["start_ns"][handing["start_ns"] > answered.groupby(handing["pid"]).transform("max")])
