"""optap sessions"""

from __future__ import annotations

from pathlib import Path

import click

from optap.cli.options import table_options
from optap.sinks.terminal.messages import say


@click.command()
@click.argument("folder", required=False, type=click.Path(path_type=Path), metavar="[DIR]")
@click.option("--store", type=click.Path(path_type=Path), metavar="DIR", help="The same as DIR, as `daemon` spells it.")
@table_options
def sessions(folder: Path | None, store: Path | None, format: str, output: Path | None) -> None:
    """List the sessions in DIR, or in the running daemon's store, newest first.

    \b
    optap sessions
    optap sessions /data/optap --format json
    """
    from optap.daemon.finding import running_stores
    from optap.daemon.listing import list_sessions
    from optap.daemon.settings import default_store
    from optap.sinks.results import emit

    given = folder or store
    stores = [given] if given else running_stores() or [default_store()]
    rows = list_sessions([path for path in stores if given or path.exists()], for_people=format == "table")
    if len(rows) or format != "table":
        emit(rows, format, output)
    if format == "table":
        say(f"{'these sessions are' if len(rows) else 'there are no sessions'} in {' and '.join(map(str, stores))}")
