"""Signs that the machine, and not the code, changed the host's times between two runs."""

from __future__ import annotations

import numpy as np
import pandas as pd

from optap.query.columns import warn

_LEAST_TIME_SLICE_NS, _STALL_FACTOR = 500_000, 3
_OPS_THAT_SHOW_DRIFT = 10
_NOTABLE_DRIFT, _MOST_DRIFT = 1.1, 1.5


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
    if max(drift, 1 / drift) > _NOTABLE_DRIFT:
        warn(f"most ops' host times changed by {drift - 1:+.0%}; up to {_MOST_DRIFT}x of that counts as machine noise")
    return float(np.clip(drift, 1 / _MOST_DRIFT, _MOST_DRIFT))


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
