"""optap report"""

from __future__ import annotations

from pathlib import Path

import click

from optap.cli.filter_options import FilterOptions, filter_options
from optap.cli.options import check_destination, page_options
from optap.cli.session_argument import SessionPath, titles
from optap.reports.about import ABOUT
from optap.sinks.files.output import check_output, write_out


class _ReportCommand(click.Command):
    def format_epilog(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Reports"):
            formatter.write_dl(list(ABOUT.items()))


@click.command(cls=_ReportCommand)
@click.argument("session", type=SessionPath())
@click.option(
    "--by",
    type=click.Choice(ABOUT),
    metavar="WHAT",
    help="One of the reports below.  [default: op, or else kernel, or else python-line]",
)
@click.option("--top", type=click.IntRange(min=1), metavar="N", help="Show the first N rows.")
@click.option(
    "--depth",
    type=click.IntRange(min=1),
    metavar="N",
    help="With --by module or class: count deeper modules as the one around them at this depth.",
)
@page_options
@filter_options
def report(
    session: Path,
    by: str | None,
    top: int | None,
    depth: int | None,
    format: str,
    output: Path | None,
    chosen: FilterOptions,
) -> None:
    """Summarize a session, finished or still running, or another profiler's file.

    \b
    optap report run1
    optap report run1 --by kernel --format csv -o kernels.csv
    optap report run1 --steps 10-19 --range forward
    optap report run1 --format html -o run1.html
    """
    from optap.sinks.report import emit_report

    if depth and (by not in ("module", "class") or format == "html"):
        raise click.UsageError("--depth needs --by module or --by class, and a format other than html")
    check_destination(format, output)
    check_output(output, session)
    with chosen.reading(session) as loaded:
        if format == "html":
            from optap.sinks.html.report import report_page

            page = report_page(loaded.query, titles(session)[0], top)
            write_out(lambda file: file.write(page), output, as_utf8=True)
        else:
            emit_report(loaded.query, by, format, output, top, **({"depth": depth} if depth else {}))
