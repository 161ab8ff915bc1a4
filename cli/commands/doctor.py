"""optap doctor"""

from __future__ import annotations

from pathlib import Path

import click

from optap.cli.options import table_options
from optap.sinks.files.output import write_out


@click.command()
@table_options
def doctor(format: str, output: Path | None) -> int:
    """Say what can be hooked here, and what to do where it cannot.

    Tries each runtime it finds in a child process. A device runtime works once a kernel has been timed on it.
    Exits 1 if one is there but cannot be hooked, or if its kernel gets no device time.
    Also lists the collectors and sinks of other packages, and exits 1 if one cannot be imported.

    \b
    optap doctor
    """
    import pandas as pd

    from optap.collectors.doctor import diagnose_machine
    from optap.sinks.results import emit
    from optap.sinks.terminal.doctor import write_diagnoses

    findings = diagnose_machine()
    if format == "table":
        write_out(lambda file: write_diagnoses(findings, file), output, as_utf8=True)
    else:
        emit(pd.DataFrame([{"runtime": name, **found._asdict()} for name, found in findings.items()]), format, output)
    return int(any(finding.hooking is False for finding in findings.values()))
