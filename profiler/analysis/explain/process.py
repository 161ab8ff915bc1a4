"""Follows the thread that drives a step to what it waits for: autograd's thread, a loader worker or a collective."""

from __future__ import annotations

import dataclasses
import warnings

import numpy as np
import pandas as pd

from optap.analysis.activity import ProcessActivity
from optap.analysis.explain.host import HostRecords
from optap.analysis.explain.pieces import (
    NONE,
    Cause,
    Details,
    covering,
    cut,
    has_cause,
    in_order,
    label,
    share_out,
)
from optap.analysis.explain.thread import OWN_LOAD, Threads
from optap.analysis.ranks import collective_calls
from optap.errors import OptapWarning
from optap.frameworks.framework import Role
from optap.frameworks.ops import matcher
from optap.query.filters import LATEST
from optap.query.grouping import Groups, matches, pick, sum_by
from optap.query.intervals import Intervals, bounds
from optap.query.phases import PHASES, Phases
from optap.query.steps import read_steps
from optap.records import RANGES
from optap.util.arrays import Integers

_LEAST_WEIGHT = 1e-4  # for a batch that had none of the larger causes
_REAL_WAIT_NS = 1_000_000  # even a batch that is ready takes some waiting to hand over


def host_pieces(
    activity: ProcessActivity, tid: int, during: pd.DataFrame, phases: Phases, details: Details
) -> tuple[pd.DataFrame, HostRecords]:
    whole, scope = Intervals.of(during), activity.scope
    batches = scope.overlapping(RANGES, activity.rank, whole, "name", "pid", "tid")
    batches = batches[matches(batches["name"], matcher(Role.WORKER_BATCH))]
    host = HostRecords(scope, activity.rank, whole | Intervals.of(batches))
    threads = Threads(activity, host, phases, details)

    backward = backward_passes(activity, tid)
    during = cut(during, backward)
    tids = pick(backward["tid"], covering(backward, during["start_ns"]), tid)
    pieces = in_order(*(threads.pieces(activity.pid, each, during[tids == each]) for each in {tid, *tids.tolist()}))
    fetches = activity.ranges_of(Role.FETCH_FROM_WORKERS)
    pieces = _with_workers(pieces, fetches[fetches["tid"] == tid], batches, threads, host, details)
    if not activity.on_device:
        pieces = _with_collectives(pieces, activity, host, details)
    return pieces, host


def backward_passes(activity: ProcessActivity, tid: int) -> pd.DataFrame:
    """When another thread ran a backward pass for this one: from its first op to its last, with its `tid`."""
    ops = activity.top_ops
    is_backward = matches(ops["name"], matcher(Role.BACKWARD_TASK))
    own = ops[ops["tid"] == tid]
    tasks = ops[is_backward & (ops["tid"] != tid) & ~ops["tid"].isin(activity.ranges_of(Role.OPTIMIZER_STEP)["tid"])]
    starts, ends = bounds(tasks)
    passes = Groups(tasks.assign(after=np.searchsorted(own["start_ns"].to_numpy(), starts)), ["tid", "after"])
    return passes.keys.assign(start_ns=passes.min(starts), duration_ns=passes.max(ends) - passes.min(starts))


def _with_workers(
    pieces: pd.DataFrame,
    fetches: pd.DataFrame,
    batches: pd.DataFrame,
    threads: Threads,
    host: HostRecords,
    details: Details,
) -> pd.DataFrame:
    """A wait has the causes of the whole making of its batch, since to shorten any part of that would shorten it."""
    if fetches.empty:
        return pieces
    # Of the batches that overlap a fetch, the awaited one was begun first.
    batches = batches.sort_values("start_ns", ignore_index=True).reset_index(names="batch")
    starts, ends = bounds(fetches)
    awaited = np.searchsorted(np.maximum.accumulate(bounds(batches)[1]), starts, "right")
    awaited = np.where(np.append(batches["start_ns"], LATEST)[awaited] < ends, awaited, NONE)
    pieces = cut(pieces, batches)
    fetch = covering(fetches, pieces["start_ns"])
    is_waiting = has_cause(pieces, Cause.BLOCKED, Cause.HOST) & (fetch >= 0)
    label(pieces, is_waiting, detail=details.code("the loader's workers"))
    # While no worker makes a batch, the wait is for one to start, or to send what it has made.
    in_making = covering(batches, pieces["start_ns"]) >= 0
    groups = np.where(is_waiting & in_making, pick(awaited, fetch), NONE)
    # A thread that lacks a core on its way to such a wait, often because a worker has it, only waits that much less.
    following = np.searchsorted(ends, pieces["start_ns"].to_numpy(), "right")
    waited_ns = sum_by(fetch[groups >= 0], pieces["duration_ns"].to_numpy()[groups >= 0], len(fetches) + 1)
    lacks_core = has_cause(pieces, Cause.PREEMPTED) | (pieces["detail"].to_numpy() == details.code(OWN_LOAD))
    is_hidden = lacks_core & in_making & (waited_ns[following] >= _REAL_WAIT_NS)
    groups = np.where(is_hidden, pick(np.append(awaited, NONE), following), groups)
    if (batches := batches[batches["batch"].isin(groups)]).empty:
        return pieces
    making = pd.concat(
        threads.pieces(int(own["pid"].iloc[0]), int(own["tid"].iloc[0]), own[["start_ns", "duration_ns", "batch"]])
        for _, own in batches.groupby(["pid", "tid"])
    )
    weights = _largest_first(making, host, int(pieces["duration_ns"][groups >= 0].sum()))
    pieces, takers = share_out(pieces, groups, making["batch"], weights)
    of_worker = {name: pick(making[name], takers) for name in ("cause", "detail", "op", "sample", "pid")}
    label(pieces, takers >= 0, phase=PHASES.index("data"), **of_worker)
    return pieces


def _largest_first(making: pd.DataFrame, host: HostRecords, waited_ns: int) -> Integers:
    """Weights that give the largest cause all that its removal would gain, and the next what is left of the wait.

    The rest of the workers' time is hidden behind the step, so a wait divided in proportion would understate the first.
    """
    lengths = making["duration_ns"].to_numpy()
    places = {name: pick(host.samples[name].cat.codes, making["sample"]) for name in ("file", "function")}
    has_place = has_cause(making, Cause.PYTHON, Cause.BLOCKED)
    topics = Groups(making.assign(**{name: codes * has_place for name, codes in places.items()}), ["cause", *places])
    workers = lengths.sum() / Intervals.of(making).total_ns  # that were busy at a time
    gains = pd.Series(topics.sum(lengths) / workers).sort_values(ascending=False)
    shares = ((waited_ns - (gains.cumsum() - gains)) / gains).clip(_LEAST_WEIGHT, 1).sort_index().to_numpy()
    weights: Integers = np.rint(lengths * shares[topics.codes]).astype(np.int64)
    return weights


def _with_collectives(
    pieces: pd.DataFrame, activity: ProcessActivity, host: HostRecords, details: Details
) -> pd.DataFrame:
    """A thread that waits for a collective on the CPU does so on a lock, in `wait` or at the end of a backward pass."""
    calls = activity.tasks[activity.tasks["communication"]]
    if calls.empty:
        return pieces
    pieces = cut(pieces, calls)
    found = covering(calls, pieces["start_ns"])
    in_call = pick(matches(activity.tree.ops["name"], matcher(Role.COLLECTIVE)), pieces["op"], 0) > 0
    waits = has_cause(pieces, Cause.BLOCKED, Cause.HOST) | (in_call & has_cause(pieces, Cause.COMPUTE))
    unrelated = host.of_samples(host.samples["blocked_in"].isin(["sleep", "file", "pipe", "child"]), pieces["sample"])
    unrelated |= (covering(activity.fetches, pieces["start_ns"]) >= 0) | (pieces["pid"] != activity.pid).to_numpy()
    names = pick(details.codes(calls["name"]), found)
    label(pieces, waits & (found >= 0) & ~unrelated, cause=Cause.COMMUNICATION, detail=names)
    return pieces


def with_stragglers(pieces: pd.DataFrame, activity: ProcessActivity, details: Details) -> pd.DataFrame:
    """The first part of each collective, until its last member had arrived, was a wait for that rank."""
    if not has_cause(pieces, Cause.COMMUNICATION).any():
        return pieces
    source, asked = activity.scope.source, activity.scope.asked
    everyone = source.with_filter(dataclasses.replace(source.row_filter, ranks=None, devices=None))
    query = activity.scope.query if asked.ranks is None and asked.devices is None else everyone
    with warnings.catch_warnings(action="ignore", category=OptapWarning):  # the scope cuts through some collectives
        calls = collective_calls(query, read_steps(query))
    own = calls[calls["device"].isin(activity.tasks["device"].unique()) & (calls["wait_ns"] > 0)]
    waits = own.assign(duration_ns=own["wait_ns"])
    pieces = cut(pieces, waits)
    found = covering(waits, pieces["start_ns"])
    ranks = details.codes(("rank " + waits["last_rank"].astype(str)).astype("category"))
    label(
        pieces, has_cause(pieces, Cause.COMMUNICATION) & (found >= 0), cause=Cause.STRAGGLER, detail=pick(ranks, found)
    )
    return pieces
