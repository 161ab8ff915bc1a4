"""The rows of a diff that say why the step changed: the difference between the two runs' explanations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from optap.analysis.activity import ProcessActivity
from optap.analysis.explain.explanation import explain_process
from optap.analysis.explain.subject import choose_process
from optap.analysis.noise import compare
from optap.analysis.scope import MOST_EXAMINED, choose_scope
from optap.analysis.step_diff import Row
from optap.query.columns import MISSING, warn
from optap.query.grouping import Groups
from optap.query.query import Query
from optap.util.stacks import short_file

_OF_A_FUNCTION = ["python", "gc", "gil", "blocked", "compile", "sync"]
_TOPIC = ["cause", "short_file", "topic"]
_OWN_ROW, _NOTABLE = 0.01, 0.03  # of the step
_ACCOUNTS_FOR, _OWN_CHANGE = 0.1, 0.1


def cause_rows(queries: Sequence[Query], step: Row | None) -> Iterator[Row]:
    """A row for each cause and function, named after the line that changed most. `step` is the diff's first row.

    Functions are matched by their file's name, since two commits differ in folders and line numbers.
    """
    a, b = (_explained(query) for query in queries)
    if a is None or b is None or (a["step"] == MISSING).all() != (b["step"] == MISSING).all():
        return
    if a["is_sampled"].any() != b["is_sampled"].any():
        warn("only one of the two runs has stack samples, so their causes are not compared")
        return
    steps = [np.unique(side["step"]) for side in (a, b)]
    rows = pd.concat([a.assign(side=0), b.assign(side=1)], ignore_index=True)
    rows["each_ns"] = rows["time_ns"] / np.where(rows["side"], len(steps[1]), len(steps[0]))
    rows["delta_ns"] = np.where(rows["side"], rows["each_ns"], -rows["each_ns"])
    step_ns = rows.groupby("side")["each_ns"].sum().max()
    is_small = rows.groupby([*_TOPIC, "side"])["each_ns"].transform("sum") < _OWN_ROW * step_ns
    rows.loc[is_small.groupby([rows[key] for key in _TOPIC]).transform("all"), _TOPIC[1:]] = ""
    for (cause, file, _), own in rows.groupby(_TOPIC):
        sums = [own[own["side"] == side].groupby("step")["time_ns"].sum() for side in (0, 1)]
        series = [
            times.reindex(every, fill_value=0).to_numpy(np.int64) for times, every in zip(sums, steps, strict=True)
        ]
        a_ns, b_ns = (float(times.mean()) for times in series)
        line = _most_changed(own, b_ns - a_ns) if file else {}
        yield {
            "name": f"{cause} at {file}:{line['line']}" if line else cause,
            "kind": "cause",
            "clock": "host",  # as the step's is
            "change": _verdict(series, step) if abs(b_ns - a_ns) >= _NOTABLE * step_ns else "same",
            "a_ns": a_ns,
            "b_ns": b_ns,
            "cause": cause,
            **line,
        }


def _explained(query: Query) -> pd.DataFrame | None:
    """The time by step, cause and line. None if there is none, or only an arbitrary part of a run with no steps."""
    scope = choose_scope(query, MOST_EXAMINED)
    process, _ = choose_process(scope)
    if process is None or (not scope.steps and (scope.is_cut_short or scope.windows)):
        return None
    found = explain_process(ProcessActivity(scope, process))
    if (pieces := found.pieces).empty:
        return None
    alike = Groups(pieces, ["step", "cause", "file", "line", "function", "detail"])
    rows = alike.keys.assign(time_ns=alike.sum(pieces["duration_ns"]), is_sampled=found.is_sampled)
    for name in ("cause", "file", "function", "detail"):
        rows[name] = rows[name].astype(object).fillna("").astype(str)
    has_line = rows["cause"].isin(_OF_A_FUNCTION) & (rows["file"] != "")
    topic = rows["function"] + " " + rows["detail"].where(rows["cause"] == "blocked", "")
    return rows.assign(short_file=rows["file"].map(short_file).where(has_line, ""), topic=topic.where(has_line, ""))


def _most_changed(rows: pd.DataFrame, delta_ns: float) -> dict[str, Any]:
    """As the run in which it took longer has it."""
    by_line = rows.groupby("line")["delta_ns"].sum()
    found = rows[rows["line"] == (by_line.idxmax() if delta_ns >= 0 else by_line.idxmin())].sort_values("side")
    return {name: found[name].iloc[-1 if delta_ns >= 0 else 0] for name in ("file", "line", "function")}


def _verdict(series: list[np.ndarray], step: Row | None) -> str:
    """A cause shares the verdict of a change in the step that it accounts for. Otherwise it is judged as a step is."""
    (a_ns, b_ns), own = (times.mean() for times in series), compare(*series)
    change = own.verdict() if own.exceeds(_OWN_CHANGE) and own.delta_ns * (b_ns - a_ns) > 0 else "same"
    if change in ("same", "unclear"):
        moved_ns = step["b_ns"] - step["a_ns"] if step and step["change"] != "same" else 0
        change = step["change"] if step and moved_ns and (b_ns - a_ns) / moved_ns >= _ACCOUNTS_FOR else "same"
    return change if change in ("same", "unclear") or (a_ns and b_ns) else "new" if b_ns else "gone"
