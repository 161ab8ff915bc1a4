"""optap top"""

from __future__ import annotations

import os
import sys
from contextlib import ExitStack
from pathlib import Path

import click

from optap.cli.session_argument import SessionPath
from optap.errors import OptapError
from optap.transport.address import BrokerAddress

_LISTEN_S = 2.0  # a status of every job, even of a paused one


@click.command()
@click.argument("folder", required=False, type=SessionPath(), metavar="[DIR]")
@click.option("--broker", metavar="URL", help="The broker to listen on.  [default: OPTAP_BROKER, or else local]")
@click.option("--session", metavar="NAME", help="Show only this one of its jobs.")
@click.option("--once", is_flag=True, help="Print one screen and exit, as when stdout is no terminal.")
@click.option("--format", type=click.Choice(["table", "json"]), default="table", help="json prints a row for each job.")
@click.option(
    "--hang-after",
    type=click.FloatRange(0, 10**6, min_open=True),
    default=10,
    show_default=True,
    metavar="SECONDS",
    help="How long a rank may stand still before that is a hang. It always gets three of its usual steps.",
)
def top(
    folder: Path | None, broker: str | None, session: str | None, once: bool, format: str, hang_after: float
) -> None:
    """Watch jobs as they run, and see which rank holds up one that hangs.

    Shows every job on a broker. Given a session folder it shows that one: live, or as it was when it ended.

    \b
    optap top                     the jobs that report to this host's daemon
    optap top run1                beside: optap run -o run1 -- python train.py
    optap top --broker mqtt://hub --format json
    """
    if folder and (broker or session):
        raise OptapError("--broker and --session choose among live jobs: give either them or a folder")
    from optap.daemon.inventory import stored_commands
    from optap.monitor.job_sources import BusJobs, FolderJobs, JobSource
    from optap.sinks.terminal.top import follow, print_once

    source: JobSource
    with ExitStack() as stack:
        if folder:
            source, title = FolderJobs(folder, hang_after), str(folder)
        else:
            url = broker or os.environ.get("OPTAP_BROKER") or "local"
            address = BrokerAddress.parse(url)
            source, title = BusJobs(address, hang_after, session, stored_commands), url
            try:
                stack.enter_context(source.listener)
            except OptapError as error:
                advice = ": start `optap daemon`, or name a session folder" if url == "local" else ""
                raise OptapError(f"{error}{advice}") from None
        if once or format == "json" or not (sys.stdout and sys.stdout.isatty()) or os.environ.get("TERM") == "dumb":
            print_once(source, format, 0 if folder else _LISTEN_S)
        else:
            follow(source, title)
