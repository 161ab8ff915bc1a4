"""The sanitizer's findings for people: each with its lines of source, as a compiler would show them."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from rich.console import Console
from rich.text import Text

from optap.sanitizer.findings import Fault, Place
from optap.util.text import encodable, from_bytes, printable

_COLOURS = {"error": "bold red", "warning": "bold yellow"}
_LONGEST_SOURCE_LINE = 160
_LARGEST_SOURCE_FILE = 16 << 20


def write_findings(
    findings: Sequence[Fault], file: IO[str], *, device_names: Mapping[int, str], recorded_ns: int = 0
) -> None:
    """A source file that has changed since `recorded_ns` is not quoted."""
    console = Console(file=file, highlight=False, emoji=False, soft_wrap=True)
    source = functools.lru_cache(8)(functools.partial(_source_lines, recorded_ns))

    def line(*parts: tuple[str, str]) -> None:
        spelled = (encodable(printable(text), console.encoding) for text, _ in parts)
        console.print(Text.assemble(*zip(spelled, (style for _, style in parts), strict=True)))

    for finding in findings:
        line((f"{finding.severity}[{finding.kind}]", _COLOURS[finding.severity]), (f": {finding.message}", "bold"))
        if facts := ", ".join(_facts(finding, device_names)):
            line((f"  {facts}", "dim"))
        for place in (finding.at, finding.other):
            if place.file or place.what:
                who = [place.what, place.block is not None and f"block {place.block}"]
                who.append(place.device != finding.device and device_names.get(place.device or 0))
                line((f"  {_location(place)}", "cyan"), (", ".join(part for part in who if part), ""))
            if place.file and place.line and place.line <= len(lines := source(place.file)):
                text = from_bytes(lines[place.line - 1]).expandtabs(4).strip()
                line((f"    {text[:_LONGEST_SOURCE_LINE]}{'..' if text[_LONGEST_SOURCE_LINE:] else ''}", ""))
        line()


def _facts(finding: Fault, device_names: Mapping[int, str]) -> Iterator[str]:
    if finding.kernel:
        yield f"kernel {finding.kernel}"
    if finding.device is not None and finding.device in device_names:
        yield device_names[finding.device]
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
