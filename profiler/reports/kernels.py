"""Reports of what the host asked of a device: kernels, launches, runtime calls and transfers."""

from __future__ import annotations

from dataclasses import replace

import pandas as pd

from optap.analysis.launches import launch_summary
from optap.analysis.sampling import scaled
from optap.analysis.shapes import kernel_shape_summary, with_shapes
from optap.analysis.summaries import (
    call_summary,
    kernel_summary,
    kernel_type_summary,
    tells_engines,
)
from optap.analysis.transfers import transfer_summary
from optap.query.grouping import ratio
from optap.records import KERNELS, OPS, RUNTIME_CALLS
from optap.reports import columns as shared
from optap.reports.columns import ReportColumn
from optap.reports.data import TIMED_FRAMES
from optap.reports.declaration import Report

_NAME = ReportColumn("name", "name", "kernel", "The kernel's full name.")
_CALLS = ReportColumn("calls", "count", "calls", "How many times it ran.")
_TOTAL = ReportColumn("total_ns", "ns", "total", "The time of all those calls.")
_TIMES = [
    _CALLS,
    _TOTAL,
    ReportColumn("min_ns", "ns", "min", "The shortest call."),
    ReportColumn("mean_ns", "ns", "mean", "The mean duration of one call."),
    shared.P50,
    shared.P99,
    ReportColumn("max_ns", "ns", "max", "The longest call."),
]
_ENGINE = ReportColumn("engine", "text", "engine", "The kinds of core that ran it. Tables leave it out for GPUs.")
_SHARE = ReportColumn("share", "share", "share", "Its share of the total time of all rows.")


def _with_share(rows: pd.DataFrame) -> pd.DataFrame:
    rows = rows.assign(share=ratio(rows["total_ns"], rows["total_ns"].sum()))
    return rows if tells_engines(rows) else rows.drop(columns="engine", errors="ignore")


KERNEL = Report(
    name="kernel",
    title="Kernels by name",
    method="kernel_summary()",
    analysis=scaled(kernel_summary),
    columns=[_NAME, *_TIMES, _ENGINE, shared.SHORT_NAME],
    derived=[_SHARE],
    prepare=_with_share,
    shown="name engine calls total_ns share mean_ns p50_ns p99_ns min_ns max_ns",
    bars="total_ns",
    needs="kernels",
    section="Kernels",
    excerpt_of=(),
)

TYPE = replace(
    KERNEL,
    name="type",
    title="Kernels by type",
    method="kernel_summary(by_type=True)",
    analysis=scaled(kernel_type_summary),
    columns=[
        ReportColumn("name", "name", "type", "The kernels' `op_type`, or else their short name."),
        *KERNEL.columns[1:],
    ],
)

KERNEL_SHAPE = replace(
    KERNEL,
    name="kernel-shape",
    title="Kernels by shape",
    method=None,
    analysis=scaled(kernel_shape_summary),
    columns=[
        _NAME,
        _ENGINE,
        ReportColumn("op_name", "name", "launched by", "The op that launched it."),
        shared.INPUT_SHAPES,
        shared.INPUT_DTYPES,
        _CALLS,
        _TOTAL,
        shared.P50,
        shared.P99,
        shared.SHORT_NAME,
    ],
    derived=[shared.SHAPES, shared.DTYPE, _SHARE],
    prepare=lambda rows: _with_share(with_shapes(rows)),
    shown="name engine op_name? shapes? dtype? calls total_ns share p50_ns p99_ns",
    inputs={KERNELS: ["input_shapes"], OPS: ["input_shapes"]},
    excerpt_of=TIMED_FRAMES,
)

LAUNCH = Report(
    name="launch",
    title="Launches",
    method="launch_summary()",
    analysis=scaled(launch_summary),
    columns=[
        _NAME,
        _CALLS._replace(meaning="Launches whose runtime call was recorded."),
        ReportColumn("launch_ns", "ns", "launch", "Host time in those calls. The kernels of a graph share one call."),
        ReportColumn("device_ns", "ns", "device", "The time of the kernels that they launched."),
        ReportColumn("delay_min_ns", "ns", "delay min", "The shortest delay from the call's start to the kernel's."),
        ReportColumn("delay_p50_ns", "ns", "delay p50", "The median delay from the call's start to the kernel's."),
        ReportColumn("delay_p99_ns", "ns", "delay p99", "The 99th percentile of that delay."),
        ReportColumn("delay_max_ns", "ns", "delay max", "The longest such delay."),
        shared.SHORT_NAME,
    ],
    shown="name calls launch_ns device_ns delay_p50_ns delay_p99_ns delay_min_ns delay_max_ns",
    bars="launch_ns",
    needs="kernels with a recorded launch call",
    rows_shown=40,
    section="Kernels",
    inputs={RUNTIME_CALLS: ["name"]},
)

CALL = replace(
    KERNEL,
    name="call",
    title="Runtime calls",
    method="call_summary()",
    analysis=scaled(call_summary),
    columns=[ReportColumn("name", "name", "function", "The runtime's function."), *_TIMES],
    shown="name calls total_ns share mean_ns p50_ns p99_ns min_ns max_ns",
    needs="runtime calls",
)

TRANSFER = Report(
    name="transfer",
    title="Transfers",
    method="transfer_summary()",
    analysis=scaled(transfer_summary),
    columns=[
        ReportColumn("direction", "text", "direction", "From where to where the bytes went."),
        shared.DEVICE,
        _CALLS._replace(meaning="The number of transfers."),
        _TOTAL._replace(meaning="The time of all those transfers."),
        ReportColumn("bytes", "bytes", "bytes", "The size of all those whose size is known."),
        ReportColumn("mean_bytes", "bytes", "mean size", "The mean size of one."),
        ReportColumn(
            "gb_per_s", "GB/s", "GB/s", "The bandwidth of those that have a size and were timed on the device."
        ),
        ReportColumn("best_gb_per_s", "GB/s", "best GB/s", "The highest bandwidth of one transfer."),
    ],
    shown="direction device* calls total_ns bytes? gb_per_s? best_gb_per_s? mean_bytes?",
    bars="total_ns",
    needs="transfers",
    section="Kernels",
    excerpt_of=(),
)
