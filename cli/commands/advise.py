"""optap advise"""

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
@click.option("--top", type=click.IntRange(min=1), metavar="N", help="Show the first N findings.")
@filter_options
@table_options
def advise(session: Path, top: int | None, chosen: FilterOptions, format: str, output: Path | None) -> None:
    """Say what to change, ranked by the time it could save.

    Each finding has its evidence and a remedy. Advice is not a failure, so the exit status is 0 with or without it.

    \b
    optap advise run1
    optap advise trace.json.gz --top 3
    optap advise run1 --steps 100-120 --format json
    """
    from optap.sinks.results import emit
    from optap.sinks.terminal.advice import write_advice

    check_output(output, session)
    with chosen.reading(session) as loaded:
        advice = loaded.advice()
        if format == "table":
            write_out(lambda file: write_advice(advice, file, limit=top), output)
        else:
            emit(advice, format, output, limit=top)
            say(advice.attrs["scope"])
