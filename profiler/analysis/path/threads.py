"""The threads of a process that take part in its steps, and where they wait for each other and for collectives."""

from __future__ import annotations

import numpy as np
import pandas as pd

from optap.analysis.activity import LONG_GAP_NS, ProcessActivity
from optap.analysis.explain.explanation import Explanation
from optap.analysis.explain.pieces import merged, rows_of
from optap.analysis.explain.process import backward_passes
from optap.analysis.path.lanes import Kind, Lane, Lanes
from optap.frameworks.framework import Role
from optap.query.filters import LATEST
from optap.query.grouping import Groups, pick
from optap.query.intervals import Intervals, bounds
from optap.util.arrays import Integers

_MOST_HELPERS = 8
_AT_WORK = 0.02  # of the time. A thread that does less is in the background
_EARLY_NS = 3_000_000
_WAITS_FOR_WORK = ["lock", "poll", "pipe"]


def link_backward(lanes: Lanes, activity: ProcessActivity, driver: Lane) -> dict[Lane, Intervals]:
    """The driver hands each backward pass to autograd's thread, and waits for it. Returns when each thread worked."""
    worked = {}
    for tid, passes in backward_passes(activity, driver.tid).groupby("tid"):
        lane, during = driver._replace(role="helper", tid=np.asarray(tid).item()), Intervals.of(passes)
        own, waits = lanes.during(lane, during), lanes.during(driver, during)
        lanes.wait(Kind.THREAD, np.r_[lanes.outset(lane), own.ends[:-1]], own.starts)
        lanes.link(Kind.THREAD, waits.starts - 1, own.starts)
        lanes.wait(Kind.THREAD, waits.starts - 1, waits.ends)
        lanes.link(Kind.THREAD, own.ends - 1, waits.ends)
        lanes.hand_over(waits.starts, own.starts, own.ends)
        worked[lane] = during
    return worked


def link_helpers(lanes: Lanes, found: Explanation, driver: Lane, examined: Intervals) -> dict[Lane, Intervals]:
    """Python threads that are handed work step after step, as through a queue or a future.

    Nothing says who woke whom. Such a thread is taken to be woken by the driver, and the driver, when it waits on a
    lock, by the one that worked for most of that wait.
    """
    samples, off_cpu, pieces = found.samples, found.off_cpu, found.pieces
    # With few samples, some waits have no known reason.
    on_lock = (pieces["detail"] == "lock") | (pieces["detail"].isna() & _waits_on_locks(samples, driver.tid))
    is_held = (pieces["cause"] == "blocked") & on_lock & ~pieces["worker"]
    held = _long(Intervals.of(pieces[is_held]) & examined - Intervals.of(found.activity.fetches))
    known = [lane.tid for lane in lanes.numbers if lane.pid == driver.pid]
    threads = {}
    candidates = helpers_among(samples, found.activity, known)
    for tid, own in samples[samples["tid"].isin(candidates)].groupby("tid"):
        asleep = off_cpu[(off_cpu["tid"] == tid) & (off_cpu["state"] == "blocked")]
        waiting = own[own["blocked_in"].isin(_WAITS_FOR_WORK)]
        exact = asleep[asleep["off_cpu_ns"] * 10 >= asleep["duration_ns"] * 9]
        exact = exact[Intervals.of(waiting).within(*bounds(exact)) * 2 > exact["duration_ns"]]
        busy = (Intervals.of(own) & examined) - Intervals.of(exact if len(exact) else waiting)
        takes_turns = 2 * len(busy.starts) > max(pieces["step"].nunique(), 2)
        wakes = busy.overlap_ns(held) * 2 > held.total_ns > _AT_WORK * examined.total_ns
        wakes = wakes and (len(candidates) == 1 or _follows(held, asleep, found.activity, tid))
        if wakes or (takes_turns and busy.total_ns > _AT_WORK * examined.total_ns):
            threads[driver._replace(role="helper", tid=np.asarray(tid).item())] = busy
    threads = dict(sorted(threads.items(), key=lambda item: -item[1].total_ns)[:_MOST_HELPERS])
    most_ns = np.max(
        [(held.ends - held.starts) // 2, *(it.within(held.starts, held.ends) for it in threads.values())], 0
    )
    for lane, busy in threads.items():
        worked, edges = lanes.during(lane, busy), lanes.at(lane, [examined.starts[0], examined.ends[-1]])
        idle = Intervals(edges[:1], edges[1:]) - worked
        is_woken = idle.ends < edges[1]
        lanes.wait(Kind.OUTSIDE, idle.starts[~is_woken], idle.ends[~is_woken])
        lanes.wait(Kind.THREAD, idle.starts[is_woken], idle.ends[is_woken])
        lanes.link(Kind.THREAD, lanes.at(driver, busy.starts)[worked.starts > edges[0]], idle.ends[is_woken])
        lanes.wrap(edges[1:], edges[:1])
        lanes.exits.append(edges[1:])
        ended = busy.within(held.starts, held.ends) == most_ns
        last_ns = np.minimum(held.ends[ended], pick(busy.ends, np.searchsorted(busy.starts, held.ends[ended]) - 1))
        lanes.wait(Kind.THREAD, *lanes.at(driver, [held.starts[ended], held.ends[ended]]))
        lanes.link(Kind.THREAD, lanes.at(lane, last_ns), lanes.at(driver, held.ends[ended]))
    return threads


def helpers_among(samples: pd.DataFrame, activity: ProcessActivity, known: list[int]) -> Integers:
    """The threads that run ops or the program's own code. A library's own, such as a queue's feeder, do not count."""
    samples = samples[(samples["pid"] == activity.pid) & ~samples["tid"].isin(known)]
    return np.unique(samples["tid"][samples["file"].notna() | samples["tid"].isin(activity.top_ops["tid"])].to_numpy())


def _waits_on_locks(samples: pd.DataFrame, tid: int) -> bool:
    return bool(((samples["tid"] == tid) & (samples["blocked_in"] == "lock")).any())


def _long(waits: Intervals) -> Intervals:
    is_long = waits.ends - waits.starts >= LONG_GAP_NS
    return Intervals(waits.starts[is_long], waits.ends[is_long])


def _follows(waits: Intervals, asleep: pd.DataFrame, activity: ProcessActivity, tid: object) -> bool:
    """Whether the waits mostly end just as that thread wakes, or finishes an op or a range."""
    ended = (bounds(rows[rows["tid"] == tid])[1] for rows in (asleep, activity.top_ops, activity.ranges))
    moments = np.concatenate([*ended])
    return bool(Intervals.between(moments, moments + LONG_GAP_NS).contains(waits.ends).mean() > 0.5)


def link_collectives(lanes: Lanes, found: Explanation, driver: Lane, tasks: pd.DataFrame) -> None:
    """On the CPU, where no call says that the thread waited. The explanation tells when it did."""
    activity, calls = found.activity, tasks[tasks["communication"]].sort_values("end", key=lambda it: it % lanes.stride)
    ends_ns, ends = bounds(calls)[1], calls["end"].to_numpy()
    waiting = rows_of(found.during("communication", "straggler"))
    if calls.empty:
        return
    if len(waiting):
        # One wait may be in several pieces, as when the thread woke between two collectives.
        marks = merged(*bounds(activity.ops[activity.ops["tid"] == driver.tid]), ends_ns)
        waits = Groups(waiting.assign(after=np.searchsorted(marks, waiting["start_ns"], "right")), ["after"])
        begun, ended = waits.min(waiting["start_ns"]), waits.max(bounds(waiting)[1])
        awaited = np.minimum(np.searchsorted(ends_ns, ended), len(calls) - 1)
        # The scheduler's records may end a wait a little early, or count its end as a wait for a core.
        done = np.maximum(ended, ends_ns[awaited])
        ran_ns = done - ended - found.during("preempted", "profiler").within(ended, done)
        ended = np.where(
            (ran_ns < _EARLY_NS) & (np.searchsorted(marks, ended) == np.searchsorted(marks, done)), done, ended
        )
        lanes.wait(Kind.COLLECTIVE, *lanes.at(driver, [begun, ended]))
        # Of several under way, it waited for the last that ended meanwhile. If none did, that end was recorded late.
        last = np.searchsorted(ends_ns, ended, "right") - 1
        awaited = np.where(pick(ends_ns, last) > begun, last, awaited)
        lanes.link(Kind.COLLECTIVE, ends[awaited], lanes.at(driver, ended))
    # One that was done in time was needed all the same: by the optimizer, or else by the end of the step.
    needs: Integers = merged(activity.ranges_of(Role.OPTIMIZER_STEP)["start_ns"], bounds(activity.steps)[1], [LATEST])
    needed = needs[np.searchsorted(needs, calls["start_ns"])]
    in_time = (ends_ns < needed) & (needed < LATEST)
    at = lanes.at(driver, needed[in_time])
    lanes.wait(Kind.DEADLINE, at - 1, at)
    lanes.link(Kind.DEADLINE, ends[in_time], at)
