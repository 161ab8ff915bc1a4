"""What a change would gain, for people."""

from __future__ import annotations

import math
from typing import IO

import pandas as pd

from optap.advice.findings import label, percent, took
from optap.reports.verdict import HEADING_WIDTH
from optap.sinks.terminal.page import Page


def write_what_if(rows: pd.DataFrame, file: IO[str]) -> None:
    page, row, facts = Page(file, pipe_width=120, widest=160), rows.iloc[0], rows.attrs
    unit = "step" if facts["steps"] else "run"
    changes = [f"Kernels and copies take the times of a simulated {facts['device']}"] if facts["device"] else []
    for name, factor in facts["speedups"].items():
        how = "removed" if math.isinf(factor) else f"{factor:g} times as fast"
        work_ns = facts["affected_ns"][name]
        changes.append(
            f"{label(name)} {how}" + f" ({took(work_ns)} of work{' a step' * (unit == 'step')})" * (work_ns > 0)
        )
    before_ns, after_ns = row["step_ns"], row["predicted_ns"]
    share = abs(after_ns - before_ns) / max(before_ns, 1)
    change = f"{took(abs(after_ns - before_ns))} {'less' if after_ns < before_ns else 'more'} ({percent(share)})"
    lines = [
        *(("" if at else "Change", text) for at, text in enumerate(changes)),
        (
            unit.capitalize(),
            f"{took(before_ns)} recorded, {took(after_ns)} predicted{', simulated' * facts['simulated']}: "
            + (change if share >= 0.001 else "no change"),
        ),
    ]
    if isinstance(row["bound_name"], str):
        most = f", most of all {label(row['bound_name'])}" * (row["bound_name"] != row["bound"])
        worker = " in a loader worker" * bool(row["bound_worker"])
        lines.append(("Bound", f"{row['bound']} ({percent(row['bound_share'])}){most}{worker}"))
    for lead, text in lines:
        page.write(text, "bold" * (lead.lower() == unit), lead=lead.ljust(HEADING_WIDTH))
    page.write(facts["scope"], "dim")
