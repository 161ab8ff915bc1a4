"""optap report"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from optap.cli.filter_options import FilterOptions, filter_options
from optap.cli.page import check_destination, page_options, titles, write_page
from optap.cli.session_argument import SessionPath
from optap.sinks.files.output import check_output
from optap.sinks.terminal.messages import say

if TYPE_CHECKING:
    import pandas as pd

    from optap.session import Session


class Report(NamedTuple):
    analyze: Callable[[Session], pd.DataFrame]
    needs: str
    rows_shown: int = 2000  # in a table, unless --top says otherwise


REPORTS = {
    "op": Report(lambda session: session.op_summary(), "ops or kernels"),
    "shape": Report(lambda session: session.op_summary(by_shape=True), "ops or kernels", 40),
    "line": Report(lambda session: session.line_summary(), "source lines: record with --stacks", 40),
    "module": Report(lambda session: session.module_summary(), "ops in modules: record with --stacks", 40),
    "kernel": Report(lambda session: session.kernel_summary(), "kernels"),
    "type": Report(lambda session: session.kernel_summary(by_type=True), "kernels"),
    "call": Report(lambda session: session.call_summary(), "runtime calls"),
    "flops": Report(lambda session: session.flop_summary(), "ops with both shapes and a cost formula", 40),
    "step": Report(lambda session: session.step_summary(), "steps", 200),
    "range": Report(lambda session: session.range_summary(), "ranges", 40),
    "device": Report(lambda session: session.breakdown(), "kernels or transfers"),
    "idle": Report(lambda session: session.idle_summary(), "kernels or transfers"),
    "launch": Report(lambda session: session.launch_summary(), "kernels with a recorded launch call", 40),
    "transfer": Report(lambda session: session.transfer_summary(), "transfers"),
    "memory": Report(lambda session: session.memory_summary(), "memory records"),
    "memory-holder": Report(lambda session: session.memory_holders(), "memory records", 40),
    "memory-time": Report(lambda session: session.memory_timeline(), "memory records"),
    "rank": Report(lambda session: session.rank_summary(), "ops, kernels or steps"),
    "collective": Report(lambda session: session.collective_summary(), "collectives", 40),
}


@click.command()
@click.argument("session", type=SessionPath())
@click.option(
    "--by",
    type=click.Choice(list(REPORTS)),
    metavar="WHAT",
    help="One of the reports above; HTML has them all.  [default: op, or kernel if there are no ops]",
)
@click.option("--top", type=click.IntRange(min=1), metavar="N", help="Show the first N rows.")
@page_options
@filter_options
def report(
    session: Path, by: str | None, top: int | None, format: str, output: Path | None, chosen: FilterOptions
) -> None:
    """Summarize a session, finished or still running, or another profiler's file.

    \b
    op, shape         host and device time of each op, or each op and shape
    line, module      the same by Python line or nn.Module, after run --stacks
    kernel, type      time of each kernel, or each type of kernel
    call              host time in each function of a device's runtime
    flops             FLOPs, bytes and achieved rates
    step, range       time of each, and the device work it launched
    device, idle      compute, communication and idle time; why it was idle
    launch, transfer  launch cost and delay; copy bandwidth
    memory            peaks; also memory-holder and memory-time
    rank, collective  stragglers, and time spent waiting for them

    \b
    optap report run1
    optap report run1 --by kernel --format csv -o kernels.csv
    optap report run1 --steps 10-19 --range forward
    optap report run1 --format html -o run1.html
    """
    from optap.sinks.terminal.caveats import say_caveats, saying_warnings

    check_destination(format, output)
    check_output(output, session)
    loaded = chosen.load(session)
    with saying_warnings():
        if format == "html":
            from optap.sinks.html.report import report_page

            write_page(report_page(loaded, titles(session)[0], top), output)
        else:
            _write_rows(loaded, by, top, format, output)
    say_caveats(loaded)


def _write_rows(session: Session, by: str | None, top: int | None, format: str, output: Path | None) -> None:
    from optap.analysis.breakdown import runs_on_cpu
    from optap.analysis.ranks import ranks_in, unrecorded_ranks
    from optap.cli.report_tables import for_people, remarks, with_device_names
    from optap.sinks.results import emit, has_ops

    result = REPORTS[by or "op"].analyze(session)
    if by is None and len(result) and not has_ops(result):
        by, result = "kernel", session.kernel_summary()
    by = by or "op"
    if format == "table":
        table = for_people(by, result, on_cpu=runs_on_cpu(session.devices))
        emit(with_device_names(table, session), format, output, limit=top or REPORTS[by].rows_shown)
        for remark in remarks(by, result, session) if len(result) else [f"there are no {REPORTS[by].needs}"]:
            say(remark)
    else:
        emit(result, format, output, limit=top)
    lists_ranks = by in ("step", "device", "idle") and len(result)
    if lists_ranks and (missing := unrecorded_ranks(session.query, ranks_in(session.query))):
        say(missing)
