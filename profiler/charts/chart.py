"""A figure, with what a page shows beside it and the shading of the times in which recording was paused."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import plotly.graph_objects as go

from optap.analysis.windows import Windows
from optap.charts.slices import Slices
from optap.charts.style import GREY, Unit, faded
from optap.query.intervals import Intervals
from optap.reports.data import ReportData

_MOST_SHADED = 200


@dataclass(frozen=True)
class Chart:
    figure: go.Figure
    notes: Sequence[str] = ()  # what it has aggregated or left out
    slices: Slices | None = None  # finer detail than the figure holds, for a page that can zoom into it


def shade_pauses(figure: go.Figure, data: ReportData, unit: Unit, span: tuple[int, int] | None = None) -> list[str]:
    """So that they are not taken for idle time. Returns the notes. `span` is what is shown, if not the whole run."""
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
