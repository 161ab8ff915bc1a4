"""What changed between two runs, beyond what would change between two runs of the same code."""

from __future__ import annotations

import numpy as np
import pandas as pd

from optap.analysis.columns import read, warn
from optap.analysis.estimates import AMOUNTS, KEYS, estimate, paired_variance, read_calls
from optap.analysis.grouping import ratio
from optap.analysis.kernel_names import short_names
from optap.analysis.limits import Limit
from optap.analysis.steps import read_steps
from optap.analysis.summaries import KERNEL_NAMES, OP_NAMES
from optap.analysis.view import View
from optap.records import DEVICES, KERNELS, OPS

TOTAL = "(total)"

# A smaller change, as a share of all time on its clock, is not worth anyone's attention.
_NOTABLE_SHARE = {"device": 0.001, "host": 0.01}
_STANDARD_ERRORS = 3
_GLARING = 1.5
_MORE_WORK = {"calls": 1.5, "time": 1.25}
_LEAST_TIME_SLICE_NS, _STALL_FACTOR = 500_000, 3
_STEPS_TO_SPARE_THE_FIRST = 3
_OPS_THAT_SHOW_DRIFT = 10
_NOTABLE_DRIFT, _MOST_DRIFT = 1.1, 1.5


def diff(before: View, after: View) -> pd.DataFrame:
    views = [before, after]
    crosses_vendors = _compare_devices(before, after)
    limits = [Limit(views, OP_NAMES, "op names"), Limit(views, KERNEL_NAMES, "kernel names")]

    def with_few_names(view: View) -> View:
        return limits[1].applied(limits[0].applied(view))

    op_names = [with_few_names(view).values(OPS, "name") for view in views] if crosses_vendors else []
    shared_ops = op_names[0] & op_names[1] if op_names else None
    views, units = _same_amount_of_work(views)
    calls = [read_calls(with_few_names(view), shared_ops) for view in views]
    a, b = (_per_unit(estimate(own), count) for own, count in zip(calls, units, strict=True))
    comparable = _measured(a) & _measured(b)
    if crosses_vendors and all(op_names):
        comparable.discard(("kernel", "device"))
    for clock in sorted({clock for _, clock in _measured(a) | _measured(b)} - {clock for _, clock in comparable}):
        warn(f"only one of the two has {clock} times, so those are not compared")

    sides = [_with_totals(side).set_index(KEYS).astype(np.float64) for side in (a, b)]
    rows = sides[0].add_suffix("_a").join(sides[1].add_suffix("_b"), how="outer")
    rows = rows.fillna(0).reset_index()
    paired = paired_variance(*calls) if units[0] == units[1] else None
    rows["variance"] = _variance_of_change(rows, paired)
    of_ops = rows["kind"].replace("total", "op")
    rows = rows[pd.MultiIndex.from_arrays([of_ops, rows["clock"]]).isin(list(comparable))]
    return _result(rows)


def regressions(changes: pd.DataFrame, above_percent: float) -> pd.DataFrame:
    """New and gone rows count through their total, so a kernel that was only renamed is no regression."""
    return changes[(changes["change"] == "slower") & (changes["percent"] > above_percent)]


def _variance_of_change(rows: pd.DataFrame, paired: pd.DataFrame | None) -> pd.Series[float]:
    variance = rows["variance_a"] + rows["variance_b"]
    if paired is not None:
        variance = variance.clip(upper=rows.merge(paired, how="left", on=KEYS)["paired_variance"].astype(np.float64))
    of_all_ops = variance.where(rows["kind"] == "op", 0).groupby(rows["clock"]).transform("sum")
    return variance.where(rows["kind"] != "total", of_all_ops)


def _result(rows: pd.DataFrame) -> pd.DataFrame:
    a_ns, b_ns = (rows[name].round().astype(np.int64) for name in ("time_a", "time_b"))
    totals = rows[rows["kind"] == "total"].set_index("clock")
    threshold = totals[["time_a", "time_b"]].min(axis=1) * pd.Series(_NOTABLE_SHARE)
    notable = (b_ns - a_ns).abs() >= rows["clock"].map(threshold).astype(np.float64)
    drift = np.where(rows["clock"] == "host", _host_drift(rows), 1)
    chance = _STANDARD_ERRORS * np.sqrt(rows["variance"])
    slower = rows["low_b"] - chance > rows["high_a"] * np.maximum(drift, 1)
    faster = rows["high_b"] + chance < rows["low_a"] * np.minimum(drift, 1)
    verdicts = {
        "new": rows["calls_a"] == 0,
        "gone": rows["calls_b"] == 0,
        "unclear": notable & (slower | faster) & _blamed_on_scheduler(rows),
        "slower": notable & (slower | _called_more(rows, "b", "a")),
        "faster": notable & (faster | _called_more(rows, "a", "b")),
    }
    # Collectives wait for other ranks, so their spread can hide even a glaring change. That is not "same".
    glaring = notable & (rows["clock"] == "device") & (np.maximum(a_ns, b_ns) > _GLARING * np.minimum(a_ns, b_ns))
    otherwise = np.where(glaring, "unclear", "same")
    short = short_names(rows.loc[rows["kind"] == "kernel", "name"])
    result = rows[["name", "kind", "clock"]].assign(
        change=np.select(list(verdicts.values()), list(verdicts), otherwise),
        a_ns=a_ns,
        b_ns=b_ns,
        delta_ns=b_ns - a_ns,
        percent=100 * ratio(b_ns - a_ns, a_ns),
        a_calls=rows["calls_a"],
        b_calls=rows["calls_b"],
        short_name=rows["name"].map(short).where(rows["kind"] == "kernel", rows["name"]),
    )
    section = result["kind"].map({"total": 0, "op": 1, "kernel": 2})
    order = np.lexsort((-result["delta_ns"].abs(), result["clock"] == "host", section))
    texts = dict.fromkeys(["name", "kind", "clock", "change", "short_name"], "category")
    return result.take(order).reset_index(drop=True).astype(texts)


def _called_more(rows: pd.DataFrame, more: str, fewer: str) -> pd.Series[bool]:
    """Counts have no noise, so many more calls of the same shapes are more work however wide the spread."""
    grew = [rows[f"{amount}_{more}"] >= factor * rows[f"{amount}_{fewer}"] for amount, factor in _MORE_WORK.items()]
    same_shapes = (rows["kind"] != "total") & (rows["inputs_a"] == rows["inputs_b"])
    return same_shapes & grew[0] & grew[1] & (rows[f"calls_{more}"] - rows[f"calls_{fewer}"] >= 1)


def _host_drift(rows: pd.DataFrame) -> float:
    """When most ops' host time changes alike, a busier machine is a likelier cause than the code."""
    ops = rows[(rows["kind"] == "op") & (rows["clock"] == "host") & (rows["time_a"] > 0) & (rows["time_b"] > 0)]
    if len(ops) < _OPS_THAT_SHOW_DRIFT:
        return 1
    drift = float(((ops["time_b"] / ops["calls_b"]) / (ops["time_a"] / ops["calls_a"])).median())
    if max(drift, 1 / drift) > _NOTABLE_DRIFT:
        warn(f"the median op's host time changed by {drift - 1:+.0%}; up to {_MOST_DRIFT}x is put down to the machine")
    return float(np.clip(drift, 1 / _MOST_DRIFT, _MOST_DRIFT))


def _blamed_on_scheduler(rows: pd.DataFrame) -> pd.Series[bool]:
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


def _compare_devices(before: View, after: View) -> bool:
    """Says when the devices differ, and returns whether their vendors do."""
    a, b = _devices_used(before), _devices_used(after)
    if a and b and a != b:
        first, second = (", ".join(sorted(name for _, name in side)) for side in (a, b))
        warn(f"the devices differ: {first} against {second}")
    return bool(a and b) and {vendor for vendor, _ in a} != {vendor for vendor, _ in b}


def _devices_used(view: View) -> set[tuple[str, str]]:
    devices = read(view, DEVICES, "device", "vendor", "name", "simulated", "runtime")
    accelerators = devices[devices["runtime"] != "host"]
    devices = accelerators if len(accelerators) else devices
    used = devices[devices["device"].isin(view.values(KERNELS, "device"))]
    return {
        (row["vendor"], "simulated " * row["simulated"] + row["vendor" if row["name"] in ("", "unknown") else "name"])
        for row in (used if len(used) else devices).to_dict("records")
    }


def _same_amount_of_work(views: list[View]) -> tuple[list[View], list[int]]:
    """Runs of unequal length are compared per step, leaving out the first, which holds the warm-up."""
    steps = [read_steps(view)["step"] for view in views]
    if len(steps[0]) == len(steps[1]) or not all(map(len, steps)):
        return views, [1, 1]
    warn(f"the runs have {len(steps[0]):,} and {len(steps[1]):,} steps over all ranks, so times and calls are per step")
    if all(numbers.nunique() >= _STEPS_TO_SPARE_THE_FIRST for numbers in steps):
        steps = [numbers[numbers > numbers.min()] for numbers in steps]
    return [view.in_steps(numbers.unique()) for view, numbers in zip(views, steps, strict=True)], [*map(len, steps)]


def _per_unit(estimates: pd.DataFrame, units: int) -> pd.DataFrame:
    return estimates.assign(**{name: estimates[name] / units ** (2 if name == "variance" else 1) for name in AMOUNTS})


def _with_totals(estimates: pd.DataFrame) -> pd.DataFrame:
    totals = estimates[estimates["kind"] == "op"].groupby("clock", as_index=False)[AMOUNTS].sum()
    return pd.concat([estimates, totals.assign(kind="total", name=TOTAL)])


def _measured(estimates: pd.DataFrame) -> set[tuple[str, str]]:
    return set(estimates[["kind", "clock"]].drop_duplicates().itertuples(index=False, name=None))
