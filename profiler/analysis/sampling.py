"""What part of a run under `--budget` was recorded, and totals for the whole run from that part."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from optap.analysis.windows import Windows
from optap.query.excerpts import event_stats
from optap.query.filters import Filter
from optap.query.intervals import Intervals
from optap.query.query import Query
from optap.records import KERNELS, OPS, RUNTIME_CALLS, STEPS, TRANSFERS
from optap.util.arrays import Integers
from optap.util.text import format_duration, plural

_TOTALS = {
    *("calls", "ops", "kernels", "flops", "bytes"),
    *("total_ns", "self_ns", "device_ns", "self_device_ns", "time_ns", "launch_ns"),
}
_MOST_PARTS, _LEAST_IN_A_PART, _MOST_THINNING = 8, 8, 30
_MOST_TOTAL = 2.0**63 - 1024

Analysis = Callable[..., pd.DataFrame]


class Sample(NamedTuple):
    query: Query  # the recorded part
    scale: float  # from that to the whole
    words: str  # such as "52 of 5,000 steps"


def sample_of(query: Query, *, evenly: bool = False) -> Sample:
    """The recorded steps or, if there are none, the windows of time."""
    steps = query.with_unrecorded_steps().table(STEPS)
    recorded, every = steps.filter(steps["recorded"].fill_null(True))["step"].to_numpy(), np.unique(steps["step"])
    numbers = _evened_out(np.unique(recorded), every) if evenly else np.unique(recorded)
    of_steps = f"{len(numbers):,} of {plural(len(every), 'step')}"
    if len(numbers):
        part = query.within(Filter(steps=tuple(numbers.tolist())))
        return Sample(part, len(steps) / np.isin(recorded, numbers).sum(), of_steps)
    stats = event_stats(query, [OPS, RUNTIME_CALLS, KERNELS, TRANSFERS])
    windows = Intervals.of(Windows(query).frame)
    if query.row_filter.span:
        windows &= Intervals.between(query.row_filter.span[:1], query.row_filter.span[1:])
    at_work = (windows.ends > stats.first_ns) & (windows.starts <= stats.last_ns)
    if not stats.events or not at_work.any():
        return Sample(query, 1, of_steps if len(steps) else "no part of this time")
    # Each window stands for the time until halfway to its neighbours, in which the program ran faster.
    gaps = np.r_[0, windows.starts[1:] - windows.ends[:-1], 0]
    recorded_ns, between_ns = (windows.ends - windows.starts)[at_work].sum(), (gaps[:-1] + gaps[1:])[at_work].sum() // 2
    slowdown = max(account.slowdown for account in query.info.budgets)
    words = f"{format_duration(recorded_ns)} of {format_duration(recorded_ns + between_ns)}"
    return Sample(query, 1 + between_ns * (1 + slowdown) / max(recorded_ns, 1), words)


def _evened_out(recorded: Integers, every: Integers) -> Integers:
    """More steps are recorded where they are cheap to record, and that part of the run must not count for more."""
    count = min(_MOST_PARTS, len(recorded) // _LEAST_IN_A_PART)
    if count < 2:
        return recorded
    parts = np.split(recorded, np.searchsorted(recorded, [part[0] for part in np.array_split(every, count)[1:]]))
    fewest = max(min(map(len, parts)), _LEAST_IN_A_PART, len(recorded) // count // _MOST_THINNING)
    most, draws = fewest + math.isqrt(fewest), np.random.default_rng(0)
    return np.sort(np.concatenate([draws.permutation(part)[:most] for part in parts]))


@functools.cache
def scaled(analysis: Analysis) -> Analysis:
    """For an analysis whose counts and totals grow with the run. Its result says by how much they were multiplied."""

    def of_whole_run(query: Query, **options: Any) -> pd.DataFrame:
        if not query.info.budgets:
            return analysis(query, **options)
        sample = sample_of(query, evenly=True)
        rows = analysis(sample.query, **options)
        for name in _TOTALS.intersection(rows.columns):
            rows[name] = (rows[name] * float(sample.scale)).round().clip(upper=_MOST_TOTAL).astype(rows[name].dtype)
        rows.attrs |= {"scale": float(sample.scale), "sample": sample.words}
        return rows

    return of_whole_run


def scaling_note(rows: pd.DataFrame) -> str | None:
    if rows.attrs.get("scale", 1) == 1:
        return None
    return f"counts and totals are estimates: {rows.attrs['scale']:,.1f} times those of {rows.attrs['sample']}"


def describe_cost(query: Query) -> list[str]:
    """On the host where it was highest."""
    account = max(query.info.budgets, key=lambda it: it.spent or 0)
    lines = []
    if account.spent is not None:
        own, budget = account.own_cpu_ns / account.elapsed_ns, account.budget * 100
        lines += [f"optap cost {account.spent:.2%}, with {own:.2%} in its own process; the budget is {budget:g}%"]
    if account.measured is not None and account.measured <= account.error:
        lines += [f"recorded steps were not measurably slower than the others (± {account.error:.1%})"]
    elif account.measured is not None:
        lines += [f"a recorded step took {account.measured:+.1%} ± {account.error:.1%} against the others, as measured"]
    return lines
