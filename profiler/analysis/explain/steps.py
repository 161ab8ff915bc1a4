"""How long each explained step took, and what was different about the slowest."""

from __future__ import annotations

from typing import Any, NamedTuple

import pandas as pd

from optap.analysis.explain.host import LIBRARY_FRAME, OWN_FRAME
from optap.query.columns import MISSING
from optap.query.grouping import Groups

_LEAST_STEPS = 4
_SLOWER = 1.25  # times the median
_BEYOND_THE_SPREAD = 3  # times the distance from the lower quartile to the median


class SlowSteps(NamedTuple):
    times: pd.Series[int]  # by step, the slowest first
    extra_ns: int  # how much longer than the others they took, on average
    reason: pd.Series[Any]  # the piece's labels under which most of that fell
    reason_ns: int  # how much of `extra_ns` has that cause


def step_times(pieces: pd.DataFrame) -> pd.Series[int]:
    """By step. Empty without steps."""
    return pieces[pieces["step"] != MISSING].groupby("step")["duration_ns"].sum()


def standing_out(times: pd.Series[int]) -> pd.Series[int]:
    if len(times) < _LEAST_STEPS:
        return times.iloc[:0]
    median = times.median()
    return times[times > max(_SLOWER * median, median + _BEYOND_THE_SPREAD * (median - times.quantile(0.25)))]


def slow_steps(pieces: pd.DataFrame) -> SlowSteps | None:
    """None if no step stands out."""
    times = step_times(pieces)
    if (slow := standing_out(times)).empty:
        return None
    median = times.median()
    slow = slow[2 * (slow - median) >= slow.mean() - median]  # mild ones would water down those that stand out
    is_slow = pieces["step"].isin(slow.index).to_numpy()
    extra_ns = pieces["duration_ns"] * (is_slow / len(slow) - ~is_slow / (len(times) - len(slow)))
    by_cause = extra_ns.groupby(pieces["cause"], observed=True).sum()
    chosen = (pieces["cause"] == by_cause.idxmax()).to_numpy()
    kinds = Groups(pieces[chosen], ["cause", "phase", "worker", *OWN_FRAME, "detail", *LIBRARY_FRAME])
    reason = kinds.keys.iloc[kinds.sum(extra_ns[chosen]).argmax()]
    return SlowSteps(
        slow.sort_values(ascending=False), int(extra_ns.sum()), reason, int(min(by_cause.max(), extra_ns.sum()))
    )
