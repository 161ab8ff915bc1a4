"""The FLOPs and bytes of the ops that have a formula, and the rates they achieved."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from optap.analysis.breakdown import breakdown
from optap.analysis.op_tree import OpTree
from optap.frameworks.costs import Cost
from optap.frameworks.framework import Role
from optap.frameworks.kernel_costs import kernel_cost
from optap.frameworks.ops import has_formula, has_role, is_product, matcher, op_cost
from optap.frameworks.tensors import MalformedInputs, special_tensors
from optap.query.columns import MISSING, read, read_tasks, warn
from optap.query.grouping import Groups, matches, pick, pick_text, ratio, stack, sum_by
from optap.query.intervals import bounds
from optap.query.limits import limited, replaced_unless
from optap.query.partitions import TASKS_BY_OP, TimeSlice
from optap.query.query import Query, Rewritten
from optap.query.repeats import ancestors_of
from optap.query.rows import Filtered, Scannable, named
from optap.records import KERNELS, OPS, TRANSFERS
from optap.util.arrays import Flags
from optap.util.text import plural

_OP_INPUTS = ["input_shapes", "input_dtypes", "input_values"]
_KERNEL_INPUTS = ["op_type", "input_shapes", "input_dtypes", "output_shapes", "output_dtypes"]
_KEYS = ["name", "input_shapes", "kind", "dtype", "on_device"]
_AMOUNTS = ["calls", "time_ns", "flops", "bytes"]


class _Costed(NamedTuple):
    sums: pd.DataFrame
    malformed: Counter[str]  # ops and kernels left out
    unknown: Counter[str]  # calls left out, by op


def flop_summary(query: Query) -> pd.DataFrame:
    keys = {OPS: ["name", *_OP_INPUTS], KERNELS: _KERNEL_INPUTS}
    query = Rewritten(query, {OPS: keys[OPS]}, _only_formulas)
    query = limited(query, keys, "shapes", dict.fromkeys([*_OP_INPUTS, *_KERNEL_INPUTS]))
    sums, malformed, unknown = query.map_time_slices([OPS], _costed_in, _merged, {**TASKS_BY_OP, OPS: "id"})
    for noun, count in (+malformed).items():
        warn(f"left out {plural(count, noun)} with malformed shapes")
    if unknown:
        calls = ", ".join(f"{plural(count, 'call')} of {name}" for name, count in sorted(unknown.items()))
        warn(f"left out {calls}: on sparse, nested or wrapped tensors, their work is unknown")
    if query.row_filter.devices is not None:  # the other devices' ops are still here, without their kernels
        sums = sums[sums["on_device"]]
    summary = sums.assign(
        tflop_per_s=ratio(sums["flops"], sums["time_ns"]) / 1000,
        gb_per_s=ratio(sums["bytes"], sums["time_ns"]),
        flops_per_byte=ratio(sums["flops"], sums["bytes"]),
    )
    return summary.sort_values(["on_device", "time_ns"], ascending=False, kind="stable", ignore_index=True)


def share_with_formula(query: Query, summary: pd.DataFrame) -> float:
    """How much of the device time outside collectives a `flop_summary` covers."""
    tasks = (rows for frame in (KERNELS, TRANSFERS) for rows in query.scan(frame, ["duration_ns"]))
    device_ns = sum(rows["duration_ns"].to_numpy().sum() for rows in tasks) - breakdown(query)["communication_ns"].sum()
    return float(summary["time_ns"][summary["on_device"]].sum() / max(1, device_ns))


def _only_formulas(ops: pa.Table) -> dict[str, pa.Array]:
    """Other ops must not count against the limit on shapes."""
    keep = named(ops, lambda name: has_formula(name) or is_product(name) or has_role(name, Role.SPARSE))
    return {name: replaced_unless(keep, ops[name], "" if name == "name" else None) for name in ops.column_names}


def _costed_in(time_slice: TimeSlice) -> _Costed:
    tree = OpTree(_widened(time_slice), *_OP_INPUTS, "start_ns", "duration_ns", "finished")
    ops = _with_costs(tree.ops, ["name", *_OP_INPUTS], op_cost)
    tasks = read_tasks(time_slice.having("op", ops["id"]), "op", "duration_ns")
    device_ns = tree.with_descendants(sum_by(tree.locate(tasks["op"]), tasks["duration_ns"], len(tree)))
    ops = ops.assign(calls=1, on_device=device_ns > 0, time_ns=np.where(device_ns > 0, device_ns, ops["duration_ns"]))
    own, (counted, unknown) = time_slice.owns(ops["start_ns"]), _counted_once(tree, ops)

    of_uncounted_ops = _read_kernels(time_slice.having("op", ops["id"][own & (tree.nearest(counted) < 0)]))
    kernels = _with_costs(stack(of_uncounted_ops, _kernels_with_no_op(time_slice)), _KERNEL_INPUTS, kernel_cost)
    kernels = kernels.assign(name=kernels["op_type"], calls=1, on_device=True, time_ns=kernels["duration_ns"])

    sums = _added(ops.loc[own & counted, _KEYS + _AMOUNTS], kernels.loc[kernels["kind"].notna(), _KEYS + _AMOUNTS])
    malformed = Counter(op=int(ops["malformed"][own].sum()), kernel=int(kernels["malformed"].sum()))
    return _Costed(sums, malformed, Counter(ops["name"][own & unknown].tolist()))


def _widened(time_slice: TimeSlice) -> TimeSlice:
    """An op with a formula is judged with all that it called, though some of that be in the next time slice."""
    with_formula = Filtered(time_slice, ["name"], lambda ops: named(ops, has_formula))
    starts, ends = bounds(read(with_formula, OPS, "start_ns", "duration_ns", "finished", only="finished"))
    return time_slice.between(starts.min(initial=time_slice.begin), ends.max(initial=time_slice.end - 1))


def _read_kernels(rows: Scannable) -> pd.DataFrame:
    return read(rows, KERNELS, "op", *_KERNEL_INPUTS, "duration_ns", only="output_shapes")


def _kernels_with_no_op(time_slice: TimeSlice) -> pd.DataFrame:
    kernels = _read_kernels(time_slice.own)
    stored = read(time_slice.having("id", kernels["op"][kernels["op"] != MISSING]), OPS, "id")
    return kernels[~kernels["op"].isin(stored["id"])]


def _merged(first: _Costed, second: _Costed) -> _Costed:
    return _Costed(_added(first.sums, second.sums), first.malformed + second.malformed, first.unknown + second.unknown)


def _added(*parts: pd.DataFrame) -> pd.DataFrame:
    rows = stack(*parts)
    groups = Groups(rows, _KEYS)
    # A long run's FLOPs pass 2^63, so they are floats.
    work = {name: np.bincount(groups.codes, rows[name], len(groups)).astype(np.float64) for name in ("flops", "bytes")}
    return groups.keys.assign(calls=groups.sum(rows["calls"]), time_ns=groups.sum(rows["time_ns"]), **work)


def _counted_once(tree: OpTree, ops: pd.DataFrame) -> tuple[Flags, Flags]:
    """The ops whose cost counts, and the products whose work is unknown. An op's formula covers all that it calls."""
    names, kinds, finished = ops["name"], ops["kind"], ops["finished"].to_numpy()
    # PyTorch's own traces do not say that a tensor is sparse, but the ops inside a product do.
    seems_sparse = tree.with_descendants(matches(names, matcher(Role.SPARSE))) > 0
    costed = kinds.notna().to_numpy() & finished & (~seems_sparse | (kinds == "sparse").to_numpy())
    does_work = costed & (kinds != "elementwise").to_numpy()
    work_inside = tree.with_descendants(does_work) > does_work
    delegates = (matches(names, matcher(Role.WRAPPER)) & work_inside) | _delegating(tree, ops, costed, does_work)
    counted = tree.outermost(costed & ~delegates)

    is_odd = seems_sparse | matches(ops["input_dtypes"], lambda dtypes: bool(special_tensors(dtypes)))
    on_meta = matches(ops["input_dtypes"], lambda dtypes: "Meta" in special_tensors(dtypes))
    unsettled = matches(names, is_product) & finished & is_odd & ~work_inside & (tree.nearest(costed) < 0)
    return counted, tree.outermost(unsettled) & (tree.with_descendants(on_meta) == 0)


def _delegating(tree: OpTree, ops: pd.DataFrame, costed: Flags, does_work: Flags) -> Flags:
    """Ops whose inputs are not those of the work: autocast calls them again, and vmap calls an op on the batch."""
    delegating, inner = np.zeros(len(tree), np.bool_), np.flatnonzero(costed)
    names, flops = ops["name"].cat.codes.to_numpy(), ops["flops"].to_numpy()
    for places, outer in ancestors_of(inner, tree.parents):
        own = inner[places]
        is_same, is_larger = names[own] == names[outer], flops[own] > flops[outer]
        delegating[outer[np.where(does_work[own], is_same | is_larger, is_same & is_larger)]] = True
    return delegating


def _with_costs(rows: pd.DataFrame, inputs: list[str], formula: Callable[..., Cost | None]) -> pd.DataFrame:
    """Adds `malformed` and a Cost's fields, worked out once for each distinct input. With no cost, `kind` is null."""
    distinct = Groups(rows, inputs)
    costs: list[Cost] = []
    positions, malformed = np.full(len(distinct), -1), np.zeros(len(distinct), np.bool_)
    for code, texts in enumerate(distinct.tuples()):
        try:
            cost = formula(*texts)
        except MalformedInputs:
            cost, malformed[code] = None, True
        if cost:
            positions[code] = len(costs)
            costs.append(cost)
    table, chosen = pd.DataFrame(costs, columns=list(Cost._fields)), positions[distinct.codes]
    return rows.assign(
        malformed=malformed[distinct.codes],
        **{name: pick_text(table[name].astype("category"), chosen) for name in ("kind", "dtype")},
        **{name: pick(table[name], chosen, 0) for name in ("flops", "bytes")},
    )
