"""optap sql"""

from __future__ import annotations

from pathlib import Path

import click

from optap.cli.filter_options import FilterOptions, filter_options
from optap.cli.options import table_options
from optap.cli.session_argument import SessionPath
from optap.sinks.files.output import check_output


@click.command()
@click.argument("session", type=SessionPath())
@click.argument("query")
@click.option("--top", type=click.IntRange(min=1), metavar="N", help="Show the first N rows.")
@table_options
@filter_options
def sql(session: Path, query: str, top: int | None, format: str, output: Path | None, chosen: FilterOptions) -> None:
    """Run a SQL query on a session, in DuckDB's dialect.

    Each frame is a table: ops, kernels, transfers, steps and so on. Times are in nanoseconds.

    \b
    optap sql run1 "SHOW TABLES"
    optap sql run1 "DESCRIBE kernels"
    optap sql run1 "SELECT name, sum(self_ns) FROM ops GROUP BY name"
    optap sql run1 "FROM kernels" --steps 10 --format csv -o kernels.csv
    """
    from optap.sinks.sql_results import emit_sql_result

    check_output(output, session)
    with chosen.reading(session) as loaded:
        emit_sql_result(loaded.sql(query), format, output, top)
