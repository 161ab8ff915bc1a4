"""Time by chain of ops or of Python functions, with callers above what they called."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import pandas as pd

from optap.analysis.op_tree import OpTree
from optap.analysis.samples import call_chains
from optap.analysis.summaries import KERNEL_NAMES
from optap.charts.chart import Chart
from optap.charts.slices import COMMUNICATION, LANE_PIXELS, MOST_DRAWN, NEUTRAL, Label, Slices, colour_of
from optap.charts.style import NothingToShow, labelled_rows, new_figure, time_unit
from optap.frameworks.kernel_names import short_name
from optap.frameworks.ops import display_name
from optap.query.columns import read_tasks
from optap.query.grouping import Groups, pick, sum_by
from optap.query.limits import limited
from optap.query.query import Query
from optap.records import KERNELS, OPS, TRANSFERS
from optap.reports.data import ReportData
from optap.util.arrays import Integers
from optap.util.stacks import function_label, is_own
from optap.util.text import format_duration, plural

Clock = Literal["host", "device"]

_DEEPEST, _DEEPEST_PYTHON = 24, 64
_LEAST_SHARE, _LEAST_SAMPLED_SHARE = 1e-4, 3e-3
_WAITS = {"gil": "(waiting for the GIL)", "blocked": "(blocked)"}


@dataclass
class _Node:
    name: str
    colour: str
    calls: int = 0
    total_ns: int = 0
    children: dict[str, _Node] = field(default_factory=dict)

    def child(self, name: str, colour: str | None = None) -> _Node:
        return self.children.setdefault(name, _Node(name, colour or colour_of(name)))

    def add_up(self) -> int:
        """Until this is called, `total_ns` is the node's own time."""
        self.total_ns += sum(child.add_up() for child in self.children.values())
        return self.total_ns


def flame(data: ReportData, clock: Clock) -> Chart:
    query, notes = data.excerpt_for(OPS, *([KERNELS, TRANSFERS] if clock == "device" else []))
    root = _call_tree(query, clock)
    if not root.add_up():
        raise NothingToShow("There are no ops." if clock == "host" else "There are no kernels or transfers.")
    return _chart(root, notes)


def python_flame(data: ReportData) -> Chart:
    """The program's own functions are coloured. Waits are boxes of their own, beneath the function that waited."""
    root = _Node("all sampled time", NEUTRAL)
    for (state, *functions), time_ns in call_chains(data.query).items():
        node = root
        for file, function in functions[:_DEEPEST_PYTHON]:
            node = node.child(function_label(file, function), None if is_own(file) else NEUTRAL)
        (node.child(_WAITS[state], COMMUNICATION) if state in _WAITS else node).total_ns += time_ns
    if not root.add_up():
        raise NothingToShow("There are no stack samples.")
    notes = ("Estimated from stack samples, over all threads that were not idle. Libraries are grey.",)
    return _chart(root, notes, _LEAST_SAMPLED_SHARE)


def _chart(root: _Node, notes: tuple[str, ...], least_share: float = _LEAST_SHARE) -> Chart:
    every = list(_laid_out(root, 0, 0, least_share * root.total_ns))
    boxes = sorted(every, key=lambda box: (-box[0].total_ns, box[1]))[:MOST_DRAWN]
    rows = pd.DataFrame(
        [(depth, start_ns, node.total_ns, label) for label, (node, depth, start_ns) in enumerate(boxes)],
        columns=["lane", "start_ns", "duration_ns", "label"],
    )
    slices = Slices.of(rows, [_label(node, root) for node, _, _ in boxes], time_unit(root.total_ns))
    lanes, end = int(rows["lane"].max()) + 1, root.total_ns / slices.unit.size
    figure = new_figure(
        [slices.trace()],
        (LANE_PIXELS + 3) * lanes + 60,
        xaxis={**slices.unit.axis, "range": [0, end], "minallowed": 0, "maxallowed": end, "showgrid": False},
        yaxis=labelled_rows([], rows=lanes),
    )
    if len(every) > len(boxes):
        notes += (f"Shows the {len(boxes):,} widest boxes.",)
    return Chart(figure, notes, slices)


def _call_tree(query: Query, clock: Clock) -> _Node:
    query = limited(limited(query, {OPS: ["name"]}, "op names"), KERNEL_NAMES, "kernel names")
    tree = OpTree(query, "self_ns", "finished")
    nodes = [_Node(f"all {clock} time" if clock == "device" else "all host time in ops", NEUTRAL)]
    places = _place_ops(tree, nodes)
    own_ns = tree.ops["self_ns"].clip(lower=0) * tree.ops["finished"] * (clock == "host")
    for node, total_ns in zip(nodes, sum_by(places, own_ns, len(nodes)).tolist(), strict=True):
        node.total_ns = total_ns
    if clock == "device":
        tasks = read_tasks(query, "name", "op", "op_type", "communication", "duration_ns")
        tasks["place"] = pick(places, tree.locate(tasks["op"]), 0)
        groups = Groups(tasks, ["place", "op_type", "name", "communication"])
        amounts = zip(groups.sum(1).tolist(), groups.sum(tasks["duration_ns"]).tolist(), strict=True)
        for (place, op_type, name, communicates), (calls, total_ns) in zip(
            groups.keys.to_numpy(), amounts, strict=True
        ):
            caller = nodes[place].child(op_type) if place == 0 and isinstance(op_type, str) else nodes[place]
            node = caller.child(short_name(name), COMMUNICATION if communicates else None)
            node.calls += calls
            node.total_ns += total_ns
    return nodes[0]


def _place_ops(tree: OpTree, nodes: list[_Node]) -> Integers:
    """Adds a node for each chain of names, and returns each op's. One nested too deep counts as its ancestor."""
    places = np.full(len(tree), -1)
    for _ in range(_DEEPEST):
        above = pick(places, tree.parents, 0)
        ready = np.flatnonzero((places < 0) & (above >= 0))
        if not len(ready):
            break
        chains = Groups(tree.ops[["name"]].take(ready).assign(above=above[ready]), ["above", "name"])
        places[ready] = len(nodes) + chains.codes
        for (caller, name), calls in zip(chains.keys.to_numpy(), chains.sum(1).tolist(), strict=True):
            nodes.append(nodes[caller].child(display_name(name, "autograd: ")))
            nodes[-1].calls = calls
    return pick(places, tree.nearest(places >= 0))


def _laid_out(node: _Node, depth: int, start_ns: int, least_ns: float) -> Iterator[tuple[_Node, int, int]]:
    yield node, depth, start_ns
    for child in sorted(node.children.values(), key=lambda child: -child.total_ns):
        if child.total_ns >= least_ns:
            yield from _laid_out(child, depth + 1, start_ns, least_ns)
        start_ns += child.total_ns


def _label(node: _Node, root: _Node) -> Label:
    details = [f"{node.total_ns / root.total_ns:.1%} of all"]
    if node.calls:
        details.append(plural(node.calls, "call"))
    if node.children and (own_ns := node.total_ns - sum(child.total_ns for child in node.children.values())):
        details.append(f"{format_duration(own_ns)} in itself")
    return Label(node.name, ", ".join(details), node.colour)
