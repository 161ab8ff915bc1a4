"""What recording one op cost the program, from the time that the probe measured in its own callbacks."""

from __future__ import annotations

import numpy as np

from optap.analysis.activity import ProcessActivity

# Fitted, and checked by benchmarks/own_cost.py.
_WHOLE_PER_CALLBACKS, _MORE_PER_BIT, _MOST_BITS, _WITH_STACKS = 2.0, 0.55, 5, 0.8


def cost_per_op_ns(activity: ProcessActivity) -> int:
    """0 where it is unknown, as in another profiler's trace. One process speaks for its rank.

    The framework's work to call the callbacks, and the caches that both spoil, cannot be timed. They grow in step with
    the callbacks' time, and with the variety of the ops, whose code competes for the caches.
    """
    ranks = (rank for producer in activity.query.info.producers.values() for rank in producer.status.health.ranks)
    known = [rank for rank in ranks if rank.rank_id == activity.rank and rank.callbacks_ns]
    if not known or activity.ops.empty:
        return 0
    counts = np.bincount(activity.ops["name"].cat.codes)
    shares = counts[counts > 0] / counts.sum()
    factor = _WHOLE_PER_CALLBACKS + _MORE_PER_BIT * min(-float(np.sum(shares * np.log2(shares))), _MOST_BITS)
    if activity.ops["file"].notna().any():  # finding an op's line is all in the callbacks
        factor *= _WITH_STACKS
    return round(factor * max(known, key=lambda rank: rank.pid == activity.pid).callbacks_ns)
