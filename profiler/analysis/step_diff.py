"""The first rows of a diff: the step, its ranges, and its time outside ops."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from optap.analysis.noise import Change, compare, preemption_ns
from optap.analysis.ranges import range_summary
from optap.analysis.step_times import ComparedRun
from optap.analysis.windows import Windows
from optap.query.columns import warn
from optap.query.grouping import stack
from optap.util.arrays import Integers
from optap.util.text import format_duration

STEP, OUTSIDE_OPS, OUTSIDE_STEPS = "(step)", "(outside ops)", "(outside steps)"
LEADING = ["step", "run"]  # the kinds of the first row

Row = dict[Any, Any]

_MOST_RANGES = 200
_LEAST_CHANGE = 0.1  # the parts of a step vary more between runs than their sum does
_DEVICE_DRIFT = 0.02
_WORTH_A_ROW = 0.05
CHANCE_WAIT_NS = 250_000_000  # as for a disk, a full garbage collection or the start of a loader's workers


def step_row(runs: list[ComparedRun], step: Change, rows: pd.DataFrame, drift: float) -> Row:
    """`rows` are all the others, already judged. They can settle what too few or too noisy steps leave open."""
    totals = rows[rows["kind"] == "total"].set_index("clock")
    host_ns, device_ns = totals["a_ns"].reindex(["host", "device"], fill_value=0)
    a_waits_ns, b_waits_ns = float(runs[0].blocked()[step.a.kept].mean()), float(runs[1].blocked()[step.b.kept].mean())
    # A slow or busy machine slows the ops, and the Python between them, which is taken to be no longer. Not a sleep.
    computing_ns = max(0, min(2 * host_ns, step.a.ns - device_ns, max(host_ns, step.a.ns - a_waits_ns)))
    machine_ns = (drift - 1) * computing_ns
    # A host that waits for something slower waits less on a slower machine, and its step stays as it was.
    absorbed_ns = np.clip(a_waits_ns - b_waits_ns, min(0, max(machine_ns, -a_waits_ns)), max(0, machine_ns))
    machine_ns -= absorbed_ns
    preempted_ns = preemption_ns(rows) * computing_ns / max(1, host_ns)
    real = rows[rows["change"].isin(["slower", "faster", "new", "gone"])]
    on_host = real[(real["clock"] == "host") & real["kind"].isin(["op", "outside"])]
    on_device = real[(real["clock"] == "device") & (real["kind"] == "total")]
    known = [float((own["b_ns"] - own["a_ns"]).sum()) for own in (on_host, on_device)]
    known[0] += absorbed_ns * (on_host["kind"] == "outside").any()  # that change in the waits is the machine's
    # More device time is no sign of a slower step while the device has time to spare.
    known[1] = min(known[1], max(0, step.delta_ns, device_ns + known[1] - step.a.ns))
    known_ns = max(known) if max(known) > 0 and step.delta_ns - machine_ns > -step.noise_ns else min(known)
    is_whole_run = not runs[0].has_steps
    change = step.verdict(
        machine_ns=machine_ns, preempted_ns=preempted_ns, known_ns=known_ns, is_whole_run=is_whole_run
    )
    if change == "same" and step.is_clear:
        warn("the step's change counts as machine noise, since ops that do the same work changed as much")
    if step.has_slow_steps:
        warn("the slow steps changed differently from the typical ones, so they are included in the mean times")
    kind = "run" if is_whole_run else "step"
    return _row(STEP, kind, "host", change, [step.a.ns, step.b.ns], [len(run.times) for run in runs])


def outside_row(runs: list[ComparedRun], step: Change, drift: float) -> Row:
    return _part(OUTSIDE_OPS, "outside", [run.outside_ops() for run in runs], [np.nan, np.nan], step, drift)


def outside_steps_rows(runs: list[ComparedRun], step: Change) -> Iterator[Row]:
    """Divided by the number of steps, so that it compares with them. Only for runs with as many steps."""
    if not runs[0].has_steps or any(Windows(run.whole) for run in runs):
        return
    counts = [len(run.times) for run in runs]
    times, in_work = zip(*(run.outside_steps_ns() for run in runs), strict=True)
    per_step = [time_ns / count for time_ns, count in zip(times, counts, strict=True)]
    if max(per_step) <= _WORTH_A_ROW * step.a.ns:
        return
    if counts[0] != counts[1]:
        warn(
            f"the time outside steps, {' against '.join(map(format_duration, times))}, is not compared, "
            "since the runs have unequal numbers of steps"
        )
        return
    change, of_work = (compare(*np.array(pair)[:, None]).verdict(is_whole_run=True) for pair in (times, in_work))
    more_work_ns = in_work[1] - in_work[0]
    if of_work != "same" and change != "slower" and 0 < more_work_ns < 2 * (times[1] - times[0]):
        change = of_work  # waits that both runs share must not hide slower ops
    elif change not in ("same", of_work) and abs(times[1] - times[0]) < CHANCE_WAIT_NS:
        change = "unclear"
    yield _row(OUTSIDE_STEPS, "rest", "host", change, per_step, [np.nan] * 2)


def range_rows(runs: list[ComparedRun], step: Change, drift: float, device_noise: float | None) -> Iterator[Row]:
    """`device_noise` is the share by which all device time may change by chance, if both runs have any."""
    if not all(len(run.ranges) for run in runs):
        return
    times = stack(*(run.ranges for run in runs)).groupby("name", observed=True)["duration_ns"].sum()
    if len(times) > _MOST_RANGES:
        warn(f"of {len(times):,} range names, the {_MOST_RANGES} with most time are compared")
    by_name = [run.ranges.groupby("name", observed=True).indices for run in runs]
    launched = [] if device_noise is None else [*map(_launched_per_step, runs)]
    for name in times.nlargest(_MOST_RANGES).index:
        ranges = [
            run.ranges.take(np.asarray(known.get(name, []), np.int64)) for run, known in zip(runs, by_name, strict=True)
        ]
        series = [run.by_number(run.covered(own)) for run, own in zip(runs, ranges, strict=True)]
        calls = [len(own) / len(run.steps) for run, own in zip(runs, ranges, strict=True)]
        if any(own.any() for own in series):  # or else it is a loader worker's
            yield _part(name, "range", series, calls, step, drift)
        if device_noise is not None and any(device_ns := [own.get(name, 0) for own in launched]):
            is_clear = abs(device_ns[1] - device_ns[0]) > (device_noise + _DEVICE_DRIFT) * min(device_ns)
            change = ("slower" if device_ns[1] > device_ns[0] else "faster") if is_clear else "same"
            yield _row(name, "range", "device", change, device_ns, calls)


def _launched_per_step(run: ComparedRun) -> dict[str, float]:
    summary = range_summary(run.query)
    return dict(zip(summary["name"], summary["device_ns"] / len(run.steps), strict=True))


def _part(name: str, kind: str, series: list[Integers], calls: list[float], step: Change, drift: float) -> Row:
    """Its times are means over the same steps as the step's own, so that the parts add up."""
    a_ns, b_ns = float(series[0][step.a.kept].mean()), float(series[1][step.b.kept].mean())
    own = compare(*series)
    is_clear = own.exceeds(_LEAST_CHANGE) and own.delta_ns * (b_ns - a_ns) > 0
    change = own.verdict(machine_ns=(drift - 1) * a_ns) if is_clear else "same"
    return _row(name, kind, "host", "same" if change == "unclear" else change, [a_ns, b_ns], calls)


def _row(name: str, kind: str, clock: str, change: str, times: list[float], calls: list[Any]) -> Row:
    change = "new" if calls[0] == 0 else "gone" if calls[1] == 0 else change
    amounts = dict(zip(["a_ns", "b_ns", "calls_a", "calls_b"], [*times, *calls], strict=True))
    return {"name": name, "kind": kind, "clock": clock, "change": change, **amounts}
