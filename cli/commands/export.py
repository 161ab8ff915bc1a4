"""optap export"""

from __future__ import annotations

import gzip
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, cast

import click

from optap.cli.filter_options import FilterOptions, filter_options
from optap.cli.session_argument import SessionPath
from optap.errors import OptapError
from optap.sinks.files.output import check_output

if TYPE_CHECKING:
    from optap.query.query import Query


@click.command()
@click.argument("session", type=SessionPath())
@click.option("--format", type=click.Choice(["perfetto", "csv"]), default="perfetto", show_default=True)
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(path_type=Path, readable=False),
    metavar="PATH",
    help="A new file for a timeline, gzipped if it ends in .gz, or a new or empty folder for CSV.",
)
@filter_options
def export(session: Path, format: str, output: Path, chosen: FilterOptions) -> None:
    """Write a session as a timeline for Perfetto, or as a CSV file per frame.

    \b
    optap export run1 --format perfetto -o run1.json.gz --steps 10-12
    optap export run1 --format csv -o rows
    """
    from optap.sinks.perfetto.timeline import write_timeline
    from optap.sinks.terminal.caveats import say_caveats

    check_output(output, session)
    with _new_folder(output) if format == "csv" else _new_file(output) as target:
        loaded = chosen.load(session)
        if isinstance(target, Path):
            _write_frames(loaded.query, target, bool(loaded.devices["simulated"].any()))
        else:
            write_timeline(loaded.query, target)
    say_caveats(loaded)


def _write_frames(query: Query, folder: Path, simulated: bool) -> None:
    from optap.query.derived import WithDerivedColumns, full_schema
    from optap.records import FRAMES
    from optap.sinks.files.csv_rows import write_rows

    rows = WithDerivedColumns(query)
    for frame in FRAMES.values():
        with (folder / f"{frame.name}.csv").open("xb") as file:
            write_rows(full_schema(frame).names, rows.scan(frame), file, simulated=simulated)


@contextmanager
def _new_file(path: Path) -> Iterator[IO[bytes]]:
    """Leaves a whole file or none. A pipe or a terminal, such as /dev/stdout, holds nothing to overwrite."""
    is_stream = path.is_fifo() or path.is_char_device()
    if os.path.lexists(path) and not is_stream:
        raise OptapError(f"{path} already exists: remove it, or choose another name")
    file = path.open("wb" if is_stream else "xb")
    try:
        with file, gzip.GzipFile("", "wb", 3, file, 0) if path.suffix == ".gz" else file as target:
            yield cast(IO[bytes], target)
    except BaseException:
        if not is_stream:
            path.unlink()
        raise


@contextmanager
def _new_folder(path: Path) -> Iterator[Path]:
    existed = os.path.lexists(path)
    if existed and (not path.is_dir() or any(path.iterdir())):
        raise OptapError(f"{path} already exists: CSV files go into a new or empty folder")
    path.mkdir(parents=True, exist_ok=True)
    try:
        yield path
    except BaseException:
        for file in path.glob("*.csv"):
            file.unlink()
        if not existed:
            path.rmdir()
        raise
