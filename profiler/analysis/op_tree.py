"""Ops with their parents, as positions in one frame. -1 is no op."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from optap.query.columns import read
from optap.query.grouping import locate, pick, sum_by
from optap.query.repeats import outermost_alike
from optap.query.rows import Scannable
from optap.records import OPS
from optap.util.arrays import Flags, Integers


class OpTree:
    def __init__(self, rows: Scannable, *columns: str) -> None:
        self.ops = read(rows, OPS, "id", "parent", "name", *columns)
        self.parents = self.locate(self.ops["parent"])
        # A damaged session may hold a cycle, which no walk towards the root would leave.
        self.parents[_follow(self.parents, np.zeros(len(self), np.bool_)) >= 0] = -1

    def __len__(self) -> int:
        return len(self.ops)

    def locate(self, ids: npt.ArrayLike) -> Integers:
        return locate(self.ops["id"], ids)

    def nearest(self, chosen: Flags) -> Integers:
        """For each op, the innermost chosen one among itself and its ancestors."""
        return _follow(self.parents, chosen)

    def outermost(self, chosen: Flags) -> Flags:
        """The chosen ops that are inside no other chosen op."""
        return chosen & (pick(self.nearest(chosen), self.parents) < 0)

    def with_descendants(self, values: npt.ArrayLike) -> Integers:
        """Each round doubles the generations that a total covers, so depth costs only its logarithm."""
        totals, ancestors = np.array(values, np.int64), self.parents
        while (ancestors >= 0).any():
            totals += sum_by(ancestors, totals, len(self))
            ancestors = pick(ancestors, ancestors)
        return totals

    def calls(self) -> Integers:
        """For each op, the call that it is part of: the outermost op of its name around it, or else itself."""
        return outermost_alike(np.arange(len(self)), self.parents, self.ops["name"].cat.codes.to_numpy())


def _follow(parents: Integers, stops: Flags) -> Integers:
    """Where each walk up the tree ends. The stride doubles each round, so depth costs only its logarithm."""
    reached = np.where(stops, np.arange(len(parents)), parents)
    for _ in range(len(parents).bit_length()):
        further = pick(reached, reached)
        if np.array_equal(further, reached):
            break
        reached = further
    return reached
