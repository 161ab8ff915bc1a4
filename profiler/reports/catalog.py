"""Every report. One that is declared in a module listed here needs no other registration."""

from __future__ import annotations

import pandas as pd

from optap.analysis.summaries import has_ops
from optap.query.query import Query
from optap.records import SAMPLES
from optap.reports import compiled, devices, kernels, memory, ops, path, prediction, ranks, samples, steps
from optap.reports.declaration import Report

_MODULES = (ops, kernels, compiled, samples, steps, path, devices, memory, ranks, prediction)

DECLARED = [value for module in _MODULES for value in vars(module).values() if isinstance(value, Report)]
REPORTS = {report.name: report for report in DECLARED if report.method}


def run_default(query: Query) -> tuple[Report, pd.DataFrame]:
    """By op, or by kernel if no op is known, or by Python line if there is neither."""
    rows = ops.OP.run(query)
    if rows.empty and query.stored_rows(SAMPLES):
        return samples.PYTHON_LINE, samples.PYTHON_LINE.run(query)
    return (ops.OP, rows) if rows.empty or has_ops(rows) else (kernels.KERNEL, kernels.KERNEL.run(query))
