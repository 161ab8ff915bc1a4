"""Memory in use over time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from optap.analysis.memory import memory_timeline_by_slice, summary_and_holders
from optap.charts.chart import Chart, shade_pauses
from optap.charts.style import SERIES, NothingToShow, Unit, band, new_figure, plain, time_unit
from optap.query.grouping import Groups, stack
from optap.records import MEMORY
from optap.reports.data import ReportData
from optap.util.text import format_duration

_SLICES = 1500
# Past this many steps or records, the rises and falls would fill the chart.
_DENSE_STEPS, _DENSE_RECORDS = 100, 200_000
_POOL = ["device", "pid", "allocator"]
_BYTE_UNITS = (Unit("GiB", 2**30), Unit("MiB", 2**20), Unit("KiB", 2**10))


def memory(data: ReportData, with_summary: bool = False) -> Chart:
    """`with_summary` has the same pass find the peaks, for a page that shows those too."""
    if not data.rows(MEMORY):
        raise NothingToShow("There are no memory records.")
    stats, steps, notes = data.stats, data.steps["step"].nunique(), []
    as_band = data.rows(MEMORY) > (_SLICES if steps > _DENSE_STEPS else _DENSE_RECORDS)
    slice_ns = (stats.last_ns - stats.first_ns) // (_DENSE_STEPS // 2 if as_band else _SLICES) + 1
    points = _levels(data, slice_ns, with_summary)
    if points.empty:
        raise NothingToShow("No memory record gives a size.")
    if as_band:
        notes.append(f"A line gives the highest level of each {format_duration(slice_ns)}, and its band the lowest.")
    elif data.rows(MEMORY) > _SLICES:
        notes.append(f"Each {format_duration(slice_ns)} is drawn by its lowest, highest and last level.")
    pools = sorted(points.groupby(_POOL, observed=True, dropna=False), key=lambda pool: -pool[1]["bytes"].max())
    if len(pools) > len(SERIES):
        notes.append(f"Shows the {len(SERIES)} largest of {len(pools):,} pools.")

    time = time_unit(stats.last_ns - data.query.origin_ns)
    size = next((unit for unit in _BYTE_UNITS if points["bytes"].max() >= 2 * unit.size), Unit("B", 1))
    shares_device = points.groupby("device")["pid"].nunique().max() > 1
    traces: list[go.Scatter] = []
    for ((device, pid, allocator), rows), colour in zip(pools, SERIES, strict=False):
        words = [data.device_label(device), allocator, f"pid {pid}" if shares_device else None]
        name = " · ".join(plain(word, 44) for word in words if isinstance(word, str))
        scaled = rows[["bytes", "reserved_bytes"]].astype(np.float64) / size.size
        scaled["at"] = (rows["start_ns"] - data.query.origin_ns) / time.size
        if as_band:
            slices = scaled.groupby((rows["start_ns"] - stats.first_ns) // slice_ns)
            scaled, lowest = slices.max(), slices["bytes"].min()
            traces.append(band(scaled["at"], lowest, scaled["bytes"], name, colour, min(len(pools), len(SERIES))))
        traces += _lines(scaled, name, size, {"shape": "linear" if as_band else "hv", "color": colour, "width": 1.5})
    figure = new_figure(traces, 300, xaxis=time.axis, yaxis={**size.axis, "rangemode": "tozero"}, showlegend=True)
    return Chart(figure, notes + shade_pauses(figure, data, time))


def _lines(points: pd.DataFrame, pool: str, size: Unit, line: dict[str, Any]) -> Iterator[go.Scatter]:
    for column, name, dash in (("bytes", pool, "solid"), ("reserved_bytes", f"{pool}, reserved", "dot")):
        if len(known := points[points[column].notna()]):
            yield go.Scatter(
                x=known["at"].to_numpy(),
                y=known[column].to_numpy(),
                name=name,
                legendgroup=name,
                mode="lines" if len(known) > 1 else "markers",
                line={**line, "dash": dash},
                hovertemplate=f"<b>%{{y:.4~r}} {size.name}</b> at %{{x}}<br>{name}<extra></extra>",
            )


def _levels(data: ReportData, slice_ns: int, with_summary: bool) -> pd.DataFrame:
    def thinned(levels: pd.DataFrame) -> pd.DataFrame:
        return _outline(levels, data.stats.first_ns, slice_ns) if data.rows(MEMORY) > _SLICES else levels

    if not with_summary:
        return thinned(stack(*map(thinned, memory_timeline_by_slice(data.query))))
    parts: list[pd.DataFrame] = []
    data.keep(summary_and_holders, summary_and_holders(data.query, lambda levels: parts.append(thinned(levels))))
    return thinned(stack(*parts))


def _outline(levels: pd.DataFrame, first_ns: int, slice_ns: int) -> pd.DataFrame:
    """Each pool's lowest, highest and last row in each slice of time, so that no peak is lost."""
    slices = Groups(levels.assign(slice=(levels["start_ns"] - first_ns) // slice_ns), [*_POOL, "slice"])
    sizes, order = levels["bytes"].to_numpy(), np.arange(len(levels))
    kept = np.r_[slices.last_by(-sizes, -order), slices.last_by(sizes, -order), slices.max(order)]
    return levels.take(np.unique(kept))
