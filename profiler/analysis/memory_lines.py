"""The lines that allocated the tensor memory in use, and how fast what each holds is growing.

Growth is that of a line's floor: the least that it held between two counts. So what a step allocates and frees again
is none, wherever in the step the counts fall.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pandas as pd

from optap.analysis.holdings import LINE, PLACE, counts, has_line, holdings
from optap.analysis.memory import blocks_held_at
from optap.query.columns import optional, read
from optap.query.filters import LATEST
from optap.query.grouping import Groups, pick, ratio, stack
from optap.query.query import Query
from optap.records import STEPS
from optap.util.arrays import Integers

LEAST_LEAK_BYTES = 4 << 20
LEAST_LEAK_SHARE = 0.005  # of the memory in use

_MOST_COUNTS = 128  # that are examined for each device and process
_LEAST_RISES = 3


class Growth(NamedTuple):
    """Of one process's tensors on one device."""

    device: int
    pid: int
    lines: pd.DataFrame  # those that grow, fastest first, with `rate` and `block_rate`
    floors: pd.Series[int]  # of all lines together, by step or, in a process without steps, by millisecond
    by_step: bool

    @property
    def rate(self) -> float:
        return float(self.lines["rate"].sum())

    @property
    def is_leak(self) -> bool:
        """Without steps, loading a model or a data set would look the same."""
        first, last = self.floors.iloc[0], self.floors.iloc[-1]
        grown = min(last - first, self.rate * (self.floors.index[-1] - self.floors.index[0]))
        return self.by_step and bool(grown >= max(LEAST_LEAK_BYTES, LEAST_LEAK_SHARE * last))


def memory_lines(query: Query) -> pd.DataFrame:
    known = counts(query)
    # An imported trace has no counts, but it has every block.
    held = holdings(query, known.drop_duplicates(PLACE, keep="last")) if len(known) else blocks_held_at(query, LATEST)
    parts = [held.assign(step_rate=0.0, rate=0.0)]
    for growth in growths(query, known):
        rates = growth.lines["rate"]
        rows = growth.lines.assign(device=growth.device, pid=growth.pid, bytes=0, blocks=0)
        parts.append(rows.assign(step_rate=rates * growth.by_step, rate=rates * 1000 * (not growth.by_step)))
    columns = [*PLACE, *LINE, "bytes", "blocks", "step_rate", "rate"]
    rows = stack(*(part[columns] for part in parts))
    return by_line(rows, step_growth_bytes="step_rate", growth_bytes_per_s="rate")


def by_line(rows: pd.DataFrame, **rates: str) -> pd.DataFrame:
    """Adds up each device's rows by line. What grows comes first, and then what holds most."""
    lines = Groups(rows, [*PLACE, *LINE])
    held, blocks = lines.sum(rows["bytes"]), lines.sum(rows["blocks"])
    places = Groups(lines.keys, PLACE)
    table = lines.keys[[*LINE, *PLACE]].assign(
        line=optional(lines.keys["line"]),
        library_line=optional(lines.keys["library_line"]),
        bytes=held,
        share=ratio(held, pick(places.sum(held), places.codes)),
        blocks=optional(blocks, has_line(lines.keys)),
    )
    for name, column in rates.items():
        rounded = lines.sum(rows[column].round())
        table[name] = optional(rounded, rounded > 0)
    return table.sort_values([*rates, "bytes"], ascending=False, kind="stable", ignore_index=True)


def growths(query: Query, known: pd.DataFrame | None = None) -> list[Growth]:
    """For each device and process in which any line grows steadily."""
    known = counts(query) if known is None else known
    steps = read(query, STEPS, "step", "rank_id", "pid", "start_ns", "duration_ns", "source").sort_values("start_ns")
    steps = steps[steps["source"] != "decoding"]  # the cache of keys and values grows with every token
    placed = [
        _placed(own, steps[(steps["pid"] == pid) & (steps["rank_id"] == own["rank_id"].iloc[-1])])
        for (_, pid), own in known.groupby(PLACE)
    ]
    if not (placed := [own for own in placed if own["position"].nunique() > _LEAST_RISES]):
        return []
    chosen = pd.concat(placed, ignore_index=True)
    rows = holdings(query, chosen)
    found = (_growth(chosen, own) for _, own in rows[has_line(rows)].groupby(PLACE))
    return [growth for growth in found if len(growth.lines)]


def _placed(own: pd.DataFrame, steps: pd.DataFrame) -> pd.DataFrame:
    """One device's counts, with the step or millisecond in which the time since the count before began."""
    later, since_ns = own.iloc[1:], own["start_ns"].to_numpy()[:-1]
    if steps.empty:
        later = later.assign(position=(since_ns - own["start_ns"].iloc[0]) // 1_000_000, by_step=False)
    else:
        ends = np.maximum.accumulate((steps["start_ns"] + steps["duration_ns"]).to_numpy())
        middles = np.maximum.accumulate((steps["start_ns"] + steps["duration_ns"] // 2).to_numpy())
        # A count between steps is taken just before the end of one, or just after it.
        between = (own["moment"] == "step").to_numpy()[:-1]
        at = np.where(between, np.searchsorted(middles, since_ns), np.searchsorted(ends, since_ns))
        # The first step holds the program's set-up, and after the last it may let go of everything.
        inside = (at > 0) & (at < len(steps)) & (later["start_ns"] <= ends[-1])
        later = later.assign(position=pick(steps["step"], np.minimum(at, len(steps) - 1)), by_step=True)[inside]
    positions = later["position"].unique()
    if len(positions) > _MOST_COUNTS:
        positions = positions[np.linspace(0, len(positions) - 1, _MOST_COUNTS).round().astype(int)]
    return later[later["position"].isin(positions)]


def _growth(chosen: pd.DataFrame, rows: pd.DataFrame) -> Growth:
    device, pid = (int(rows[name].iloc[0]) for name in PLACE)
    own, lines = chosen[(chosen["device"] == device) & (chosen["pid"] == pid)], Groups(rows, LINE)

    def least(column: str) -> pd.DataFrame:
        """By position and line. A line that is not in a count held nothing."""
        amounts = np.zeros((len(own), len(lines)), np.int64)
        amounts[rows["count"] - own.index[0], lines.codes] = rows[column]
        return pd.DataFrame(amounts).groupby(own["position"].to_numpy()).min()

    floors, blocks = least("least_bytes"), least("blocks").to_numpy()
    positions = floors.index.to_numpy()
    growing = lines.keys.assign(rate=[_steady_rate(positions, floor) for floor in floors.to_numpy().T])
    growing = growing[growing["rate"] > 0].sort_values("rate", ascending=False, kind="stable")
    growing["block_rate"] = [_steady_rate(positions, blocks[:, line]) for line in growing.index]
    return Growth(device, pid, growing, floors.sum(axis=1), bool(own["by_step"].iloc[0]))


def _steady_rate(positions: Integers, floor: npt.NDArray[np.int64]) -> float:
    """Zero for one jump, for a cache that has filled, and for a list that is emptied now and then."""
    lasting = np.minimum.accumulate(floor[::-1])[::-1]
    rises = np.flatnonzero(np.diff(lasting)) + 1
    if len(rises) < _LEAST_RISES:
        return 0
    at, levels, third = positions[rises], lasting[rises], (positions[-1] - positions[0]) / 3
    ends_higher = floor[positions >= positions[-1] - third].min() > floor[positions <= positions[0] + third].max()
    goes_on = positions[-1] - at[-1] <= max(np.diff(at).max(), third / 4)
    if not (ends_higher and goes_on):
        return 0
    # The median slope between any two rises, which a count that fell in the wrong step does not move.
    earlier, later = np.triu_indices(len(rises), 1)
    return float(np.median((levels[later] - levels[earlier]) / (at[later] - at[earlier])))
