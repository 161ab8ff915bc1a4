"""Gives torch.compile's time its line: that of a compilation, and the time that a graph break loses."""

from __future__ import annotations

import numpy as np
import pandas as pd

from optap.analysis.activity import ProcessActivity
from optap.analysis.explain.pieces import covering, cut
from optap.analysis.graph_breaks import PLACE
from optap.query.grouping import first_known, pick, pick_text, stack
from optap.query.totals import categorical

GRAPH_BREAK = "graph break"

_RUNNING = ["compute", "python", "host", "launch"]
_LOSSES = {"graph_break": GRAPH_BREAK, "fallback": f"{GRAPH_BREAK}, then eager", "recompile_limit": "recompile limit"}


def with_compiler(pieces: pd.DataFrame, activity: ProcessActivity) -> pd.DataFrame:
    """Of described pieces. A wait in the time that a break loses, as for a core, keeps its own cause."""
    compilations = activity.compilations.dropna(subset="file")
    if compilations.empty:
        return pieces
    lost = activity.lost_to_breaks.dropna(subset="file")
    pieces = cut(pieces, lost)
    is_own = ~(pieces["worker"] | pieces["busy"]).to_numpy()
    compiling = np.where(is_own & (pieces["cause"] == "compile"), covering(compilations, pieces["start_ns"]), -1)
    losing = np.where(is_own & pieces["cause"].isin(_RUNNING), covering(lost, pieces["start_ns"]), -1)
    found = np.where(losing >= 0, len(compilations) + losing, compiling)
    rows = stack(_with_details(compilations, {"compile": "torch.compile"}), _with_details(lost, _LOSSES))
    is_found = found >= 0
    columns = {
        name: np.where(is_found, pick(rows[name], found), pieces[name])
        if name.endswith("line")
        else first_known(pick_text(rows[name], found), pieces[name].mask(is_found))
        for name in ("detail", *PLACE)
    }
    return pieces.assign(cause=pieces["cause"].mask(is_found, "compile"), **columns)


def _with_details(rows: pd.DataFrame, words: dict[str, str]) -> pd.DataFrame:
    details = [
        words.get(kind, kind.replace("_", " ")) + (f": {reason}" if isinstance(reason, str) else "")
        for kind, reason in zip(rows["kind"], rows["reason"], strict=True)
    ]
    return rows[PLACE].assign(detail=categorical(details))
