"""--format html, for the commands that have it."""

from __future__ import annotations

import sys
from pathlib import Path

from optap.cli.options import Command, table_options
from optap.errors import OptapError


def page_options(command: Command) -> Command:
    return table_options(command, ("table", "csv", "json", "html"))


def check_destination(format: str, output: Path | None) -> None:
    if format == "html" and output is None and sys.stdout and sys.stdout.isatty():
        raise OptapError("a page is megabytes of HTML: name a file for it, as in -o report.html")


def write_page(page: str, output: Path | None) -> None:
    from optap.sinks.results import write_out

    write_out(lambda file: file.write(page), output, as_utf8=True)


def titles(*paths: Path) -> list[str]:
    """The last part of each path, unless those are alike."""
    names = [path.absolute().name if path.name != ".." else path.resolve().name for path in paths]
    return names if len(set(names)) == len(names) else [*map(str, paths)]
