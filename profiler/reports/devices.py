"""Reports of the devices: what they are, how they spent their time, and why they were idle."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd

from optap.analysis.breakdown import breakdown
from optap.analysis.idle_causes import CAUSE_COLUMNS, idle_summary
from optap.hardware.device_names import device_name
from optap.query.grouping import ratio
from optap.query.query import Query
from optap.records import DEVICES
from optap.reports import columns as shared
from optap.reports.columns import ReportColumn
from optap.reports.data import ReportData
from optap.reports.declaration import Report

_IDLE_CPU = "on a CPU only collectives are tasks, so its time in ops counts as idle here: see --by rank or --by step"
_EXAMINED = "the causes cover the time that optap explain examines: choose another part with --steps, --time or --ranks"


def _with_parts(rows: pd.DataFrame) -> pd.DataFrame:
    exposed_ns = rows["communication_ns"] - rows["overlap_ns"]
    copies_ns = rows["span_ns"] - rows["idle_ns"] - rows["compute_ns"] - exposed_ns
    return rows.assign(idle_share=ratio(rows["idle_ns"], rows["span_ns"]), exposed_ns=exposed_ns, copies_ns=copies_ns)


BREAKDOWN = Report(
    name="device",
    title="Each device's time",
    method="breakdown()",
    analysis=breakdown,
    columns=[shared.DEVICE, shared.SPAN, shared.IDLE, shared.COMPUTE, shared.COMMUNICATION, shared.OVERLAP],
    derived=[
        ReportColumn("idle_share", "share", "idle %", "Idle time as a share of the span."),
        ReportColumn("exposed_ns", "ns", "exposed", "Communication that no compute overlapped."),
        ReportColumn("copies_ns", "ns", "copies", "Time in which only transfers were running."),
    ],
    prepare=_with_parts,
    shown="device span_ns idle_ns idle_share compute_ns communication_ns? overlap_ns? exposed_ns? copies_ns?",
    needs="kernels or transfers",
    remarks=lambda _, data: [_IDLE_CPU] * data.on_cpu,
    lists_ranks=True,
)


def _unexplained(rows: pd.DataFrame, data: ReportData) -> Iterator[str]:
    if data.on_cpu:
        yield _IDLE_CPU
    elif _is_mostly_examined(rows):
        if rows["unexamined_ns"].sum() * 100 > rows["idle_ns"].sum():
            yield _EXAMINED
    elif rows["idle_ns"].any() and rows["other_ns"].equals(rows["idle_ns"]):
        yield "no task is known to have been launched late, so all idle time counts as other"
    elif rows["idle_ns"].any():
        yield "most of this time is outside what optap explain examines: choose a part with --steps to see its causes"


def _is_mostly_examined(rows: pd.DataFrame) -> bool:
    return bool(rows["unexamined_ns"].sum() * 2 < rows["idle_ns"].sum())


def _by_cause_or_launch(rows: pd.DataFrame) -> pd.DataFrame:
    """Two divisions of the same time would confuse, so the coarser shows only where the causes leave most of it out."""
    if _is_mostly_examined(rows):
        return rows.drop(columns=["host_ns", "sync_ns", "other_ns", "after_sync_ns"])
    return rows.drop(columns=[*CAUSE_COLUMNS.values(), "unexamined_ns"])


IDLE = Report(
    name="idle",
    title="Idle time",
    method="idle_summary()",
    analysis=idle_summary,
    columns=[
        shared.DEVICE,
        shared.IDLE._replace(meaning="Time with no kernel or transfer running: the sum of the next three columns."),
        ReportColumn("host_ns", "ns", "host late", "The host had not yet launched the next task."),
        ReportColumn("sync_ns", "ns", "host in sync", "The host was blocked in a synchronize, a copy or a free."),
        ReportColumn("other_ns", "ns", "other", "The next task was already queued, or its launch is unknown."),
        ReportColumn("after_sync_ns", "ns", "after sync", "The part of `host_ns` in gaps that began with a sync."),
        ReportColumn("gaps", "count", "gaps", "How many times the device went idle."),
        ReportColumn("longest_gap_ns", "ns", "longest", "The longest of those gaps."),
        *(
            ReportColumn(column, "ns", cause, f"The idle time that `optap explain` gives the cause `{cause}`.")
            for cause, column in CAUSE_COLUMNS.items()
        ),
        ReportColumn("unexamined_ns", "ns", "not examined", "The rest of `idle_ns`, which has no cause."),
    ],
    prepare=_by_cause_or_launch,
    shown=f"device idle_ns {'? '.join(CAUSE_COLUMNS.values())}? unexamined_ns? "
    "host_ns sync_ns other_ns after_sync_ns? gaps longest_gap_ns",
    needs="kernels or transfers",
    remarks=_unexplained,
    lists_ranks=True,
)


def _hardware(query: Query) -> pd.DataFrame:
    rows: pd.DataFrame = query.table(DEVICES).to_pandas().astype({"cores": "Int64", "memory_bytes": "Int64"})
    rows["label"] = list(map(device_name, rows.to_dict("records")))
    return rows.sort_values("device")[[column.name for column in HARDWARE.columns]]


HARDWARE = Report(
    name="hardware",
    title="Devices",
    method=None,
    analysis=_hardware,
    columns=[
        ReportColumn("label", "text", "device", "Its kind, and the program's own number for it."),
        ReportColumn("name", "text", "product", "The name that its driver gives."),
        ReportColumn("simulated", "flag", "simulated", "Whether its times come from the simulator."),
        ReportColumn("vendor", "text", "vendor", "Who makes it."),
        ReportColumn("arch", "text", "arch", "Its architecture."),
        ReportColumn("runtime", "text", "runtime", "The runtime through which the program used it."),
        ReportColumn("cores", "count", "cores", "Its cores, multiprocessors or compute units."),
        ReportColumn("memory_bytes", "bytes", "memory", "The size of its memory."),
        ReportColumn("host", "text", "host", "The machine that it is in."),
        shared.RANK,
        shared.PID,
    ],
    shown="label name? simulated? vendor? arch? runtime cores? memory_bytes? host? rank_id pid",
    needs="devices",
    section="Devices",
    excerpt_of=(),
)
