"""What torch.compile did, and the time of each kernel that it generated."""

from __future__ import annotations

import functools

import numpy as np
import pandas as pd

from optap.analysis.graph_breaks import (
    EAGER_KINDS,
    PLACE,
    generates_kernels,
    lost_intervals,
    read_compilations,
    with_process,
)
from optap.frameworks.framework import Role
from optap.frameworks.ops import compiled_region, compiled_version, matcher
from optap.query.columns import MISSING, optional, read
from optap.query.filters import PROCESS, Filter
from optap.query.grouping import (
    Groups,
    first_known,
    largest_first,
    locate_rows,
    matches,
    pick,
    pick_text,
    stack,
    sum_by,
)
from optap.query.partitions import TimeSlice
from optap.query.query import Query
from optap.query.rows import Scannable
from optap.query.totals import categorical
from optap.records import COMPILATIONS, GENERATED_KERNELS, KERNELS, OPS, RANGES, SAMPLES
from optap.util.arrays import Integers

_KEYS = ["kind", *PLACE, "reason"]
_SUMS = ["calls", "total_ns", "kernels", "device_ns"]
_DESCRIPTION = ["ops", "file", "line", "function", "lines", "backward"]


def compile_summary(query: Query) -> pd.DataFrame:
    rows = read_compilations(query)
    runs = query.map_partitions([OPS], _region_runs, _added)
    if not query.stored_rows(COMPILATIONS):
        rows = _from_regions(rows, runs)
    rows = _with_backward_places(rows)
    lost_ns = np.zeros(len(rows), np.int64)
    if rows["kind"].isin(["graph_break", *EAGER_KINDS]).any():
        work = functools.partial(_lost_ns, rows, generates_kernels(query))
        lost_ns = query.map_time_slices([OPS, RANGES, SAMPLES], work, np.add)
    calls = pick(runs["calls"], locate_rows(runs[["process", "region"]], rows), 0) * (rows["kind"] != "backward")
    is_chosen = query.during(rows) if query.stored_rows(COMPILATIONS) else False
    # A filter keeps what was compiled, ran or lost time within it.
    kept = is_chosen | (np.asarray(calls) > 0) | (lost_ns > 0)
    rows = rows.assign(duration_ns=rows["duration_ns"] * is_chosen)[kept].reset_index(drop=True)
    calls, lost_ns = np.asarray(calls)[kept], lost_ns[kept]
    # Dynamo breaks each function on the way to a break's line, and the program runs that line once for all of them.
    nested = Groups(rows, [*_KEYS, "process", "compiled_file", "compiled_function"])
    is_break = (rows["kind"] == "graph_break").to_numpy()
    processes = Groups(rows, [*_KEYS, "process"])
    most = processes.last_by(nested.sum(calls)[nested.codes])
    counted = ~is_break | (nested.codes == nested.codes[most][processes.codes])
    groups = Groups(rows, _KEYS)
    regions = rows["region"].astype(str).groupby(groups.codes).agg(lambda own: " ".join(dict.fromkeys(own)))
    has_calls = ~groups.keys["kind"].isin(["backward", *EAGER_KINDS]).to_numpy() & (len(runs) > 0)
    summary = groups.keys.assign(
        line=optional(groups.keys["line"]),
        library_line=optional(groups.keys["library_line"]),
        regions=categorical(regions.tolist()),
        times=groups.sum(counted),
        compile_ns=groups.sum(rows["duration_ns"]),
        calls=optional(groups.sum(calls * counted), has_calls),
        lost_ns=groups.sum(lost_ns),
    )
    summary = largest_first(summary, summary["lost_ns"] + summary["compile_ns"])
    return largest_first(summary, ~summary["kind"].isin(["compile", "backward"]).to_numpy() * 1)


def _region_runs(rows: Scannable) -> pd.DataFrame:
    ops = with_process(read(rows, OPS, "name", *PROCESS))
    groups = Groups(ops[matches(ops["name"], compiled_region)], ["process", "name"])
    regions = categorical([compiled_region(name) for name in groups.keys["name"]])
    return groups.keys.assign(region=regions, calls=groups.sum(np.ones(len(groups.codes), np.int64)))


def _added(*parts: pd.DataFrame) -> pd.DataFrame:
    rows = stack(*parts)
    groups = Groups(rows, [name for name in rows.columns if name not in _SUMS])
    return groups.keys.assign(**{name: groups.sum(rows[name]) for name in _SUMS if name in rows})


def _from_regions(empty: pd.DataFrame, runs: pd.DataFrame) -> pd.DataFrame:
    """An imported trace has only the regions' numbers, which tell a recompilation."""
    kinds = ["recompile" if (compiled_version(name) or [0])[0] else "compile" for name in runs["name"]]
    unknown = {
        name: pick_text(empty[name], np.full(len(runs), -1)) if empty[name].dtype == "category" else MISSING
        for name in empty
    }
    known = {"kind": categorical(kinds), "region": runs["region"], "process": runs["process"], "duration_ns": 0}
    return pd.DataFrame(unknown | known)


def _with_backward_places(rows: pd.DataFrame) -> pd.DataFrame:
    """Those of their forward passes."""
    forward = rows[rows["kind"].isin(["compile", "recompile"])].drop_duplicates(["process", "region"])
    found = pick(forward.index, locate_rows(forward[["process", "region"]], rows))
    source = np.where((rows["kind"] == "backward") & (found >= 0), found, rows.index)
    return rows.assign(**{name: rows[name].take(source).reset_index(drop=True) for name in PLACE})


def _lost_ns(compilations: pd.DataFrame, fuses: bool, time_slice: TimeSlice) -> Integers:
    lost = lost_intervals(time_slice, compilations, fuses)
    return sum_by(lost["cause"], lost["duration_ns"] * time_slice.owns(lost["start_ns"]), len(compilations))


def fusion_summary(query: Query) -> pd.DataFrame:
    sums = query.map_partitions([OPS, KERNELS], _kernel_sums, _added)
    known = read(query.with_filter(Filter()), GENERATED_KERNELS, "name", "pid", "rank_id", *_DESCRIPTION)
    found = np.full(len(sums), -1)
    for keys in (["name", *PROCESS], ["name", "rank_id"], ["name"]):  # a forked child runs its parent's kernels
        first = known.drop_duplicates(keys)
        found = np.where(found < 0, pick(first.index, locate_rows(first[keys], sums)), found)
    texts = {name: pick_text(known[name], found) for name in ("ops", "file", "function", "lines")}
    rows = sums.assign(**texts, line=pick(known["line"], found), backward=pick(known["backward"], found))
    groups = Groups(rows, ["name", *_DESCRIPTION])
    summary = groups.keys.assign(
        line=optional(groups.keys["line"]),
        backward=groups.keys["backward"].map({0: False, 1: True}).astype("boolean"),
        **{name: groups.sum(rows[name]) for name in _SUMS},
    )
    summary["calls"] = np.maximum(summary["calls"], summary.pop("kernels"))  # a graph's replay calls no op
    return largest_first(summary, summary["device_ns"] if summary["device_ns"].any() else summary["total_ns"])


def _kernel_sums(rows: Scannable) -> pd.DataFrame:
    is_generated, keys = matcher(Role.GENERATED), ["name", "pid", "rank_id"]
    ops = read(rows, OPS, *keys, "duration_ns", "finished", only="finished")
    ops = ops[matches(ops["name"], is_generated)]
    kernels = read(rows, KERNELS, *keys, "op_name", "duration_ns")
    names = first_known(kernels["op_name"].where(matches(kernels["op_name"], is_generated)), kernels["name"])
    kernels = kernels.assign(name=names)[matches(names, is_generated)]
    return _added(
        ops[keys].assign(calls=1, total_ns=ops["duration_ns"], kernels=0, device_ns=0),
        kernels[keys].assign(calls=0, total_ns=0, kernels=1, device_ns=kernels["duration_ns"]),
    )
