"""A figure, with what a page shows beside it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import plotly.graph_objects as go

from optap.charts.slices import Slices


@dataclass(frozen=True)
class Chart:
    figure: go.Figure
    notes: Sequence[str] = ()  # what it has aggregated or left out
    slices: Slices | None = None  # finer detail than the figure holds, for a page that can zoom into it
