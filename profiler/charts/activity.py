"""How busy each host process and device was over the whole run, however long."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import numpy.typing as npt
import pandas as pd
import plotly.graph_objects as go

from optap.charts.chart import Chart, shade_pauses
from optap.charts.style import BLUE, NothingToShow, faded, labelled_rows, new_figure, plain, time_unit
from optap.query.filters import Place, rows_by_place
from optap.query.intervals import Intervals, bounds
from optap.records import KERNELS, OPS, RUNTIME_CALLS, TRANSFERS
from optap.reports.data import ReportData
from optap.util.text import format_duration

_SLICES, _MOST_ROWS = 600, 128


def activity(data: ReportData) -> Chart:
    stats = data.stats
    slice_ns = (stats.last_ns - stats.first_ns) // _SLICES + 1
    edges = stats.first_ns + slice_ns * np.arange(_SLICES + 1)
    busy_ns: dict[Place, npt.NDArray[np.float64]] = defaultdict(lambda: np.zeros(_SLICES))
    for frame in (OPS if data.rows(OPS) else RUNTIME_CALLS, KERNELS, TRANSFERS):
        places = ["rank_id", "device"] if "device" in frame.schema.names else ["rank_id"]
        for table in data.query.scan(frame, [*places, "start_ns", "duration_ns"]):
            starts, ends = bounds(table)
            for place, rows in rows_by_place(table, places):
                busy_ns[(*place, -1)[:2]] += Intervals.union(starts[rows], ends[rows]).within(edges[:-1], edges[1:])
    if not busy_ns:
        raise NothingToShow("There are no ops, calls or kernels.")
    shown, host = sorted(busy_ns)[:_MOST_ROWS], "in ops" if data.rows(OPS) else "in runtime calls"
    has_ranks = pd.Series([rank for rank, _ in busy_ns]).nunique() > 1
    names = [
        plain(f"rank {rank} · " * has_ranks + f"host, {host}" if device < 0 else data.device_label(device), 44)
        for rank, device in shown
    ]
    unit = time_unit(stats.last_ns - data.query.origin_ns)
    heat = go.Heatmap(
        # Batches are summed, and two of them may cover the same moment.
        z=np.minimum(np.array([busy_ns[place] for place in shown]) / slice_ns, 1).astype(np.float32),
        x=(edges - data.query.origin_ns) / unit.size,
        zmin=0,
        zmax=1,
        ygap=3,
        colorscale=[[0, faded(BLUE, 0.05)], [1, faded(BLUE, 1)]],
        showscale=False,
        hovertemplate="%{z:.0%} busy at %{x}<extra></extra>",
    )
    figure = new_figure(
        [heat], 20 * len(shown) + 60, xaxis={**unit.axis, "showgrid": False}, yaxis=labelled_rows(names)
    )
    notes = [f"The stronger the colour, the busier. Each column averages {format_duration(slice_ns)}."]
    if len(busy_ns) > len(shown):
        notes.append(f"Shows the first {len(shown)} of {len(busy_ns):,} rows.")
    return Chart(figure, notes + shade_pauses(figure, data, unit))
