"""optap doctor"""

from __future__ import annotations

import textwrap
from pathlib import Path

import click

from optap.cli.options import table_options
from optap.sinks.files.output import check_output, replacing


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

    from optap import plugins
    from optap.collectors.hijack.tap import Diagnosis
    from optap.collectors.hijack.taps import all_taps
    from optap.collectors.probe.compiler import BuildError, build_core
    from optap.sinks.results import emit
    from optap.util.text import printable

    try:
        cache = build_core().parent
        findings = {"Compiler": Diagnosis(True, True, f"probes are built on first use and kept in {cache}")}
    except BuildError as error:
        findings = {"Compiler": Diagnosis(False, False, str(error))}
    findings |= {tap.name: tap.diagnose() for tap in all_taps()}
    for title, entry in plugins.of_other_packages().items():
        try:
            entry.load()
            findings[title] = Diagnosis(True, None, f"{entry.value} can be imported, and is in use")
        except plugins.FAILURES as error:
            findings[title] = Diagnosis(True, False, f"{entry.value} cannot be imported: {plugins.blame(error)}")
    if format == "table":  # remedies are sentences, which a table would cut short
        check_output(output)
        with replacing(output) if output else click.open_file("-", "w", encoding="utf-8") as file:
            for name, (found, hooking, detail) in findings.items():
                verdict = "not found" if not found else {True: "works", False: "FAILS", None: "untried"}[hooking]
                lead = f"{printable(name):<{max(map(len, findings)) + 2}}{verdict:<11}"
                wrapped = textwrap.fill(printable(detail), 100, initial_indent=lead, subsequent_indent=" " * len(lead))
                file.write(f"{wrapped or lead}\n")
    else:
        emit(pd.DataFrame([{"runtime": name, **found._asdict()} for name, found in findings.items()]), format, output)
    return int(any(finding.hooking is False for finding in findings.values()))
