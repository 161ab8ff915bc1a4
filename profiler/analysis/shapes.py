"""The op table with a row for each distinct input."""

from __future__ import annotations

import operator

import numpy as np
import pandas as pd

from optap.analysis.op_tree import OpTree
from optap.analysis.summaries import OP_NAMES, UNATTRIBUTED
from optap.frameworks.kernel_names import with_short_names
from optap.query.columns import read, read_tasks
from optap.query.grouping import Groups, first_known, largest_first, locate, pick_text, sum_by
from optap.query.limits import limited
from optap.query.partitions import TASKS_BY_OP, TimeSlice
from optap.query.query import Query
from optap.query.rows import Scannable
from optap.query.totals import Totals
from optap.records import KERNELS, OPS, TRANSFERS
from optap.util.text import compact_shapes

_INPUTS = ["input_shapes", "input_dtypes"]
_KEYS = ["name", *_INPUTS]
_TASK_COLUMNS = ["op", "op_name", "op_type", *_INPUTS, "duration_ns"]
_SUMS = ["tasks", "self_ns", "device_ns", "self_device_ns"]


def shape_summary(query: Query) -> pd.DataFrame:
    query = limited(query, OP_NAMES, "op names")
    query = limited(query, {OPS: _KEYS}, "shapes", dict.fromkeys(_INPUTS))
    query = limited(query, {KERNELS: ["op_type"]}, "kernel types")
    query = limited(query, {KERNELS: ["op_type", *_INPUTS]}, "kernel shapes", dict.fromkeys(_INPUTS))
    # Only an op's time slice shows that it was stored. So a task starts as unattributed, until its op is found.
    totals = query.map_partitions([OPS, KERNELS, TRANSFERS], _count, operator.add)
    totals += query.map_time_slices([OPS], _attribute, operator.add, TASKS_BY_OP)
    summary = totals.frame()
    summary["calls"] += summary["tasks"]
    summary = summary[[*_KEYS, "calls", "total_ns", *_SUMS[1:], "p50_ns", "p99_ns"]]
    summary = summary[(summary["calls"] > 0) | (summary["self_ns"] > 0) | (summary["device_ns"] > 0)]
    return largest_first(summary, summary["self_ns"] + summary["self_device_ns"])


def kernel_shape_summary(query: Query) -> pd.DataFrame:
    """A kernel that does not give its own inputs takes those of the op that launched it."""
    kernels = read(query, KERNELS, "name", "engine", "op", "op_name", *_INPUTS, "duration_ns")
    ops = read(query, OPS, "id", *_INPUTS)
    launchers = locate(ops["id"], kernels["op"])
    kernels = kernels.assign(**{name: first_known(kernels[name], pick_text(ops[name], launchers)) for name in _INPUTS})
    groups = Groups(kernels, ["name", "engine", "op_name", *_INPUTS])
    summary = groups.keys.join(groups.duration_stats(kernels["duration_ns"])[["calls", "total_ns", "p50_ns", "p99_ns"]])
    return with_short_names(largest_first(summary, summary["total_ns"]))


def with_shapes(rows: pd.DataFrame) -> pd.DataFrame:
    """Adds `shapes`, and the first `dtype` of the inputs, as people write them."""
    rows = rows.assign(shapes=rows["input_shapes"].astype(object).map(compact_shapes))
    if "input_dtypes" in rows:
        rows["dtype"] = rows["input_dtypes"].astype("string").str.extract(r'"(?:\w+\[)*([a-z]\w*)', expand=False)
    return rows


def _count(rows: Scannable) -> Totals:
    totals = Totals(_KEYS, _SUMS)
    ops = read(rows, OPS, *_KEYS, "duration_ns", "self_ns", "finished", "repeated", only="finished")
    ops = ops[~ops["repeated"]]
    codes = totals.codes(ops)
    totals.add_durations(codes, ops["duration_ns"])
    totals.add_sums(codes, self_ns=ops["self_ns"])
    _add_unattributed(totals, read_tasks(rows, *_TASK_COLUMNS), 1)
    return totals


def _attribute(time_slice: TimeSlice) -> Totals:
    """Gives each call its tasks, and the self time of its repeats, whose inputs may have been cast or unwrapped."""
    tree = OpTree(time_slice, *_INPUTS, "start_ns", "self_ns", "finished", "repeated")
    ops, calls = tree.ops, tree.calls()
    own = time_slice.owns(ops["start_ns"])  # the earlier ones are here only as ancestors
    tasks = read_tasks(time_slice.having("op", ops["id"][own]), *_TASK_COLUMNS)
    self_device_ns = sum_by(tree.locate(tasks["op"]), tasks["duration_ns"], len(tree))
    device_ns = tree.with_descendants(self_device_ns) * (calls == np.arange(len(tree)))
    self_ns = ops["self_ns"] * (own & ops["finished"] & ops["repeated"])
    totals = Totals(_KEYS, _SUMS)
    totals.add_sums(totals.codes(ops)[calls], self_ns=self_ns, device_ns=device_ns, self_device_ns=self_device_ns)
    _add_unattributed(totals, tasks, -1)
    return totals


def _add_unattributed(totals: Totals, tasks: pd.DataFrame, sign: int) -> None:
    """A kernel with no op stands for itself where it has a type, as on Ascend."""
    names = first_known(tasks["op_name"], tasks["op_type"], default=UNATTRIBUTED)
    stands_alone = np.asarray(tasks["op_name"].isna() & tasks["op_type"].notna())
    device_ns = sign * tasks["duration_ns"]
    codes = totals.codes(tasks.assign(name=names))
    totals.add_sums(codes, tasks=sign * stands_alone, device_ns=device_ns, self_device_ns=device_ns)
