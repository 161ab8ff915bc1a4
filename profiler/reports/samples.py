"""Reports of stack samples: by line, function and thread."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from optap.analysis.samples import function_summary, python_line_summary, thread_summary
from optap.query.grouping import ratio
from optap.records import SAMPLES
from optap.reports import columns as shared
from optap.reports.columns import ReportColumn
from optap.reports.data import ReportData
from optap.reports.declaration import Report
from optap.util.stacks import function_label, line_label
from optap.util.text import plural

_FILE = ReportColumn("file", "name", "", "The Python file.")
_FUNCTION = ReportColumn("function", "name", "", "The function.")
_SELF = ReportColumn("self_ns", "ns", "self", "Time in which it was the innermost, with the native code that it calls.")
_TOTAL = ReportColumn("total_ns", "ns", "total", "Time in which it was anywhere on a stack.")
_STATES = [
    ReportColumn("running_ns", "ns", "running", "The part of its own time spent on a core, or ready for one."),
    ReportColumn("gil_ns", "ns", "GIL wait", "The part spent waiting for the GIL."),
    ReportColumn("blocked_ns", "ns", "blocked", "The part spent waiting for anything else."),
]
_BLOCKED_IN = ReportColumn("blocked_in", "text", "blocked in", "What it waited for most, such as `sleep` or `lock`.")
_SHARE = ReportColumn("share", "share", "share", "Its share of the self time of all rows.")


def _with_source(rows: pd.DataFrame) -> pd.DataFrame:
    keys = [name for name in ("file", "line", "function") if name in rows]
    sites = rows[keys].to_numpy(object).tolist()
    return rows.assign(
        source=[":".join(map(str, site[:-1])) + f" in {site[-1]}" for site in sites],
        short_name=[line_label(*site) or site[-1] if "line" in keys else function_label(*site) for site in sites],
        share=ratio(rows["self_ns"], rows["self_ns"].sum()),
    )


def _sampled(_rows: pd.DataFrame, data: ReportData) -> Iterator[str]:
    count = sum(int(table["sample_count"].to_numpy().sum()) for table in data.query.scan(SAMPLES, ["sample_count"]))
    yield f"times are estimated from {plural(count, 'stack sample')}, and summed over the threads that were not idle"


PYTHON_LINE = Report(
    name="python-line",
    title="Python by line",
    method="function_summary(by_line=True)",
    analysis=python_line_summary,
    columns=[
        _FILE,
        ReportColumn("line", "id", "", "The line. It is a library's only for stacks with none of the program's own."),
        _FUNCTION,
        _SELF._replace(meaning="Time in which it was the program's innermost line, with the libraries that it calls."),
        _TOTAL,
        *_STATES,
        _BLOCKED_IN,
        ReportColumn("library_function", "name", "mostly in", "The library function with most of that time.", 20),
    ],
    derived=[ReportColumn("source", "name", "line", "The Python file, line and function."), _SHARE],
    prepare=_with_source,
    shown="source self_ns share total_ns running_ns? gil_ns? blocked_ns? blocked_in? library_function?",
    bars="self_ns total_ns",
    needs="stack samples",
    remarks=_sampled,
    rows_shown=40,
    section="Python",
    excerpt_of=(),
)

FUNCTION = replace(
    PYTHON_LINE,
    name="function",
    title="Python by function",
    method="function_summary()",
    analysis=function_summary,
    columns=[_FILE, _FUNCTION, _SELF, _TOTAL, *_STATES, _BLOCKED_IN],
    derived=[ReportColumn("source", "name", "function", "The Python file and function."), _SHARE],
    shown="source self_ns share total_ns running_ns? gil_ns? blocked_ns? blocked_in?",
)

THREAD = replace(
    PYTHON_LINE,
    name="thread",
    title="Python by thread",
    method="thread_summary()",
    analysis=thread_summary,
    columns=[
        shared.RANK,
        shared.PID,
        ReportColumn("tid", "id", "thread", "The thread. A main thread has the number of its process."),
        ReportColumn("active_ns", "ns", "active", "The time that the other reports count: running, GIL and blocked."),
        ReportColumn("idle_ns", "ns", "idle", "Its waits that held nothing up, as of a pool with no work."),
        *_STATES,
        ReportColumn("entry", "name", "runs", "The function in which it begins.", 20),
        _BLOCKED_IN,
        ReportColumn("top_line", "name", "top line", "The line with most of its active time.", 20),
    ],
    derived=[],
    prepare=lambda rows: rows,
    shown="entry rank_id* pid* tid running_ns gil_ns? blocked_ns? idle_ns? top_line blocked_in?",
    bars="running_ns",
    remarks=lambda _rows, _data: (),
)
