"""Gives each task of a recorded session its cost on another device.

The recording says which ops launched something, and whether a copy was a transfer. Its durations play no part in any
cost: they only weigh what has no cost model.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pandas as pd

from optap.analysis.op_tree import OpTree
from optap.collectors.simulator.model.costing import TENSOR_COLUMNS, CostModel, Kernel
from optap.collectors.simulator.model.launchers import cost_each
from optap.collectors.simulator.model.work import collective_kind
from optap.collectors.simulator.replay import missing_inputs
from optap.frameworks.tensors import MalformedInputs, OpArguments
from optap.hardware.catalog import DeviceModel
from optap.query.columns import MISSING, read, read_tasks
from optap.query.grouping import Groups, first_known, matches, pick, pick_text
from optap.query.query import Query
from optap.records import DEVICES, TRANSFERS

_COLUMNS = ["name", "op_type", "engine", "timing", "communication", "group", "bytes", *TENSOR_COLUMNS]
_PLACE = ["op", "op_name", "call", "device", "stream", "start_ns", "duration_ns", "rank_id", "pid"]
_USUAL_GROUP = 8  # for a collective of which only one member was recorded
_TF32_KERNEL = re.compile(r"tf32|xf32|s1688gemm(?!.*f(p)?16)")
_DTYPES_IN_NAMES = {"bfloat16": r"BFloat16|OpaqueType<2", "float16": r"Half", "int64": r"OpaqueType<8"}


class Costing(NamedTuple):
    """`tasks` has the session's kernels and then its transfers, each in stored order, and `label`s each by its op.

    Its `covered_by` is the row whose cost includes each.
    """

    tasks: pd.DataFrame
    kernels: npt.NDArray[Any]  # what takes each one's place: None for no cost model, () if an earlier one covers it


def cost_tasks(query: Query, device: DeviceModel) -> Costing:
    tasks = read_tasks(query, *_COLUMNS, *_PLACE)
    transfer_rows = np.where(tasks["is_kernel"], -1, np.cumsum(~tasks["is_kernel"]) - 1)
    tasks["host_memory"] = pick_text(read(query, TRANSFERS, "host_memory")["host_memory"], transfer_rows)
    tree = OpTree(query, *missing_inputs.COLUMNS)
    launchers = tree.locate(tasks["op"])
    op_names = first_known(pick_text(tree.ops["name"], launchers), tasks["op_name"])
    in_place = tasks["input_shapes"].notna() & matches(tasks["op_type"], lambda op_type: op_type.startswith("Apply"))
    states_itself = (tasks["output_shapes"].notna() | in_place) & (tasks["timing"] != "simulated")
    own_type = tasks["op_type"].where(states_itself)
    tasks = tasks.assign(op_name=op_names, label=first_known(own_type, op_names, tasks["op_type"], tasks["name"]))
    is_matmul = matches(op_names, lambda name: name.endswith("mm"))
    model = CostModel(device, tf32=bool((is_matmul & matches(tasks["name"], _TF32_KERNEL.search)).any()))
    kernels = np.full(len(tasks), None, object)

    def cost(chosen: pd.Series[bool], columns: list[str], formula: Callable[..., Kernel | None]) -> None:
        distinct = Groups(tasks[chosen], columns)
        costs = np.full(len(distinct), None, object)
        for code, key in enumerate(distinct.keys.astype(object).itertuples(index=False)):
            if kernel := formula(*(None if pd.isna(value) else value for value in key)):
                costs[code] = (kernel,)
        kernels[chosen.to_numpy()] = costs[distinct.codes]

    def transfer(direction: str, size: int, host_memory: str | None) -> Kernel | None:
        return None if size == MISSING else model.of_transfer(direction, size, pageable=host_memory == "pageable")

    def collective(op: str | None, name: str, size: int, members: int, *inputs: str | None) -> Kernel | None:
        if size == MISSING and op and op.startswith("symm_mem::"):
            size = _first_bytes(*inputs)
        kind = collective_kind(op, name)
        return model.of_collective(kind, size, members) if kind and size != MISSING else None

    is_collective = tasks["communication"]
    groups = Groups(tasks, ["communication", "group"])
    members = tasks["rank_id"].groupby(groups.codes).transform("nunique")
    tasks = tasks.assign(
        members=members.where(members > 1, max(query.values(DEVICES, "stands_for") - {None}, default=_USUAL_GROUP)),
        **{f"op_{name}": pick_text(tree.ops[name], launchers) for name in TENSOR_COLUMNS[:2]},
    )
    cost(~tasks["is_kernel"], ["name", "bytes", "host_memory"], transfer)
    cost(is_collective, ["op_name", "name", "bytes", "members", "op_input_shapes", "op_input_dtypes"], collective)
    states_itself &= tasks["op_type"].notna() & ~is_collective
    cost(states_itself, ["name", "op_type", "engine", *TENSOR_COLUMNS], model.of_task)
    covering = _cost_by_ops(tasks, kernels, tree, model, states_itself.to_numpy())
    return Costing(tasks.assign(covered_by=covering), kernels)


def _cost_by_ops(
    tasks: pd.DataFrame, kernels: npt.NDArray[Any], tree: OpTree, model: CostModel, costed: npt.NDArray[np.bool_]
) -> npt.NDArray[np.int64]:
    """The nearest op with a cost model answers for a kernel. Its first kernel gets its cost, which covers the rest."""
    computing = (tasks["is_kernel"] & ~tasks["communication"]).to_numpy()
    launchers = np.where(computing, tree.locate(tasks["op"]), -1)
    ops = tree.ops.assign(input_dtypes=_with_list_dtypes(tree, tasks, launchers))
    costs = cost_each(missing_inputs.with_missing_inputs(ops), model)
    owners = pick(tree.nearest(pd.notna(costs)), launchers)
    owners[np.isin(owners, owners[costed])] = -1
    owned = np.flatnonzero(owners >= 0)
    # A kernel that the op launched itself comes before one that a helper op did.
    owned = owned[np.lexsort((tasks["start_ns"].to_numpy()[owned], launchers[owned] != owners[owned]))]
    covered = np.empty(len(owned), object)
    covered.fill(())
    kernels[owned] = covered
    firsts = owned[np.unique(owners[owned], return_index=True)[1]]
    kernels[firsts] = costs[owners[firsts]]
    covering = np.arange(len(tasks))
    covering[owned] = firsts[np.searchsorted(owners[firsts], owners[owned])]
    return covering


def _with_list_dtypes(tree: OpTree, tasks: pd.DataFrame, launchers: npt.NDArray[np.int64]) -> pd.Series[Any]:
    """PyTorch's traces give no dtype for a list of tensors, but the kernel's name shows it unless it is float32."""
    dtypes = tree.ops["input_dtypes"]
    lacking = matches(dtypes, lambda text: '"TensorList"' in text)
    if not lacking.any():
        return dtypes
    spelled, found = dtypes.astype(object).to_numpy().copy(), np.full(len(tree), "float32", object)
    for dtype, pattern in _DTYPES_IN_NAMES.items():
        found[launchers[(launchers >= 0) & matches(tasks["name"], re.compile(pattern).search)]] = dtype
    spelled[lacking] = [
        text.replace('"TensorList"', json.dumps(f"TensorList[{dtype}]"))
        for text, dtype in zip(spelled[lacking], found[lacking], strict=True)
    ]
    return pd.Series(pd.Categorical(spelled))


def _first_bytes(shapes: str | None = None, dtypes: str | None = None) -> int:
    try:
        size = OpArguments(shapes or "[]", dtypes or "[]")[0].bytes
    except (MalformedInputs, ValueError, TypeError):
        return MISSING
    return size if size < 2**63 else MISSING
