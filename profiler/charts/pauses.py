"""Shades the times in which recording was switched off, so that they are not taken for idle time."""

from __future__ import annotations

import numpy as np
import plotly.graph_objects as go

from optap.analysis.windows import Windows
from optap.charts.style import GREY, Unit, faded
from optap.query.intervals import Intervals
from optap.reports.data import ReportData

_MOST_SHADED = 200


def shade_pauses(figure: go.Figure, data: ReportData, unit: Unit, span: tuple[int, int] | None = None) -> list[str]:
    """Returns what to say about them. `span` is what the figure shows, if not the whole run."""
    first_ns, last_ns = span or (data.stats.first_ns, data.stats.last_ns)
    gaps = Intervals.of(Windows(data.query).frame).gaps()
    starts, ends = (np.clip(edges, first_ns, last_ns) - data.query.origin_ns for edges in (gaps.starts, gaps.ends))
    count = int((ends > starts).sum())
    box = {"type": "rect", "yref": "paper", "y0": 0, "y1": 1, "fillcolor": faded(GREY, 0.25), "line": {"width": 0}}
    longest = np.argsort(starts - ends, kind="stable")[: min(count, _MOST_SHADED)]
    figure.layout.shapes += tuple({**box, "x0": starts[at] / unit.size, "x1": ends[at] / unit.size} for at in longest)
    if count > _MOST_SHADED:
        return [f"Recording was paused {count:,} times. The {_MOST_SHADED} longest pauses are grey."]
    return ["Recording was paused in the grey areas."] * (count > 0)
