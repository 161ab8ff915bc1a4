"""Each op's achieved rate against its arithmetic intensity, under the device's nominal peaks."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from optap.analysis.rates import flop_summary
from optap.analysis.sampling import scaled
from optap.charts import style
from optap.charts.chart import Chart
from optap.charts.style import NothingToShow, new_figure, plain
from optap.hardware.catalog import DeviceModel, match_device
from optap.records import KERNELS, OPS, TRANSFERS
from optap.reports.data import ReportData
from optap.util.text import compact_shapes, format_duration

_MOST_POINTS = 400
_KINDS = {"matmul": style.BLUE, "convolution": style.GREEN, "attention": style.PURPLE, "elementwise": style.ORANGE}


def rates(data: ReportData) -> tuple[pd.DataFrame, DeviceModel | None, tuple[str, ...]]:
    """The flop summary with `roof`, `peak_tflops` and `roof_share`, the model that they come from, and notes."""
    rows, notes = data.analyze(scaled(flop_summary), OPS, KERNELS, TRANSFERS)
    if on_device := rows["on_device"].any():  # beside kernels, the host's own arithmetic is bookkeeping
        rows = rows[rows["on_device"]]
    rows = rows[(rows["flops"] > 0) & (rows["bytes"] > 0) & (rows["time_ns"] > 0)]
    if rows.empty:
        raise NothingToShow("No op has both recorded shapes and a cost formula.")
    if not on_device:
        return rows, None, (*notes, "Rates are by time on the host, whose peaks are not known, so there is no roof.")
    used = data.devices[data.devices["runtime"] != "host"][["name", "memory_bytes"]].drop_duplicates()
    models = [match_device(name, size if size > 0 else None) for name, size in used.to_numpy()]
    if len({model.name if model else None for model in models}) > 1:
        return rows, None, (*notes, "The devices differ, so there is no one roof. Narrow by device to get one.")
    if not models or not (model := models[0]):
        return rows, None, (*notes, "The device is not in the catalog, so there is no roof.")
    roofs = [_roof(model, *row) for row in rows[["kind", "dtype", "tflop_per_s"]].to_numpy()]
    rows = rows.assign(roof=[name for name, _ in roofs], peak_tflops=[peak for _, peak in roofs])
    reachable = np.minimum(rows["peak_tflops"], rows["flops_per_byte"] * model.memory_gb_per_s / 1000)
    note = f"The roofs are the {model.name}'s nominal peaks. An op whose data stays in cache can pass the sloping one."
    return rows.assign(roof_share=rows["tflop_per_s"] / reachable), model, (*notes, note)


def _roof(model: DeviceModel, kind: str, dtype: str, achieved: float) -> tuple[str, float]:
    if kind == "elementwise":
        return "vector", model.peak_tflops(dtype, matrix=False)
    # A trace does not say whether TF32 was allowed, but a rate above float32's peak does.
    precision = "tf32" if dtype == "float32" and achieved > model.peak_tflops(dtype) else dtype
    return precision, model.peak_tflops(precision)


def roofline(data: ReportData) -> Chart:
    rows, model, notes = rates(data)
    if len(rows) > _MOST_POINTS:
        notes += (f"Shows the {_MOST_POINTS} costliest of {len(rows):,} ops and shapes.",)
        rows = rows.nlargest(_MOST_POINTS, "time_ns")
    unit, scale = ("TFLOP/s", 1) if rows["on_device"].any() else ("GFLOP/s", 1000)
    points = [
        go.Scatter(
            name=str(kind),
            x=own["flops_per_byte"].tolist(),
            y=(own["tflop_per_s"] * scale).tolist(),
            mode="markers",
            marker={
                "color": _KINDS.get(str(kind), style.GREY),
                "size": (6 + 24 * np.sqrt(own["time_ns"] / rows["time_ns"].max())).round(1).tolist(),
                "opacity": 0.7,
                "line": {"width": 0},
            },
            hovertext=[_hover(row, unit, scale) for row in own.to_dict("records")],
            hoverinfo="text",
        )
        for kind, own in rows.groupby("kind", observed=True)
    ]
    axis = {"type": "log", "dtick": 1, "tickformat": ",~g"}
    figure = new_figure(
        points,
        420,
        xaxis={**axis, "title": {"text": "FLOPs per byte"}},
        yaxis={**axis, "title": {"text": unit}},
        showlegend=True,
        legend={"itemsizing": "constant"},
    )
    if model:
        _draw_roofs(figure, rows, model)
    return Chart(figure, ("The larger the point, the more time it took.", *notes))


def _draw_roofs(figure: go.Figure, rows: pd.DataFrame, model: DeviceModel) -> None:
    slope = model.memory_gb_per_s / 1000
    roofs = rows.groupby("peak_tflops")["roof"].unique()
    left = min(rows["flops_per_byte"].min(), roofs.index.min() / slope) / 2
    right = max(rows["flops_per_byte"].max(), roofs.index.max() / slope) * 4
    line = {"mode": "lines", "line": {"color": style.GREY, "width": 1.5}, "showlegend": False, "hoverinfo": "skip"}
    label = {"showarrow": False, "xanchor": "right", "yanchor": "bottom"}
    for peak, names in zip(roofs.index, roofs, strict=True):
        figure.add_scatter(x=[left, peak / slope, right], y=[left * slope, peak, peak], **line)
        text = f"{plain(', '.join(names))}: {peak:,.4g} TFLOP/s"
        figure.add_annotation(x=math.log10(right), y=math.log10(peak), text=text, **label)
    middle = math.log10(left * roofs.index.max() / slope) / 2
    figure.add_annotation(x=middle, y=middle + math.log10(slope), text=f"{model.memory_gb_per_s:,.0f} GB/s", **label)


def _hover(row: dict[Any, Any], unit: str, scale: int) -> str:
    rate = f"{row['tflop_per_s'] * scale:,.3g} {unit}, {row['gb_per_s']:,.0f} GB/s"
    return "<br>".join(
        [
            f"<b>{plain(row['name'])}</b>",
            plain(f"{compact_shapes(row['input_shapes']) or ''} {row['dtype']}"),
            f"{format_duration(row['time_ns'])} in {row['calls']:,} calls",
            rate + (f", {row['roof_share']:.0%} of its roof" if "roof_share" in row else ""),
        ]
    )
