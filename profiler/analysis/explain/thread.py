"""Divides one thread's time among causes. Exact records come first, and samples decide only what those leave open."""

from __future__ import annotations

from enum import IntEnum
from functools import cached_property

import numpy as np
import numpy.typing as npt
import pandas as pd

from optap.analysis.activity import ProcessActivity
from optap.analysis.explain.host import HostRecords
from optap.analysis.explain.own_cost import cost_per_op_ns
from optap.analysis.explain.pieces import (
    CAUSES,
    NONE,
    Cause,
    Details,
    carve,
    covering,
    cut,
    has_cause,
    in_order,
    label,
    share_out,
)
from optap.frameworks.framework import Role
from optap.frameworks.ops import matcher
from optap.query.columns import MISSING
from optap.query.filters import LATEST
from optap.query.grouping import Groups, locate, matches, pick, sum_by
from optap.query.intervals import Intervals, bounds
from optap.query.phases import Phases
from optap.util.arrays import Flags, Integers

OWN_LOAD = "optap's process had the core"

RECORDING = "recording ops"

_ONE_WAIT = 0.98  # a row of `off_cpu` that is this full says when the thread was away, and not just how long
_PARALLEL_OP_NS = 100_000  # a shorter op is seldom worth dividing among threads
# Gaps of very different lengths are seldom the same code. But to be sampled can lengthen one by more than the first.
_LENGTHS_NS = (100_000, 1_000_000)
_PROBE_COMPILER = "optap/collectors/probe/compiler.py"
_AWAKE_IN_OPS = 0.5  # of the time. A pool's workers are, and a library's background threads are not


class _Zone(IntEnum):
    OUTSIDE = 0
    WRAPPER = 1  # in an op that may run Python: an autograd node with its hooks, a custom Function, a compiled region
    OPERATOR = 2


class _State(IntEnum):
    UNKNOWN = 0
    RUNNING = 1
    PREEMPTED = 2
    BLOCKED = 3


class Threads:
    """The threads of one rank's processes."""

    def __init__(self, activity: ProcessActivity, host: HostRecords, phases: Phases, details: Details) -> None:
        self._activity, self._host, self._phases, self._details = activity, host, phases, details
        tree = activity.tree
        ops = tree.ops.assign(op=np.arange(len(tree)), detail=details.codes(tree.ops["name"]))
        finished = ops["finished"].to_numpy()
        is_step = matches(ops["name"], matcher(Role.STEP))  # which older traces record as an op
        self._top_ops = ops[tree.outermost(finished & ~is_step)]
        is_operator = matches(ops["name"], matcher(Role.OPERATOR, Role.COLLECTIVE_CALL, Role.GENERATED))
        self._operators = ops[tree.outermost(is_operator & finished)]
        # Older versions of PyTorch mark compiling with ranges.
        compiling = ops[matches(ops["name"], matcher(Role.COMPILING))], activity.ranges_of(Role.COMPILING)
        self._compilations = pd.concat(rows[["start_ns", "duration_ns", "pid", "tid"]] for rows in compiling)

    def pieces(self, pid: int, tid: int, during: pd.DataFrame) -> pd.DataFrame:
        """Cuts `during`, and adds `phase`, `cause`, `detail`, `op`, `sample` and `pid`."""

        def own(rows: pd.DataFrame) -> pd.DataFrame:
            return rows[(rows["pid"] == pid) & (rows["tid"] == tid)]

        host = self._host
        top_ops, operators, off_cpu = own(self._top_ops), own(self._operators), own(host.off_cpu)
        is_exact = off_cpu["off_cpu_ns"] >= _ONE_WAIT * off_cpu["duration_ns"]
        stated = self._stated(pid, tid, own(self._compilations), own(host.collections))
        pieces = cut(during, top_ops, operators, own(self._activity.ranges), *stated)
        pieces = cut(pieces.assign(length=np.searchsorted(_LENGTHS_NS, pieces["duration_ns"])), off_cpu)
        at = pieces["start_ns"].to_numpy()
        pieces = pieces.assign(pid=pid, cause=NONE, detail=NONE, op=NONE, zone=int(_Zone.OUTSIDE))
        pieces["phase"] = self._phases.at(pieces[["start_ns", "pid"]].assign(rank_id=self._activity.rank, tid=tid))
        for zone, ops in ((_Zone.WRAPPER, top_ops), (_Zone.OPERATOR, operators)):
            found = covering(ops, at)
            label(pieces, found >= 0, zone=zone, op=pick(ops["op"], found), detail=pick(ops["detail"], found))
        for rows in stated:
            found = covering(rows, at)
            label(pieces, found >= 0, cause=pick(rows["cause"], found), detail=pick(rows["detail"], found))
        pieces["state"] = _states(at, off_cpu, is_exact)

        is_own = (host.samples["pid"] == pid) & (host.samples["tid"] == tid)
        pieces["asleep"] = pieces["state"] == _State.BLOCKED
        pieces["unknown"] = pieces["state"] == _State.UNKNOWN
        may_be_python = (pieces["zone"] != _Zone.OPERATOR) & (pieces["cause"] == NONE)
        lengths = pieces["length"] * may_be_python
        pieces = pieces.assign(length=lengths, brief=lengths < len(_LENGTHS_NS))
        alike = ["phase", "cause", "zone", "asleep", "unknown", "brief"]
        pieces = host.with_samples(pieces, is_own, [[*alike, "length", "detail"], alike], self._fits)
        pieces = self._with_summed_waits(pieces, off_cpu[~is_exact & (off_cpu["state"] == "blocked")])
        pieces = self._with_borrowed_samples(pieces)
        is_open = pieces["cause"].to_numpy() == NONE
        self._label_by_samples(pieces, is_open, bool(is_own.any()))
        pieces = _with_gil_wakeups(_with_unsampled_waits(pieces))
        pieces = self._with_preemption(pieces, pid, top_ops, off_cpu[~is_exact & (off_cpu["state"] == "preempted")])
        pieces = self._with_own_load(self._with_own_cost(pieces, top_ops), pid)
        return self._with_gil_holders(pieces, pid, tid).drop(
            columns=["zone", "state", "asleep", "unknown", "length", "brief"]
        )

    def _stated(self, pid: int, tid: int, compilations: pd.DataFrame, collections: pd.DataFrame) -> list[pd.DataFrame]:
        """Records that name their own cause. A later one overrules those before it."""
        activity, details = self._activity, self._details
        overheads = activity.overheads[activity.overheads["pid"] == pid]
        held_up = pick(activity.calls["tid"], locate(activity.calls["id"], overheads["call"]))
        overheads = overheads[np.isin(held_up, [tid, MISSING]) & (overheads["cause"] != "other")]
        causes = locate(CAUSES, overheads["cause"].astype(str))
        generations = "generation " + collections["generation"].astype(str)
        return [
            collections.assign(cause=int(Cause.GC), detail=details.codes(generations.astype("category"))),
            overheads.assign(cause=causes, detail=details.codes(overheads["name"])),
            compilations.assign(cause=int(Cause.COMPILE), detail=details.code("torch.compile")),
        ]

    def _fits(self, pieces: pd.DataFrame, positions: Integers) -> Flags:
        host, ops, states = self._host, self._activity.tree.ops, pieces["state"].to_numpy()
        runs, holds_gil = (
            host.of_samples(it, positions) for it in (host.samples["state"] == "running", host.samples["holds_gil"])
        )
        drops_gil = matches(ops["name"], matcher(Role.BUILT_IN)) & (ops["duration_ns"] >= _PARALLEL_OP_NS)
        in_such_op = (pick(drops_gil, pieces["op"], 0) > 0) & (pieces["cause"].to_numpy() == NONE)
        agrees = (states == _State.UNKNOWN) | (runs != (states == _State.BLOCKED))
        fits: Flags = agrees & ~(in_such_op & holds_gil)
        return fits

    def _with_summed_waits(self, pieces: pd.DataFrame, summed: pd.DataFrame) -> pd.DataFrame:
        """Samples say where the waits that are known only as sums were. This gives them the size that the sums say."""
        if summed.empty:
            return pieces
        rows, lengths = covering(summed, pieces["start_ns"]), pieces["duration_ns"].to_numpy()
        is_summed = (rows >= 0) & pieces["unknown"].to_numpy()
        covered_ns, off_ns = sum_by(rows[is_summed], lengths[is_summed], len(summed)), summed["off_cpu_ns"].to_numpy()
        least_ns = np.maximum(off_ns - (summed["duration_ns"].to_numpy() - covered_ns), 0).sum()
        any_waits = self._host.of_samples(self._host.samples["state"] != "running", pieces["sample"])
        waits = is_summed & any_waits
        seen_ns = lengths[waits].sum()
        missing_ns = np.clip(seen_ns, least_ns, np.minimum(off_ns, covered_ns).sum()) - seen_ns
        if self._activity.query.info.budgets and not self._activity.scope.steps:  # windows fall at random in the sums
            missing_ns = round((off_ns * (covered_ns / summed["duration_ns"].clip(lower=1))).sum()) - seen_ns
        pieces = pieces.assign(pool=Groups(pieces, ["phase", "cause", "zone", "brief"]).codes)
        if missing_ns > 0:
            takers, gives = pieces[any_waits], is_summed & ~waits & np.isin(pieces["pool"], pieces["pool"][any_waits])
        else:
            takers, gives = pieces[is_summed & ~waits], waits
        pieces, taken = carve(pieces, np.where(gives, 0, NONE), [abs(missing_ns)])
        moved, found = share_out(pieces[taken], pieces["pool"][taken], takers["pool"], takers["duration_ns"])
        return in_order(pieces[~taken], moved.assign(sample=pick(takers["sample"], found))).drop(columns="pool")

    def _with_borrowed_samples(self, pieces: pd.DataFrame) -> pd.DataFrame:
        """What no sample hit is divided as the like pieces that one did, whichever records told their state."""
        waits = pieces["asleep"] | self._host.of_samples(self._host.samples["state"] != "running", pieces["sample"])
        pools = Groups(pieces.assign(waits=waits), ["phase", "cause", "zone", "brief", "waits"]).codes
        is_sampled = pieces["sample"].to_numpy() != NONE
        if not (lacks := ~is_sampled & np.isin(pools, pools[is_sampled])).any():
            return pieces
        lenders = Groups(pieces.assign(pool=pools)[is_sampled], ["pool", "sample"])
        weights = lenders.sum(pieces["duration_ns"][is_sampled])
        shared, found = share_out(pieces[lacks], pools[lacks], lenders.keys["pool"], weights)
        return in_order(pieces[~lacks], shared.assign(sample=pick(lenders.keys["sample"], found)))

    def _label_by_samples(self, pieces: pd.DataFrame, is_open: Flags, is_sampled: bool) -> None:
        samples, zones = self._host.samples, pieces["zone"].to_numpy()

        def seen(test: pd.Series[bool] | Flags) -> Flags:
            return self._host.of_samples(test, pieces["sample"])

        # A compiled kernel keeps the GIL.
        in_python = seen(samples["holds_gil"] & ~matches(samples["library_file"], matcher(Role.GENERATED_FILE)))
        asleep = pieces["asleep"].to_numpy() | seen(samples["state"] == "blocked")
        pieces["asleep"] = asleep
        label(pieces, is_open, cause=Cause.COMPUTE)
        label(pieces, is_open & (zones == _Zone.OUTSIDE), cause=Cause.PYTHON if is_sampled else Cause.HOST)
        if self._activity.scope.is_unrecorded:  # native code may be an op
            label(pieces, is_open & (zones == _Zone.OUTSIDE) & ~in_python, cause=Cause.HOST)
        label(pieces, is_open & (zones == _Zone.WRAPPER) & in_python, cause=Cause.PYTHON)
        # On a lock, an operator waits for its own workers, who compute.
        on_other = seen(samples["blocked_in"].notna() & (samples["blocked_in"] != "lock"))
        reasons = pick(self._details.codes(samples["blocked_in"]), pieces["sample"])
        label(pieces, is_open & asleep & ((zones != _Zone.OPERATOR) | on_other), cause=Cause.BLOCKED, detail=reasons)
        builds = is_open & seen(matches(samples["python_stack"], lambda stack: _PROBE_COMPILER in stack))
        label(pieces, builds, cause=Cause.PROFILER, detail=self._details.code("building a probe, once"), sample=NONE)
        label(pieces, is_open & seen(samples["state"] == "gil"), cause=Cause.GIL, detail=NONE, op=NONE)
        label(pieces, is_open & (pieces["state"] == _State.PREEMPTED), cause=Cause.PREEMPTED, detail=NONE)

    def _with_preemption(
        self, pieces: pd.DataFrame, pid: int, top_ops: pd.DataFrame, summed: pd.DataFrame
    ) -> pd.DataFrame:
        """Adds the waits for a core that are known only as sums, and those of the threads that an op works with."""
        if len(summed):
            pieces = self._with_summed_preemption(pieces, summed)
        if len(waits := self._waits_of_pool(pid, top_ops)):
            pieces = cut(pieces, waits)
            # With many more workers than cores each is mostly asleep, and the op's own thread sleeps until they end.
            chances = (_chance_of_any(it, pieces["start_ns"].to_numpy()) for it in (waits, waits[waits["is_awake"]]))
            shares = np.where(pieces["asleep"], *chances) * has_cause(pieces, Cause.COMPUTE)
            shares *= pick(self._activity.tree.ops["duration_ns"], pieces["op"]) >= _PARALLEL_OP_NS
            pieces, taken = carve(pieces, np.arange(len(pieces)), np.rint(shares * pieces["duration_ns"]))
            label(pieces, taken, cause=Cause.PREEMPTED, detail=NONE)
        return pieces

    def _with_summed_preemption(self, pieces: pd.DataFrame, summed: pd.DataFrame) -> pd.DataFrame:
        """It goes first to where the thread was ready without the GIL at a place where it sleeps: it had just woken."""
        samples, scope, amounts = self._host.samples, self._activity.scope, summed["off_cpu_ns"].to_numpy()
        if scope.query.info.budgets and not scope.is_unrecorded:  # a sum is mostly of steps that are not examined
            shares = Intervals.of(pieces).within(*bounds(summed)) / summed["duration_ns"].clip(lower=1).to_numpy()
            amounts = np.rint(amounts * shares).astype(np.int64)
        stacks = samples["python_stack"]
        is_waking = ~samples["holds_gil"] & stacks.isin(stacks[samples["state"] == "blocked"])
        for only_waking in (True, False)[not is_waking.any() :]:
            gives = has_cause(pieces, Cause.COMPUTE, Cause.PYTHON, Cause.HOST)
            if only_waking:
                gives &= self._host.of_samples(is_waking, pieces["sample"]) & (pieces["zone"] == _Zone.OUTSIDE)
            pieces, taken = carve(pieces, np.where(gives, covering(summed, pieces["start_ns"]), NONE), amounts)
            label(pieces, taken, cause=Cause.PREEMPTED, detail=NONE)
            rows = covering(summed, pieces["start_ns"][taken])
            amounts = np.maximum(amounts - sum_by(rows, pieces["duration_ns"][taken], len(summed)), 0)
        return pieces

    def _waits_of_pool(self, pid: int, top_ops: pd.DataFrame) -> pd.DataFrame:
        """When the workers that an op divides its work among had no core, with the `share` of that time."""
        off_cpu, samples, in_ops = self._host.off_cpu, self._host.samples, Intervals.of(top_ops)
        known = np.r_[samples["tid"][samples["pid"] == pid].unique(), self._top_ops["tid"].unique()]
        native = off_cpu[(off_cpu["pid"] == pid) & ~off_cpu["tid"].isin(known)]
        native = native.assign(share=native["off_cpu_ns"] / native["duration_ns"].clip(lower=1))
        blocked = native[native["state"] == "blocked"]
        asleep_ns = (in_ops.within(*bounds(blocked)) * blocked["share"]).groupby(blocked["tid"]).sum()
        idle = asleep_ns.index[asleep_ns > (1 - _AWAKE_IN_OPS) * in_ops.total_ns]
        waits = native.assign(is_awake=~native["tid"].isin(idle))[native["state"] == "preempted"]
        # Of the ops during one long wait, only the last can have needed that worker: the others ended without it.
        starts, ends = bounds(waits)
        last_begun = pick(top_ops["start_ns"], covering(top_ops, ends), LATEST)
        starts = np.where(waits["share"] >= _ONE_WAIT, np.clip(last_begun, starts, ends), starts)
        return waits.assign(start_ns=starts, duration_ns=ends - starts)[ends > starts]

    def _with_own_cost(self, pieces: pd.DataFrame, top_ops: pd.DataFrame) -> pd.DataFrame:
        """Recording an outermost op costs time partly inside it and partly before it."""
        if not (self._cost_ns and len(top_ops)):
            return pieces
        top_ops = top_ops.sort_values("start_ns")
        following = np.searchsorted(bounds(top_ops)[1], pieces["start_ns"].to_numpy(), "right")
        running = has_cause(pieces, Cause.COMPUTE, Cause.PYTHON, Cause.HOST) & (following < len(top_ops))
        inside = pieces["zone"].to_numpy() != _Zone.OUTSIDE
        amounts = np.c_[np.full(len(top_ops), 0.5), self._ops_inside[top_ops["op"]] - 0.5].ravel() * self._cost_ns
        pieces, taken = carve(pieces, np.where(running, 2 * following + inside, NONE), amounts)
        label(pieces, taken, cause=Cause.PROFILER, detail=self._details.code(RECORDING), op=NONE, sample=NONE)
        return pieces

    def _with_own_load(self, pieces: pd.DataFrame, pid: int) -> pd.DataFrame:
        """Some of the waits for a core are for one that optap's own process had."""
        off_cpu = self._host.off_cpu
        waits = off_cpu[(off_cpu["pid"] == pid) & (off_cpu["profiler_percent"] > 0)]
        if waits.empty:
            return pieces
        shares = pick(waits["profiler_percent"], covering(waits, pieces["start_ns"]), 0) / 100
        amounts = np.rint(shares * has_cause(pieces, Cause.PREEMPTED) * pieces["duration_ns"])
        pieces, taken = carve(pieces, np.arange(len(pieces)), amounts)
        label(pieces, taken, cause=Cause.PROFILER, detail=self._details.code(OWN_LOAD), op=NONE, sample=NONE)
        return pieces

    def _with_gil_holders(self, pieces: pd.DataFrame, pid: int, tid: int) -> pd.DataFrame:
        """The line that helps is that of the thread which had the GIL, and it may have been collecting garbage."""
        if not (wants_gil := has_cause(pieces, Cause.GIL)).any():
            return pieces
        samples, collections = self._host.samples, self._host.collections
        collections = collections[(collections["pid"] == pid) & (collections["tid"] != tid)]
        waits = cut(pieces[wants_gil], collections)
        collecting = covering(collections, waits["start_ns"]) >= 0
        label(waits, collecting, cause=Cause.GC, detail=self._details.code("on another thread"))
        holders = (samples["pid"] == pid) & (samples["tid"] != tid) & samples["holds_gil"]
        waits = self._host.with_samples(waits, holders, [["cause"]])
        # With few samples, none may have been taken in a wait. Those nearest to the waits then name the holder.
        unknown = (waits["sample"] == NONE).to_numpy() & has_cause(waits, Cause.GIL)
        near_ns = Intervals.of(waits[unknown]).within(*bounds(samples))
        waits, nearest = share_out(waits, np.where(unknown, 0, NONE), np.where(holders, 0, NONE), near_ns)
        label(waits, nearest >= 0, sample=nearest)
        return in_order(pieces[~wants_gil], waits)

    @cached_property
    def _cost_ns(self) -> int:
        return cost_per_op_ns(self._activity)

    @cached_property
    def _ops_inside(self) -> Integers:
        return self._activity.tree.with_descendants(np.ones(len(self._activity.tree), np.int64))


def _with_unsampled_waits(pieces: pd.DataFrame) -> pd.DataFrame:
    """Waits that no sample hit are for the GIL as often as those that one did."""
    lengths, is_sampled = pieces["duration_ns"].to_numpy(), pieces["sample"].to_numpy() != NONE
    is_blocked, gil_ns = has_cause(pieces, Cause.BLOCKED), lengths[has_cause(pieces, Cause.GIL)].sum()
    if not gil_ns:
        return pieces
    unknown, share = is_blocked & ~is_sampled, gil_ns / (gil_ns + lengths[is_blocked & is_sampled].sum())
    pieces, taken = carve(pieces, np.where(unknown, 0, NONE), [share * lengths[unknown].sum()])
    label(pieces, taken, cause=Cause.GIL, detail=NONE, op=NONE)
    return pieces


def _with_gil_wakeups(pieces: pd.DataFrame) -> pd.DataFrame:
    """A thread that is woken to take the GIL often waits for the holder's core. That is part of the handover."""
    is_preempted = has_cause(pieces, Cause.PREEMPTED)
    before = np.maximum.accumulate(np.where(is_preempted, NONE, np.arange(len(pieces))))
    label(pieces, is_preempted & (pick(pieces["cause"], before) == Cause.GIL), cause=Cause.GIL, op=NONE)
    return pieces


def _states(moments: Integers, off_cpu: pd.DataFrame, is_exact: pd.Series[bool]) -> Integers:
    """Where a row only sums several waits, it is the samples that say when the thread was blocked."""
    is_blocked = off_cpu["state"] == "blocked"
    kinds = {
        _State.PREEMPTED: is_exact & ~is_blocked,
        _State.BLOCKED: is_exact & is_blocked,
        _State.UNKNOWN: ~is_exact & is_blocked,
    }
    found = [covering(off_cpu[chosen], moments) >= 0 for chosen in kinds.values()]
    # A new thread is not watched at once, so the lack of a row means nothing until its first.
    is_watched = moments >= (off_cpu["start_ns"].min() if is_blocked.any() else LATEST)
    return np.select([*found, is_watched], [*map(int, kinds), int(_State.RUNNING)], int(_State.UNKNOWN))


def _chance_of_any(waits: pd.DataFrame, moments: Integers) -> npt.NDArray[np.float64]:
    """That one or more of the waits is on at each moment, taking those that are known only as sums as independent."""
    logs = np.log1p(-waits["share"].to_numpy().clip(max=1 - 1e-12))
    edges, changes = np.concatenate(bounds(waits)), np.r_[logs, -logs]
    order = np.argsort(edges, kind="stable")
    sums = np.r_[0, np.cumsum(changes[order])][np.searchsorted(edges[order], moments, "right")]
    chances: npt.NDArray[np.float64] = np.clip(1 - np.exp(sums), 0, 1)
    return chances
