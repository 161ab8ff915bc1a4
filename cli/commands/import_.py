"""optap import"""

from __future__ import annotations

from pathlib import Path

import click

from optap.cli.options import output_option
from optap.recording.tuning import tune_own_process
from optap.sinks.terminal.messages import say


@click.command("import")
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@output_option("DIR", "A new or empty folder for the session.")
@click.option("--broker", metavar="URL", help="Send spools on to the daemon there, which completes their sessions.")
def import_(paths: tuple[Path, ...], output: Path | None, broker: str | None) -> None:
    """Make one session from other profilers' files or folders, or from spools.

    Formats are recognized by content. A run leaves a spool when no daemon answers.

    \b
    optap import rank-0.json.gz rank-1.json.gz -o run1
    optap import optap-20260101-120000-1a2b3c.spool -o run1
    optap import optap-job1.spool --broker local
    """
    if broker and not output:
        _send_on(paths, broker)
        return
    if broker or not output:
        raise click.UsageError("give -o DIR for a new session, or else --broker URL to send spools to a daemon")

    from optap.ingest.importing import import_traces
    from optap.ingest.replay import replay
    from optap.query.query import Query
    from optap.records import FRAMES
    from optap.sinks.files.output import check_output
    from optap.sinks.terminal.caveats import say_losses
    from optap.transport.spool_file import is_spool
    from optap.util.text import count_rows

    check_output(output)
    if any(map(is_spool, paths)):
        replay(paths, output)
    else:
        import_traces(paths, output)
    query = Query.open(output)
    say(*query.info.all_warnings)
    say(f"{count_rows({name: query.stored_rows(frame) for name, frame in FRAMES.items()}) or 'no records'} in {output}")
    say_losses(query.info)


def _send_on(spools: tuple[Path, ...], broker: str) -> None:
    tune_own_process()
    import asyncio

    from optap.ingest.forward import forward
    from optap.transport.address import BrokerAddress
    from optap.transport.spool_file import is_spool

    address = BrokerAddress.parse(broker).checked()
    if other := next((path for path in spools if not is_spool(path)), None):
        raise click.UsageError(f"{other} is not a spool, and only spools go to a daemon: import it with -o DIR")
    for spool in spools:
        say(f"a daemon has stored {spool} in {asyncio.run(forward(spool, address, say))}; the spool can be deleted")
