"""The time of each step."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from optap.charts.chart import Chart
from optap.charts.style import SERIES, NothingToShow, Unit, band, new_figure, plain, time_unit
from optap.query.filters import PROCESS
from optap.reports.data import ReportData
from optap.util.text import format_duration

STEPS_WORTH_A_CHART = 3

_MOST_POINTS, _MOST_MARKERS = 1500, 120
_WIDE_RANGE = 20  # a warm-up this many times the usual step would flatten the rest


def steps(data: ReportData) -> Chart:
    rows = data.steps
    processes = rows.groupby(PROCESS)
    if len(processes) > len(SERIES):
        return step_lines({f"all {len(processes):,} processes": rows})
    shares_rank = len(processes) > rows["rank_id"].nunique()
    return step_lines({f"rank {key[0]}" + f", pid {key[1]}" * shares_rank: own for key, own in processes})


def step_lines(lines: Mapping[str, pd.DataFrame]) -> Chart:
    """A line through the medians, and where a point stands for several steps, a band from their least to their most."""
    if not any(len(rows) for rows in lines.values()):
        raise NothingToShow(
            "There are no steps. One ends with each optimizer step or generated token, or at optap.step()."
        )
    every = pd.concat(lines.values())
    usual_ns, longest_ns = every["duration_ns"].median(), every["duration_ns"].max()
    numbers = np.unique(every["step"])
    unit, per_point = time_unit(usual_ns), -(-len(numbers) // _MOST_POINTS)
    traces, notes = [], []
    for (name, rows), colour in zip(lines.items(), SERIES, strict=False):
        firsts = numbers[np.searchsorted(numbers, rows["step"]) // per_point * per_point]
        points = (rows["duration_ns"] / unit.size).groupby(firsts).agg(["median", "min", "max"])
        x = points.index.to_numpy(np.float64)
        if len(points) < len(rows):
            merged = f"{per_point:,} steps" if per_point > 1 else "the processes"
            notes = [f"Each point is the median of {merged}, and the band runs from the shortest to the longest."]
            traces.append(band(x, points["min"], points["max"], name, colour, len(lines)))
        line = {
            "mode": "lines+markers" if len(x) <= _MOST_MARKERS else "lines",
            "line": {"color": colour, "width": 1.5},
        }
        hover = f"<b>step %{{x}}</b><br>%{{y:.4~r}} {unit.name}<br>{plain(name)}<extra></extra>"
        traces.append(
            go.Scatter(
                x=x,
                y=points["median"].to_numpy(),
                name=plain(name),
                legendgroup=name,
                marker_size=5,
                hovertemplate=hover,
                **line,
            )
        )
    is_wide = longest_ns > _WIDE_RANGE * usual_ns > 0
    if is_wide:
        notes.append(f"The scale is logarithmic, since the longest step took {format_duration(longest_ns)}.")
    scale = _logarithmic(unit) if is_wide else {**unit.axis, "rangemode": "tozero"}
    xaxis = {
        "title": {"text": "step"},
        "tickformat": "d",
        "showgrid": False,
        "dtick": 1 if np.ptp(numbers) < 12 else None,
    }
    return Chart(new_figure(traces, 280, xaxis=xaxis, yaxis=scale, showlegend=len(lines) > 1), notes)


def _logarithmic(unit: Unit) -> dict[str, Any]:
    ticks_ns = [digit * 10**power for power in range(15) for digit in (1, 3)]
    return {
        "type": "log",
        "tickvals": [ns / unit.size for ns in ticks_ns],
        "ticktext": [*map(format_duration, ticks_ns)],
    }
