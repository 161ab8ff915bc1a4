"""What all charts share: colours that suit light and dark pages, units, and text that plotly leaves as text."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import plotly.graph_objects as go

from optap.charts.markup import clipped

BLUE, ORANGE, GREEN, RED, PURPLE, TEAL = "#4c86e8", "#f0943f", "#3aa876", "#e2574c", "#9a78dd", "#35b0c6"
SERIES = [BLUE, ORANGE, GREEN, RED, PURPLE, TEAL, "#df74ad", "#b0a23a"]
INK, GREY, GRID = "#18202c", "#8c96a5", "rgba(140,150,165,.2)"
FONT = "system-ui, -apple-system, 'Segoe UI', Inter, Roboto, sans-serif"

# Plotly reads some HTML in any text, %{...} in templates, and TeX between dollars. It then decodes entities.
_ENTITIES = str.maketrans({character: f"&#{ord(character)};" for character in "&<>%$"})
_TIME_UNITS = (("s", 10**9), ("ms", 10**6), ("us", 10**3))


class NothingToShow(Exception):
    """The session lacks what a chart or table needs. The message is a sentence that says what."""


class Unit(NamedTuple):
    name: str
    size: int

    @property
    def axis(self) -> dict[str, Any]:
        return {"ticksuffix": f" {self.name}", "exponentformat": "none", "separatethousands": True}


def time_unit(largest_ns: float) -> Unit:
    return Unit(*next((unit for unit in _TIME_UNITS if largest_ns >= 3 * unit[1]), ("ns", 1)))


def plain(text: object, most: int = 100) -> str:
    """Every name must pass through here on its way into a figure."""
    return clipped(text, most).translate(_ENTITIES)


def faded(colour: str, opacity: float) -> str:
    return f"rgba({','.join(str(part) for part in bytes.fromhex(colour[1:]))},{opacity})"


def band(
    x: npt.ArrayLike, low: npt.ArrayLike, high: npt.ArrayLike, legend_group: str, colour: str, among: int
) -> go.Scatter:
    """Fainter `among` more bands, since alike ranks' lie on top of each other."""
    return go.Scatter(
        x=np.r_[x, np.flip(x)],
        y=np.r_[high, np.flip(low)],
        mode="none",
        fill="toself",
        fillcolor=faded(colour, round(0.2 / among, 3)),
        hoverinfo="skip",
        showlegend=False,
        legendgroup=legend_group,
    )


def labelled_rows(labels: Sequence[str], positions: Sequence[float] | None = None, rows: int = 0) -> dict[str, Any]:
    """A y axis that runs downwards. Rows go by number, since two may have the same label."""
    return {
        "tickvals": list(range(len(labels)) if positions is None else positions),
        "ticktext": list(labels),
        "range": [(rows or len(labels)) - 0.5, -0.5],
        "showgrid": False,
        "fixedrange": True,
    }


def new_figure(traces: Sequence[Any], height: int, **layout: Any) -> go.Figure:
    return go.Figure(list(traces), {"template": _template(), "height": height, **layout})


@functools.cache
def _template() -> go.layout.Template:
    axis = {"gridcolor": GRID, "zeroline": False, "automargin": True, "ticklabelstandoff": 5, "title": {"standoff": 8}}
    return go.layout.Template(
        layout={
            "font": {"family": FONT, "size": 12, "color": "#3d4654"},
            "colorway": SERIES,
            "paper_bgcolor": "white",
            "plot_bgcolor": "rgba(0,0,0,0)",
            "margin": {"l": 8, "r": 16, "t": 28, "b": 8},
            "xaxis": axis,
            "yaxis": axis,
            "legend": {
                "orientation": "h",
                "x": 0,
                "y": 1,
                "yanchor": "bottom",
                "traceorder": "normal",
                "tracegroupgap": 0,
                "maxheight": 400,
            },
            "hovermode": "closest",
            "hoverlabel": {"bgcolor": "#222a36", "bordercolor": "#222a36", "font": {"color": "white"}, "align": "left"},
        }
    )
