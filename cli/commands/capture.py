"""optap capture"""

from __future__ import annotations

import time
from pathlib import Path

import click

from optap.errors import OptapError
from optap.sinks.terminal.messages import say

_STORE_PATIENCE_S = 60


@click.command()
@click.argument("directory", metavar="[DIR]", required=False, type=click.Path(path_type=Path, readable=False))
@click.option("--seconds", type=float, default=10, show_default=True, metavar="N", help="How long; 0 ends a capture.")
@click.option("--session", metavar="NAME", help="Ask only this session's jobs.")
@click.option(
    "--broker", envvar="OPTAP_BROKER", default="local", show_default=True, metavar="URL", help="Where to ask."
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, 3600, min_open=True),
    default=10,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for a first answer.",
)
def capture(directory: Path | None, seconds: float, session: str | None, broker: str, timeout: float) -> None:
    """Record a window in jobs that run with --paused or --duty.

    Asks the job that writes to DIR, or else the jobs on a broker. Lists those that answer, and returns when the
    window has closed. Ctrl-C closes it early.

    \b
    optap run --paused -o run1 -- python train.py &
    optap capture run1 --seconds 5
    optap capture --seconds 5 --session llama --broker mqtt://head
    """
    from optap.recording.capture import ask, find_job, wait_until_stored
    from optap.recording.pausing import check_request
    from optap.transport.address import BrokerAddress
    from optap.util.text import plural, printable

    if directory and session is not None:
        raise OptapError("give either DIR or --session")
    check_request(session, seconds)
    address = None
    if directory:
        session, address = find_job(directory, timeout)
    address = address or BrokerAddress.parse(broker)
    answers, until_ns = ask(address, session, seconds, timeout)
    accepted = [answer for answer in answers if answer.refusal is None]
    if not accepted:
        raise OptapError(f"{answers[0].session} on {answers[0].host} refused: {answers[0].refusal}")
    for answer in answers:
        if answer.refusal is None:
            click.echo(printable(f"{answer.session}  {answer.host}  {answer.command}"))
        else:
            say(f"{answer.session} on {answer.host} refused: {answer.refusal}")
    jobs = plural(len(accepted), "job")
    say(f"recording {jobs} for {seconds:g} s" if seconds else f"ended any capture in {jobs}")
    try:
        if directory is None:
            time.sleep(max(0, until_ns - time.time_ns()) / 1e9)
        elif not wait_until_stored(directory, until_ns, _STORE_PATIENCE_S):
            say(f"the window's records have not all reached {directory} yet")
    except KeyboardInterrupt:
        ask(address, session, 0, timeout)
        raise
