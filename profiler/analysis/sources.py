"""Time by the Python line, or the module, that called the ops. A backward op counts for its forward op's."""

from __future__ import annotations

import functools
import operator

import numpy as np
import pandas as pd

from optap.analysis.columns import MISSING, optional, read, read_tasks
from optap.analysis.grouping import Groups, largest_first, locate, pick_text, sum_by
from optap.analysis.limits import limited
from optap.analysis.pieces import TASKS_BY_OP, Stretch, over_runs, over_stretches
from optap.analysis.totals import Totals
from optap.analysis.view import Rows, View
from optap.records import KERNELS, OPS, TRANSFERS

_SUMS = ["ops", "self_ns", "self_device_ns"]
_MOST_LEVELS = 64


def line_summary(view: View) -> pd.DataFrame:
    summary = _summarize(view, ["file", "line"])
    summary["line"] = optional(summary["line"].astype(np.int64))
    return largest_first(summary, summary["self_ns"] + summary["self_device_ns"])


def module_summary(view: View) -> pd.DataFrame:
    own = _summarize(view, ["module"])
    # A container such as a ModuleList calls no op, and still gets a row.
    shares = pd.DataFrame(
        [(row, outer) for row, path in enumerate(own["module"]) for outer in _outer_paths(path)],
        columns=["row", "module"],
    ).astype({"row": np.int64, "module": "category"})
    modules, rows = Groups(shares, ["module"]), shares["row"].to_numpy()
    is_own = ~shares["row"].duplicated().to_numpy()
    summary = modules.keys.assign(
        **{name: modules.sum(own[name].to_numpy()[rows] * is_own) for name in _SUMS},
        total_ns=modules.sum(own["self_ns"].to_numpy()[rows]),
        device_ns=modules.sum(own["self_device_ns"].to_numpy()[rows]),
        top_op=pick_text(own["top_op"], modules.max(np.where(is_own, rows, MISSING))),
    )
    return largest_first(summary, summary["total_ns"] + summary["device_ns"])


def _outer_paths(path: object) -> list[str | None]:
    """The path itself comes first."""
    if not isinstance(path, str):
        return [None]
    outermost = path.split(".", _MOST_LEVELS)[:-1]
    return [path, *(".".join(outermost[:level]) for level in range(len(outermost), 0, -1))]


def _summarize(view: View, keys: list[str]) -> pd.DataFrame:
    """Empty if no op has a source. Otherwise those without one share a row."""
    view = limited(view, {OPS: [*keys, "name"]}, f"pairs of {keys[-1]} and op")
    totals = over_stretches(view, [OPS], functools.partial(_totals, keys), operator.add, TASKS_BY_OP)
    totals += over_runs(view, [KERNELS, TRANSFERS], functools.partial(_replayed, keys), operator.add)
    by_op = totals.frame()
    by_op = by_op if by_op[keys[0]].notna().any() else by_op[:0]
    sources = Groups(by_op, keys)
    costliest = sources.last_by(by_op["self_ns"] + by_op["self_device_ns"])
    sums = {name: sources.sum(by_op[name]) for name in _SUMS}
    return sources.keys.assign(**sums, top_op=pick_text(by_op["name"], costliest))


def _totals(keys: list[str], stretch: Stretch) -> Totals:
    ops = read(stretch.own, OPS, *keys, "id", "name", "self_ns", "finished", "repeated")
    tasks = read_tasks(stretch.having("op", ops["id"]), "op", "capture_op", "duration_ns")
    tasks = tasks[tasks["capture_op"] == MISSING]
    device_ns = sum_by(locate(ops["id"], tasks["op"]), tasks["duration_ns"], len(ops))
    totals = Totals([*keys, "name"], _SUMS)
    finished = ops["finished"].to_numpy()
    calls = finished & ~ops["repeated"].to_numpy()
    codes = totals.codes(_line_as_text(ops))
    totals.add_sums(codes, ops=calls, self_ns=ops["self_ns"] * finished, self_device_ns=device_ns)
    return totals


def _replayed(keys: list[str], rows: Rows) -> Totals:
    """A graph's tasks count where they were captured, which may be long before the steps in view."""
    names = {f"capture_{key}": key for key in keys} | {"op_name": "name"}
    totals = Totals([*keys, "name"], _SUMS)
    for frame in (KERNELS, TRANSFERS):
        tasks = read(rows, frame, *names, "capture_op", "duration_ns", only="capture_op").rename(columns=names)
        totals.add_sums(totals.codes(_line_as_text(tasks)), self_device_ns=tasks["duration_ns"])
    return totals


def _line_as_text(rows: pd.DataFrame) -> pd.DataFrame:
    """Totals are kept under texts."""
    return rows.assign(line=rows["line"].astype("category").cat.rename_categories(str)) if "line" in rows else rows
