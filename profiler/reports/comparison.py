"""The diff of two runs: its columns, its table, and what must be said beside it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pandas as pd

from optap.analysis.caveats import caveats_of, is_incomplete
from optap.analysis.diff import diff
from optap.query.query import Query
from optap.reports.columns import SHORT_NAME, ReportColumn
from optap.reports.declaration import TableLayout
from optap.util.text import plural

ROWS_SHOWN = 40

_RANGES_SHOWN = 6

DIFF = TableLayout(
    columns=[
        ReportColumn("name", "name", "name", "The cause, range, op or kernel, or a total in parentheses."),
        ReportColumn(
            "kind", "text", "kind", "What the row measures, such as `step`, `cause`, `range`, `op` or `kernel`."
        ),
        ReportColumn("clock", "text", "clock", "Whether the times are the `host`'s or the `device`'s."),
        ReportColumn("change", "text", "change", "`new`, `gone`, `slower`, `faster`, `same`, or `unclear` in noise."),
        ReportColumn("a_ns", "ns", "A", "Its time per step in the first run."),
        ReportColumn("b_ns", "ns", "B", "Its time per step in the second run."),
        ReportColumn("delta_ns", "ns", "B - A", "The time that it gained or lost.", signed=True),
        ReportColumn("percent", "%", "%", "That difference, as a percentage of A."),
        ReportColumn("a_calls", "count", "A calls", "Its calls per step in A. For the step, the steps compared."),
        ReportColumn("b_calls", "count", "B calls", "The same in B."),
        SHORT_NAME,
        ReportColumn("cause", "text", "cause", "Of a row of that kind: the cause, as in `optap explain`."),
        *(
            ReportColumn(name, "name", name, "Of a cause: the line of your own code whose time changed most.")
            for name in ("file", "line", "function")
        ),
    ],
    shown="name kind clock change a_ns b_ns delta_ns percent? a_calls? b_calls?",
    bars="delta_ns",
)


def _notable_rows(changes: pd.DataFrame) -> pd.DataFrame:
    kinds, sizes = changes["kind"].astype(str), changes["delta_ns"].abs()
    longest_ranges = changes.loc[kinds == "range", "a_ns"].nlargest(_RANGES_SHOWN).index
    always = ~kinds.isin(["cause", "range", "op", "kernel"]) | changes.index.isin(longest_ranges)
    # The largest changes of every kind come before the cut.
    order = sizes.mask(always, 2**62)[always | (changes["change"] != "same")].sort_values(
        ascending=False, kind="stable"
    )
    clocks = changes["clock"].astype(str)
    measured = clocks.mask(kinds.isin(["step", "run", "cause", "kernel"]), kinds).mask(
        kinds == "range", "range, " + clocks
    )
    shown = changes.assign(kind=measured).loc[[*order.index[:ROWS_SHOWN].sort_values(), *order.index[ROWS_SHOWN:]]]
    work = shown[kinds[shown.index].isin(["op", "kernel"])]
    return shown.drop(columns=["a_calls", "b_calls"]) if work["a_calls"].equals(work["b_calls"]) else shown


NOTABLE_CHANGES = replace(
    DIFF, prepare=_notable_rows, shown="name kind change a_ns b_ns percent delta_ns a_calls b_calls"
)


def compare(before: Query, after: Query, with_causes: bool = True) -> pd.DataFrame:
    return DIFF.described(diff(before, after, with_causes), before, after)


def caveats(queries: Sequence[Query], names: Sequence[str]) -> Iterator[str]:
    yield from caveats_of({timing for query in queries for timing in query.timings()})
    for name, query in zip(names, queries, strict=True):
        if is_incomplete(query):
            yield f"{name} is unfinished or has dropped records, so its figures may be too low"


def notes(changes: pd.DataFrame) -> Iterator[str]:
    """What a reader of the table would otherwise misread or miss."""
    if changes.empty:
        yield "there are no ops or kernels to compare"
    elif (first := changes.iloc[0])["kind"] == "step":
        steps = f"{plural(round(first['a_calls']), 'step')} of A and {first['b_calls']:,.0f} of B"
        yield f"times and calls are per step, from {steps}"
    elif first["kind"] == "run":
        yield "the runs do not both have steps, so (step) is the whole run, from its first record to its last"
    if len(changes) and (changes["change"] == "same").all():
        yield "no change is larger than the run-to-run noise"
    if unclear := int((changes["change"] == "unclear").sum()):
        yield f"{plural(unclear, 'row')} changed a lot, but the measurements are too few or too noisy to be sure"
