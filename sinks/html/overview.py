"""The parts of a report that are prose: its header, the advice, and whether the data is complete."""

from __future__ import annotations

import datetime
from collections.abc import Iterator
from typing import Any

import pandas as pd

from optap.advice.advisor import advice_on
from optap.advice.examination import Examination
from optap.advice.findings import percent
from optap.analysis.breakdown import breakdown
from optap.analysis.caveats import caveats_of, never_ended, pauses
from optap.analysis.sampling import describe_cost
from optap.analysis.windows import Windows
from optap.charts.markup import Markup, clipped, join, tag
from optap.charts.summary import command_of, hardware, losses_of
from optap.monitor.hangs import diagnose_stored
from optap.monitor.wording import in_words
from optap.query.query import Query
from optap.records import KERNELS, OPS, SAMPLES
from optap.reports.data import TIMED_FRAMES, ReportData, describe
from optap.sinks.html.page import banner, tile
from optap.util.text import count_rows, format_duration, plural, sentence

_MOST_LISTED, _FINDINGS_UNFOLDED, _MOST_FINDINGS = 20, 3, 50
_TEXT_CHARACTERS = 2000

_FINISHED = {"finished": "yes", "incomplete": "yes, but not all of it was recorded", "interrupted": "no: it was killed"}


def header(data: ReportData, name: str) -> Markup:
    info = data.query.info
    return join(
        tag("h1", clipped(name, 200), tag("span", "simulated", class_="badge unclear") if data.simulated else None),
        tag("p", about(data), class_="hint"),
        banner([*map(sentence, caveats_of(data.query.timings())), *_sampling(data.query), *losses_of(info)]),
        _hang(data.query),
        tag("dl", _tiles(data), class_="tiles"),
    )


def _sampling(query: Query) -> list[str]:
    return [sentence(line) for line in (*pauses(query), *describe_cost(query))] if query.info.budgets else []


def _hang(query: Query) -> Markup | None:
    if not (diagnosis := diagnose_stored(query.info)).was_held_up:
        return None
    headline, *lines = (clipped(line, _TEXT_CHARACTERS) for line in in_words(diagnosis))
    details = (tag("pre" if line.startswith(" ") else "p", line) for line in lines)
    return tag("div", tag("p", tag("b", headline)), details, class_="banner", id="hang")


def about(data: ReportData) -> Markup:
    query, info = data.query, data.query.info
    started_ns = min((it.status.started_ns for it in info.producers.values() if it.status.started_ns), default=0)
    started = datetime.datetime.fromtimestamp(started_ns / 1e9, datetime.UTC)
    command = command_of(info)
    facts = [
        query.is_filtered and tag("b", f"Only {clipped(describe(query.row_filter, query), 200)}"),
        hardware(data),
        command and tag("code", command),
        command and started_ns and f"{started:%Y-%m-%d %H:%M} UTC",
    ]
    return join([" · " * bool(at), fact] for at, fact in enumerate(it for it in facts if isinstance(it, str) and it))


def _tiles(data: ReportData) -> Iterator[Markup]:
    stats, info = data.stats, data.query.info
    gaps = ", sampled" if info.budgets else ", with pauses" * bool(Windows(data.query))
    events = (
        "of stack samples" if data.query.stored_rows(SAMPLES) and not stats.events else plural(stats.events, "event")
    )
    yield tile("Length", format_duration(stats.last_ns - stats.first_ns), events + gaps)
    if len(steps := data.steps):
        median = format_duration(int(steps["duration_ns"].median()))
        yield tile("Median step", median, plural(steps["step"].nunique(), "step"))
    devices, is_excerpt = data.analyze(breakdown, *TIMED_FRAMES)
    if (span_ns := devices["span_ns"].sum()) and not data.on_cpu:
        detail = f"{format_duration(int(devices['idle_ns'].mean()))} idle" + " on each" * (len(devices) > 1)
        yield tile(
            "Device busy", f"{1 - devices['idle_ns'].sum() / span_ns:.0%}", "in an excerpt" if is_excerpt else detail
        )
    if data.rows(KERNELS):
        total = format_duration(int(data.kernels["total_ns"].sum()))
        yield tile("In kernels", total, plural(data.rows(KERNELS), "kernel"))
    if data.rows(OPS):
        yield tile(
            "In ops",
            format_duration(int(data.ops["self_ns"].sum())),
            f"{plural(data.rows(OPS), 'op')} on the host",
        )
    is_complete = not losses_of(info)
    detail = plural(len(info.all_warnings), "warning") if info.all_warnings else "nothing dropped" * is_complete
    yield tile("Data", "complete" if is_complete else "incomplete", detail, "good" if is_complete else "bad")


def advice(examination: Examination) -> Markup:
    found = advice_on(examination)
    findings = [
        _finding(row, at < _FINDINGS_UNFOLDED) for at, row in enumerate(found.head(_MOST_FINDINGS).to_dict("records"))
    ]
    cut = f" Shows the first {_MOST_FINDINGS} of {len(found):,} findings." * (len(found) > _MOST_FINDINGS)
    return join(
        findings or tag("p", clipped(f"No rule found a fault. {found.attrs['bound']}", _TEXT_CHARACTERS)),
        tag("p", found.attrs["scope"] + cut, class_="note"),
    )


def _finding(row: dict[Any, Any], unfolded: bool) -> Markup:
    saving = [
        tag("small", "up to"),
        tag("b", format_duration(row["saving_ns"])),
        tag("small", f"{percent(row['saving_share'])} of the time"),
    ]
    remarks = [
        row["rule"],
        None if pd.isna(row["cause"]) else f"cause: {row['cause']}",
        None if pd.isna(row["file"]) else f"{row['file']}:{row['line']}",
        None if pd.isna(row["module"]) else f"in {row['module']}",
        None if pd.isna(row["overlaps"]) else f"overlaps with {row['overlaps']}",
        "based on simulated times" if row["simulated"] else None,
    ]
    message, evidence, remedy = (clipped(row[name], _TEXT_CHARACTERS) for name in ("message", "evidence", "remedy"))
    details = tag(
        "details",
        tag("summary", message),
        tag("p", evidence),
        tag("p", tag("b", "Try: "), remedy),
        tag("p", clipped(" · ".join(filter(None, remarks)), _TEXT_CHARACTERS), class_="note"),
        open=unfolded,
    )
    return tag("article", tag("div", saving if row["saving_ns"] else None, class_="saving"), details, class_="finding")


def integrity(data: ReportData) -> Markup:
    info = data.query.info
    statuses = sorted({it.status.exit_status for it in info.producers.values() if it.status.exit_status})
    facts = {
        "Finished": [_FINISHED[info.outcome] if info.has_ended else "no: still running, or killed"],
        "Not recorded": [plural(info.unrecorded, "process")] if info.unrecorded else [],
        "Exit status": [f"killed by signal {-status}" if status < 0 else str(status) for status in statuses],
        "Stored": [count_rows(data.stats.rows) or "none"],
        "Dropped": [f"{'' if info.finished else 'at least '}{info.dropped:,}"],
        "Impossible times": [f"{info.invalid:,}"],
        "Never ended": never_ended(data.query),
        "Warnings": info.all_warnings,
    }
    return tag(
        "dl", ([tag("dt", name), tag("dd", _lines(lines))] for name, lines in facts.items() if lines), class_="facts"
    )


def _lines(lines: list[str]) -> Iterator[Markup]:
    more = [f"and {len(lines) - _MOST_LISTED:,} more"] * (len(lines) > _MOST_LISTED)
    return (tag("div", clipped(line, _TEXT_CHARACTERS)) for line in lines[:_MOST_LISTED] + more)
