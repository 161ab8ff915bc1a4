"""Reports of a distributed job: which ranks waited, and for whom."""

from __future__ import annotations

from collections.abc import Iterator

import pandas as pd

from optap.analysis.ranks import collective_summary, rank_summary
from optap.reports import columns as shared
from optap.reports.columns import ReportColumn
from optap.reports.data import ReportData
from optap.reports.declaration import Report
from optap.util.text import format_duration

_MATCHED = ReportColumn("matched", "count", "matched", "How many of them were also found on another device.")


def _stragglers(rows: pd.DataFrame, _data: ReportData) -> Iterator[str]:
    for row in rows[rows["straggler"]].to_dict("records"):
        waited = format_duration(row["caused_wait_ns"])
        reason = f"the others waited {waited} for it" if row["matched"] else "it takes longer than most"
        yield f"rank {row['rank_id']} is a straggler: {reason}"


RANK = Report(
    name="rank",
    title="By rank",
    method="rank_summary()",
    analysis=rank_summary,
    columns=[
        shared.RANK,
        ReportColumn("steps", "count", "steps", "Its steps."),
        ReportColumn("step_p50_ns", "ns", "step p50", "Its median step."),
        shared.IN_OPS,
        *(shared.SPAN, shared.IDLE, shared.COMPUTE, shared.COMMUNICATION, shared.OVERLAP),
        ReportColumn("collectives", "count", "", "The collectives that it took part in."),
        _MATCHED,
        ReportColumn("wait_ns", "ns", "waited for others", "Its time in collectives until the last rank arrived."),
        ReportColumn("arrived_last", "count", "arrived last", "The collectives that it was the last to reach."),
        ReportColumn("caused_wait_ns", "ns", "others waited for it", "All that the other ranks waited in those."),
        ReportColumn("clock_skew_ns", "ns", "clock skew", "How far its clock is usually ahead of the lowest rank's."),
        ReportColumn("straggler", "flag", "straggler", "Whether it holds up the job."),
    ],
    shown="rank_id step_p50_ns? compute_ns? communication_ns? wait_ns? caused_wait_ns? arrived_last? "
    "idle_ns? op_ns? steps? clock_skew_ns? straggler?",
    bars="caused_wait_ns",
    misleading_on_cpu=["idle_ns"],
    needs="ops, kernels or steps",
    remarks=_stragglers,
    section="Ranks",
)

COLLECTIVE = Report(
    name="collective",
    title="By collective",
    method="collective_summary()",
    analysis=collective_summary,
    columns=[
        ReportColumn("name", "name", "collective", "The kind of collective."),
        ReportColumn("group", "text", "group", "The process group.", least_width=12),
        ReportColumn("calls", "count", "calls", "Its calls, counted once on each device that took part."),
        _MATCHED,
        ReportColumn("total_ns", "ns", "total", "The time of those calls, with the waiting."),
        ReportColumn("wait_ns", "ns", "waiting", "The part of that spent until the last rank arrived."),
        ReportColumn("waited_for", "id", "late rank", "The rank that caused most of the waiting."),
        ReportColumn("bytes", "bytes", "bytes", "The size of all calls whose size is known."),
        ReportColumn("gb_per_s", "GB/s", "GB/s", "Those bytes over the time not spent waiting."),
        shared.SHORT_NAME,
    ],
    shown="name group* calls total_ns wait_ns? waited_for? bytes? gb_per_s? matched?",
    bars="total_ns",
    needs="collectives",
    rows_shown=40,
    section="Ranks",
)
