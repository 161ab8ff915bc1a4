"""Shows a verdict, for `optap check` and the end of `optap run --sanitize`, with source lines as a compiler would."""

from __future__ import annotations

import functools
import shlex
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from rich.console import Console
from rich.text import Text

from optap.hardware.device_names import device_names
from optap.query.query import Query
from optap.records import DEVICES
from optap.sanitizer import PARTS, Names
from optap.sanitizer.checks import check_session
from optap.sanitizer.findings import Fault, Place, Verdict
from optap.sinks.terminal.messages import say
from optap.util.text import encodable, from_bytes, plural, printable

_SHOWN_AFTER_A_RUN = 20
_COLOURS = {"error": "bold red", "warning": "bold yellow"}
_LONGEST_SOURCE_LINE = 160
_LARGEST_SOURCE_FILE = 16 << 20


def write_verdict(query: Query, verdict: Verdict, file: IO[str], limit: int | None = None) -> None:
    """A source file that has changed since the run is not quoted."""
    devices = [row for row in query.table(DEVICES).to_pylist() if row["vendor"] != "unknown" and row["family"] != "cpu"]
    names = device_names(devices) if len(devices) > 1 else {}
    producers = query.info.producers.values()
    recorded_ns = max((producer.status.collected_until_ns for producer in producers), default=0)
    console = Console(file=file, highlight=False, emoji=False, soft_wrap=True)
    source = functools.lru_cache(8)(functools.partial(_source_lines, recorded_ns))

    def line(*parts: tuple[str, str]) -> None:
        spelled = (encodable(printable(text), console.encoding) for text, _ in parts)
        console.print(Text.assemble(*zip(spelled, (style for _, style in parts), strict=True)))

    for finding in verdict.findings[:limit]:
        line((f"{finding.severity}[{finding.kind}]", _COLOURS[finding.severity]), (f": {finding.message}", "bold"))
        if facts := ", ".join(_facts(finding, names)):
            line((f"  {facts}", "dim"))
        for place in (finding.at, finding.other):
            if place.file or place.what:
                who = [place.what, place.block is not None and f"block {place.block}"]
                who.append(place.device != finding.device and names.get(place.device or 0))
                line((f"  {_location(place)}", "cyan"), (", ".join(part for part in who if part), ""))
            if place.file and place.line and place.line <= len(lines := source(place.file)):
                text = from_bytes(lines[place.line - 1]).expandtabs(4).strip()
                line((f"    {text[:_LONGEST_SOURCE_LINE]}{'..' if text[_LONGEST_SOURCE_LINE:] else ''}", ""))
        line()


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


def _facts(finding: Fault, names: Mapping[int, str]) -> Iterator[str]:
    if finding.kernel:
        yield f"kernel {finding.kernel}"
    if finding.device is not None and finding.device in names:
        yield names[finding.device]
    if finding.start is not None and finding.end is not None:
        yield f"{finding.space or ''} bytes [{finding.start:#x}, {finding.end:#x})".lstrip()
    if finding.repeats > 1:
        yield f"seen {finding.repeats:,} times"


def _location(place: Place) -> str:
    if not place.file:
        return ""
    path = Path(place.file)
    with suppress(ValueError, OSError):
        path = path.relative_to(Path.cwd())
    return f"{path}:{place.line}: " if place.line else f"{path}: "


def _source_lines(recorded_ns: int, name: str) -> list[bytes]:
    with suppress(OSError, ValueError):
        if (path := Path(name)).is_file() and not 0 < recorded_ns < path.stat().st_mtime_ns:
            with path.open("rb") as file:
                content = file.read(min(path.stat().st_size, _LARGEST_SOURCE_FILE))
            return [] if b"\0" in content else content.removeprefix(b"\xef\xbb\xbf").splitlines()
    return []
