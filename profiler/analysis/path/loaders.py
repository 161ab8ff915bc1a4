"""A loader's workers, and the queue of batches between them and the thread that fetches."""

from __future__ import annotations

import numpy as np
import pandas as pd

from optap.analysis.activity import LONG_GAP_NS, ProcessActivity
from optap.analysis.explain.pieces import NONE
from optap.analysis.path.lanes import Kind, Lane, Lanes
from optap.frameworks.framework import Role
from optap.frameworks.ops import matcher
from optap.query.filters import LATEST
from optap.query.grouping import matches, pick
from optap.query.intervals import Intervals, bounds
from optap.records import RANGES

_PREFETCHED = 2  # batches for each worker: PyTorch's default, taken where the times do not show the number
_SLOW_NS = 4_000_000
_HISTORY = 128  # fetches


def link_loader(lanes: Lanes, activity: ProcessActivity, driver: Lane, examined: Intervals) -> pd.DataFrame:
    """Returns the batches that the examined fetches got, some of which were made before them.

    Nothing records which fetch got which batch, but each takes one from the queue and asks for one more.
    """
    own = activity.ranges_of(Role.FETCH_FROM_WORKERS)
    if not (count := int((own["tid"] == driver.tid).sum())):
        return own[:0]
    period = Intervals.between(examined.starts[:1] - _HISTORY * examined.total_ns // count, examined.ends[-1:])
    rows = activity.scope.overlapping(RANGES, activity.rank, period, "name", "pid", "tid", "finished")
    rows = rows[rows["finished"]].sort_values("start_ns")
    fetches = rows[matches(rows["name"], matcher(Role.FETCH_FROM_WORKERS)) & (rows["tid"] == driver.tid)]
    batches = rows[matches(rows["name"], matcher(Role.WORKER_BATCH))]
    # Earlier epochs' workers may have made batches that nobody fetched.
    batches = batches[batches["pid"].isin(batches["pid"][bounds(batches)[1] >= examined.starts[0]])]
    batches = batches.take(np.argsort(bounds(batches)[1], kind="stable")).reset_index(drop=True)
    if batches.empty or fetches.empty:
        return batches[:0]
    (asked, got), (begun, made) = bounds(fetches), bounds(batches)
    free = pd.Series(made).groupby(batches["pid"]).shift(fill_value=0).to_numpy()
    workers = workers_at_once(batches)

    # A worker that was idle begins a batch when that is asked for. One that was busy had been asked earlier.
    numbers, last_fetch, ahead = np.arange(len(batches)), np.searchsorted(asked, begun) - 1, _PREFETCHED * workers
    was_idle = (begun - free >= LONG_GAP_NS) & (pick(got, last_fetch) > free)
    is_early = was_idle & (free > 0)
    # A fetch may wait for a batch that is made during it. With workers to spare, a short wait is a coincidence.
    soonest = np.searchsorted(got, made)
    waited_ns = made - np.append(asked, LATEST)[soonest]
    is_awaited = waited_ns > is_early * np.maximum(2 * LONG_GAP_NS, np.append(got, 0)[soonest] - made)
    awaited = np.full(len(fetches), NONE)
    awaited[soonest[is_awaited]] = numbers[is_awaited]
    # From one such wait to the next, each fetch takes the next batch. Counting no further forgets discarded ones.
    runs = np.cumsum(is_awaited & (np.diff(soonest, prepend=NONE) > 0))
    counted = pd.Series(soonest - numbers).groupby(runs).cummax().to_numpy() + numbers
    takers = np.maximum(
        soonest, np.where(is_early & ~is_awaited, last_fetch + ahead, counted.clip(max=last_fetch + ahead))
    )
    askers = np.where(was_idle, last_fetch, np.minimum(takers - ahead, last_fetch))

    inside = np.flatnonzero(examined.contains(asked))
    kept = np.flatnonzero(np.isin(takers, inside) | np.isin(numbers, awaited[inside]))
    if not len(kept):
        return batches[:0]
    kept = kept[np.argsort(takers[kept], kind="stable")]
    starts, ends, idle = np.zeros((3, len(batches)), np.int64)
    for pid, tid in batches.iloc[kept][["pid", "tid"]].drop_duplicates().to_numpy().tolist():
        lane, at = Lane("worker", activity.rank, pid, tid), np.sort(kept[batches["tid"].to_numpy()[kept] == tid])
        starts[at], ends[at] = lanes.at(lane, begun[at]), lanes.at(lane, made[at])
        idle[at] = np.r_[lanes.outset(lane) if was_idle[at[0]] else starts[at[0]] - 1, ends[at[:-1]]]
    is_known = np.isin(askers[kept], inside) | ~was_idle[kept]
    lanes.wait(Kind.REQUEST, idle[kept[is_known]], starts[kept[is_known]])
    lanes.wait(Kind.OUTSIDE, idle[kept[~is_known]], starts[kept[~is_known]])

    # A fetch asks for the next batch once it has its own, and the worker may begin before the fetch returns.
    requests = np.append(np.sort(begun[was_idle]), got.max() + 1)
    asks_ns = requests[np.searchsorted(requests[:-1], np.maximum(asked, pick(made, awaited)), "right")]
    is_prompt = got - asks_ns < LONG_GAP_NS * 10
    waits = lanes.at(driver, [asked, np.where(is_prompt, np.minimum(got, asks_ns - 1), got)])
    lanes.wait(Kind.BATCH, *waits[:, inside])
    taken, waiting = kept[np.isin(takers[kept], inside)], inside[awaited[inside] >= 0]
    lanes.link(Kind.BATCH, ends[np.r_[taken, awaited[waiting]]], waits[1, np.r_[takers[taken], waiting]])
    # A worker sends a batch from a second thread, which gets the GIL slowly if the first has gone on to the next.
    sent = np.searchsorted(made, got, "right") - 1
    next_batch = pd.Series(numbers).groupby(batches["pid"]).shift(-1, fill_value=NONE).to_numpy()
    following = pick(next_batch, sent)
    is_slow = (got - np.maximum(asked, pick(made, sent)) > _SLOW_NS) & np.isin(following, kept)
    is_slow &= (pick(begun - free, following) < _SLOW_NS) & (pick(begun, following) < got - LONG_GAP_NS)
    slow = inside[is_slow[inside]]
    progress = starts[following[slow]] + got[slow] - LONG_GAP_NS - begun[following[slow]]
    lanes.link(Kind.BATCH, progress, waits[1, slow])
    lanes.hand_over(waits[0, takers[taken]], starts[taken], ends[taken])
    now = kept[np.isin(askers[kept], inside)]
    lanes.link(Kind.REQUEST, waits[1, askers[now]], starts[now])

    # Repeated, the first batches would be asked for by the last fetches, and follow the last batches.
    early = kept[(askers[kept] < inside[0]) & (askers[kept] >= inside[0] - len(inside))]
    lanes.wrap(waits[1, inside[askers[early] - inside[0]]], starts[early])
    turn = min(workers, len(kept))
    lanes.wrap(ends[kept[: max(len(inside), turn)][-turn:]], starts[kept[:turn]])
    return batches.iloc[kept]


def workers_at_once(batches: pd.DataFrame) -> int:
    """Each epoch may have new ones."""
    starts, ends = (pd.Series(edge).groupby(batches["pid"].to_numpy()) for edge in bounds(batches))
    firsts, lasts = np.sort(starts.min()), np.sort(ends.max())
    return int((np.arange(1, len(firsts) + 1) - np.searchsorted(lasts, firsts, "right")).max(initial=0))
