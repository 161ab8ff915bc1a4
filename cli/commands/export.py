"""optap export"""

from __future__ import annotations

from pathlib import Path

import click

from optap.cli.filter_options import FilterOptions, filter_options
from optap.cli.options import output_option
from optap.cli.session_argument import SessionPath
from optap.sinks.files.output import check_output, new_file, new_folder


@click.command()
@click.argument("session", type=SessionPath())
@click.option("--format", type=click.Choice(["perfetto", "csv"]), default="perfetto", show_default=True)
@output_option(
    "PATH", "A new file for a timeline, gzipped if it ends in .gz, or a new or empty folder for CSV.", required=True
)
@filter_options
def export(session: Path, format: str, output: Path, chosen: FilterOptions) -> None:
    """Write a session as a timeline for Perfetto, or as a CSV file per frame.

    \b
    optap export run1 --format perfetto -o run1.json.gz --steps 10-12
    optap export run1 --format csv -o rows
    """
    from optap.sinks.files.csv_rows import write_frames
    from optap.sinks.perfetto.timeline import write_timeline

    check_output(output, session)
    destination = new_folder(output) if format == "csv" else new_file(output)
    with destination as target, chosen.reading(session) as loaded:
        if isinstance(target, Path):
            write_frames(loaded.query, target)
        else:
            write_timeline(loaded.query, target)
