"""What recording one op cost the program, measured in the session itself."""

from __future__ import annotations

import numpy as np

from optap.analysis.activity import ProcessActivity
from optap.frameworks.framework import Role
from optap.frameworks.ops import matcher
from optap.query.grouping import matches, sum_by

_LEAST_OPS = 20


def cost_per_op_ns(activity: ProcessActivity) -> int:
    """0 where it is unknown, as in another profiler's trace.

    A view that only calls one other op does almost nothing itself. Its self time holds the inner half of the cost of
    recording it and the outer half of its child's, which make one whole.
    """
    tree = activity.tree
    if tree.ops["after_python"].isna().all():  # which only optap's own probe records
        return 0
    has_one_child = sum_by(tree.parents, 1, len(tree)) == 1
    views = matches(tree.ops["name"], matcher(Role.NO_DATA)) & has_one_child & tree.ops["finished"].to_numpy()
    return int(np.median(tree.ops["self_ns"].to_numpy()[views])) if views.sum() >= _LEAST_OPS else 0
