"""Time by the Python line, or the module, that called the ops. A backward op counts for its forward op's."""

from __future__ import annotations

import functools
import operator

import numpy as np
import pandas as pd

from optap.query.columns import MISSING, optional, read, read_tasks
from optap.query.grouping import Groups, largest_first, locate, pick_text, sum_by
from optap.query.limits import limited
from optap.query.partitions import TASKS_BY_OP, TimeSlice
from optap.query.query import Query
from optap.query.totals import Totals
from optap.records import OPS

_SUMS = ["ops", "self_ns", "self_device_ns"]
_MOST_LEVELS = 64


def line_summary(query: Query) -> pd.DataFrame:
    summary = _summarize(query, ["file", "line"])
    summary["line"] = optional(summary["line"].astype(np.int64))
    return largest_first(summary, summary["self_ns"] + summary["self_device_ns"])


def module_summary(query: Query) -> pd.DataFrame:
    own = _summarize(query, ["module"])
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


def _summarize(query: Query, keys: list[str]) -> pd.DataFrame:
    """Empty if no op has a source. Otherwise those without one share a row."""
    query = limited(query, {OPS: [*keys, "name"]}, f"pairs of {keys[-1]} and op")
    by_op = query.map_time_slices([OPS], functools.partial(_totals, keys), operator.add, TASKS_BY_OP).frame()
    by_op = by_op if by_op[keys[0]].notna().any() else by_op[:0]
    sources = Groups(by_op, keys)
    costliest = sources.last_by(by_op["self_ns"] + by_op["self_device_ns"])
    sums = {name: sources.sum(by_op[name]) for name in _SUMS}
    return sources.keys.assign(**sums, top_op=pick_text(by_op["name"], costliest))


def _totals(keys: list[str], time_slice: TimeSlice) -> Totals:
    ops = read(time_slice.own, OPS, *keys, "id", "name", "self_ns", "finished", "repeated")
    if "line" in keys:  # totals are kept under texts
        ops = ops.assign(line=ops["line"].astype("category").cat.rename_categories(str))
    tasks = read_tasks(time_slice.having("op", ops["id"]), "op", "duration_ns")
    device_ns = sum_by(locate(ops["id"], tasks["op"]), tasks["duration_ns"], len(ops))
    totals = Totals([*keys, "name"], _SUMS)
    finished = ops["finished"].to_numpy()
    calls = finished & ~ops["repeated"].to_numpy()
    totals.add_sums(totals.codes(ops), ops=calls, self_ns=ops["self_ns"] * finished, self_device_ns=device_ns)
    return totals
