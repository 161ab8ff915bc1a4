"""Each rank's step and peak of memory on its simulated device."""

from __future__ import annotations

import numpy as np
import pandas as pd

from optap.analysis.memory import memory_summary
from optap.analysis.scope import MOST_EXAMINED, choose_scope
from optap.analysis.step_times import timed_steps
from optap.frameworks.framework import Role
from optap.frameworks.ops import matcher
from optap.query.columns import MISSING, integer_frame, optional, read, warn
from optap.query.filters import PROCESS
from optap.query.grouping import matches
from optap.query.intervals import bounds
from optap.query.query import Query
from optap.records import DEVICES, OPS, RANGES, RUNTIME_CALLS, STEPS

_WITHOUT_SET_UP = {"simulated", "profiler", "label"}  # sources of steps
_FIGURES = ["rank_id", "step_ns", "steps", "peak_bytes", "memory_bytes"]


def prediction(query: Query) -> pd.DataFrame:
    devices = read(query, DEVICES, "device", "name", "simulated", "runtime", "memory_bytes", "stands_for", *PROCESS)
    devices = devices[devices["simulated"]]
    found, names = [], []
    if len(devices):
        scope = choose_scope(query, MOST_EXAMINED).query
        steps = _steps(query, scope, devices)
        pools = memory_summary(query)
        # A runtime's pool holds the framework's, with what that has cached and would give back.
        if (is_frameworks := pools["allocator"] == "pytorch").any():
            pools = pools[is_frameworks]
        peaks = pools[pools["allocator"] != "pinned"].groupby("device")["peak_bytes"].max()
        devices = devices.assign(peak_bytes=peaks.reindex(devices["device"], fill_value=MISSING).to_numpy())
        ranges = read(scope, RANGES, "name", "start_ns", "duration_ns", *PROCESS)
        batches = ranges[matches(ranges["name"], matcher(Role.WORKER_BATCH))]
        fullest = devices.sort_values(["rank_id", "peak_bytes"]).drop_duplicates("rank_id", keep="last")
        for device in fullest.to_dict("records"):
            rank = device["rank_id"]
            times = steps.loc[steps["rank_id"] == rank, "time_ns"]
            step_ns = usual_step_ns(times, batches[batches["rank_id"] == rank])
            figures = (step_ns, len(times), device["peak_bytes"], device["memory_bytes"])
            for each in range(rank, rank + max(1, device["stands_for"])):
                found.append((each, *figures))
                names.append(device["name"])
    rows = integer_frame(found, _FIGURES)
    is_known = (rows["peak_bytes"] != MISSING) & (rows["memory_bytes"] != MISSING)
    if any(producer.status.exit_status for producer in query.info.producers.values()):  # it may have needed more
        is_known &= (rows["steps"] > 0) | (rows["peak_bytes"] > rows["memory_bytes"])
    return rows.assign(
        **{name: optional(rows[name]) for name in ("step_ns", "peak_bytes", "memory_bytes")},
        fits=(rows["peak_bytes"] <= rows["memory_bytes"]).astype("boolean").where(is_known),
        name=pd.Categorical(names),
    )


def _steps(query: Query, scope: Query, devices: pd.DataFrame) -> pd.DataFrame:
    """Those that `explain` examines."""
    steps = timed_steps(scope)
    if steps.empty and len(steps := timed_steps(scope, _backward_rounds(scope))):
        warn("the program has no optimizer or data loader, so a step is the time from one backward pass to the next")
    steps = steps[steps["pid"].isin(devices["pid"])]
    if steps.empty:
        warn("the step is unknown, since the program took none: call optap.step() at the end of each")
    elif not query.stored_rows(RUNTIME_CALLS):
        warn("the step is unknown, since the session does not say when its kernels were launched")
        return steps[:0]
    elif (steps["step"] == 0).all() and not query.values(STEPS, "source") <= _WITHOUT_SET_UP:
        warn("there is only a first step. It is timed from its forward pass, and includes setting up the optimizer")
        steps = steps.assign(time_ns=steps["done_ns"] - _forward_starts(scope, steps))
        steps = steps[steps["time_ns"] < steps["done_ns"]]
    return steps


def _backward_rounds(scope: Query) -> pd.DataFrame:
    """As steps. A pass begins at the newest node of its graph."""
    ops = read(scope, OPS, "name", "autograd_sequence", "start_ns", *PROCESS, only="autograd_sequence")
    ops = ops[matches(ops["name"], matcher(Role.BACKWARD))].sort_values("start_ns")
    firsts = ops.assign(newest=ops.groupby("pid")["autograd_sequence"].cummax()).drop_duplicates(["pid", "newest"])
    starts = firsts.groupby("pid")["start_ns"]
    lengths = starts.shift(-1, fill_value=0) - firsts["start_ns"]
    rounds = firsts.assign(step=starts.cumcount() + 1, tid=MISSING, duration_ns=lengths)
    return rounds[lengths > 0].reset_index(drop=True)


def _forward_starts(scope: Query, steps: pd.DataFrame) -> pd.Series[int]:
    """The start of the earliest op that has a backward op, in each step's process, or 0."""
    ops = read(scope, OPS, "name", "autograd_sequence", "start_ns", "pid", only="autograd_sequence")
    is_backward = matches(ops["name"], matcher(Role.BACKWARD))
    firsts = ops[is_backward].groupby("pid")["autograd_sequence"].min()
    forward = ops[~is_backward & (ops["autograd_sequence"] == ops["pid"].map(firsts))]
    starts = forward.groupby("pid")["start_ns"].max().reindex(steps["pid"], fill_value=0)
    return starts.set_axis(steps.index)


def usual_step_ns(times: pd.Series[int], batches: pd.DataFrame) -> int:
    """The median. Workers that cannot keep up deliver together, so it is taken over rounds of a batch from each."""
    lives = batches.assign(end_ns=bounds(batches)[1]).groupby("pid").agg({"start_ns": "min", "end_ns": "max"})
    ended = np.searchsorted(np.sort(lives["end_ns"]), np.sort(lives["start_ns"]))
    workers = int((np.arange(len(lives)) + 1 - ended).max(initial=1))
    return int(times.rolling(min(workers, len(times))).mean().median()) if len(times) else MISSING
