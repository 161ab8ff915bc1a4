"""optap explain"""

from __future__ import annotations

from pathlib import Path

import click

from optap.cli.filter_options import FilterOptions, filter_options
from optap.cli.options import table_options
from optap.cli.session_argument import SessionPath
from optap.sinks.files.output import check_output, write_out
from optap.sinks.terminal.messages import say


@click.command()
@click.argument("session", type=SessionPath())
@click.option("--top", type=click.IntRange(min=1), metavar="N", help="Show the first N rows.")
@filter_options
@table_options
def explain(session: Path, top: int | None, chosen: FilterOptions, format: str, output: Path | None) -> None:
    """Say why a step takes as long as it does, down to the line.

    A verdict comes first, then all of the step's time by phase, cause and line. Of several ranks it explains one: the
    straggler, if there is one.

    \b
    optap explain run1
    optap explain run1 --ranks 3 --steps 100-120
    optap explain trace.json.gz --format csv
    """
    from optap.reports import explanation
    from optap.sinks.results import emit
    from optap.sinks.terminal.explanation import write_explanation

    check_output(output, session)
    with chosen.reading(session) as loaded:
        explained = explanation.explain(loaded.query)
        if format == "table":
            write_out(lambda file: write_explanation(explained, file, top), output)
        else:
            emit(explained.rows, format, output, limit=top)
            say(explained.rows.attrs["scope"])
