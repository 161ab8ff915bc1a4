"""Costs the tasks that a program has launched itself, on the simulated CUDA back end or Ascend runtime."""

from __future__ import annotations

import numpy as np
import pandas as pd

from optap.analysis.idle import BLOCKING
from optap.analysis.op_tree import OpTree
from optap.collectors.simulator.model.costing import CostModel, Kernel, durations_of, kernel_batch
from optap.collectors.simulator.model.coverage import ModelCoverage
from optap.collectors.simulator.model.launchers import INPUTS, cost_each, spread, would_launch
from optap.collectors.simulator.model.work import collective_kind
from optap.collectors.simulator.programs.shadow import idle_since
from optap.collectors.simulator.timeline.clock import with_columns
from optap.collectors.simulator.timeline.host import EMULATION
from optap.collectors.simulator.timeline.window import Window
from optap.hardware.catalog import DeviceModel
from optap.query.columns import read, to_frame
from optap.query.grouping import Groups, matches, pick, sum_by
from optap.query.intervals import Intervals, bounds
from optap.records import KERNELS, RUNTIME_CALLS, TRANSFERS
from optap.util.arrays import text_array

_TF32, _FUSED = " tf32", "triton_fused"
KEPT_OF_KERNELS = (
    "start_ns",
    "device",
    "stream",
    "op",
    "op_name",
    "op_stack",
    "call",
    "group",
    "sequence",
    "rank_id",
    "pid",
)
_WITHOUT_COMPUTING = "uncomputed"  # the name of an Ascend task whose operator the simulated library lacks


class LaunchedTasks:
    def __init__(self, device: DeviceModel) -> None:
        self.coverage = ModelCoverage("the launches")
        self._model = CostModel(device)

    def cost(self, window: Window) -> None:
        if self._model.device.vendor == "huawei":
            tree = OpTree(window, *INPUTS[1:], "start_ns", "duration_ns", "pid", "tid")
            self._cost_by_ops(window, tree)
            _fold_task_queue(window, tree)
        self._cost_described(window)
        copies = Groups(
            read(window, TRANSFERS, "direction", "bytes", "host_memory"), ["direction", "bytes", "host_memory"]
        )
        costs = [
            self._model.of_transfer(direction, max(size, 0), pageable=memory == "pageable")
            for direction, size, memory in copies.tuples()
        ]
        window[TRANSFERS] = with_columns(window[TRANSFERS], duration_ns=durations_of(costs)[copies.codes])

    def _cost_described(self, window: Window) -> None:
        """The CUDA back end's kernels have no duration yet. Each is named for its op, with the inputs in `op_type`."""
        table = window.take(KERNELS, window[KERNELS]["duration_ns"].to_numpy() == 0).table.unify_dictionaries()
        columns = ["name", "op_type", "communication", "bytes"]
        distinct = Groups(to_frame(table.select(columns)), columns)
        costs = np.full(len(distinct), None, object)
        for code, (key, count) in enumerate(zip(distinct.tuples(), distinct.sum(1).tolist(), strict=True)):
            costs[code] = self._kernels_of(*key)
            self._count(key[0].removesuffix(_TF32), count, is_modelled=costs[code] is not None)
        modelled = np.flatnonzero(pd.notna(costs)[distinct.codes])
        kernels, rows, codes = spread(costs[distinct.codes[modelled]])
        kept = table.select(KEPT_OF_KERNELS).take(modelled[rows])
        window.add(kernel_batch(kernels, codes, **{name: kept[name] for name in KEPT_OF_KERNELS}))

    def _kernels_of(self, name: str, inputs: str | None, communicates: bool, size: int) -> tuple[Kernel, ...] | None:
        model, op = self._model, name.removesuffix(_TF32)
        if inputs is None:
            return None
        if communicates:
            members, first, last = map(int, inputs.split())
            hosts = min(members, last // model.device.devices_per_host - first // model.device.devices_per_host + 1)
            return (model.of_collective(collective_kind(op) or "send", max(size, 0), members, hosts),)
        if name.startswith(_FUSED):
            return (model.of_fused(name, *map(int, inputs.split())),)
        shapes, dtypes, values, *_ = *inputs.split("\n"), "", ""
        kernels = model.of_op(op, shapes, dtypes, values or None, name.endswith(_TF32))
        if kernels is None:
            return None if would_launch(op) else ()
        in_tf32 = name.endswith(_TF32)  # as a real kernel's name would say
        return tuple(it._replace(name=it.name.replace("float32", "tf32")) if in_tf32 else it for it in kernels)

    def _cost_by_ops(self, window: Window, tree: OpTree) -> None:
        """An op's cost is shared among the Ascend tasks under it. The others keep the runtime's rougher times."""
        tasks = read(window, KERNELS, "op", "name", "op_name", "engine", "duration_ns")
        costs = cost_each(tree.ops, self._model)
        owners = pick(tree.nearest(pd.notna(costs)), tree.locate(tasks["op"]))
        owning, durations = np.unique(owners[owners >= 0]), tasks["duration_ns"].to_numpy()
        totals = sum_by(owning, [sum(kernel.duration_ns for kernel in cost) for cost in costs[owning]], len(tree))
        shares = pick(totals, owners) // np.maximum(pick(sum_by(owners, 1, len(tree)), owners), 1)
        durations = np.where(owners >= 0, np.maximum(shares, self._model.device.launch_ns), durations)
        is_nameless = (tasks["name"] == _WITHOUT_COMPUTING).to_numpy()
        is_unknown, names = is_nameless & (owners < 0), tasks["op_name"].astype(object)
        self.coverage.modelled += int((~is_unknown).sum())
        self.coverage.add_unmodelled(names[is_unknown].astype(str).value_counts().items())
        # A task that stands for any operator takes its name from its op, and its engine from the cost model.
        engines = np.full(len(tree) + 1, None, object)
        engines[owning] = [cost[-1].engine if cost else None for cost in costs[owning]]
        known = {"name": names.replace("^aclnn", "", regex=True), "engine": pd.Series(engines[owners])}
        texts = {}
        for column, values in known.items():
            codes, distinct = pd.factorize(values.where(is_nameless & values.notna(), tasks[column].astype(object)))
            texts[column] = text_array(codes, distinct.tolist())
        window[KERNELS] = with_columns(window[KERNELS], duration_ns=durations, **texts)

    def _count(self, name: str, launches: int, *, is_modelled: bool) -> None:
        if is_modelled:
            self.coverage.modelled += launches
        else:
            self.coverage.add_unmodelled([(name, launches)])


def _fold_task_queue(window: Window, tree: OpTree) -> None:
    """torch_npu launches from a thread of its own, where the simulated runtime also computes.

    Each such call moves into the op that queued it, and the program's wait for that thread is emulation.
    """
    calls = read(window, RUNTIME_CALLS, "name", "op", "start_ns", "duration_ns", "pid", "tid")
    ops, (starts, ends) = tree.locate(calls["op"]), bounds(calls)
    is_queued = (ops >= 0) & (pick(tree.ops["tid"], ops) != calls["tid"].to_numpy())
    waits = np.flatnonzero(~is_queued & matches(calls["name"], BLOCKING.search))
    since = starts[waits]
    for pid in calls["pid"][is_queued].unique():
        own, in_queue = calls["pid"].to_numpy()[waits] == pid, is_queued & (calls["pid"] == pid)
        idle = idle_since(Intervals.of(tree.ops[tree.ops["pid"] == pid]), since[own])
        since[own] = np.where(idle_since(Intervals.of(calls[in_queue]), since[own]) > idle, idle, since[own])
    table, op_ends = window[RUNTIME_CALLS], pick(bounds(tree.ops)[1], ops)
    times = {"start_ns": np.where(is_queued, op_ends - 1, starts), "duration_ns": np.where(is_queued, 1, ends - starts)}
    window[RUNTIME_CALLS] = with_columns(table, **times)
    name = text_array(np.zeros(len(waits), np.int32), [EMULATION])
    emulation = with_columns(
        table.take(waits), name=name, id=waits * 0, start_ns=since, duration_ns=starts[waits] - since
    )
    window.add(RUNTIME_CALLS.batch(len(waits), **{name: emulation[name] for name in emulation.column_names}))
