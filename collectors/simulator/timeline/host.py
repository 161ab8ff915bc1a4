"""What the host's time becomes: which of it stays as measured, and what takes the place of the rest."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from optap.analysis.op_tree import OpTree
from optap.frameworks.framework import Role
from optap.frameworks.ops import is_product, matcher
from optap.hardware.catalog import DeviceModel
from optap.query.grouping import matches, pick, ratio, sum_by
from optap.query.intervals import Intervals, bounds
from optap.util.arrays import Flags, Integers

EMULATION = "optap::emulation"  # a runtime call that stands for time which a real device would not take
_GRAPH = "cudaGraphLaunch"  # an op that the host pays for once, whatever it launches

# Medians of ops' own times in PyTorch's traces of an H100, an MI300X and a V100: see benchmarks/simulator_steps.py.
_LAUNCHING_OP_NS, _LIBRARY_OP_NS, _OTHER_OP_NS = 7_000, 22_000, 1_100
_OTHER_CALL_NS = 1_000
_BLOCKED_LAUNCH_NS = 100_000  # a single launch that takes longer has waited for room in the queue
_RUNTIME_PREFIXES = {"amd": "hip", "huawei": "aclrt"}
_ASCEND_VERBS = {
    "EventRecord": "RecordEvent",
    "StreamSynchronize": "SynchronizeStream",
    "DeviceSynchronize": "SynchronizeDevice",
}


def call_name(device: DeviceModel, verb: str) -> str:
    """As the device's own runtime spells CUDA's `verb`."""
    own_verb = _ASCEND_VERBS.get(verb, verb) if device.vendor == "huawei" else verb
    return _RUNTIME_PREFIXES.get(device.vendor, "cuda") + own_verb


class Replaced(NamedTuple):
    """Recorded time that goes, and the costs that come in at some moments of it."""

    time: Intervals
    edges: Integers  # of the rows inside it
    moments: Integers
    costs: Integers


def op_costs(tree: OpTree, calls: pd.DataFrame) -> Integers:
    """Each op's own time beside a real device, or -1 for one that does not use the device and stays as measured."""
    names, callers = tree.ops["name"], tree.locate(calls["op"])
    is_operator = matches(names, matcher(Role.OPERATOR, Role.COLLECTIVE_CALL, Role.GENERATED))
    launches = sum_by(pick(tree.nearest(is_operator), callers), calls["tasks"], len(tree)) > 0
    calls_device = tree.with_descendants(sum_by(callers, 1, len(tree))) > 0
    # Other ops may run Python of the program's own.
    is_native = matches(names, matcher(Role.BUILT_IN, Role.COLLECTIVE_CALL, Role.GENERATED))
    is_replaced = tree.nearest(is_native & calls_device & tree.ops["finished"].to_numpy()) >= 0
    in_library = matches(names, is_product) | matches(names, matcher(Role.COLLECTIVE_CALL))
    is_inner = pick(tree.nearest(launches), tree.parents) >= 0
    costs = np.select([launches & in_library, launches, is_inner], [_LIBRARY_OP_NS, _LAUNCHING_OP_NS, 0], _OTHER_OP_NS)
    is_graph = (names == _GRAPH).to_numpy()
    return np.select([is_graph, tree.nearest(is_graph) >= 0, is_replaced], [_LIBRARY_OP_NS, 0, costs], -1)


def emulated(ops: pd.DataFrame, calls: pd.DataFrame, device: DeviceModel) -> Replaced:
    """For a program whose device work the CPU did. `ops` have the `cost_ns` of `op_costs`."""
    ops = ops[ops["cost_ns"] >= 0]
    in_graph = Intervals.of(ops[ops["name"] == _GRAPH]).contains(calls["start_ns"].to_numpy())
    is_free = (calls["name"] == EMULATION).to_numpy() | in_graph
    costs = np.select([is_free, calls["tasks"] > 0], [0, device.launch_call_ns], _OTHER_CALL_NS)
    starts, ends = np.hstack([bounds(ops), bounds(calls)])
    return Replaced(Intervals.between(starts, ends), np.r_[starts, ends], starts, np.r_[ops["cost_ns"], costs])


def recorded(calls: pd.DataFrame, waits: Flags, device: DeviceModel) -> Replaced:
    """For a program that had a device. Only its waits for that one go."""
    is_blocked = ((calls["tasks"] == 1) & (calls["duration_ns"] > _BLOCKED_LAUNCH_NS)).to_numpy()
    calls = calls[waits | is_blocked]
    starts, ends = bounds(calls)
    costs = np.where(calls["tasks"] > 0, device.launch_call_ns, _OTHER_CALL_NS)
    return Replaced(Intervals.between(starts, ends), np.r_[starts, ends], starts, costs)


class Preemption:
    """When some threads waited for a core, from their rows of `off_cpu`."""

    def __init__(self, rows: pd.DataFrame) -> None:
        shares = np.nan_to_num(ratio(rows["off_cpu_ns"], rows["duration_ns"]))
        self._edges, places = np.unique(np.concatenate(bounds(rows)), return_inverse=True)
        self._shares = np.r_[0, np.cumsum(np.bincount(places, np.r_[shares, -shares])).clip(0, 1)]

    def edges_between(self, start_ns: int, end_ns: int) -> Integers:
        return self._edges[slice(*np.searchsorted(self._edges, [start_ns, end_ns]))]

    def left_of(self, knots: Integers) -> Integers:
        """The time from each knot to the next without those waits. The knots must include the edges."""
        shares = self._shares[np.searchsorted(self._edges, knots[:-1], "right")]
        return np.asarray(np.rint(np.diff(knots) * (1 - shares)), np.int64)
