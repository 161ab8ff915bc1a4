"""optap diff"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from optap.cli.filter_options import ranks_option, steps_option
from optap.cli.options import check_destination, page_options
from optap.cli.session_argument import SessionPath, titles
from optap.errors import OptapError
from optap.sinks.files.output import check_output, write_out
from optap.sinks.terminal.messages import say

_REGRESSION = 1


@click.command()
@click.argument("a", type=SessionPath())
@click.argument("b", type=SessionPath())
@click.option(
    "--fail-above",
    type=click.FloatRange(min=0),
    metavar="PERCENT",
    help="Exit with 1 if B's step or a significant part of it is slower by more than this, or if the step may be.",
)
@steps_option
@ranks_option
@page_options
def diff(a: Path, b: Path, fail_above: float | None, format: str, output: Path | None, **chosen: Any) -> int:
    """Show whether session B's step is slower or faster than A's, and what accounts for it.

    \b
    optap diff before after
    optap diff before after --fail-above 10
    optap diff before after --steps 100-200 --ranks 0
    optap diff before after --format html -o diff.html
    """
    from optap.analysis.caveats import warnings_noted
    from optap.analysis.gate import check_threshold, gate
    from optap.query.selection import require_matches
    from optap.reports import comparison
    from optap.session import load
    from optap.sinks.results import emit

    if fail_above is not None:
        check_threshold(fail_above)
    check_destination(format, output)
    check_output(output, a, b)
    sessions, names = [load(a), load(b)], [str(a), str(b)]
    for session, name in zip(sessions, names, strict=True):
        try:
            require_matches(session.query, chosen)
        except OptapError as error:
            raise OptapError(f"{name}: {error}") from None
    with warnings_noted() as remarks:
        queries = [session.narrow(**chosen).query for session in sessions]
        changes = comparison.compare(queries[0], queries[1])
    result = None if fail_above is None else gate(changes, queries, names, fail_above)
    names = titles(a, b) if format == "html" else names
    remarks += comparison.caveats(queries, names)
    remarks += comparison.notes(changes) if format in ("table", "html") else []
    remarks += result.reasons if result else []
    if format == "html":
        from optap.sinks.html.comparison import diff_page

        page = diff_page(queries, names, changes, remarks)
        write_out(lambda file: file.write(page), output, as_utf8=True)
    elif format == "table":
        emit(changes, format, output, limit=comparison.ROWS_SHOWN, table=comparison.NOTABLE_CHANGES.table(changes))
    else:
        emit(changes, format, output)
    say(*remarks)
    if result and result.doubt:
        raise OptapError(result.doubt)
    return _REGRESSION if result and result.reasons else 0
