"""optap diff"""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import click

from optap.cli.messages import say
from optap.cli.output import check_output
from optap.cli.page import check_destination, page_options, titles, write_page
from optap.errors import OptapError
from optap.text import plural

if TYPE_CHECKING:
    import pandas as pd

    from optap.session import Session

_REGRESSION = 1
_ROWS_SHOWN = 40


@click.command()
@click.argument("a", type=click.Path(path_type=Path, readable=False))
@click.argument("b", type=click.Path(path_type=Path, readable=False))
@click.option(
    "--fail-above",
    type=click.FloatRange(min=0),
    metavar="PERCENT",
    help="Exit with 1 if an op, a kernel or the total is slower in B beyond its own spread, and by more than this.",
)
@page_options
def diff(a: Path, b: Path, fail_above: float | None, format: str, output: Path | None) -> int:
    """Show what is new, gone, slower or faster in session B than in A.

    \b
    optap diff before after
    optap diff before after --fail-above 10
    optap diff before after --format html -o diff.html
    """
    from optap.analysis.caveats import caveats_of, warnings_noted
    from optap.cli.tables import emit
    from optap.session import load

    if fail_above is not None and math.isnan(fail_above):
        raise OptapError("--fail-above takes a percentage, not nan")
    check_destination(format, output)
    check_output(output, a, b)
    sessions = [load(a), load(b)]
    timings = [session._view.timings() for session in sessions]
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
    return _REGRESSION if regression else 0


def _is_incomplete(session: Session) -> bool:
    return not session.integrity.finished or session.integrity.dropped > 0


def _remarks(names: list[str], sessions: list[Session], changes: pd.DataFrame, format: str) -> Iterator[str]:
    for name, session in zip(names, sessions, strict=True):
        if _is_incomplete(session):
            yield f"{name} is unfinished or has dropped records, so its figures may be too low"
    if format in ("table", "html") and (changes["change"] == "same").all():
        yield "nothing changed beyond its own spread" if len(changes) else "there are no ops or kernels to compare"
    if unclear := int((changes["change"] == "unclear").sum()):
        yield f"{plural(unclear, 'row')} changed a lot, but in times too noisy to judge; --fail-above passes those"


def _regression(changes: pd.DataFrame, fail_above: float) -> Iterator[str]:
    from optap.analysis.diff import regressions

    if len(found := regressions(changes, fail_above)):
        own = found[found["kind"] != "total"]
        worst = (own if len(own) else found).nlargest(1, "delta_ns").iloc[0]
        yield (
            f"{plural(len(found), 'regression')} above {fail_above:g}%; the largest is {worst['short_name'][:200]}, "
            f"{worst['percent']:+.0f}% on the {worst['clock']}"
        )


def _for_people(changes: pd.DataFrame) -> pd.DataFrame:
    is_total = changes["kind"] == "total"
    shown = changes[(changes["change"] != "same") | is_total]
    # The largest changes of every kind come before the cut.
    shown = shown.loc[shown["delta_ns"].abs().mask(is_total, 2**62).sort_values(ascending=False, kind="stable").index]
    shown = shown.reindex([*shown.index[:_ROWS_SHOWN].sort_values(), *shown.index[_ROWS_SHOWN:]])
    time = shown["clock"].astype(str).mask(shown["kind"] == "kernel", "kernel")
    table = shown.assign(name=shown["short_name"], time=time)
    calls = [] if table.loc[~is_total, "a_calls"].equals(table.loc[~is_total, "b_calls"]) else ["a_calls", "b_calls"]
    return table[["name", "time", "change", "a_ns", "b_ns", "percent", "delta_ns", *calls]]
