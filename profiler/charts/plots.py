"""Session.plot"""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from typing import Literal, Protocol

import plotly.graph_objects as go

from optap.charts import bars
from optap.charts.activity import activity
from optap.charts.chart import Chart
from optap.charts.flame import Clock, flame, python_flame
from optap.charts.memory import memory
from optap.charts.metrics import metrics
from optap.charts.roofline import roofline
from optap.charts.steps import steps
from optap.charts.style import GREY, NothingToShow, new_figure, plain
from optap.charts.timeline import timeline
from optap.errors import OptapError
from optap.query.query import Query
from optap.records import KERNELS, OPS, TRANSFERS
from optap.reports.comparison import compare
from optap.reports.data import ReportData

_NOTE_CHARACTERS, _NOTE_PIXELS, _TITLE_PIXELS = 120, 15, 36


class _HasQuery(Protocol):
    """A Session, which imports this module."""

    @property
    def query(self) -> Query: ...


class Plots:
    """The HTML report's charts, as plotly figures. With nothing to draw, a figure says why.

    Where there is a `clock`, it is "device" or "host". The default is the device's, if it ran anything.
    """

    def __init__(self, query: Query) -> None:
        self._data = ReportData(query)

    def ops(self, clock: Clock | None = None) -> go.Figure:
        """The ops with most self time."""
        chosen = self._clock(clock)
        return self._figure(f"Self time on the {chosen}, by op", lambda data: bars.ops(data, chosen))

    def kernels(self) -> go.Figure:
        """The types of kernel with most time."""
        return self._figure("Device time, by type of kernel", bars.kernels)

    def breakdown(self) -> go.Figure:
        """Each device's compute, communication, copies and idle time."""
        return self._figure("Each device's time", bars.breakdown)

    def flame(self, clock: Clock | Literal["python"] | None = None) -> go.Figure:
        """Time by chain of ops. With "python", the default where there are no ops, by chain of sampled functions."""
        if clock == "python" or (clock is None and not self._data.rows(OPS, KERNELS, TRANSFERS)):
            return self._figure("Sampled time, by chain of Python functions", python_flame)
        chosen = self._clock(clock)
        return self._figure(f"Time on the {chosen}, by chain of ops", lambda data: flame(data, chosen))

    def timeline(self) -> go.Figure:
        """Events by thread and stream. Short ones are merged: narrow the session to see them apart."""
        return self._figure("Timeline", timeline)

    def activity(self) -> go.Figure:
        """How busy each host and device was over the whole run."""
        return self._figure("Activity", activity)

    def steps(self) -> go.Figure:
        """The time of each step."""
        return self._figure("Step times", steps)

    def memory(self) -> go.Figure:
        """Each pool's bytes in use over time."""
        return self._figure("Memory in use", memory)

    def metrics(self) -> go.Figure:
        """Readings of each GPU and process over the whole run."""
        return self._figure("Metrics", metrics)

    def roofline(self) -> go.Figure:
        """Achieved FLOP/s against FLOPs per byte, under the device's peaks."""
        return self._figure("Roofline", roofline)

    def ranks(self) -> go.Figure:
        """How long each rank waited in collectives, and kept the others waiting."""
        return self._figure("Ranks", bars.ranks)

    def diff(self, other: _HasQuery, clock: Clock | None = None) -> go.Figure:
        """The largest changes from this session to `other`."""
        chosen, changes = self._clock(clock), compare(self._data.query, other.query, with_causes=False)
        title = f"Largest changes on the {chosen}"
        return self._figure(title, lambda _: bars.changes(changes, chosen), changes.attrs["simulated"])

    def __repr__(self) -> str:
        return f"<optap plots: {', '.join(f'{name}()' for name in vars(Plots) if not name.startswith('_'))}>"

    def _clock(self, asked: Clock | None) -> Clock:
        if asked not in (None, "host", "device"):
            raise OptapError(f"clock is 'host' or 'device', not {asked!r}")
        return asked or ("device" if self._data.rows(KERNELS, TRANSFERS) and not self._data.on_cpu else "host")

    def _figure(self, title: str, draw: Callable[[ReportData], Chart], simulated: bool = False) -> go.Figure:
        try:
            chart = draw(self._data)
        except NothingToShow as reason:
            chart = Chart(new_figure([], 40, xaxis={"visible": False}, yaxis={"visible": False}), [str(reason)])
        notes = ["Device times are simulated."] * (simulated or self._data.simulated) + list(chart.notes)
        lines = [plain(line, 2 * _NOTE_CHARACTERS) for line in textwrap.wrap(" ".join(notes), _NOTE_CHARACTERS)]
        figure, added = chart.figure, _TITLE_PIXELS + _NOTE_PIXELS * len(lines)
        height, top = figure.layout.height + added, figure.layout.margin.t or figure.layout.template.layout.margin.t
        subtitle = {"text": "<br>".join(lines), "font": {"size": 11, "color": GREY}}
        place = {"x": 0.005, "y": 1 - 12 / height, "yanchor": "top"}
        heading = {"text": title, "font": {"size": 15}, "subtitle": subtitle, **place}
        return figure.update_layout(title=heading, height=height, margin_t=top + added)
