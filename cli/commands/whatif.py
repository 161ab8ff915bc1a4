"""optap whatif"""

from __future__ import annotations

from pathlib import Path

import click

from optap.cli.filter_options import FilterOptions, filter_options
from optap.cli.options import table_options
from optap.cli.session_argument import SessionPath
from optap.sinks.files.output import check_output, write_out
from optap.sinks.terminal.messages import say


def _speedups(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> dict[str, float]:
    speedups = {}
    for text in given:
        name, _, factor = text.rpartition("=")  # a name may hold one too
        if name in speedups:
            raise click.BadParameter(f"{name!r} is given twice")
        try:
            speedups[name] = float(factor.removesuffix("x") if name else "")
        except ValueError:
            raise click.BadParameter(f"{text!r} is not NAME=FACTOR, such as aten::mm=2 or data=inf") from None
    return speedups


@click.command()
@click.argument("session", type=SessionPath())
@click.option(
    "--speedup",
    "speedups",
    multiple=True,
    callback=_speedups,
    metavar="NAME=FACTOR",
    help="Make an op, kernel, range, module, function, phase or cause so many times as fast. inf removes it, and a "
    "factor below 1 slows it. May be repeated.",
)
@click.option("--device", metavar="NAME", help="Give kernels the simulated times of one that `optap devices` lists.")
@filter_options
@table_options
def whatif(
    session: Path,
    speedups: dict[str, float],
    device: str | None,
    chosen: FilterOptions,
    format: str,
    output: Path | None,
) -> None:
    """Predict the step's length after a change, and what would bound it then.

    The recorded steps are replayed with all that waits for what, across threads, loader workers, streams and ranks.
    With --ranks, only those ranks are changed.

    \b
    optap whatif run1 --speedup aten::mm=2
    optap whatif run1 --speedup data=inf --speedup optimizer=1.5
    optap whatif trace.json.gz --device H100
    """
    from optap.sinks.results import emit
    from optap.sinks.terminal.what_if import write_what_if

    if not speedups and device is None:
        raise click.UsageError("say what changes, with --speedup NAME=FACTOR or --device NAME")
    check_output(output, session)
    with chosen.reading(session) as loaded:
        rows = loaded.what_if(speedups, device=device)
        if format == "table":
            write_out(lambda file: write_what_if(rows, file), output)
        else:
            emit(rows, format, output)
            say(rows.attrs["scope"])
