"""Which ops of a program on the CPU would launch a kernel on a device.

An op with a cost model would. The ops inside it are the CPU's way of doing its work, and would not.
"""

from __future__ import annotations

import functools
import json
from importlib.resources import files
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from optap.collectors.simulator.model.costing import CostModel, Kernel
from optap.frameworks.framework import Role
from optap.frameworks.ops import has_role, is_product
from optap.frameworks.pytorch_costs import base_name
from optap.frameworks.tensors import special_tensors
from optap.query.grouping import Groups, locate, matches
from optap.util.user_files import read_toml

INPUTS = ["name", "input_shapes", "input_dtypes", "input_values"]

_DEEPEST = 256


def would_launch(name: str) -> bool:
    """Whether an op with no cost model does work of its own, unlike a view, a wrapper or a node of autograd."""
    if has_role(name, Role.COMPILED) or has_role(name, Role.GENERATED):
        return True
    return has_role(name, Role.OPERATOR) and base_name(name) not in _without_kernels()


@functools.cache
def _without_kernels() -> frozenset[str]:
    lists = read_toml(files("optap.configs") / "wrappers.toml").values()
    return frozenset(base_name(name) for names in lists for name in names.split())


def cost_each(ops: pd.DataFrame, model: CostModel) -> npt.NDArray[Any]:
    """Each op's kernels, or None. Only distinct inputs are worked out."""
    distinct = Groups(ops, INPUTS)
    costs = np.empty(len(distinct), object)
    for code, texts in enumerate(distinct.keys.astype(object).itertuples(index=False)):
        costs[code] = model.of_op(*(text if isinstance(text, str) else None for text in texts))
    return costs[distinct.codes]


def spread(costs: npt.NDArray[Any]) -> tuple[list[Kernel], npt.NDArray[np.int64], npt.NDArray[np.int64]]:
    """The distinct kernels in a column of `cost_each`, and for each launch its row and which of them it is."""
    codes, _ = pd.factorize(_identities(costs))
    distinct = costs[np.unique(codes, return_index=True)[1]]
    counts = np.array([len(kernels) for kernels in distinct], np.int64)
    per_row = counts[codes]
    rows = np.repeat(np.arange(len(costs)), per_row)
    within = np.arange(len(rows)) - (np.cumsum(per_row) - per_row)[rows]
    return (
        [kernel for kernels in distinct for kernel in kernels],
        rows,
        (np.cumsum(counts) - counts)[codes[rows]] + within,
    )


def _identities(objects: npt.NDArray[Any]) -> npt.NDArray[np.int64]:
    """The cost model hands out one tuple for equal inputs, which is much quicker to tell apart by identity."""
    return np.fromiter(map(id, objects), np.int64, len(objects))


def launching_ops(ops: pd.DataFrame, model: CostModel) -> pd.DataFrame:
    """Those that would launch, in order, with their `stack` and their `kernels`, or None for no cost model."""
    costs = cost_each(ops, model)
    above = locate(ops["id"], ops["parent"])
    is_recast = _called_again_in_other_dtypes(ops, above)
    modelled = pd.notna(costs) & ~is_recast
    # These hand their work to ops on plain tensors, or have none.
    is_idle = matches(ops["input_dtypes"], lambda dtypes: special_tensors(dtypes) & {"Meta", "Batched", "Wrapped"})
    chosen = (modelled | (matches(ops["name"], would_launch) & ~is_idle & ~is_recast)) & ops["finished"].to_numpy()
    quoted = np.array([json.dumps(name, ensure_ascii=False) for name in ops["name"].cat.categories], object)
    quoted = quoted[ops["name"].cat.codes.to_numpy()]
    stacks, climbing = quoted.copy(), np.flatnonzero(chosen & (above >= 0))
    at = above[climbing]
    for _ in range(_DEEPEST):
        if not len(climbing):
            break
        chosen[climbing[modelled[at]]] = False
        stacks[climbing] = _join(quoted[at], stacks[climbing])
        goes_on = ~modelled[at] & (above[at] >= 0)
        climbing, at = climbing[goes_on], above[at[goes_on]]
    described = {"name": ops["name"].astype(object).to_numpy(), "stack": stacks, "kernels": costs}
    ops = ops.assign(**{column: pd.Series(values, ops.index, object) for column, values in described.items()})
    return ops[chosen].sort_values(["start_ns", "id"], ignore_index=True)


def _called_again_in_other_dtypes(ops: pd.DataFrame, parents: npt.NDArray[np.int64]) -> npt.NDArray[np.bool_]:
    """Autocast's products. A device would run their casts, and the inner op."""
    names, shapes, dtypes = (ops[column].cat.codes.to_numpy() for column in INPUTS[:3])
    is_same_call = (parents >= 0) & (names == names[parents]) & (shapes == shapes[parents])
    found = np.zeros(len(ops), np.bool_)
    found[parents[is_same_call & (dtypes != dtypes[parents]) & matches(ops["name"], is_product)]] = True
    return found


def _join(outer: npt.NDArray[Any], inner: npt.NDArray[Any]) -> npt.NDArray[Any]:
    (outer_codes, outers), (inner_codes, inners) = pd.factorize(outer), pd.factorize(inner)
    codes, pairs = pd.factorize(outer_codes * len(inners) + inner_codes)
    joined = np.array([f"{outers[pair // len(inners)]}, {inners[pair % len(inners)]}" for pair in pairs], object)
    return joined[codes]
