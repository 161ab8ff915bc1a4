"""Shows a verdict, for `optap check` and for the end of `optap run --sanitize`."""

from __future__ import annotations

import shlex
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import IO

from optap.hardware.device_names import device_names
from optap.query.query import Query
from optap.records import DEVICES
from optap.sanitizer import PARTS, Names
from optap.sanitizer.checks import check_session
from optap.sanitizer.verdict import Verdict
from optap.sinks.terminal.findings import write_findings
from optap.sinks.terminal.messages import say
from optap.util.text import plural

_SHOWN_AFTER_A_RUN = 20


def write_verdict(query: Query, verdict: Verdict, file: IO[str], limit: int | None = None) -> None:
    devices = [row for row in query.table(DEVICES).to_pylist() if row["vendor"] != "unknown" and row["family"] != "cpu"]
    names = device_names(devices) if len(devices) > 1 else {}
    producers = query.info.producers.values()
    recorded_ns = max((producer.status.collected_until_ns for producer in producers), default=0)
    write_findings(verdict.findings[:limit], file, device_names=names, recorded_ns=recorded_ns)


def say_verdict(verdict: Verdict) -> None:
    say(*verdict.notes, *verdict.losses, *verdict.gaps)
    if not verdict.parts:
        return
    counts = Counter(finding.severity for finding in verdict.findings)
    found = " and ".join(plural(counts[severity], severity) for severity in ("error", "warning") if counts[severity])
    ran = []
    for check, parts in PARTS.items():
        ran += [check] if verdict.parts >= set(parts) else [part for part in parts if part in verdict.parts]
    checked = f"checked {', '.join(ran)}"
    if verdict.checks != ["host-memory"]:
        launches = f"{verdict.launches:,} kernel launch{'es' if verdict.launches > 1 else ''}"
        checked += f" over {launches}" if verdict.launches else "; no kernel reported what it does"
    caveat = ", but the check is incomplete" if verdict.losses or verdict.gaps else ""
    say(f"{found or 'no faults found'}{caveat} ({checked})")


def check_after_run(directory: Path | None, checks: Names) -> None:
    if directory is None:
        say("a daemon stores this session: run `optap check` on it there")
        return
    query = Query.open(directory)
    try:
        verdict = check_session(query, checks)
    except (KeyboardInterrupt, MemoryError):  # the exit status is the program's
        say(f"the check was cut short: try `optap check {shlex.quote(str(directory))}`")
        return
    with suppress(OSError, ValueError, AttributeError, SystemExit):  # stderr may be closed or gone
        sys.stderr.write("\n" if verdict.findings else "")
        write_verdict(query, verdict, sys.stderr, _SHOWN_AFTER_A_RUN)
    if (more := len(verdict.findings) - _SHOWN_AFTER_A_RUN) > 0:
        say(f"{plural(more, 'more finding')}: see `optap check {shlex.quote(str(directory))}`")
    say_verdict(verdict)
