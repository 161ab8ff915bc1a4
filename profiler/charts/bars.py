"""Bar charts: the costliest ops and kernels, each device's time, the ranks' waits, and what changed between runs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from optap.analysis.breakdown import breakdown as device_times
from optap.analysis.idle_causes import CAUSE_COLUMNS, IdleTime, idle_summary
from optap.analysis.ranks import rank_summary
from optap.analysis.scope import MOST_EXAMINED, choose_scope
from optap.analysis.summaries import UNATTRIBUTED, has_ops
from optap.charts import style
from optap.charts.chart import Chart
from optap.charts.flame import Clock
from optap.charts.style import NothingToShow, faded, labelled_rows, new_figure, plain, time_unit
from optap.records import KERNELS, TRANSFERS
from optap.reports.comparison import DIFF
from optap.reports.data import TIMED_FRAMES, ReportData
from optap.reports.devices import BREAKDOWN
from optap.reports.ranks import RANK
from optap.util.text import format_duration

_TOP, _MOST_DEVICES, _MOST_RANKS = 10, 64, 256
_ROW_PIXELS = 26
_IDLE = {  # pale, beside the strong colours of work
    "communication": "#f9d3a5",
    "straggler": "#f0b77a",
    "launch": "#f3bcb5",
    "sync": "#ea8c82",
    "python": "#f5e3a1",
    "gc": "#c5dfa8",
    "gil": "#9fd3b4",
    "blocked": "#b4d6ee",
    "preempted": "#a9b8ec",
    "compile": "#d5bdea",
    "profiler": "#d8c9b6",
    "host": "#f1c4dd",
    "other": "#c3cad5",
    "": "#e3e7ed",
}
_CHANGES = {"slower": style.RED, "new": style.ORANGE, "faster": style.GREEN, "gone": style.TEAL, "unclear": style.GREY}


def ops(data: ReportData, clock: Clock) -> Chart:
    column = "self_device_ns" if clock == "device" else "self_ns"
    rows = data.ops[data.ops[column] > 0]
    if not has_ops(rows):
        raise NothingToShow("No op launched any device work." if clock == "device" else "There are no ops.")
    return _largest(rows["name"], rows[column], rows["calls"], style.BLUE if clock == "device" else style.PURPLE)


def kernels(data: ReportData) -> Chart:
    rows = data.kernel_types
    if not rows["total_ns"].any():
        raise NothingToShow("There are no kernels.")
    return _largest(rows["short_name"], rows["total_ns"], rows["calls"], style.BLUE)


def _largest(names: pd.Series[Any], times: pd.Series[Any], calls: pd.Series[Any], colour: str) -> Chart:
    top = pd.DataFrame({"name": names, "ns": times, "calls": calls}).nlargest(_TOP, "ns")
    figures = [f"{format_duration(ns)} · {ns / times.sum():.0%}" for ns in top["ns"]]
    hovers = [f"<b>{plain(name)}</b><br>{count:,} calls" for name, count in zip(top["name"], top["calls"], strict=True)]
    return Chart(_named_bars(top["name"], top["ns"], figures, [colour] * len(top), hovers))


def _named_bars(
    names: pd.Series[Any],
    lengths: pd.Series[Any],
    figures: Sequence[str],
    colours: Sequence[str],
    hovers: Sequence[str],
) -> go.Figure:
    """Names are written over their bars, so that long ones take no room from them."""
    rows = list(range(len(names)))
    pale = [faded(colour, 0.35) for colour in colours]
    bars = go.Bar(x=lengths.tolist(), y=rows, orientation="h", marker_color=pale, hovertext=hovers, hoverinfo="text")
    texts = [f" {plain(name, 90)}" for name in names]
    words = go.Scatter(
        x=[0] * len(rows), y=rows, mode="text", text=texts, textposition="middle right", hoverinfo="skip"
    )
    return new_figure(
        [bars, words],
        _ROW_PIXELS * len(rows) + 16,
        xaxis={"visible": False, "fixedrange": True, "range": [0, max(1, lengths.max())]},
        yaxis={**labelled_rows(figures), "side": "right"},
        margin={"t": 4, "l": 0},
        bargap=0.14,
        showlegend=False,
    )


def breakdown(data: ReportData, explained: IdleTime | None = None) -> Chart:
    if not data.rows(KERNELS, TRANSFERS):
        raise NothingToShow("There are no kernels or transfers.")
    if data.on_cpu:
        raise NothingToShow("There is no accelerator.")
    explained = explained or IdleTime(choose_scope(data.query, MOST_EXAMINED))
    query, notes = data.examined(explained.scope)
    if (times := device_times(query)).empty:
        raise NothingToShow("There are no kernels or transfers in the last steps.")
    if len(times) > _MOST_DEVICES:
        notes += (f"Shows the first {_MOST_DEVICES} of {len(times):,} devices.",)
    idle = idle_summary(query, explained).drop(columns="idle_ns")
    rows = BREAKDOWN.prepare(times).merge(idle, on="device").head(_MOST_DEVICES)
    causes = {f"idle: {cause}": (rows[column], _IDLE[cause]) for cause, column in CAUSE_COLUMNS.items()}
    has_causes = (rows["unexamined_ns"] < rows["idle_ns"]).any()
    parts = {
        "compute": (rows["compute_ns"] - rows["overlap_ns"], style.BLUE),
        "compute and communication": (rows["overlap_ns"], style.TEAL),
        "exposed communication": (rows["exposed_ns"], style.ORANGE),
        "copies": (rows["copies_ns"], style.PURPLE),
        **causes,
        "idle: not examined" if has_causes else "idle": (rows["unexamined_ns"], _IDLE[""]),
    }
    unit, spans = time_unit(rows["span_ns"].max()), np.maximum(rows["span_ns"], 1)
    traces = [
        go.Bar(
            name=name,
            x=(times_ns / unit.size).tolist(),
            orientation="h",
            marker={"color": colour, "line": {"width": 0}},
            text=[f"{share:.0%}" if share >= 0.06 else "" for share in times_ns / spans],
            textposition="inside",
            insidetextanchor="middle",
            textangle=0,
            textfont={"color": style.INK if colour in _IDLE.values() else "white"},
            hovertext=[
                f"<b>{name}</b><br>{format_duration(ns)}, {ns / of:.1%}" for ns, of in zip(times_ns, spans, strict=True)
            ],
            hoverinfo="text",
        )
        for name, (times_ns, colour) in parts.items()
        if times_ns.any()
    ]
    names = [plain(data.device_label(device), 40) for device in rows["device"]]
    layout = {"barmode": "stack", "bargap": 0.2, "showlegend": True}
    height = (_ROW_PIXELS + 4) * len(rows) + 76
    return Chart(
        new_figure(traces, height, xaxis={**unit.axis, "fixedrange": True}, yaxis=labelled_rows(names), **layout), notes
    )


def ranks(data: ReportData) -> Chart:
    if data.devices["rank_id"].nunique() < 2:
        raise NothingToShow("There is only one rank.")
    rows, notes = data.analyze(rank_summary, *TIMED_FRAMES)
    if rows.empty:
        raise NothingToShow("The ranks have no ops, kernels or steps.")
    if len(rows) > _MOST_RANKS:
        notes += (f"Shows the {_MOST_RANKS} of {len(rows):,} ranks that kept the others waiting longest.",)
        rows = rows.nlargest(_MOST_RANKS, "caused_wait_ns").sort_index()
    if rows["wait_ns"].any():
        parts = {"wait_ns": style.GREY, "caused_wait_ns": style.RED}
    else:
        notes += ("No rank is known to have waited in a collective.",)
        parts = {"compute_ns": style.BLUE} if rows["compute_ns"].any() else {"op_ns": style.PURPLE}
    unit = time_unit(max(rows[column].max() for column in parts))
    names = [
        f"rank {rank}{'<br>straggler' * lags}" for rank, lags in zip(rows["rank_id"], rows["straggler"], strict=True)
    ]
    traces = [
        go.Bar(
            name=RANK.column(column).heading,
            x=names,
            y=(rows[column] / unit.size).tolist(),
            marker={"color": colour, "line": {"width": 0}},
            hovertext=[f"{RANK.column(column).heading}: {format_duration(ns)}" for ns in rows[column]],
            hoverinfo="x+text",
        )
        for column, colour in parts.items()
    ]
    return Chart(new_figure(traces, 260, yaxis={**unit.axis, "fixedrange": True}, showlegend=True, bargap=0.45), notes)


def changes(diff: pd.DataFrame, clock: Clock) -> Chart:
    """The largest changes in a frame from `diff`. An op's device time is its kernels', so only one of the two shows."""
    rows = diff[(diff["clock"] == clock) & (diff["kind"] != "total")]
    of_ops = (rows["kind"] == "op") & (rows["name"] != UNATTRIBUTED)
    rows = rows[(rows["kind"] == ("op" if of_ops.any() else "kernel")) & (rows["change"] != "same")]
    if rows.empty:
        raise NothingToShow(f"No op or kernel changed on the {clock} by more than the noise.")
    top = rows.loc[rows["delta_ns"].abs().nlargest(_TOP).index]
    figures, hovers = [], []
    for row in top.to_dict("records"):
        figures.append(f"{DIFF.column('delta_ns').format(row['delta_ns'])} · {row['change']}")
        hovers.append(
            f"<b>{plain(row['short_name'])}</b><br>{format_duration(row['a_ns'])} → {format_duration(row['b_ns'])}"
        )
    colours = [_CHANGES[change] for change in top["change"]]
    return Chart(_named_bars(top["short_name"], top["delta_ns"].abs(), figures, colours, hovers))
