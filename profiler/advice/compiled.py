"""Rules for torch.compile: functions that it compiles again and again, and breaks in its graphs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from optap.advice.findings import Finding, sentences, took
from optap.advice.timeline import ProcessTimeline, source_of
from optap.analysis.graph_breaks import PLACE
from optap.frameworks.framework import Role
from optap.frameworks.ops import compiled_version, matcher
from optap.query.grouping import Groups, matches
from optap.query.intervals import Intervals, bounds
from optap.util.stacks import short_file
from optap.util.text import plural

_SHORTEST_COMPILATION_NS = 1_000_000
_VARYING = (
    "If sizes vary, pass dynamic=True or pad to a few sizes; if a Python number varies, pass it as a tensor; "
    "keep any other value that varies out of the compiled function."
)
_REMEDIES = {
    "Data-dependent": "Choose with torch.where or torch.cond, or test the value outside the compiled function.",
    "item()": "Keep the value as a tensor, and read it outside the compiled function.",
    "print": "Print outside the compiled function.",
}
_ANY_BREAK = "Move that call out of the compiled function, or write it with tensor ops."


def recompiled_functions(timeline: ProcessTimeline) -> Iterator[Finding]:
    rows = timeline.compilations
    if rows.empty:
        yield from _from_regions(timeline)
        return
    rows = rows.assign(number=rows["region"].astype(str).str.rpartition("/")[0])
    again = rows[rows["kind"].isin(["recompile", "recompile_limit"])]
    for number, own in again.groupby("number"):
        spent = rows[rows["region"].isin(own["region"]) & (timeline.whole.within(*bounds(rows)) > 0)]
        now = own[own.index.isin(spent.index)]
        # One recompilation is how torch.compile learns which sizes vary.
        if len(own) < 2 or now.empty:
            continue
        last, compiling = now.iloc[-1], Intervals.of(spent) & timeline.whole
        yield Finding(
            "recompilation",
            f"torch.compile keeps recompiling {last['compiled_function']}",
            sentences(
                f"{plural(len(now), 'recompilation')} took {took(compiling.total_ns)}.",
                f"The last guard to fail was: {last['reason']}.",
                _in_library(last),
                (own["kind"] == "recompile_limit").any()
                and "It reached the limit, and now runs eagerly for new inputs.",
            ),
            _VARYING,
            compiling & timeline.waiting_for_host(),
            f"dynamo {number}",
            source_of(last),
        )


def graph_break(timeline: ProcessTimeline) -> Iterator[Finding]:
    lost = timeline.lost_to_breaks
    places = Groups(lost, PLACE)
    for place in np.argsort(-places.sum(lost["duration_ns"]), kind="stable"):
        own = lost[places.codes == place]
        by_kind = own.groupby("kind", observed=True)["duration_ns"].sum()
        first = own[own["kind"] == by_kind.idxmax()].iloc[0]
        saved, reason = Intervals.of(own) & timeline.waiting_for_host(), str(first["reason"])
        remedy = next((remedy for words, remedy in _REMEDIES.items() if words in reason), _ANY_BREAK)
        message = {
            "graph_break": f"A graph break splits the compiled code in {first['function']}",
            "fallback": f"A graph break leaves {first['compiled_function']} to run eagerly",
            "recompile_limit": f"{first['compiled_function']} runs eagerly, after too many recompilations",
        }[first["kind"]]
        is_limit = first["kind"] == "recompile_limit"
        yield Finding(
            "recompilation" if is_limit else "graph_break",
            message,
            sentences(
                f"The reason: {reason}.",
                _in_library(first),
                own["is_break"].any()
                and f"The program went on in another graph {plural(own['is_break'].sum(), 'time')}.",
                f"Going from graph to graph, and ops that would have been fused, cost about {took(saved.total_ns)}."
                if "graph_break" in by_kind
                else f"Ops that would have been fused cost about {took(saved.total_ns)}, going by the stack samples.",
            ),
            _VARYING if is_limit else f"{remedy} torch.compile(fullgraph=True) then checks that no break is left.",
            saved,
            f"{first['file']}:{first['line']} {first['library_file']}:{first['library_line']}",
            source_of(first),
        )


def _in_library(row: pd.Series[Any]) -> str:
    if not isinstance(row["library_file"], str):
        return ""
    return f"That is in {row['library_function']}, at {short_file(row['library_file'])}:{row['library_line']}."


def _from_regions(timeline: ProcessTimeline) -> Iterator[Finding]:
    """For an imported trace. Each version was compiled between a failed cache lookup and its first run."""
    ops = timeline.ops
    regions = ops[matches(ops["name"], lambda name: (found := compiled_version(name)) and found[0])]
    if regions.empty:
        return
    lookups = ops[matches(ops["name"], matcher(Role.CACHE_LOOKUP))]
    firsts = pd.merge_asof(
        regions.drop_duplicates("name").reset_index(names="position"),
        lookups[["start_ns", "tid"]].assign(lookup=np.arange(len(lookups))),
        on="start_ns",
        by="tid",
    ).dropna(subset="lookup")
    firsts["began_ns"] = bounds(lookups)[1][firsts["lookup"].to_numpy(np.int64)]
    firsts = firsts[firsts["start_ns"] - firsts["began_ns"] > _SHORTEST_COMPILATION_NS]
    versions = [*filter(None, map(compiled_version, firsts["name"]))]
    # One recompilation is how torch.compile learns which sizes vary.
    if not versions or max(versions)[0] < 2:
        return
    compiling = Intervals.between(firsts["began_ns"], firsts["start_ns"])
    version, function = max(versions)
    yield Finding(
        "recompilation",
        "torch.compile keeps recompiling",
        f"{plural(len(firsts), 'recompilation')} took {took(compiling.total_ns)}. "
        f"Compiled function {function} has reached {version + 1} versions.",
        f"Run with TORCH_LOGS=recompiles to see which guard fails. {_VARYING}",
        compiling & timeline.waiting_for_host(),
        "dynamo",
        timeline.source(firsts["position"]),
    )
