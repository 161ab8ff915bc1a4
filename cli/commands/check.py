"""optap check"""

from __future__ import annotations

from pathlib import Path

import click

from optap.cli.options import table_options
from optap.cli.session_argument import SessionPath
from optap.sinks.files.output import check_output, write_out


@click.command()
@click.argument("session", type=SessionPath())
@click.option("--checks", metavar="NAMES", help="Checks or parts of them, with commas. no-NAME leaves one out.")
@table_options
def check(session: Path, checks: str | None, format: str, output: Path | None) -> int:
    """Find memory, race and sync faults.

    SESSION is from `optap run --sanitize`, or a JSON Lines file of kernel records. Exits with 0 if there is no error,
    with 1 if there is one, and with 2 if records are missing.

    \b
    host-memory  leak, free, use-after-free, copy-bounds
    memory       bounds, alignment, unwritten, overwrite, unused
    race
    sync         flags, deadlock

    \b
    optap check run1
    optap check run1 --checks race,deadlock
    optap check records.jsonl --checks no-unused --format json
    """
    from optap.sanitizer import choose_parts
    from optap.sanitizer.checks import check_session
    from optap.sanitizer.findings import findings_frame
    from optap.session import load
    from optap.sinks.results import emit
    from optap.sinks.terminal.verdict import say_verdict, write_verdict

    choose_parts(checks)  # a typing error should not wait for a long import
    check_output(output, session)
    query = load(session).query
    verdict = check_session(query, checks)
    if format == "table":
        write_out(lambda file: write_verdict(query, verdict, file), output)
    else:
        emit(findings_frame(verdict.findings), format, output)
    say_verdict(verdict)
    return verdict.status
