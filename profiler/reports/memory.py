"""Reports of memory. A pool is one allocator of one process on one device."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from operator import itemgetter

import numpy as np
import pandas as pd

from optap.analysis.holdings import UNKNOWN_LINE, has_line, library_line, own_line
from optap.analysis.memory import EARLIER, SMALL_OR_EARLIER, memory_timeline, summary_and_holders
from optap.analysis.memory_lines import memory_lines
from optap.analysis.out_of_memory import out_of_memory, out_of_memory_holders
from optap.query.grouping import ratio
from optap.query.totals import categorical
from optap.records import FAILED_ALLOCATIONS, MEMORY, MEMORY_HOLDINGS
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
_LINE = [
    ReportColumn("file", "name", "", "The file of the innermost frame in the program's own code at the allocation."),
    ReportColumn("line", "id", "", "The line in that file."),
    ReportColumn("function", "name", "function", "The function at that line.", least_width=12),
    ReportColumn("library_file", "name", "", "Inside that frame, the innermost in a package other than PyTorch."),
    ReportColumn("library_line", "id", "", "The line in that file."),
]
_SOURCES = [
    ReportColumn("source", "name", "allocated at", "The program's own file and line.", least_width=20),
    ReportColumn("library", "name", "inside", "The file and line in an installed package.", least_width=20),
]


def _with_pid_if_shared(rows: pd.DataFrame) -> pd.DataFrame:
    return rows if rows.groupby("device")["pid"].nunique().max() > 1 else rows.drop(columns="pid")


def _with_sources(rows: pd.DataFrame, unknown: str | None = None) -> pd.DataFrame:
    records = rows.to_dict("records")
    libraries = [library_line(row) for row in records]
    sources = [own_line(row) or (None if library else unknown) for row, library in zip(records, libraries, strict=True)]
    return _with_pid_if_shared(rows.assign(source=categorical(sources), library=categorical(libraries)))


PEAKS = Report(
    name="memory",
    title="Peaks",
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
    if "line" in rows and (has_line(rows) & (rows["name"] == SMALL_OR_EARLIER)).any():
        yield "a line's small blocks are those that it held at the counts before and after the peak"


HOLDERS = replace(
    PEAKS,
    name="memory-holder",
    title="Holders at the peak",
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

PEAK_LINES = replace(
    HOLDERS,
    name="peak-line",
    title="Lines at the peak",
    method="memory_holders(by_line=True)",
    part=itemgetter(2),
    columns=[HOLDERS.columns[0], *_LINE, *HOLDERS.columns[1:]],
    derived=_SOURCES,
    prepare=_with_sources,
    shown="name source? device pid allocator? bytes share blocks? library?",
)


def _unknown_lines(rows: pd.DataFrame, data: ReportData) -> Iterator[str]:
    if has_line(rows).any():
        if not has_line(rows).all():
            yield f"{UNKNOWN_LINE} is small blocks that were not piling up, and memory from before the recording"
    elif data.query.stored_rows(MEMORY_HOLDINGS):
        yield "no line is known: that needs CPython with its headers (python3-dev), and not free-threaded"
    else:
        yield "no line is known: a PyTorch trace has them only if it was recorded with_stack"


_HELD = [
    *_LINE,
    shared.DEVICE,
    shared.PID,
    ReportColumn("bytes", "bytes", "held", "What the line has allocated that was still in use."),
    ReportColumn("share", "share", "share", "Its share of the process's tensors on that device."),
    ReportColumn("blocks", "count", "blocks", "The number of blocks."),
]

LINES = Report(
    name="memory-line",
    title="Held by line",
    method="memory_lines()",
    analysis=memory_lines,
    columns=[
        *_HELD,
        ReportColumn("step_growth_bytes", "bytes", "growth a step", "Null unless it grew steadily to the last step."),
        ReportColumn("growth_bytes_per_s", "bytes", "growth a second", "The same, in a process with no steps."),
    ],
    derived=_SOURCES,
    prepare=partial(_with_sources, unknown=UNKNOWN_LINE),
    shown="source device pid bytes step_growth_bytes? growth_bytes_per_s? share blocks? library? function?",
    bars="bytes step_growth_bytes",
    needs="records of PyTorch's memory",
    remarks=_unknown_lines,
    rows_shown=40,
    section="Memory",
    inputs={MEMORY_HOLDINGS: ["bytes"]},
    excerpt_of=(),
)

FAILURES = Report(
    name="oom",
    title="Out of memory",
    method="out_of_memory()",
    analysis=out_of_memory,
    columns=[
        ReportColumn("name", "name", "op", "The op that asked."),
        *_LINE,
        shared.DEVICE,
        shared.PID,
        ReportColumn("start_ns", "ns", "", "When it last failed."),
        ReportColumn("bytes", "bytes", "asked for", "The size that failed."),
        ReportColumn("allocated_bytes", "bytes", "in use", "The process's tensors on that device then."),
        ReportColumn("reserved_bytes", "bytes", "reserved", "What the allocator held then, in use or cached."),
        ReportColumn("failures", "count", "times", "How often this op and line failed to get this size."),
    ],
    derived=[_SOURCES[0]._replace(heading="line"), _SOURCES[1]],
    prepare=_with_sources,
    shown="name source? device pid bytes allocated_bytes reserved_bytes? failures library?",
    needs="failed allocations",
    rows_shown=40,
    section="Memory",
    inputs={FAILED_ALLOCATIONS: ["start_ns"]},
    excerpt_of=(),
)

FAILURE_HOLDERS = replace(
    LINES,
    name="oom-holder",
    title="Holders when out of memory",
    method="out_of_memory_holders()",
    analysis=out_of_memory_holders,
    columns=_HELD,
    shown="source device pid bytes share blocks? library? function?",
    bars="bytes",
    needs="tensors that were in use at a failed allocation",
    inputs=FAILURES.inputs,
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
