"""How much of some time that is taken out of the steps would really shorten them."""

from __future__ import annotations

import dataclasses
from functools import cached_property

import numpy as np

from optap.analysis.activity import ProcessActivity
from optap.analysis.explain.explanation import Explanation
from optap.analysis.path.graph import Scaling
from optap.analysis.path.job import Job, Member
from optap.analysis.path.lanes import TooLong
from optap.analysis.scope import ExaminedProcess
from optap.frameworks.framework import Role
from optap.query.filters import LATEST, Filter
from optap.query.intervals import NEVER, Intervals

_MOST_TASKS = 10_000  # that are replayed, unless one step has more
_NEARLY_ALL = 0.99


class Gains:
    """Of one process. Its collectives keep their lengths, as they would if every rank were changed alike."""

    def __init__(self, explanation: Explanation) -> None:
        self._explanation, self._activity = explanation, explanation.activity

    def share(self, saved: Intervals) -> float:
        """What the explanation gives that time to is taken away. All that ran beside it stays, and may be next."""
        activity, fetching = self._activity, Intervals.of(self._activity.ranges_of(Role.FETCH_FROM_WORKERS))
        running = activity.busy if activity.on_device else self._explanation.during("communication", "straggler")
        on_host, on_streams = (saved - running, saved) if activity.on_device else (saved, saved & running)
        beside_ns = (saved - fetching).total_ns * (fetching.total_ns > 0)
        beside_ns += running.overlap_ns(saved) if activity.on_device else (activity.busy & saved - running).total_ns
        if not beside_ns or (job := self._job) is None:
            return 1
        if not (removed_ns := saved.overlap_ns(Intervals.of(job.subject.steps))):
            return 1
        by_role = {"stream": on_streams, "worker": saved & fetching}
        removed = NEVER
        for lane in job.lanes.numbers:
            removed |= job.lanes.during(lane, by_role.get(lane.role, on_host))
        share = (job.unchanged.length_ns - job.replay(Scaling.of(removed, 0)).length_ns) / removed_ns
        return 1 if share >= _NEARLY_ALL else max(share, 0)

    @cached_property
    def _job(self) -> Job | None:
        activity = self._activity
        if activity.is_projected or activity.has_only_tasks or (activity.on_device and not activity.knows_launches):
            return None
        if activity.on_device and len(activity.tasks) > _MOST_TASKS:
            activity = _last_part(activity)
        member = Member(activity, self._explanation)
        try:
            return Job([member]) if len(member.steps) else None
        except TooLong:
            return None


def _last_part(activity: ProcessActivity) -> ProcessActivity:
    scope, tasks, steps = activity.scope, activity.tasks, activity.steps
    since_ns = int(np.sort(np.where(tasks["launched"], tasks["launch_start_ns"], tasks["start_ns"]))[-_MOST_TASKS])
    numbers = tuple(steps["step"][steps["start_ns"] >= min(since_ns, steps["start_ns"].max())].tolist())
    part = Filter(steps=numbers) if numbers else Filter(span=(since_ns, LATEST))
    scope = dataclasses.replace(
        scope, query=scope.query.within(part), source=scope.source.within(part), steps=numbers, is_cut_short=True
    )
    return ProcessActivity(scope, ExaminedProcess(activity.rank, activity.pid, activity.device))
