"""The calls that have a cost formula, grouped by op and inputs, with the time that each group ought to need."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import numpy.typing as npt
import pandas as pd

from optap.advice.findings import LEAST_SHARE
from optap.advice.timeline import ProcessTimeline
from optap.frameworks.costs import Cost
from optap.frameworks.framework import Role
from optap.frameworks.kernel_costs import kernel_cost
from optap.frameworks.ops import matcher, op_cost
from optap.frameworks.tensors import MalformedInputs, dtype_bytes
from optap.query.grouping import Groups, locate, matches, pick, ratio, stack, sum_by
from optap.query.intervals import bounds
from optap.util.arrays import Integers

_KEYS = ["name", "input_shapes", "input_dtypes"]
_MOST_GROUPS = 500  # the costliest; a formula is worked out in Python


class CostedCalls:
    """`rows` are the kernels, or on the CPU the ops. Each has the position of its `group` in `groups`, or -1.

    A group has its op's name and inputs, a Cost's fields for one call, `calls`, `time_ns` for one call, and `ideal_ns`,
    which is NaN if no rate is known to judge it by.
    """

    def __init__(self, timeline: ProcessTimeline) -> None:
        if timeline.on_device:
            self.rows, groups = _of_kernels(timeline)
        else:
            ops = timeline.ops[matches(timeline.ops["name"], matcher(Role.CPU_PRODUCT)) & timeline.on_cpu]
            is_product = timeline.tree.ops.index.isin(ops.index)
            ops = ops[timeline.tree.with_descendants(is_product)[ops.index] == 1]  # the innermost does the work
            codes, groups = _costed(ops, ops["duration_ns"], of_ops=True)
            self.rows = ops.assign(op=ops.index, group=codes)
            # The fastest call that had a core throughout. Without records of that, any call may have lost it.
            had_core = timeline.explanation.during("preempted").within(*bounds(ops)) * 10 <= ops["duration_ns"]
            groups["time_ns"] = self.rows[(codes >= 0) & had_core].groupby("group")["duration_ns"].min()
        self.groups = groups.assign(ideal_ns=_ideal_ns(timeline, groups))

    def of_rows(self, values: npt.ArrayLike) -> npt.NDArray[np.float64]:
        """Spreads a value for each group over the rows. 0 for those in none."""
        return np.append(np.nan_to_num(np.asarray(values, float)), 0)[self.rows["group"].to_numpy()]


def _of_kernels(timeline: ProcessTimeline) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A kernel's work is that of the innermost op with a formula around it, or else what its own shapes say."""
    tree, kernels = timeline.tree, timeline.kernels[timeline.kernels["engine"] != "ai_cpu"]
    if kernels["duration_ns"].sum() < LEAST_SHARE * timeline.length_ns:
        kernels = kernels[:0]  # no finding could come of them
    device_ns = tree.with_descendants(sum_by(kernels["op"], kernels["duration_ns"], len(tree)))
    is_wrapper = matches(tree.ops["name"], matcher(Role.WRAPPER))
    launching = tree.ops[(device_ns > 0) & ~is_wrapper & tree.ops["input_shapes"].notna()]
    codes, of_ops = _costed(launching, pd.Series(device_ns[launching.index]), of_ops=True)
    op_groups = np.full(len(tree), -1)
    op_groups[launching.index] = codes
    owners = pick(tree.nearest(op_groups >= 0), kernels["op"])
    groups = pick(op_groups, owners)
    of_ops["calls"] = sum_by(pick(op_groups, np.unique(owners)), 1, len(of_ops))

    loose = (groups < 0) & kernels["output_shapes"].notna().to_numpy()
    typed = kernels[loose].assign(name=kernels["op_type"][loose])
    codes, of_kernels = _costed(typed, typed["duration_ns"], of_ops=False)
    groups[loose] = np.where(codes >= 0, codes + len(of_ops), -1)
    table = stack(of_ops, of_kernels)
    table["time_ns"] = ratio(sum_by(groups, kernels["duration_ns"], len(table)), table["calls"])
    return kernels.assign(group=groups), table


def _costed(rows: pd.DataFrame, time_ns: pd.Series[int], of_ops: bool) -> tuple[Integers, pd.DataFrame]:
    more = ["input_values"] if of_ops else ["output_shapes", "output_dtypes"]
    distinct = Groups(rows, _KEYS + more)
    costliest = distinct.keys.take(np.argsort(-distinct.sum(time_ns), kind="stable")[:_MOST_GROUPS])
    costs: dict[int, Cost] = {}
    for code, *texts in costliest.astype(object).where(costliest.notna(), None).itertuples():
        with suppress(MalformedInputs):
            # A roofline is no standard for a sparse product.
            if (cost := (op_cost if of_ops else kernel_cost)(*texts)) and cost.kind != "sparse":
                costs[code] = cost
    kept = np.array(list(costs), np.int64)
    table = pd.DataFrame(costs.values(), columns=list(Cost._fields)).astype({"flops": float, "bytes": float})
    table = distinct.keys[_KEYS].take(kept).reset_index(drop=True).join(table)
    return locate(kept, distinct.codes), table.assign(calls=distinct.sum(1)[kept])


def _ideal_ns(timeline: ProcessTimeline, groups: pd.DataFrame) -> pd.Series[float]:
    """By the catalog's peaks or, for a device that it lacks, by the best rates that this run reached."""
    if model := timeline.model:
        kinds = zip(groups["dtype"], groups["kind"], strict=True)
        flop_rates = [1000 * model.peak_tflops(dtype, matrix=kind != "elementwise") for dtype, kind in kinds]
        byte_rate = model.memory_gb_per_s
    else:
        reached = np.nan_to_num(ratio(groups["flops"], groups["time_ns"])) * (groups["kind"] != "elementwise")
        widths = np.array([dtype_bytes(dtype) for dtype in groups["dtype"]])
        best = {width: reached[widths >= width].max() for width in set(widths.tolist())}
        flop_rates = [best[width] for width in widths.tolist()]
        byte_rate = np.nan_to_num(ratio(groups["bytes"], groups["time_ns"])).max(initial=0)
    times = ratio(groups["flops"], flop_rates), ratio(groups["bytes"], byte_rate)
    return pd.Series(np.fmax(*times), index=groups.index)
