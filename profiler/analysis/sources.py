"""Time by the Python line, or the module, that called the ops. A backward op counts for its forward op's."""

from __future__ import annotations

import functools
import numbers
import operator

import numpy as np
import pandas as pd

from optap.errors import OptapError
from optap.query.columns import MISSING, optional, read, read_tasks, warn
from optap.query.grouping import Groups, largest_first, locate, locate_rows, pick, pick_text, sum_by
from optap.query.limits import limited
from optap.query.partitions import TASKS_BY_OP, TimeSlice
from optap.query.query import Query
from optap.query.rows import Scannable
from optap.query.totals import Totals, categorical
from optap.records import KERNELS, OPS, TRANSFERS

_UNKNOWN_CLASS = "(unknown)"
_SUMS = ["ops", "self_ns", "self_device_ns"]
_MOST_LEVELS = 64

_Level = tuple[str | None, str | None]  # the row that a module counts in, and its path


def line_summary(query: Query) -> pd.DataFrame:
    summary = _summed(_by_op(query, ["file", "line"], "line"), ["file", "line"])
    summary["line"] = optional(summary["line"].astype(np.int64))
    return largest_first(summary, summary["self_ns"] + summary["self_device_ns"])


def module_summary(query: Query, by_class: bool = False, depth: int | None = None) -> pd.DataFrame:
    """An op counts once in the `self` columns, and once in the totals of each module or class around it."""
    if depth is not None and (not isinstance(depth, numbers.Integral) or depth < 1):
        raise OptapError(f"depth takes a whole number of 1 or more, not {depth!r}")
    key, stored = ("module_class", ["module", "module_classes"]) if by_class else ("module", ["module"])
    by_op = _by_op(query, stored, "module")
    sources = Groups(by_op, stored)
    chains = [(_classes_around if by_class else _paths_around)(depth, *source) for source in sources.tuples()]
    if by_class and any(chain[0][0] == _UNKNOWN_CLASS for chain in chains):
        warn("the classes of some modules are unknown, because an older optap recorded them")
    own = _summed(by_op.assign(**{key: categorical([chain[0][0] for chain in chains])[sources.codes]}), [key])

    # A container such as a ModuleList calls no op, and still gets a row.
    levels = pd.DataFrame(
        [(source, *level) for source, chain in enumerate(chains) for level in chain], columns=["source", key, "path"]
    ).astype({"source": np.int64, key: "category"})
    rows = Groups(levels, [key])
    counted = ~levels.duplicated(["source", key]).to_numpy()  # a class may be inside itself, as Sequential often is
    positions = locate_rows(own[[key]], rows.keys)
    summary = rows.keys.assign(
        **({"modules": rows.sum(levels["path"].notna() & ~levels.duplicated([key, "path"]))} if by_class else {}),
        **{name: pick(own[name], positions, 0) for name in _SUMS},
        total_ns=rows.sum(sources.sum(by_op["self_ns"])[levels["source"]] * counted),
        device_ns=rows.sum(sources.sum(by_op["self_device_ns"])[levels["source"]] * counted),
        top_op=pick_text(own["top_op"], positions),
    )
    return largest_first(summary, summary["total_ns"] + summary["device_ns"])


def _paths_around(depth: int | None, path: str | None) -> list[_Level]:
    """The module itself comes first, or the one around it at that depth."""
    if path is None:
        return [(None, None)]
    parts = path.split(".", _MOST_LEVELS)[:depth]
    return [(outer, outer) for outer in (".".join(parts[:level]) for level in range(len(parts), 0, -1))]


def _classes_around(depth: int | None, path: str | None, classes: str | None) -> list[_Level]:
    paths = [outer for outer, _ in _paths_around(depth, path)]
    if path is None or classes is None:
        return [(None if path is None else _UNKNOWN_CLASS, paths[0])]
    outermost, *inner = classes.split(".")
    if len(inner) <= path.count("."):  # the path begins with the outermost module, as its own does
        paths.pop()
    return [*reversed([*zip(inner, reversed(paths), strict=False)]), (outermost, "")]


def _by_op(query: Query, keys: list[str], noun: str) -> pd.DataFrame:
    """Empty if no op has a source. Otherwise those without one share their rows."""
    query = limited(query, {OPS: [*keys, "name"]}, f"pairs of {noun} and op")
    totals: Totals = query.map_time_slices([OPS], functools.partial(_totals, keys), operator.add, TASKS_BY_OP)
    totals += query.map_partitions([KERNELS, TRANSFERS], functools.partial(_replayed, keys), operator.add)
    by_op: pd.DataFrame = totals.frame()
    return by_op if by_op[keys[0]].notna().any() else by_op[:0]


def _summed(by_op: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    ops = Groups(by_op, [*keys, "name"])
    sources, sums = Groups(ops.keys, keys), {name: ops.sum(by_op[name]) for name in _SUMS}
    costliest = sources.last_by(sums["self_ns"] + sums["self_device_ns"])
    top_op = pick_text(ops.keys["name"], costliest)
    return sources.keys.assign(**{name: sources.sum(values) for name, values in sums.items()}, top_op=top_op)


def _totals(keys: list[str], time_slice: TimeSlice) -> Totals:
    ops = read(time_slice.own, OPS, *keys, "id", "name", "self_ns", "finished", "repeated")
    tasks = read_tasks(time_slice.having("op", ops["id"]), "op", "capture_op", "duration_ns")
    tasks = tasks[tasks["capture_op"] == MISSING]
    device_ns = sum_by(locate(ops["id"], tasks["op"]), tasks["duration_ns"], len(ops))
    totals = Totals([*keys, "name"], _SUMS)
    finished = ops["finished"].to_numpy()
    calls = finished & ~ops["repeated"].to_numpy()
    codes = totals.codes(_line_as_text(ops))
    totals.add_sums(codes, ops=calls, self_ns=ops["self_ns"] * finished, self_device_ns=device_ns)
    return totals


def _replayed(keys: list[str], rows: Scannable) -> Totals:
    """A graph's tasks count where they were captured, which may be long before the chosen steps."""
    names = {f"capture_{key}": key for key in keys} | {"op_name": "name"}
    totals = Totals([*keys, "name"], _SUMS)
    for frame in (KERNELS, TRANSFERS):
        tasks = read(rows, frame, *names, "capture_op", "duration_ns", only="capture_op").rename(columns=names)
        totals.add_sums(totals.codes(_line_as_text(tasks)), self_device_ns=tasks["duration_ns"])
    return totals


def _line_as_text(rows: pd.DataFrame) -> pd.DataFrame:
    """Totals are kept under texts."""
    return rows.assign(line=rows["line"].astype("category").cat.rename_categories(str)) if "line" in rows else rows
