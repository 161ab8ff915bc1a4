"""The rule for memory that grows with every step. It costs no time, until the program runs out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from optap.advice.findings import Finding, sentences
from optap.analysis.memory import memory_timeline
from optap.query.columns import read
from optap.query.grouping import Groups
from optap.query.query import Query
from optap.records import DEVICES, MEMORY, STEPS
from optap.util.text import format_bytes, plural

_LEAST_STEPS = 4
_PARTS = 8
_LEAST_BYTES = 4 << 20
_LEAST_SHARE = 0.005  # of the memory in use
_MOST_POOLS = 64


def memory_growth(query: Query) -> Iterator[tuple[Finding, int, bool]]:
    """For the host and for the accelerators, the pool that grows fastest: its finding, rank, and if it is simulated."""
    steps = read(query, STEPS, "step", "rank_id", "pid", "start_ns", "duration_ns", "source").sort_values("start_ns")
    steps = steps[steps["source"] != "decoding"]  # the cache of keys and values grows with every token
    if len(steps) <= _LEAST_STEPS or _most_growth(read(query, MEMORY, "event", "bytes")) < _LEAST_BYTES:
        return
    levels = memory_timeline(query)
    devices = read(query, DEVICES, "device", "rank_id", "runtime", "memory_bytes", "simulated").set_index("device")
    devices = devices[~devices.index.duplicated()]
    pools = Groups(levels, ["device", "pid", "allocator", "sampled"])
    rises = levels["bytes"].groupby(pools.codes).agg(["first", "last"])
    fastest: dict[bool, tuple[float, Finding, pd.Series[Any]]] = {}
    for code in (rises["last"] - rises["first"]).nlargest(_MOST_POOLS).index:
        pool = pools.keys.iloc[code]
        if pool["device"] not in devices.index:
            continue
        device = devices.loc[pool["device"]]
        own_steps = steps[(steps["pid"] == pool["pid"]) & (steps["rank_id"] == device["rank_id"])]
        minimums = _minimums(levels[pools.codes == code], own_steps)
        on_host = device["runtime"] == "host"
        if (rate := _steady_rate(minimums)) > fastest.get(on_host, (0,))[0]:
            fastest[on_host] = rate, _finding(minimums, rate, device), device
    for _, finding, device in fastest.values():
        yield finding, int(device["rank_id"]), bool(device["simulated"])


def _most_growth(events: pd.DataFrame) -> int:
    """A bound that spares most runs the pairing of allocations with frees."""
    samples = events.loc[events["event"] == "sample", "bytes"]
    allocated = int(events.loc[events["event"] == "alloc", "bytes"].sum())
    return max(allocated, int(samples.max() - samples.min()) if len(samples) else 0)


def _minimums(levels: pd.DataFrame, steps: pd.DataFrame) -> pd.Series[int]:
    """The minimum in use in each step but the first. A sample that follows a step's end at once is that step's."""
    ends = (steps["start_ns"] + steps["duration_ns"]).to_numpy()
    position = np.searchsorted(ends, levels["start_ns"].to_numpy())
    inside = (position > 0) & (position < len(steps))
    return levels["bytes"][inside].groupby(steps["step"].to_numpy()[position[inside]]).min()


def _steady_rate(minimums: pd.Series[int]) -> float:
    """Bytes a step, or 0 unless growth goes on to the end. A cache that fills, or one jump, is no leak."""
    if len(minimums) < _LEAST_STEPS:
        return 0
    parts = np.array_split(np.arange(len(minimums)), min(_PARTS, len(minimums)))
    levels = np.array([minimums.iloc[part].min() for part in parts])
    rates = np.diff(levels) / np.diff([minimums.index[part[0]] for part in parts])
    rate, growth = float(np.median(rates)), levels[-1] - levels[0]
    steady = rates > rate / 4
    large = rate * (minimums.index[-1] - minimums.index[0]) >= max(_LEAST_BYTES, _LEAST_SHARE * levels[-1])
    return rate if large and growth > 0 and steady[-1] and steady.mean() >= 0.8 else 0


def _finding(minimums: pd.Series[int], rate: float, device: pd.Series[Any]) -> Finding:
    on_host = device["runtime"] == "host"
    first, last = int(minimums.iloc[0]), int(minimums.iloc[-1])
    room = int(device["memory_bytes"]) - last
    return Finding(
        "memory_growth",
        f"{'Host' if on_host else 'Device'} memory grows by {format_bytes(int(rate))} a step",
        sentences(
            f"The minimum in use per step rose steadily, from {format_bytes(first)} in step {minimums.index[0]} to "
            f"{format_bytes(last)} in step {minimums.index[-1]}.",
            room > 0 and f"At that rate it runs out in about {plural(int(float(f'{room / rate + 1:.2g}')), 'step')}.",
        ),
        "Unless a cache is meant to grow, look for tensors that outlive their step, such as losses or outputs appended "
        "to a list. Keep .item() or .detach() of just what is needed."
        + ("" if on_host else " optap report --by memory-holder names the ops that made them."),
        least_share=0,
    )
