"""The critical path, and what a change would gain."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Protocol

import numpy as np
import pandas as pd

from optap.advice.examination import AT_A_GLANCE, NOTHING, THOROUGH, Effort, Examination
from optap.advice.findings import label, percent, sentences
from optap.analysis.path.critical import critical_path, path_segments
from optap.analysis.path.graph import UNCHANGED, Scaling
from optap.analysis.path.job import Job, Member, whole_job
from optap.analysis.path.lanes import TooLong
from optap.analysis.path.what_if import WAITS, changed_members, check_speedups, what_if, with_durations
from optap.analysis.ranks import rank_list, ranks_in
from optap.errors import OptapError, OptapWarning
from optap.hardware.catalog import DeviceModel, find_device
from optap.hardware.device_names import device_name, device_names
from optap.ingest.importing import store_harvests
from optap.plugins import Harvest, discovery
from optap.query.columns import MISSING, warn
from optap.query.grouping import Groups, largest_first
from optap.query.query import Query
from optap.query.totals import categorical
from optap.records import DEVICES
from optap.reports import columns as shared
from optap.reports.columns import ReportColumn
from optap.reports.declaration import Report, TableLayout
from optap.store.manifest import create_session
from optap.store.metadata import ProducerInfo, SessionInfo, new_session_name
from optap.store.scratch import ScratchFolder
from optap.transport.status import Status
from optap.util.arrays import Integers
from optap.util.text import plural

_OWN = "The innermost frame in your own code, where known."
_LANES = {"driver": "main thread", "helper": "thread", "worker": "loader worker", "stream": "stream"}
_WORTH_A_WARNING = 0.02  # of the device's time


class SimulatedDevice(Protocol):
    def durations_ns(self, query: Query) -> Integers:
        """Of the kernels and then the transfers, in stored order. MISSING where there is no cost model."""

    def session(self, query: Query) -> Iterator[Harvest]: ...


def examined_job(query: Query, effort: Effort = THOROUGH) -> tuple[Job | None, str]:
    """That of the process which `explain` explains, and a sentence on what it holds."""
    examination = Examination(query, effort)
    if examination.first is None or (member := Member(examination.first)).steps.empty:
        return None, NOTHING
    job, activity = whole_job(member), member.activity
    whose = f" of rank {activity.rank}" * (len(ranks_in(query.unfiltered())) > 1)
    where = "" if activity.device is None else f" on {device_name(activity.device.to_dict())}"
    peers = {it.activity.rank for it in job.members} - {activity.rank}
    return job, sentences(
        examination.scope_sentence(job.step_count, job.examined_ns, where + whose),
        peers and f"Waits are followed into rank{'s' * (len(peers) > 1)} {rank_list(peers)}.",
        not member.has_host and "No launches were recorded, so the device's gaps are taken as they were.",
    )


def _path(query: Query) -> pd.DataFrame:
    job, scope = examined_job(query)
    kinds = {"ns": "int64", "id": "Int64"}
    empty = pd.DataFrame({it.name: pd.Series(dtype=kinds.get(it.unit, "category")) for it in PATH.columns})
    rows = critical_path(job)[empty.columns] if job else empty.astype({"rank_id": "int64", "pid": "int64"})
    rows.attrs = {
        "examined_ns": job.examined_ns if job else 0,
        "steps": job.step_count if job else 0,
        "rank": job.subject.activity.rank if job else None,
        "scope": scope,
    }
    return rows


def path_marks(query: Query) -> pd.DataFrame:
    """For timelines: when the path ran on which thread or stream, with the `name` of that."""
    empty = pd.DataFrame({"name": categorical([]), "start_ns": np.empty(0, np.int64), "duration_ns": 0})
    with warnings.catch_warnings(action="ignore", category=OptapWarning), suppress(TooLong):
        if job := examined_job(query, AT_A_GLANCE)[0]:
            driver, rows = job.subject.driver, path_segments(job)
            devices = device_names(query.unfiltered().table(DEVICES).to_pylist(), with_rank=False)
            names = [
                f"rank {lane.rank} · " * (lane.rank != driver.rank)
                + (f"{_LANES[lane.role]} {lane.tid}" if lane.tid >= 0 else devices.get(lane.device, "device"))
                + f" · stream {lane.stream}" * (lane.stream >= 0)
                for lane in job.lanes.numbers
            ]
            return rows.assign(name=categorical(names)[rows["lane"].to_numpy()], rank_id=driver.rank, pid=driver.pid)
    return empty


def _summed(rows: pd.DataFrame) -> pd.DataFrame:
    alike = Groups(rows.assign(stream=rows["stream"].fillna(MISSING)), ["name", "cause", "lane", "stream", "rank_id"])
    time_ns, keys = alike.sum(rows["duration_ns"]), alike.keys
    places = [
        _LANES[lane] + f" {stream}" * bool(stream >= 0)
        for lane, stream in zip(keys["lane"], keys["stream"], strict=True)
    ]
    table = keys.assign(
        name=[label(name, 200) for name in keys["name"]],
        where=places,
        pieces=alike.sum(1),
        time_ns=time_ns,
        step_ns=time_ns // rows.attrs["steps"] if rows.attrs["steps"] > 1 else 0,
        share=time_ns / max(time_ns.sum(), 1),
    )
    return largest_first(table, time_ns)


PATH: Report = Report(
    name="path",
    title="Critical path",
    method="critical_path()",
    analysis=_path,
    columns=[
        ReportColumn("step", "id", "step", "The step whose time this is. Null in a program with no steps."),
        ReportColumn("name", "name", "name", "The op, kernel, call, function or kind of wait."),
        ReportColumn("start_ns", "ns", "", "When the path reached it, by the clock of the rank examined."),
        ReportColumn("duration_ns", "ns", "", "How long the path stayed in it. A step's pieces add up to the step."),
        ReportColumn("cause", "text", "cause", "As in `explain`."),
        ReportColumn("phase", "text", "phase", "data, forward, backward, optimizer or other."),
        ReportColumn("lane", "text", "", "`driver`, the thread that takes the steps; `helper`, `worker` or `stream`."),
        shared.RANK,
        shared.PID,
        ReportColumn("tid", "id", "", "The thread. Null on a stream."),
        ReportColumn("device", "id", "", "Of a stream: the device's number in the devices frame."),
        ReportColumn("stream", "id", "", "The stream's number, where it has one."),
        ReportColumn("file", "name", "", _OWN),
        ReportColumn("line", "id", "", _OWN),
        ReportColumn("function", "name", "", _OWN),
    ],
    derived=[
        ReportColumn("share", "share", "share", "Of the time examined."),
        ReportColumn("time_ns", "ns", "time", "On the path, over all the steps examined."),
        ReportColumn("step_ns", "ns", "a step", "The mean for one step."),
        ReportColumn("where", "text", "on", "The thread or stream."),
        ReportColumn("pieces", "count", "pieces", "How many pieces of the path it has."),
    ],
    prepare=_summed,
    shown="name share time_ns step_ns? cause where rank_id* pieces",
    bars="share",
    needs="ops, kernels, transfers or stack samples",
    remarks=lambda rows, _: [rows.attrs["scope"], "--format csv lists every piece, in order"],
    rows_shown=30,
)

WHAT_IF = TableLayout(
    columns=[
        ReportColumn("step_ns", "ns", "step", "The mean step as it was recorded or, with no steps, the run."),
        ReportColumn("predicted_ns", "ns", "predicted", "The same after the change, once it has settled."),
        ReportColumn("bound", "text", "bound", "The cause with most time on the critical path then."),
        ReportColumn("bound_share", "share", "share", "That cause's share of the predicted step."),
        ReportColumn("bound_name", "name", "name", "The op, kernel, function or wait with most of that cause's time."),
        ReportColumn("bound_worker", "flag", "worker", "Whether that is in a loader's worker."),
    ],
    shown="step_ns predicted_ns bound bound_share bound_name bound_worker?",
)


def predict(query: Query, speedups: Mapping[str, float] | None = None, device: str | None = None) -> pd.DataFrame:
    speedups, model = (
        check_speedups({} if speedups is None else speedups),
        None if device is None else find_device(device),
    )
    job, scope = examined_job(query)
    if job is None:
        raise OptapError(NOTHING[0].lower() + NOTHING[1:-1])
    _warn_of_unknowns(job)
    if "other" in speedups:
        warn("'other' is a phase and a cause, and both were changed: choose one with phase:other or cause:other")
    step_ns, scaling = job.examined_ns // max(job.step_count, 1), UNCHANGED
    if model and job.subject.activity.on_device:
        scaling = _on_device(job, model)
    elif model:
        job = examined_job(_simulated(job.subject.activity.scope.source, model))[0] or job
        scope = sentences(scope, "The CPU's time in ops is replaced by that of the simulated kernels.")
    outcome, steps = what_if(job, speedups, scaling), max(job.step_count, 1)
    for name in (name for name, ns in outcome.affected_ns.items() if not ns and name not in WAITS):
        warn(f"{name!r} takes no time on a thread or stream that the steps are known to wait for")
    by_cause = outcome.path.groupby("cause", observed=True)["time_ns"].sum()
    top = outcome.path[outcome.path["cause"] == by_cause.idxmax()].iloc[0] if by_cause.sum() else None
    rows = pd.DataFrame(
        {
            "step_ns": np.array([step_ns], np.int64),
            "predicted_ns": np.array([outcome.predicted_ns // steps], np.int64),
            "bound": categorical(["other" if top is None else top["cause"]]),
            "bound_share": [by_cause.max() / by_cause.sum() if top is not None else np.nan],
            "bound_name": categorical([None if top is None else top["name"]]),
            "bound_worker": [top is not None and bool(top["worker"])],
        }
    )
    rows.attrs = {
        "steps": job.step_count,
        "rank": job.subject.activity.rank,
        "scope": scope,
        "speedups": speedups,
        "affected_ns": {name: ns // steps for name, ns in outcome.affected_ns.items()},
        "device": model and model.name,
    }
    rows = WHAT_IF.described(rows, query)
    rows.attrs["simulated"] |= model is not None
    return rows


def _warn_of_unknowns(job: Job) -> None:
    if ranks := job.unfollowed:
        warn(
            f"{plural(len(ranks), 'rank')} of the job ({rank_list(ranks)}) had no room in the replay: waits for those "
            "keep their lengths, and if the change does not reach them the gain may be smaller"
        )
    if not job.subject.activity.on_device and not job.subject.activity.on_cpu:
        warn("kernels were launched and not timed, so only the host is replayed, and the device may allow less gain")


def _simulator(model: DeviceModel) -> SimulatedDevice:
    device: SimulatedDevice = discovery.simulator()(model)
    return device


def _on_device(job: Job, model: DeviceModel) -> Scaling:
    scaling, simulator = UNCHANGED, _simulator(model)
    for member in changed_members(job):
        durations_ns, tasks = simulator.durations_ns(member.activity.query), member.tasks
        scaling = scaling.times(with_durations(member, durations_ns))
        unknown = tasks["duration_ns"][durations_ns[tasks["row"]] == MISSING].sum() / max(tasks["duration_ns"].sum(), 1)
        if member is job.subject and (durations_ns[tasks["row"][tasks["is_kernel"]]] == MISSING).all():
            raise OptapError("no kernel can be costed: that needs PyTorch ops or Ascend tasks, with shapes")
        if member is job.subject and unknown >= _WORTH_A_WARNING:
            warn(f"{percent(unknown)} of the device's time has no cost model, and keeps its recorded length")
    return scaling


def _simulated(query: Query, model: DeviceModel) -> Query:
    """A program that ran on the CPU has no kernels to swap, so the simulator makes a session of it first."""
    folder, harvests = ScratchFolder(), _simulator(model).session(query)
    info = SessionInfo(name=new_session_name(), producers={"simulate": ProducerInfo(status=Status())})
    create_session(folder.path, info.name)
    store_harvests(harvests, folder.path, info)
    simulated = Query.open(folder)
    for warning in set(simulated.info.all_warnings) - set(query.info.all_warnings):
        warn(warning)
    return simulated
