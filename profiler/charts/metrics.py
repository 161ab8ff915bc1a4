"""Readings of GPUs and processes over time: a panel for each figure, by themselves or below the timeline."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from optap.analysis.throttle_reasons import throttled_by
from optap.charts.chart import Chart, shade_pauses
from optap.charts.style import GREY, RED, SERIES, NothingToShow, Unit, new_figure, plain, time_unit
from optap.query.columns import MISSING, read
from optap.query.query import Query
from optap.query.rows import Filtered
from optap.records import METRICS
from optap.reports.data import ReportData
from optap.transport.health import GpuReading

_PANEL_PIXELS, _TITLE_PIXELS = 84, 26
_MOST_POINTS, _MOST_ROWS = 600, 200_000
_COLOURS = [colour for colour in SERIES if colour != RED]  # which marks throttling
_MIB = 2**20


class _Figure(NamedTuple):
    title: str
    column: str
    unit: Unit
    is_amount: bool = False  # of an interval, and shown as a rate


_FIGURES = [
    _Figure("GPU utilization", "utilization_percent", Unit("%", 1)),
    _Figure("GPU memory", "used_bytes", Unit("MiB", _MIB)),
    _Figure("GPU power", "power_watts", Unit("W", 1)),
    _Figure("GPU clock", "clock_mhz", Unit("MHz", 1)),
    _Figure("GPU temperature", "temperature_celsius", Unit("C", 1)),
    _Figure("CPU", "cpu_percent", Unit("%", 1)),
    _Figure("Resident memory", "resident_bytes", Unit("MiB", _MIB)),
    _Figure("Read", "read_bytes", Unit("MiB/s", _MIB), is_amount=True),
    _Figure("Written", "written_bytes", Unit("MiB/s", _MIB), is_amount=True),
]


def metrics(data: ReportData) -> Chart:
    stride = 1 + data.query.stored_rows(METRICS) // _MOST_ROWS
    rows = readings(data.query, stride)
    if rows.empty:
        raise NothingToShow("There are no readings of GPUs or processes.")
    span = int(rows["start_ns"].min()), int(rows["start_ns"].max())
    time = time_unit(span[1] - data.query.origin_ns)
    figure = new_figure([], 60, xaxis={**time.axis, "side": "top"}, margin={"t": 48})
    notes = [f"Shows about one reading in {stride:,}."] * (stride > 1) + add_panels(figure, data, rows, time, 0)
    return Chart(figure, notes + shade_pauses(figure, data, time, span))


def readings(query: Query, stride: int = 1) -> pd.DataFrame:
    """Rows are picked by their microsecond, since every nth could always be the same process's."""
    some = Filtered(query, ["start_ns"], lambda rows: rows["start_ns"].to_numpy() // 1000 % stride == 0)
    return read(some, METRICS, *METRICS.schema.names)


def add_panels(figure: go.Figure, data: ReportData, rows: pd.DataFrame, time: Unit, above_pixels: int) -> list[str]:
    """Below what the figure has, on the same axis of time. Returns the notes."""
    notes: list[str] = []
    series = [*_series(data, rows, notes)]
    shown = [
        it for it in _FIGURES if any((own[it.column] > (0 if it.is_amount else MISSING)).any() for *_, own in series)
    ]
    height, traces, titles, named = above_pixels + _PANEL_PIXELS * len(shown), [], [], set()
    axes: dict[str, Any] = {"yaxis": {"domain": [1 - above_pixels / height, 1]}} if above_pixels else {}
    for place, it in enumerate(shown):
        bottom, number = _PANEL_PIXELS * (len(shown) - place - 1), len(axes) + 1 if axes else ""
        domain = [bottom / height, (bottom + _PANEL_PIXELS - _TITLE_PIXELS) / height]
        axes[f"yaxis{number}"] = {
            **it.unit.axis,
            "domain": domain,
            "rangemode": "tozero",
            "nticks": 3,
            "fixedrange": True,
        }
        corner = {"xref": "paper", "yref": "paper", "x": 0, "y": domain[1], "xanchor": "left", "yanchor": "bottom"}
        titles.append({**corner, "text": it.title, "showarrow": False, "font": {"color": GREY}})
        for name, colour, own in series:
            for trace in _traces(own[own[it.column] != MISSING], it, name, colour, time, data.query.origin_ns):
                traces.append({**trace, "yaxis": f"y{number}", "showlegend": trace["name"] not in named})
                named.add(trace["name"])
    legend = {"y": 0, "yanchor": "top"}
    figure.update_layout(axes, annotations=titles, showlegend=True, legend=legend)
    figure.layout.height += _PANEL_PIXELS * len(shown) + _TITLE_PIXELS
    figure.update_traces(showlegend=False).add_traces(traces)
    return notes


def _series(data: ReportData, rows: pd.DataFrame, notes: list[str]) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """Each with its name and colour: the GPUs with the lowest clocks, and the processes with most CPU time."""
    of_gpu = rows["device"] != MISSING
    kinds = {
        "GPUs": (rows[of_gpu], ["device"], "clock_mhz"),
        "processes": (rows[~of_gpu], ["rank_id", "pid"], "cpu_ns"),
    }
    for noun, (some, keys, weight) in kinds.items():
        groups = some.groupby(keys, as_index=False)
        order = groups[[weight]].agg("mean" if noun == "GPUs" else "sum").sort_values(weight, ascending=noun == "GPUs")
        if len(order) > len(_COLOURS):
            which = "with the lowest clocks" if noun == "GPUs" else "with most CPU time"
            notes.append(f"Shows the {len(_COLOURS)} of {len(order):,} {noun} {which}.")
        colours = _COLOURS if noun == "GPUs" else _COLOURS[::-1]
        for key, colour in zip(order[keys].itertuples(index=False, name=None), colours, strict=False):
            own = groups.get_group(key)
            name = data.device_label(key[0]) if noun == "GPUs" else f"{own['process'].iloc[-1]} · pid {key[1]}"
            has_rank = noun != "GPUs" and key[0] >= 0 and order["rank_id"].max() > 0
            yield plain(f"rank {key[0]} · " * bool(has_rank) + name, 44), colour, own
    if len(rows) and rows.groupby(["device", "rank_id", "pid"]).size().max() > _MOST_POINTS:
        notes.append("Neighbouring readings are averaged.")


def _traces(
    rows: pd.DataFrame, it: _Figure, name: str, colour: str, time: Unit, origin_ns: int
) -> Iterator[dict[str, Any]]:
    if rows.empty:
        return
    values = rows[it.column] / it.unit.size * (1e9 / rows["interval_ns"].clip(lower=1) if it.is_amount else 1)
    points, stride = pd.DataFrame({"x": (rows["start_ns"] - origin_ns) / time.size, "y": values}), _stride(rows)
    means = points.groupby(np.arange(len(points)) // stride).mean()
    yield {
        "type": "scatter",
        **{axis: means[axis].to_numpy() for axis in "xy"},
        "name": name,
        "legendgroup": name,
        "mode": "lines" if len(means) > _MOST_POINTS // 10 else "lines+markers",
        "line": {"color": colour, "width": 1.5},
        "marker": {"size": 4},
        "hovertemplate": f"<b>%{{y:,.4~r}} {plain(it.unit.name)}</b> at %{{x}}<br>{name}<extra></extra>",
    }
    if it.column == "clock_mhz":
        suspects = rows[rows["throttle_reasons"].notna() & (rows["throttle_reasons"].astype(object) != "")]
        suspects = suspects.iloc[:: _stride(suspects)]
        why = {at: reasons for at, row in suspects.to_dict("index").items() if (reasons := throttled_by(_reading(row)))}
        if why:
            yield {
                "type": "scatter",
                **{axis: points.loc[[*why], axis].to_numpy() for axis in "xy"},
                "name": "throttled",
                "legendgroup": "throttled",
                "mode": "markers",
                "marker": {"color": RED, "size": 7},
                "text": [", ".join(reasons).replace("_", " ") for reasons in why.values()],
                "hovertemplate": f"<b>throttled: %{{text}}</b><br>%{{y:,}} MHz at %{{x}}<br>{name}<extra></extra>",
            }


def _stride(rows: pd.DataFrame) -> int:
    return max(1, -(-len(rows) // _MOST_POINTS))


def _reading(row: dict[Any, Any]) -> GpuReading:
    return GpuReading(**{name: row[name] for name in GpuReading.__struct_fields__ if row[name] != MISSING})
