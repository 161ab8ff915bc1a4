"""Reports of memory. A pool is one allocator of one process on one device."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from operator import itemgetter

import numpy as np
import pandas as pd

from optap.analysis.memory import EARLIER, SMALL_OR_EARLIER, memory_timeline, summary_and_holders
from optap.query.grouping import ratio
from optap.records import MEMORY
from optap.reports import columns as shared
from optap.reports.columns import ReportColumn
from optap.reports.data import ReportData
from optap.reports.declaration import Report

_TIME_SLICES, _BAR_WIDTH = 20, 24
_POOL = [
    shared.DEVICE,
    shared.PID,
    ReportColumn("allocator", "text", "allocator", "Who gave out the memory, such as PyTorch or the device's runtime."),
    ReportColumn("sampled", "flag", "", "Whether usage was sampled, and not followed through each allocation."),
]


def _with_pid_if_shared(rows: pd.DataFrame) -> pd.DataFrame:
    return rows if rows.groupby("device")["pid"].nunique().max() > 1 else rows.drop(columns="pid")


PEAKS = Report(
    name="memory",
    title="Peaks",
    about="Peak memory of each allocator, process and device.",
    method="memory_summary()",
    analysis=summary_and_holders,
    part=itemgetter(0),
    columns=[
        *_POOL,
        ReportColumn("peak_bytes", "bytes", "peak", "The most that was in use at once."),
        ReportColumn("peak_at_ns", "ns", "", "When that was."),
        ReportColumn("last_bytes", "bytes", "at end", "What was in use at the last record."),
        ReportColumn("peak_reserved_bytes", "bytes", "reserved", "The most that the allocator held, in use or cached."),
        ReportColumn("top_holder", "name", "top holder", "The op that held most memory at the peak.", least_width=24),
        ReportColumn("peak_op", "name", "peak op", "The op in which usage first came within 0.1% of the peak."),
    ],
    prepare=_with_pid_if_shared,
    shown="device pid allocator? peak_bytes last_bytes peak_reserved_bytes? peak_op top_holder",
    bars="peak_bytes",
    needs="memory records",
    section="Memory",
    inputs={MEMORY: ["event"]},
    excerpt_of=(),
)


def _sampled_holders(rows: pd.DataFrame, _data: ReportData) -> Iterator[str]:
    if rows["blocks"][~rows["name"].isin([EARLIER, SMALL_OR_EARLIER])].isna().any():
        yield "for a sampled allocator, a holder is the op in which usage rose and stayed up until the peak"


HOLDERS = replace(
    PEAKS,
    name="memory-holder",
    title="Holders at the peak",
    about="The ops that held each allocator's memory at its peak.",
    method="memory_holders()",
    part=itemgetter(1),
    columns=[
        ReportColumn("name", "name", "op", "The op that allocated the memory."),
        *_POOL,
        ReportColumn("bytes", "bytes", "bytes", "What it held at the peak."),
        ReportColumn("share", "share", "share", "Its share of the peak."),
        ReportColumn("blocks", "count", "blocks", "The number of blocks. Unknown for a sampled allocator."),
    ],
    shown="name device pid allocator? bytes share blocks?",
    bars="bytes",
    remarks=_sampled_holders,
    rows_shown=40,
)


def _highest_in_each_slice(rows: pd.DataFrame) -> pd.DataFrame:
    pool = ["device", "pid", "allocator"]
    rows = rows.assign(after_ns=rows["start_ns"] - (rows["start_ns"].min() if len(rows) else 0))
    slices = rows["after_ns"] // (rows["after_ns"].max() // _TIME_SLICES + 1)
    rows = rows.loc[rows.assign(slice=slices).groupby([*pool, "slice"], observed=True, dropna=False)["bytes"].idxmax()]
    peaks = rows.groupby(pool, observed=True, dropna=False)["bytes"].transform("max")
    lengths = np.nan_to_num(ratio(rows["bytes"], peaks) * _BAR_WIDTH).round().astype(int)
    return _with_pid_if_shared(rows.assign(of_peak=["#" * length for length in lengths]))


OVER_TIME = Report(
    name="memory-time",
    title="Memory over time",
    about="Memory in use after every allocation, free and sample. A table shows 20 points of it.",
    method="memory_timeline()",
    analysis=memory_timeline,
    columns=[
        ReportColumn("start_ns", "ns", "", "When the allocation, free or sample happened."),
        *_POOL,
        ReportColumn("bytes", "bytes", "in use", "What was in use after it."),
        ReportColumn("reserved_bytes", "bytes", "reserved", "What the allocator held then, in use or cached."),
        ReportColumn("op", "id", "", "The `id` of the op in which it happened."),
    ],
    derived=[
        ReportColumn("after_ns", "ns", "time", "The time since the first memory record."),
        ReportColumn("of_peak", "text", "of peak", "A bar that is full at the pool's peak."),
    ],
    prepare=_highest_in_each_slice,
    shown="device pid allocator? after_ns bytes reserved_bytes? of_peak",
    needs="memory records",
)
