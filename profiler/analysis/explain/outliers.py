"""Under a budget: finds the slowest of all steps, recorded or not, and explains them beside their neighbours."""

from __future__ import annotations

import pandas as pd

from optap.analysis.activity import ProcessActivity
from optap.analysis.explain.explanation import Explanation, explain_process
from optap.analysis.explain.steps import slow_steps, standing_out
from optap.analysis.scope import MOST_EXAMINED, choose_scope, find_processes
from optap.query.filters import Filter
from optap.query.query import Query
from optap.query.steps import read_steps

_MOST_SLOW, _NEIGHBOURS, _MOST_RANKS = 3, 12, 8
_WAITS_FOR_RANKS = ("lock", "socket", "poll")


def comparable_steps(query: Query, rank: int, pid: int) -> pd.DataFrame:
    """The first step has the program's start in it, and a prefill is meant to be slower than a decode."""
    steps = read_steps(query.with_unrecorded_steps(), "stage", "recorded")
    steps = steps[(steps["rank_id"] == rank) & (steps["pid"] == pid) & (steps["step"] > 0)]
    decodes = steps["stage"] == "decode"
    return (steps[decodes] if decodes.any() else steps).set_index("step")


def explain_outliers(query: Query, rank: int, pid: int) -> Explanation | None:
    """Every rank is late when one is, so this looks for one that was not merely waiting."""
    if not (numbers := _slowest_with_neighbours(comparable_steps(query, rank, pid))):
        return None
    scope = choose_scope(query.within(Filter(steps=numbers)), MOST_EXAMINED)
    first = None
    for process in sorted(find_processes(scope), key=lambda it: (it.rank, it.pid) != (rank, pid))[:_MOST_RANKS]:
        found = explain_process(ProcessActivity(scope, process))
        first = first or found
        slow = slow_steps(found.pieces)
        if slow and slow.reason["cause"] not in ("host", "straggler") and slow.reason["detail"] not in _WAITS_FOR_RANKS:
            return found
    return first


def _slowest_with_neighbours(steps: pd.DataFrame) -> tuple[int, ...]:
    """All recorded or all not, since recording lengthens a step."""
    kinds = [own["duration_ns"] for _, own in steps.groupby("recorded")]
    extras = [(standing_out(times) - times.median()).nlargest(_MOST_SLOW) for times in kinds]
    candidates = [(extra, times) for extra, times in zip(extras, kinds, strict=True) if len(extra)]
    if not candidates:
        return ()
    extra, times = max(candidates, key=lambda it: it[0].max())
    distances = pd.Series(abs(times.index - extra.index[0]), times.index).drop(standing_out(times).index)
    return tuple(
        sorted([*extra.index[2 * extra >= extra.max()].tolist(), *distances.nsmallest(_NEIGHBOURS).index.tolist()])
    )
