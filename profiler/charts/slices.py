"""Bars in lanes along a time axis, at several resolutions. The timeline and the flame graph are made of these."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from optap.charts.markup import clipped
from optap.charts.style import INK, Unit, faded, plain
from optap.query.intervals import bounds
from optap.util.text import format_duration

MOST_DRAWN = 4000  # each zoom redraws every bar, so more would make it sluggish
LANE_PIXELS = 19
COMMUNICATION, CRITICAL, NEUTRAL = "#f7ab62", "#f58f86", "#c3cad5"

_PASTELS = [
    "#9dbff7",
    "#93d6b5",
    "#c6b1f2",
    "#8fd5e2",
    "#f2aecf",
    "#d3dc8e",
    "#aeb6f5",
    "#f0dc8c",
    "#a9dc9c",
    "#f3b0a8",
]
_COARSEST_CELLS, _FINER_BY, _RUN_CELLS = 256, 3, 8
_ASSUMED_PIXELS, _CHARACTER_PIXELS = 800, 6.6
_NAME_CHARACTERS = 90


class Label(NamedTuple):
    name: str
    detail: str
    colour: str


def colour_of(name: str) -> str:
    """The same in every chart and run."""
    return _PASTELS[zlib.crc32(name.encode()) % len(_PASTELS)]


@dataclass(frozen=True)
class Slices:
    levels: Sequence[pd.DataFrame]  # coarsest first: lane, start_ns, duration_ns, label, events, busy_ns
    labels: Sequence[Label]
    unit: Unit

    @classmethod
    def of(cls, rows: pd.DataFrame, labels: Sequence[Label], unit: Unit) -> Slices:
        """`rows` has lane, start_ns, duration_ns, and a position in `labels` as label."""
        exact = rows.assign(events=1, busy_ns=rows["duration_ns"]).sort_values(["lane", "start_ns"], ignore_index=True)
        starts, ends = bounds(exact)
        levels: list[pd.DataFrame] = []
        cell_ns = int(ends.max() - starts.min()) // _COARSEST_CELLS
        while len(exact) > MOST_DRAWN and cell_ns:
            level = _merged(exact, cell_ns)
            if len(level) <= MOST_DRAWN:
                levels.clear()
            elif levels and len(level) > len(exact) // 2:
                break
            if not levels or len(level) > 1.5 * len(levels[-1]):
                levels.append(level)
            cell_ns //= _FINER_BY
        return cls([*levels, exact], labels, unit)

    def trace(self) -> go.Bar:
        """The coarsest level."""
        rows = self.levels[0]
        starts, ends = bounds(rows)
        pixel_ns = max(1, ends.max() - starts.min()) / _ASSUMED_PIXELS
        colours, texts, hovers = [], [], []
        for code, duration_ns, events, busy_ns in (
            rows[["label", "duration_ns", "events", "busy_ns"]].to_numpy().tolist()
        ):
            label, room = self.labels[code], int(duration_ns / pixel_ns / _CHARACTER_PIXELS) - 1
            name, duration = plain(label.name, _NAME_CHARACTERS), format_duration(duration_ns)
            if events == 1:
                colours.append(label.colour)
                hovers.append(f"<b>{name}</b><br>{duration}<br>{plain(label.detail)}".removesuffix("<br>"))
            else:
                colours.append(faded(label.colour, round(0.35 + 0.5 * min(1, busy_ns / max(1, duration_ns)), 2)))
                hovers.append(f"<b>{events:,} events, merged</b><br>{duration}<br>the longest is {name}")
            texts.append(plain(label.name, room) if events == 1 and room > 3 else "")
        return go.Bar(
            orientation="h",
            base=starts / self.unit.size,
            x=np.maximum(ends - starts, pixel_ns / 2) / self.unit.size,
            y=rows["lane"].to_numpy(),
            width=0.9,
            marker={
                "color": colours,
                "line": {"color": "rgba(20,28,40,.45)", "width": [0.5 * bool(it) for it in texts]},
            },
            text=texts,
            textposition="inside",
            insidetextanchor="start",
            constraintext="none",
            textangle=0,
            textfont={"size": 11, "color": INK},
            hovertext=hovers,
            hoverinfo="text",
        )

    def packed(self, levels: int) -> dict[str, Any]:
        """The coarsest levels as lists that compress well. Each start is given as the step from the one before."""
        kept = self.levels[:levels]
        used = np.unique(np.concatenate([level["label"] for level in kept]))
        columns = [
            {
                "lane": level["lane"].tolist(),
                "start": np.diff(level["start_ns"], prepend=0).tolist(),
                "duration": level["duration_ns"].tolist(),
                "label": np.searchsorted(used, level["label"]).tolist(),
                "events": level["events"].tolist(),
                "idle": (level["duration_ns"] - level["busy_ns"]).tolist(),
            }
            for level in kept
        ]
        labels = [self.labels[code] for code in used]
        labels = [Label(clipped(it.name, _NAME_CHARACTERS), clipped(it.detail, 100), it.colour) for it in labels]
        return {"levels": columns, "labels": labels, "unit": self.unit.size, "mostDrawn": MOST_DRAWN}


def _merged(exact: pd.DataFrame, cell_ns: int) -> pd.DataFrame:
    """Joins neighbours shorter than a cell. Longer events and longer gaps stay as they are."""
    starts, ends = bounds(exact)
    lanes, short, blocks = exact["lane"].to_numpy(), ends - starts < cell_ns, starts // (_RUN_CELLS * cell_ns)
    joins = (np.diff(lanes) == 0) & (np.diff(blocks) == 0) & short[1:] & short[:-1] & (starts[1:] - ends[:-1] < cell_ns)
    begins = np.r_[True, ~joins]
    firsts = np.flatnonzero(begins)
    longest = np.lexsort((starts - ends, np.cumsum(begins)))[firsts]
    return pd.DataFrame(
        {
            "lane": lanes[firsts],
            "start_ns": starts[firsts],
            "duration_ns": np.maximum.reduceat(ends, firsts) - starts[firsts],
            "label": exact["label"].to_numpy()[longest],
            "events": np.diff(firsts, append=len(starts)),
            "busy_ns": np.add.reduceat(ends - starts, firsts),
        }
    )
