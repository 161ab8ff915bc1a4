"""The rule for memory that grows with every step. It costs no time, until the program runs out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from optap.advice.findings import NO_SOURCE, Finding, listed, sentences
from optap.advice.timeline import source_of
from optap.analysis.holdings import describe_line
from optap.analysis.memory import memory_timeline
from optap.analysis.memory_lines import LEAST_LEAK_BYTES, LEAST_LEAK_SHARE, Growth, growths
from optap.query.columns import read
from optap.query.grouping import Groups
from optap.query.query import Query
from optap.records import DEVICES, MEMORY, STEPS
from optap.util.text import format_bytes, plural

_LEAST_STEPS = 4
_PARTS = 8
_MOST_POOLS = 64
_LINES_NAMED = 3
# A pool that grows up to this many times as fast as its tensors has no other leak. A runtime's grows by whole segments.
_OVERHEADS = {"malloc": 1.25, "pytorch": 1.1}


class _Leak(NamedTuple):
    device: int
    pid: int
    rate: float
    minimums: pd.Series[int]
    allocator: str = "pytorch"


def memory_growth(query: Query) -> Iterator[tuple[Finding, int, bool]]:
    """For the host and for the accelerators, the pool that grows fastest: its finding, rank, and if it is simulated."""
    steps = read(query, STEPS, "step", "rank_id", "pid", "start_ns", "duration_ns", "source").sort_values("start_ns")
    steps = steps[steps["source"] != "decoding"]  # the cache of keys and values grows with every token
    if len(steps) <= _LEAST_STEPS:
        return
    devices = read(query, DEVICES, "device", "rank_id", "runtime", "memory_bytes", "simulated").set_index("device")
    devices = devices[~devices.index.duplicated()]
    by_line = {(growth.device, growth.pid): growth for growth in growths(query) if growth.by_step}
    leaks = [_Leak(*place, growth.rate, growth.floors) for place, growth in by_line.items() if growth.is_leak]
    by_tensors = {(leak.device, leak.pid): leak.rate for leak in leaks}
    for leak in _growing_pools(query, steps, devices):
        if leak.rate > _OVERHEADS.get(leak.allocator, 2) * by_tensors.get((leak.device, leak.pid), 0):
            leaks.append(leak)
    leaks = sorted((leak for leak in leaks if leak.device in devices.index), key=lambda leak: leak.rate)
    for leak in {devices["runtime"][leak.device] == "host": leak for leak in leaks}.values():
        device = devices.loc[[leak.device]].iloc[0]
        finding = _finding(leak, device, by_line.get((leak.device, leak.pid)))
        yield finding, int(device["rank_id"]), bool(device["simulated"])


def _growing_pools(query: Query, steps: pd.DataFrame, devices: pd.DataFrame) -> Iterator[_Leak]:
    if _most_growth(read(query, MEMORY, "event", "bytes")) < LEAST_LEAK_BYTES:
        return
    levels = memory_timeline(query)
    pools = Groups(levels, ["device", "pid", "allocator", "sampled"])
    rises = levels["bytes"].groupby(pools.codes).agg(["first", "last"])
    for code in (rises["last"] - rises["first"]).nlargest(_MOST_POOLS).index:
        pool = pools.keys.iloc[code]
        own_steps = steps[(steps["pid"] == pool["pid"]) & (steps["rank_id"] == devices["rank_id"].get(pool["device"]))]
        minimums = _minimums(levels[pools.codes == code], own_steps)
        if rate := _steady_rate(minimums):
            yield _Leak(pool["device"], pool["pid"], rate, minimums, pool["allocator"])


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
    large = rate * (minimums.index[-1] - minimums.index[0]) >= max(LEAST_LEAK_BYTES, LEAST_LEAK_SHARE * levels[-1])
    return rate if large and growth > 0 and steady[-1] and steady.mean() >= 0.8 else 0


def _finding(leak: _Leak, device: Any, growth: Growth | None) -> Finding:
    minimums, lines = leak.minimums, _by_own_line(growth.lines) if growth else []
    is_heap = leak.allocator == "malloc"
    first, last = int(minimums.iloc[0]), int(minimums.iloc[-1])
    room = int(device["memory_bytes"]) - last
    where = "Host" if device["runtime"] == "host" else "Device"
    own = next((line for line in lines if isinstance(line["file"], str)), None)
    return Finding(
        "memory_growth",
        f"{where} memory grows by {format_bytes(round(leak.rate))} a step",
        sentences(
            f"The minimum in use per step rose steadily, from {format_bytes(first)} in step {minimums.index[0]} to "
            f"{format_bytes(last)} in step {minimums.index[-1]}.",
            lines and f"Each step keeps {listed([_kept(line) for line in lines[:_LINES_NAMED]])}.",
            len(lines) > _LINES_NAMED and f"So do {plural(len(lines) - _LINES_NAMED, 'more line')}.",
            is_heap
            and growth
            and "The rest is on the heap, as are Python's objects and the autograd graph that a kept tensor holds.",
            room > 0
            and f"At that rate it runs out in about {plural(int(float(f'{room / leak.rate + 1:.2g}')), 'step')}.",
        ),
        "Unless a cache is meant to grow, look for tensors that outlive their step, such as losses or outputs appended "
        "to a list. Keep .item() or .detach() of just what is needed. "
        + (
            "optap report --by memory-line lists the lines that made them."
            if lines
            else "If they are no tensors, look at other objects that are kept."
            if is_heap
            else "optap report --by memory-holder names the ops that made them."
        ),
        source=source_of(pd.Series(own)) if own else NO_SOURCE,
        least_share=0,
    )


def _by_own_line(lines: pd.DataFrame) -> list[dict[Any, Any]]:
    """Fastest first. One that grows at several places in libraries names none of them."""
    own = Groups(lines.assign(alone=np.where(lines["file"].isna(), lines.index, -1)), ["file", "line", "alone"])
    sums = lines[["rate", "block_rate"]].groupby(own.codes).sum()
    rows = lines.take(own.last_by(lines["rate"])).reset_index(drop=True)
    rows = rows.assign(**dict(sums), library_file=rows["library_file"].where(own.sum(1) == 1))
    return rows.sort_values("rate", ascending=False, kind="stable").to_dict("records")


def _kept(line: dict[Any, Any]) -> str:
    blocks = f" in {plural(round(line['block_rate']), 'tensor')}" if line["block_rate"] >= 0.9 else ""
    return f"{format_bytes(round(line['rate']))}{blocks} from {describe_line(line)}"
