"""What changed between two runs, beyond what would change between two runs of the same code."""

from __future__ import annotations

import numpy as np
import pandas as pd

from optap.analysis.cause_diff import cause_rows
from optap.analysis.estimates import AMOUNTS, KEYS, Calls, estimate, paired_variance, read_calls
from optap.analysis.noise import Change, blamed_on_scheduler, compare, host_drift
from optap.analysis.ranks import rank_list, ranks_in
from optap.analysis.step_diff import LEADING, Row, outside_row, outside_steps_rows, range_rows, step_row
from optap.analysis.step_times import ComparedRun, comparable_runs
from optap.analysis.summaries import KERNEL_NAMES, OP_NAMES, UNATTRIBUTED
from optap.analysis.windows import Windows
from optap.frameworks.kernel_names import short_names
from optap.query.columns import read, warn
from optap.query.grouping import ratio
from optap.query.limits import Limit
from optap.query.query import Query
from optap.records import DEVICES, KERNELS, OPS

TOTAL = "(total)"

_SECTIONS = [*LEADING, "cause", "range", "outside", "rest", "total", "op", "kernel"]
_OF_A_CAUSE = ["cause", "file", "line", "function"]
# A smaller change, as a share of all time on its clock, is not worth anyone's attention.
_NOTABLE_SHARE = {"device": 0.001, "host": 0.01}
_STANDARD_ERRORS = 3
_LARGE_FACTOR = 1.5
_MORE_WORK = {"calls": 1.5, "time": 1.25}
_ACCOUNTS_FOR, _OWN_CHANGE = 0.1, 1.05
_HARDLY_ATTRIBUTED = 0.1


def diff(before: Query, after: Query, with_causes: bool = True) -> pd.DataFrame:
    """The causes follow the step. They are added last, so that no other row's verdict depends on them."""
    rows = _measured_rows(before, after)
    step = rows[rows["kind"].isin(LEADING)]
    found = cause_rows([before, after], next(iter(step.to_dict("records")), None)) if with_causes else ()
    causes = pd.DataFrame([*found], columns=["name", "kind", "clock", "change", "a_ns", "b_ns", *_OF_A_CAUSE])
    causes = _with_differences(causes.assign(calls_a=np.nan, calls_b=np.nan)).join(causes[_OF_A_CAUSE])
    parts = [part for part in (rows, causes) if len(part)] or [rows]
    result = pd.concat(parts, ignore_index=True).reindex(columns=causes.columns)
    order = np.lexsort((-result["delta_ns"].abs(), result["clock"] == "host", result["kind"].map(_SECTIONS.index)))
    texts = dict.fromkeys(["name", "kind", "clock", "change", "short_name", "cause", "file", "function"], "category")
    return result.take(order).reset_index(drop=True).astype({**texts, "line": "Int64"})


def _measured_rows(before: Query, after: Query) -> pd.DataFrame:
    crosses_vendors = _compare_devices(before, after)
    _compare_ranks(before, after)
    if before.info.budgets or after.info.budgets:
        warn("a run was sampled under a budget, so only its recorded steps are compared")
    runs = comparable_runs([before, after])
    calls = _read_calls(runs, crosses_vendors)
    rows = _ops_and_kernels(runs, calls, crosses_vendors)
    drift = host_drift(rows)
    rows["change"] = _verdicts(rows, drift)
    if not all(len(run.steps) for run in runs):
        return _result(rows)
    if not runs[0].has_steps and (Windows(before) or Windows(after)):
        warn("a run that paused and has no steps has no length to compare")
        return _result(rows)
    step = compare(runs[0].times, runs[1].times)
    for side, run, own, mean in zip(("a_ns", "b_ns"), runs, calls, (step.a, step.b), strict=True):
        rows[side] = _with_host_times(rows, side, run.per_step(own["op", "host"], mean.kept))
    rows = _after(_parts(runs, calls, step, rows, drift), rows)
    return _result(_after([step_row(runs, step, rows, drift)], rows), drift)


def _read_calls(runs: list[ComparedRun], crosses_vendors: bool) -> list[Calls]:
    queries = [run.whole for run in runs]
    limits = [Limit(queries, OP_NAMES, "op names"), Limit(queries, KERNEL_NAMES, "kernel names")]

    def with_few_names(query: Query) -> Query:
        return limits[1].applied(limits[0].applied(query))

    op_names = [with_few_names(query).values(OPS, "name") for query in queries] if crosses_vendors else []
    shared_ops = op_names[0] & op_names[1] if op_names else None
    return [read_calls(with_few_names(run.query), shared_ops) for run in runs]


def _ops_and_kernels(runs: list[ComparedRun], calls: list[Calls], crosses_vendors: bool) -> pd.DataFrame:
    """A row per KEYS that both runs measured, with each side's AMOUNTS per step."""
    units = [max(1, len(run.steps)) for run in runs]
    a, b = (_with_totals(_per_unit(estimate(own), count)) for own, count in zip(calls, units, strict=True))
    comparable = _measured(a) & _measured(b)
    for clock in sorted({clock for _, clock in _measured(a) | _measured(b)} - {clock for _, clock in comparable}):
        warn(f"only one of the two runs has {clock} times, so those are not compared")
    if crosses_vendors and ("op", "host") in comparable:
        comparable.discard(("kernel", "device"))
    if ("op", "device") in comparable and _attributes_kernels(a) != _attributes_kernels(b):
        warn("only one of the two runs says which ops launched its kernels, so the ops' device times are not compared")
        comparable.discard(("op", "device"))

    sides = [side.set_index(KEYS).astype(np.float64) for side in (a, b)]
    rows = sides[0].add_suffix("_a").join(sides[1].add_suffix("_b"), how="outer").fillna(0).reset_index()
    rows["variance"] = _variance_of_change(
        rows, paired_variance(calls[0], calls[1], units[0]) if units[0] == units[1] else None
    )
    rows = rows[pd.MultiIndex.from_frame(rows[["kind", "clock"]]).isin(list(comparable))]
    return rows.assign(a_ns=rows["time_a"], b_ns=rows["time_b"])


def _attributes_kernels(estimates: pd.DataFrame) -> bool:
    ops = estimates[(estimates["kind"] == "op") & (estimates["clock"] == "device")]
    return bool(ops.loc[ops["name"] != UNATTRIBUTED, "time"].sum() > _HARDLY_ATTRIBUTED * ops["time"].sum())


def _with_host_times(rows: pd.DataFrame, side: str, times: pd.Series[float]) -> pd.Series[float]:
    """Ops are judged by their typical calls, but all their calls account for the step."""
    own = rows["name"].map(times).astype(np.float64).fillna(rows[side]).mask(rows["kind"] == "total", times.sum())
    return own.where(rows["clock"] == "host", rows[side])


def _parts(runs: list[ComparedRun], calls: list[Calls], step: Change, rows: pd.DataFrame, drift: float) -> list[Row]:
    total = rows[(rows["kind"] == "total") & (rows["clock"] == "device")]
    spread = total["time_a"] - total["low_a"] + total["time_b"] - total["low_b"]
    noise = (spread + _STANDARD_ERRORS * np.sqrt(total["variance"])) / total["time_a"].clip(lower=1)
    parts = [*range_rows(runs, step, drift, float(noise.iloc[0]) if len(noise) else None)]
    # Where ops were not recorded or were narrowed away, their time would pass for time outside them.
    alike = calls[0]["op", "host"].empty == calls[1]["op", "host"].empty
    if len(rows) and alike and not any(run.whole.row_filter.ranges for run in runs):
        parts.append(outside_row(runs, step, drift))
    return [*parts, *outside_steps_rows(runs, step)]


def _after(first: list[Row], rows: pd.DataFrame) -> pd.DataFrame:
    frames = [frame for frame in (pd.DataFrame(first), rows) if len(frame)]
    return pd.concat(frames, ignore_index=True).reindex(columns=rows.columns) if frames else rows


def _variance_of_change(rows: pd.DataFrame, paired: pd.DataFrame | None) -> pd.Series[float]:
    variance = rows["variance_a"] + rows["variance_b"]
    if paired is not None:
        variance = variance.clip(upper=rows.merge(paired, how="left", on=KEYS)["paired_variance"].astype(np.float64))
    of_all_ops = variance.where(rows["kind"] == "op", 0).groupby(rows["clock"]).transform("sum")
    return variance.where(rows["kind"] != "total", of_all_ops)


def _verdicts(rows: pd.DataFrame, drift: float) -> np.ndarray:
    drifts = np.where(rows["clock"] == "host", drift, 1)
    chance, notable = _STANDARD_ERRORS * np.sqrt(rows["variance"]), _is_notable(rows)
    slower = rows["low_b"] - chance > rows["high_a"] * np.maximum(drifts, 1)
    faster = rows["high_b"] + chance < rows["low_a"] * np.minimum(drifts, 1)
    verdicts = {
        "new": rows["calls_a"] == 0,
        "gone": rows["calls_b"] == 0,
        "unclear": notable & (slower | faster) & blamed_on_scheduler(rows),
        "slower": notable & (slower | _called_more(rows, "b", "a")),
        "faster": notable & (faster | _called_more(rows, "a", "b")),
    }
    return np.select(list(verdicts.values()), list(verdicts), "same")


def _is_notable(rows: pd.DataFrame) -> pd.Series[bool]:
    totals = rows[rows["kind"].isin(["total", *LEADING])]
    all_ns = totals[["a_ns", "b_ns"]].min(axis=1).groupby(totals["clock"]).max()
    least_ns = rows["clock"].map(all_ns * pd.Series(_NOTABLE_SHARE)).astype(np.float64)
    return (rows["b_ns"] - rows["a_ns"]).abs() >= least_ns.clip(lower=1)


def _verdicts_given_the_step(rows: pd.DataFrame, drift: float) -> pd.Series[str]:
    """A row that accounts for a change in the step shares its verdict, and no other large change is `same`."""
    change, delta_ns, is_step = rows["change"], rows["b_ns"] - rows["a_ns"], rows["kind"].isin(LEADING)
    notable, moved = _is_notable(rows), change.isin(["slower", "faster"])
    change = change.mask(moved & ~is_step & ~(notable & ((delta_ns > 0) == (change == "slower"))), "same")
    is_open = (change == "same") & notable & ~is_step
    shorter_ns, longer_ns = np.minimum(rows["a_ns"], rows["b_ns"]), np.maximum(rows["a_ns"], rows["b_ns"])
    change = change.mask(is_open & (longer_ns > _LARGE_FACTOR * shorter_ns), "unclear")
    for verdict, step_delta_ns in zip(change[is_step & (change != "same")], delta_ns[is_step], strict=False):
        machine = np.where(rows["clock"] == "host", max(1, drift if step_delta_ns > 0 else 1 / drift), 1)
        accounts = (delta_ns / step_delta_ns >= _ACCOUNTS_FOR) & (longer_ns > _OWN_CHANGE * shorter_ns)
        change = change.mask(is_open & accounts, "unclear")
        change = change.mask(is_open & accounts & (longer_ns > _OWN_CHANGE * machine * shorter_ns), verdict)
    return change


def _result(rows: pd.DataFrame, drift: float = 1) -> pd.DataFrame:
    return _with_differences(rows.assign(change=_verdicts_given_the_step(rows, drift)))


def _with_differences(rows: pd.DataFrame) -> pd.DataFrame:
    a_ns, b_ns = (rows[name].astype(np.float64).round().astype(np.int64) for name in ("a_ns", "b_ns"))
    short = short_names(rows.loc[rows["kind"] == "kernel", "name"])
    return rows[["name", "kind", "clock", "change"]].assign(
        a_ns=a_ns,
        b_ns=b_ns,
        delta_ns=b_ns - a_ns,
        percent=100 * ratio(b_ns - a_ns, a_ns),
        a_calls=rows["calls_a"].astype(np.float64),
        b_calls=rows["calls_b"].astype(np.float64),
        short_name=rows["name"].map(short).where(rows["kind"] == "kernel", rows["name"]),
    )


def _called_more(rows: pd.DataFrame, more: str, fewer: str) -> pd.Series[bool]:
    """Counts have no noise, so many more calls of the same shapes are more work however noisy the times."""
    grew = [rows[f"{amount}_{more}"] >= factor * rows[f"{amount}_{fewer}"] for amount, factor in _MORE_WORK.items()]
    same_shapes = (rows["kind"] != "total") & (rows["inputs_a"] == rows["inputs_b"])
    return same_shapes & grew[0] & grew[1] & (rows[f"calls_{more}"] - rows[f"calls_{fewer}"] >= 1)


def _compare_devices(before: Query, after: Query) -> bool:
    """Says when the devices differ, and returns whether their vendors do."""
    a, b = _devices_used(before), _devices_used(after)
    if a and b and a != b:
        first, second = (", ".join(sorted(name for _, name in side)) for side in (a, b))
        warn(f"the devices differ: {first} against {second}")
    return bool(a and b) and {vendor for vendor, _ in a} != {vendor for vendor, _ in b}


def _compare_ranks(before: Query, after: Query) -> None:
    a, b = ranks_in(before), ranks_in(after)
    if a and b and a != b:
        warn(f"the ranks differ: {rank_list(a)} against {rank_list(b)}")


def _devices_used(query: Query) -> set[tuple[str, str]]:
    devices = read(query, DEVICES, "device", "vendor", "name", "simulated", "runtime")
    accelerators = devices[devices["runtime"] != "host"]
    devices = accelerators if len(accelerators) else devices
    used = devices[devices["device"].isin(query.values(KERNELS, "device"))]
    return {
        (row["vendor"], "simulated " * row["simulated"] + row["vendor" if row["name"] in ("", "unknown") else "name"])
        for row in (used if len(used) else devices).to_dict("records")
    }


def _per_unit(estimates: pd.DataFrame, units: int) -> pd.DataFrame:
    return estimates.assign(**{name: estimates[name] / units ** (2 if name == "variance" else 1) for name in AMOUNTS})


def _with_totals(estimates: pd.DataFrame) -> pd.DataFrame:
    totals = estimates[estimates["kind"] == "op"].groupby("clock", as_index=False)[AMOUNTS].sum()
    return pd.concat([estimates, totals.assign(kind="total", name=TOTAL)])


def _measured(estimates: pd.DataFrame) -> set[tuple[str, str]]:
    return set(estimates[["kind", "clock"]].drop_duplicates().itertuples(index=False, name=None))
