"""Tells a change between two runs from noise: that of their steps' times, and that of a busy machine."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from optap.query.columns import warn
from optap.util.arrays import Integers

_LARGE = 0.09  # so that a change of 10% that was measured a little low is still not `same`
_NEARLY_LARGE = 0.08  # the middle half of uneven steps can be a point or two off
_LEAST_HIDDEN_WORK = 0.05
_LARGE_IN_A_RUN = 0.2  # a whole run holds its start-up, which varies more than steps do
_MOSTLY = 0.75
_BETWEEN_RUNS = 0.03  # memory layout and clock speed last a whole run, so its steps cannot show them
_CLEAR_FACTOR, _PREEMPTION_NS = 1.5, 20_000_000  # for a single time, which has no variance
_STEPS_TO_TRIM = 5
_BATCHES = 10
_STALL_NS = 100_000_000
_LARGE_IN_STALLS = {1: 0.25, 0: 1.0}  # by how many of the slowest steps are left out
# Student's t at 99%, by degrees of freedom.
_T_99 = (31.82, 6.96, 4.54, 3.75, 3.36, 3.14, 3.0, 2.9, 2.82, 2.76, 2.72, 2.68, 2.65, 2.62, 2.6)
_LEAST_TIME_SLICE_NS, _STALL_FACTOR = 500_000, 3
_OPS_THAT_SHOW_DRIFT = 10
_NOTABLE_DRIFT, _MOST_DRIFT = 1.1, 1.5


class Mean(NamedTuple):
    """Of a series without some of its fastest and slowest values."""

    kept: Integers  # positions in the series
    ns: float
    variance: float
    freedom: int

    @classmethod
    def of(cls, times: Integers, cut: int) -> Mean:
        cut = cut if len(times) >= _STEPS_TO_TRIM else 0
        kept = np.argsort(times, kind="stable")[cut : len(times) - cut]
        share, batches = len(kept) / len(times), min(len(times), _BATCHES)
        # Yuen's variance of a trimmed mean. Noise comes in bursts, so neighbouring steps count as one sample.
        winsorized = np.clip(times, times[kept[0]], times[kept[-1]])
        means = [batch.mean() for batch in np.array_split(winsorized, batches)]
        variance = float(np.var(means, ddof=1)) / batches / share**2 if batches > 1 else math.inf
        return cls(kept, float(times[kept].mean()), variance, min(batches, len(kept)) - 1)


class Change(NamedTuple):
    a: Mean
    b: Mean
    has_slow_steps: bool = False  # they changed differently from the typical ones, so the means include them
    is_large_in_all: bool = False  # by the mean of every step

    @property
    def delta_ns(self) -> float:
        return self.b.ns - self.a.ns

    @property
    def noise_ns(self) -> float:
        """The largest change that two runs of the same code would plausibly show."""
        if math.isinf(variance := self.a.variance + self.b.variance):
            return max(self._of_shorter(_CLEAR_FACTOR - 1), _PREEMPTION_NS)
        spread = sum(side.variance**2 / side.freedom for side in (self.a, self.b))
        freedom = min(max(1, round(variance**2 / spread)), len(_T_99)) if spread else 1  # Welch's
        return self._of_shorter(_BETWEEN_RUNS) + _T_99[freedom - 1] * math.sqrt(variance)

    @property
    def is_clear(self) -> bool:
        return abs(self.delta_ns) > self.noise_ns

    def exceeds(self, share: float) -> bool:
        return abs(self.delta_ns) > self._of_shorter(share)

    def verdict(
        self, *, machine_ns: float = 0, preempted_ns: float = 0, known_ns: float = 0, is_whole_run: bool = False
    ) -> str:
        """The machine's speed may have caused one change, and its other programs another. `known_ns` is real."""
        sign = math.copysign(1, self.delta_ns)
        own_ns = abs(self.delta_ns) - max(0, sign * machine_ns)
        is_known = own_ns > self._of_shorter(_BETWEEN_RUNS) and sign * known_ns >= _MOSTLY * own_ns
        if is_known or own_ns - max(0, sign * preempted_ns) > self.noise_ns:
            return "slower" if sign > 0 else "faster"
        if is_whole_run:
            is_large = self.exceeds(_LARGE_IN_A_RUN if abs(self.delta_ns) > _PREEMPTION_NS else _CLEAR_FACTOR - 1)
            return "unclear" if is_large else "same"
        # A faster machine, or luck, may hide work that was added.
        room_ns = self.delta_ns - min(0, machine_ns) - min(0, preempted_ns) + self.noise_ns
        is_hidden = self._of_shorter(_LEAST_HIDDEN_WORK) < known_ns < room_ns
        is_half_explained = self.is_clear and own_ns > self._of_shorter(_LEAST_HIDDEN_WORK)
        is_large = self.exceeds(_NEARLY_LARGE if self.is_large_in_all else _LARGE)
        return "unclear" if is_large or is_hidden or is_half_explained else "same"

    def _of_shorter(self, share: float) -> float:
        return share * min(self.a.ns, self.b.ns)


def compare(a: Integers, b: Integers) -> Change:
    """By the middle half of the steps, which a busy machine disturbs least, unless the slow steps changed too."""
    typical = Change(Mean.of(a, len(a) // 4), Mean.of(b, len(b) // 4))
    wider = {cut: Change(Mean.of(a, cut), Mean.of(b, cut), True) for cut in _LARGE_IN_STALLS}
    most = wider[1]
    if abs(most.delta_ns - typical.delta_ns) > most.noise_ns or (most.is_clear and not typical.is_clear):
        return most
    for cut, change in wider.items():
        in_stalls_ns = abs(change.delta_ns - typical.delta_ns) * min(len(a), len(b))
        if not typical.is_clear and change.exceeds(_LARGE_IN_STALLS[cut]) and in_stalls_ns > _STALL_NS:
            return change
    return typical._replace(is_large_in_all=wider[0].exceeds(_LARGE))


def host_drift(rows: pd.DataFrame) -> float:
    """When most ops' host time changes alike on the same shapes, a busier machine is a likelier cause than the code."""
    ops = rows[(rows["kind"] == "op") & (rows["clock"] == "host") & (rows["time_a"] > 0) & (rows["time_b"] > 0)]
    ops = ops[ops["inputs_a"] == ops["inputs_b"]]
    if len(ops) < _OPS_THAT_SHOW_DRIFT:
        return 1
    factors = ((ops["time_b"] / ops["calls_b"]) / (ops["time_a"] / ops["calls_a"])).sort_values()
    # The many brief ops and the few costly ones must agree: a change in only one of the two is the code's.
    of_costly = factors.iloc[np.searchsorted(ops["time_a"][factors.index].cumsum(), ops["time_a"].sum() / 2)]
    drift = float(np.median([1, factors.median(), of_costly]))
    noise = float(np.clip(drift, 1 / _MOST_DRIFT, _MOST_DRIFT))
    if max(drift, 1 / drift) > _NOTABLE_DRIFT:
        part = "that" if noise == drift else f"{noise - 1:+.0%} of that"
        warn(f"most ops' host times changed by {drift - 1:+.0%}, and {part} counts as machine noise")
    return noise


def blamed_on_scheduler(rows: pd.DataFrame) -> pd.Series[bool]:
    """A thread pool that shares its cores waits a time slice in every parallel call, the fastest too.

    That shows as several ops with unchanged inputs, each slower by its own large factor.
    """
    on_host = rows["clock"] == "host"
    unchanged = on_host & (rows["kind"] == "op") & (rows["calls_a"] > 0) & (rows["inputs_a"] == rows["inputs_b"])
    unchanged &= (rows["calls_b"] - rows["calls_a"]).abs() <= (_NOTABLE_DRIFT - 1) * rows["calls_a"]
    ops = rows[unchanged & (rows["low_a"] > 0) & (rows["low_b"] > 0)]  # a few brief calls have no lower bound
    a, b = ops["time_a"] / ops["calls_a"], ops["time_b"] / ops["calls_b"]
    for slow, fast in ((a, b), (b, a)):
        factors = (slow / fast.clip(lower=1))[(slow - fast > _LEAST_TIME_SLICE_NS) & (slow > _STALL_FACTOR * fast)]
        if len(factors) > 1 and factors.max() > _NOTABLE_DRIFT * factors.min():
            warn("one run was stalled, as on a busy machine, so the host times of unchanged ops are not judged")
            return unchanged | (on_host & (rows["kind"] == "total"))
    return pd.Series(False, index=rows.index)


def preemption_ns(rows: pd.DataFrame) -> float:
    """How much more of a step B lost to other programs than A did. That lengthens a few calls of every op."""
    ops = rows[(rows["kind"] == "op") & (rows["clock"] == "host") & (rows["inputs_a"] == rows["inputs_b"])]
    if len(ops) < _OPS_THAT_SHOW_DRIFT:
        return 0
    # Beyond calls times their median. Without the op that changed most, which may have slow calls of its own.
    added = (ops["b_ns"] - ops["time_b"]) - (ops["a_ns"] - ops["time_a"])
    return float(added.sum() - added.iloc[added.abs().argmax()])
