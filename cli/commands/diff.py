"""optap diff"""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from optap.cli.page import check_destination, page_options, titles, write_page
from optap.cli.session_argument import SessionPath
from optap.errors import OptapError
from optap.sinks.files.output import check_output
from optap.sinks.terminal.messages import say
from optap.util.text import format_duration, plural

if TYPE_CHECKING:
    import pandas as pd

    from optap.session import Session

_REGRESSION = 1
_ROWS_SHOWN, _RANGES_SHOWN = 40, 6


@click.command()
@click.argument("a", type=SessionPath())
@click.argument("b", type=SessionPath())
@click.option(
    "--fail-above",
    type=click.FloatRange(min=0),
    metavar="PERCENT",
    help="Exit with 1 if B's step, or work that matters to it, is slower by more than this, or the step may be.",
)
@page_options
def diff(a: Path, b: Path, fail_above: float | None, format: str, output: Path | None) -> int:
    """Show whether session B's step is slower or faster than A's, and what accounts for it.

    \b
    optap diff before after
    optap diff before after --fail-above 10
    optap diff before after --format html -o diff.html
    """
    from optap.analysis.caveats import caveats_of, warnings_noted
    from optap.analysis.step_diff import LEADING
    from optap.session import load
    from optap.sinks.results import emit

    if fail_above is not None and math.isnan(fail_above):
        raise OptapError("--fail-above takes a percentage, not nan")
    check_destination(format, output)
    check_output(output, a, b)
    sessions = [load(a), load(b)]
    timings = [session.query.timings() for session in sessions]
    with warnings_noted() as remarks:
        changes = sessions[0].diff(sessions[1])
    # A gate that compared nothing must not pass.
    if changes.empty and fail_above is not None:
        raise OptapError(f"{a} and {b} have no ops or kernels to compare")
    if fail_above is not None and timings[0] and not timings[1]:
        raise OptapError(f"{b} has no device times to hold against those of {a}")
    names = titles(a, b) if format == "html" else [str(a), str(b)]
    regression = [] if fail_above is None else [*_regression(changes, fail_above)]
    remarks += [*caveats_of(timings[0] | timings[1]), *_remarks(names, sessions, changes, format), *regression]
    if format == "html":
        from optap.sinks.html.comparison import diff_page

        write_page(diff_page(sessions, names, changes, remarks), output)
    elif format == "table":
        emit(_for_people(changes), format, output, limit=_ROWS_SHOWN)
    else:
        emit(changes, format, output)
    for remark in remarks:
        say(remark)
    if fail_above is not None and not regression and _is_incomplete(sessions[1]):
        raise OptapError(f"{b} is incomplete, so it cannot be shown to be no slower")
    if fail_above is not None and not regression and changes["kind"].iloc[0] not in LEADING:
        raise OptapError(f"with no step or length to compare, {b} cannot be shown to be no slower")
    return _REGRESSION if regression else 0


def _is_incomplete(session: Session) -> bool:
    return not session.integrity.finished or session.integrity.dropped > 0


def _remarks(names: list[str], sessions: list[Session], changes: pd.DataFrame, format: str) -> Iterator[str]:
    for name, session in zip(names, sessions, strict=True):
        if _is_incomplete(session):
            yield f"{name} is unfinished or has dropped records, so its figures may be too low"
    if format not in ("table", "html"):
        return
    if changes.empty:
        yield "there are no ops or kernels to compare"
    elif (first := changes.iloc[0])["kind"] == "step":
        yield f"times and calls are per step, from {first['a_calls']:,.0f} in A and {first['b_calls']:,.0f} in B"
    elif first["kind"] == "run":
        yield "without steps in both, (step) is the whole run, from its first record to its last"
    if len(changes) and (changes["change"] == "same").all():
        yield "no change is larger than the run-to-run noise"
    if unclear := int((changes["change"] == "unclear").sum()):
        yield f"{plural(unclear, 'row')} changed a lot, but in times too few or too noisy to judge"


def _regression(changes: pd.DataFrame, fail_above: float) -> Iterator[str]:
    from optap.analysis.gate import regressions
    from optap.analysis.step_diff import LEADING

    found = regressions(changes, fail_above)
    for step in found[found["kind"].isin(LEADING)].to_dict("records"):
        times = f"{format_duration(step['a_ns'])} to {format_duration(step['b_ns'])}, {step['percent']:+,.1f}%"
        doubt = ", and noise leaves it unclear whether that is real: record more steps, or on a quieter machine"
        suffix = doubt if step["change"] == "unclear" else ""
        yield f"the {step['kind']} went from {times}, which is above {fail_above:g}%{suffix}"
    if len(found := found[~found["kind"].isin(LEADING)]):
        own = found[found["kind"] != "total"]
        worst = (own if len(own) else found).nlargest(1, "delta_ns").iloc[0]
        yield (
            f"{plural(len(found), 'regression')} above {fail_above:g}%; the largest is {worst['short_name'][:200]}, "
            f"from {format_duration(worst['a_ns'])} to {format_duration(worst['b_ns'])} on the {worst['clock']}"
        )


def _for_people(changes: pd.DataFrame) -> pd.DataFrame:
    kinds, sizes = changes["kind"].astype(str), changes["delta_ns"].abs()
    longest_ranges = changes.loc[kinds == "range", "a_ns"].nlargest(_RANGES_SHOWN).index
    always = ~kinds.isin(["range", "op", "kernel"]) | changes.index.isin(longest_ranges)
    # The largest changes of every kind come before the cut.
    order = sizes.mask(always, 2**62)[always | (changes["change"] != "same")].sort_values(
        ascending=False, kind="stable"
    )
    shown = changes.loc[[*order.index[:_ROWS_SHOWN].sort_values(), *order.index[_ROWS_SHOWN:]]]
    clocks = changes["clock"].astype(str)
    time = clocks.mask(kinds.isin(["step", "run", "kernel"]), kinds).mask(kinds == "range", "range, " + clocks)
    table = shown.assign(name=shown["short_name"], time=time[shown.index])
    work = table[table["kind"].isin(["op", "kernel"])]
    calls = [] if work["a_calls"].equals(work["b_calls"]) else ["a_calls", "b_calls"]
    return table[["name", "time", "change", "a_ns", "b_ns", "percent", "delta_ns", *calls]]
