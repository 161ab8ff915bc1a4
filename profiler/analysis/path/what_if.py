"""How long a step would take if some of its work were faster, and what would bound it then."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from optap.analysis.explain.pieces import CAUSES, cut, rows_of
from optap.analysis.path.graph import UNCHANGED, Scaling
from optap.analysis.path.job import Job, Member
from optap.analysis.path.lanes import Kind
from optap.analysis.path.work import Work
from optap.errors import OptapError
from optap.query.grouping import Groups
from optap.query.intervals import Intervals, bounds
from optap.query.phases import PHASES
from optap.query.selection import nearest_name
from optap.util.arrays import Integers

WAITS = {"sync": Kind.SYNC, "straggler": Kind.RANK}  # causes that are a wait for other work, and no work themselves
_LEAST_FACTOR = 1e-6
_ALWAYS_KNOWN = {*CAUSES, *PHASES, "cause:other", "phase:other"}


class Outcome(NamedTuple):
    predicted_ns: int  # for all the time examined
    path: pd.DataFrame  # the time of the new path by `cause` and `name`, the largest first
    affected_ns: dict[str, int]  # how long the work of each name took, on all lanes together


def check_speedups(speedups: object) -> dict[str, float]:
    if not isinstance(speedups, Mapping):
        raise OptapError(f"speedups are a mapping such as {{'aten::mm': 2}}, not {speedups!r}")
    for name, factor in speedups.items():
        if not isinstance(name, str):
            raise OptapError(f"what to speed up is given by its name, not as {name!r}")
        if isinstance(factor, bool) or not isinstance(factor, numbers.Real) or not float(factor) >= _LEAST_FACTOR:
            raise OptapError(
                f"the factor for {name!r} must be a number, {_LEAST_FACTOR:f} or more, not {factor!r}: "
                "2 is twice as fast, 0.5 is half as fast, and inf removes the work"
            )
    return {name: float(factor) for name, factor in speedups.items()}


def changed_members(job: Job) -> list[Member]:
    """Choosing ranks confines a change to those. The others still take part in the collectives."""
    ranks = job.subject.activity.scope.asked.ranks
    return [member for member in job.members if ranks is None or member.activity.rank in ranks]


def with_durations(member: Member, durations_ns: Integers) -> Scaling:
    """For tasks that take as long as these, given for the kernels and then the transfers of the member's query."""
    tasks = member.tasks
    starts, ends = tasks["begin"].to_numpy(), tasks["end"].to_numpy()
    new_ns = durations_ns[tasks["row"].to_numpy()]
    return Scaling(starts, ends, np.where(new_ns < 0, 1, new_ns / np.maximum(tasks["duration_ns"], ends - starts)))


def what_if(job: Job, speedups: Mapping[str, float], scaling: Scaling = UNCHANGED) -> Outcome:
    work, members, affected_ns = Work(job), changed_members(job), {}
    at_work = job.graph.at_work() - Intervals(job.left_out.starts, job.left_out.ends)
    for name, factor in speedups.items():
        parts = work.named(name, members)
        if not parts.total_ns and name not in _ALWAYS_KNOWN and name not in (known := work.names(members)):
            raise OptapError(
                f"no op, kernel, range, module, function, phase or cause in the time examined is named {name[:200]!r}: "
                f"the nearest is {nearest_name(name, known | _ALWAYS_KNOWN)!r}"
            )
        affected_ns[name] = parts.overlap_ns(at_work)
        scaling = scaling.times(Scaling.of(parts, 1 / factor))
    holds = {kind: 1 / speedups[cause] for cause, kind in WAITS.items() if cause in speedups}
    replay = job.replay(scaling, holds)
    pieces = work.pieces if speedups.get("sync", 1) > 1 else work.with_syncs
    pieces = cut(pieces[replay.path.within(*bounds(pieces)) > 0], rows_of(replay.path))
    pieces = pieces[replay.path.contains(pieces["start_ns"])]
    roles = np.array([lane.role for lane in job.lanes.numbers])[pieces["start_ns"] // job.lanes.stride]
    alike = Groups(pieces.assign(worker=roles == "worker"), ["cause", "name", "worker"])
    path = alike.keys.assign(time_ns=alike.sum(job.left_out.times(scaling).lengths(*bounds(pieces))))
    return Outcome(job.predicted_ns(replay), path.sort_values("time_ns", ascending=False), affected_ns)
