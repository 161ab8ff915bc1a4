"""Sums an explanation's pieces into a short table, and its rows into the causes that a reader would name."""

from __future__ import annotations

import numpy as np
import pandas as pd

from optap.analysis.explain.host import LIBRARY_FRAME, OWN_FRAME
from optap.query.columns import MISSING
from optap.query.grouping import Groups
from optap.util.arrays import Flags, Integers

COLUMNS = ["phase", "cause", "time_ns", "share", *OWN_FRAME, "detail", *LIBRARY_FRAME, "worker"]

_LEAST_SHARE = 0.0025
_OF_A_FUNCTION = ["python", "gc", "gil", "blocked", "compile", "sync"]
_OF_OPS = ["compute", "launch", "sync"]
_OF_A_PHASE = ["compute", "communication", "copy", "host"]


def summed(pieces: pd.DataFrame) -> pd.DataFrame:
    """A row for each phase, cause and line, with `topic`. The largest topic comes first, and in it the largest row."""
    keys = ["phase", "cause", "worker", *OWN_FRAME, "detail", *LIBRARY_FRAME]
    alike = Groups(pieces, keys)
    rows = alike.keys.assign(time_ns=alike.sum(pieces["duration_ns"]))
    total_ns = max(int(rows["time_ns"].sum()), 1)

    def by_line() -> Groups:
        """With no line of the user's, it is the library's frame or the detail that tells rows apart."""
        named = _blanked(rows, rows["file"].notna().to_numpy(), [*LIBRARY_FRAME, "detail"])
        return Groups(_blanked(named, named["library_file"].notna().to_numpy(), ["detail"]), keys)

    lines = by_line()
    is_small = lines.sum(rows["time_ns"])[lines.codes] < _LEAST_SHARE * total_ns
    rows = _blanked(rows, is_small, [*OWN_FRAME, "detail", *LIBRARY_FRAME])
    lines = by_line()
    table = lines.keys.assign(time_ns=lines.sum(rows["time_ns"]))
    for names in (["detail"], LIBRARY_FRAME):
        table[names] = rows[names].take(_commonest(rows, lines.codes, names)).reset_index(drop=True)

    topics = _topics(table)
    table = table.assign(share=table["time_ns"] / total_ns, topic=topics.codes)
    is_rest = table[["file", "library_file", "detail"]].isna().all(axis=1)
    topic_ns = topics.sum(table["time_ns"])[topics.codes] * (table["share"] >= _LEAST_SHARE)  # the crumbs come last
    order = np.lexsort((-table["time_ns"], is_rest, topics.codes, -topic_ns))
    return table.take(order).reset_index(drop=True)


def _topics(table: pd.DataFrame) -> Groups:
    """What one change would address. A loop of three lines is one topic, and so is a lack of cores in any phase."""
    cause = table["cause"]
    keys = _blanked(table, ~cause.isin(_OF_A_FUNCTION).to_numpy(), ["file", "function"])
    # Python on a line that runs no ops is one matter, whichever phases it falls in.
    lines = Groups(table, ["cause", "file", "line"])
    anywhere = Groups(table, ["file", "line"])
    runs_ops = anywhere.sum(cause.isin(_OF_OPS))[anywhere.codes] > 0
    is_plain = (cause == "python") & table["file"].notna() & ~runs_ops
    main_phases = table["phase"].take(lines.last_by(table["time_ns"])[lines.codes]).set_axis(table.index)
    keys = keys.assign(phase=table["phase"].mask(is_plain, main_phases))
    keys = _blanked(keys, ~cause.isin([*_OF_A_PHASE, "python"]).to_numpy(), ["phase"])
    keys = _blanked(keys, (cause != "blocked").to_numpy(), ["detail"])
    return Groups(keys, ["cause", "phase", "file", "function", "detail"])


def _commonest(rows: pd.DataFrame, lines: Integers, names: list[str]) -> Integers:
    """For each line, a row with the values that took most of its time."""
    kinds = Groups(rows.assign(row=lines), ["row", *names])
    return kinds.last_by(rows["time_ns"])[Groups(kinds.keys, ["row"]).last_by(kinds.sum(rows["time_ns"]))]


def _blanked(rows: pd.DataFrame, chosen: Flags, names: list[str]) -> pd.DataFrame:
    return rows.assign(**{name: rows[name].mask(chosen, MISSING if name.endswith("line") else None) for name in names})
