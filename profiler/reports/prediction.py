"""The report of a simulated run."""

from __future__ import annotations

from optap.analysis.prediction import prediction
from optap.reports import columns as shared
from optap.reports.columns import ReportColumn
from optap.reports.declaration import Report

PREDICTION = Report(
    name="prediction",
    title="Prediction",
    method="prediction()",
    analysis=prediction,
    columns=[
        shared.RANK,
        ReportColumn("step_ns", "ns", "predicted step", "The median step after the warm-up, until its kernels end."),
        ReportColumn("steps", "count", "steps", "How many steps that is the median of."),
        ReportColumn("peak_bytes", "bytes", "predicted peak", "The most that tensors hold on its fullest device."),
        ReportColumn("memory_bytes", "bytes", "memory", "That device's memory."),
        ReportColumn("fits", "flag", "fits", "Whether the peak is within it. Null if unknown, as after a crash."),
        ReportColumn("name", "text", "simulated device", "The device's name."),
    ],
    shown="rank_id name step_ns peak_bytes memory_bytes fits steps",
    needs="simulated devices: see `optap run --simulate` and `optap simulate`",
    rows_shown=64,
    section="Steps",
)
