"""The chain of work that set the length of each step."""

from __future__ import annotations

import numpy as np
import pandas as pd

from optap.analysis.explain.pieces import NONE, covering, cut
from optap.analysis.path.job import Job
from optap.analysis.path.work import LABELS, Work
from optap.query.columns import MISSING, optional
from optap.query.grouping import first_known, pick, pick_text
from optap.query.intervals import bounds
from optap.query.totals import categorical
from optap.util.arrays import Integers

_HANDOVER_NS = 2  # what the graph adds to keep its nodes in order
_UNKNOWN = "not recorded"


def path_segments(job: Job) -> pd.DataFrame:
    """When the path ran on which `lane`, with the `step`. They cover the time that `explain` divides, exactly."""
    lanes, graph, steps = job.lanes, job.graph, job.subject.steps
    whole = steps.assign(end_ns=bounds(steps)[1]).groupby("step").agg({"start_ns": "min", "end_ns": "max"})
    since, until = (whole[name].to_numpy() - lanes.origin_ns for name in ("start_ns", "end_ns"))
    # A step ends with its last task or, if the device was done before, with the host.
    tasks, driver = job.subject.tasks["end"].to_numpy(), job.subject.driver
    tasks = tasks[np.argsort(tasks % lanes.stride, kind="stable")]
    last = pick(tasks, np.searchsorted(tasks % lanes.stride, until + _HANDOVER_NS, "right") - 1)
    if job.subject.has_host:
        on_host = lanes.at(driver, np.minimum(whole["end_ns"], job.subject.on_host.ends[-1]))
        ends_step = (last >= 0) & (last % lanes.stride >= on_host % lanes.stride - _HANDOVER_NS)
        last = np.where(ends_step & job.subject.activity.on_device, last, on_host)
    begins, numbers = [], []
    for (starts, ends), first, ending in zip(graph.recorded_path(graph.nodes(last), since), since, last, strict=True):
        lane = ends // lanes.stride if len(ends) else np.array([max(ending, 0) // lanes.stride])
        kept = np.r_[True, (ends - starts > _HANDOVER_NS)[1:]]
        begins.append(np.r_[first, (starts - lane * lanes.stride)[1:]][kept])
        numbers.append(lane[kept])
    order = np.argsort(np.concatenate(begins), kind="stable")
    begun, lane = np.concatenate(begins)[order] + lanes.origin_ns, np.concatenate(numbers)[order]
    changes = np.diff(lane, prepend=NONE) != 0
    rows = cut(steps, pd.DataFrame({"start_ns": begun[changes], "duration_ns": 0}))
    return rows.assign(lane=lane[np.maximum(np.searchsorted(begun, rows["start_ns"], "right") - 1, 0)])


def critical_path(job: Job) -> pd.DataFrame:
    lanes, pieces, segments = job.lanes, Work(job).with_syncs, path_segments(job)
    segments["start_ns"] += segments["lane"] * lanes.stride - lanes.origin_ns
    rows = cut(segments, pieces)
    found = covering(pieces, rows["start_ns"])
    labels = {name: pick(pieces[name], found) if name == "line" else pick_text(pieces[name], found) for name in LABELS}
    rows = rows.assign(**labels, start_ns=rows["start_ns"] - rows["lane"] * lanes.stride + lanes.origin_ns)
    for name, default in {"name": _UNKNOWN, "cause": "other", "phase": "other"}.items():
        rows[name] = first_known(rows[name], default=default)
    return with_places(job, _joined(rows.sort_values("start_ns", ignore_index=True), ["step", "lane", *LABELS]))


def with_places(job: Job, rows: pd.DataFrame) -> pd.DataFrame:
    """Spells out `lane`."""
    known, numbers = [*job.lanes.numbers], rows["lane"].to_numpy()

    def of_lanes(field: str) -> Integers:
        return np.array([getattr(lane, field) for lane in known], np.int64)[numbers]

    nullable = {name: optional(of_lanes(name)) for name in ("tid", "device", "stream")}
    nullable |= {name: optional(rows[name]) for name in ("step", "line") if name in rows}
    roles = categorical([lane.role for lane in known])[numbers]
    return rows.assign(lane=roles, rank_id=of_lanes("rank"), pid=of_lanes("pid"), **nullable)


def _joined(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """Neighbours that are alike become one row."""
    starts, ends = bounds(rows)
    is_new = starts != np.r_[MISSING, ends[:-1]]
    for name in keys:
        column = rows[name].cat.codes if rows[name].dtype == "category" else rows[name]
        is_new[1:] |= np.diff(column.to_numpy()) != 0
    firsts = rows.take(np.flatnonzero(is_new)).reset_index(drop=True)
    return firsts.assign(duration_ns=ends[np.roll(is_new, -1)] - starts[is_new])
