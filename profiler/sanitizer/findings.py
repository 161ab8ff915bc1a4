"""What the checks find in a session, what they could not see, and the frame that findings become."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import pandas as pd

from optap.errors import OptapWarning
from optap.sanitizer import PARTS

Severity = Literal["error", "warning"]

_LARGEST = 2**63 - 1
CLEAN, FAULTY, UNDECIDED = 0, 1, 2


@dataclass(frozen=True)
class Place:
    """One side of a finding."""

    what: str | None = None  # a few words, such as "read by DataCopy on MTE2"
    file: str | None = None
    line: int | None = None
    block: int | None = None
    device: int | None = None


@dataclass(frozen=True)
class Fault:
    kind: str
    severity: Severity
    message: str
    kernel: str | None = None
    device: int | None = None
    block: int | None = None
    space: str | None = None
    start: int | None = None  # with end, a half-open range of byte addresses
    end: int | None = None
    at: Place = Place()
    other: Place = Place()
    repeats: int = 1
    check: str = ""  # filled in by whoever ran it

    @property
    def identity(self) -> Hashable:
        """Findings that agree in this are repeats of one fault."""
        places = ((place.what, place.file, place.line) for place in (self.at, self.other))
        return (self.check, self.kind, self.kernel, self.space, *places)


def merge_repeats(findings: Iterable[Fault]) -> list[Fault]:
    """Keeps the first of each fault, with the count of all. Errors come before warnings."""
    firsts: dict[Hashable, Fault] = {}
    counts: dict[Hashable, int] = {}
    for finding in findings:
        identity = finding.identity
        firsts.setdefault(identity, finding)
        counts[identity] = counts.get(identity, 0) + finding.repeats
    merged = [replace(first, repeats=counts[identity]) for identity, first in firsts.items()]
    return sorted(merged, key=lambda finding: finding.severity != "error")


def findings_frame(findings: list[Fault]) -> pd.DataFrame:
    def texts(values: Iterable[str | None]) -> pd.Series[Any]:
        return pd.Series(list(values), dtype="string").astype("category")

    def numbers(values: Iterable[int | None]) -> pd.Series[Any]:
        return pd.Series([None if value is None else min(value, _LARGEST) for value in values], dtype="Int64")

    def of_findings(name: str) -> list[Any]:
        return [getattr(finding, name) for finding in findings]

    columns = {name: texts(of_findings(name)) for name in ("check", "kind", "severity", "kernel")}
    columns |= {name: numbers(of_findings(name)) for name in ("device", "block")}
    columns["space"] = texts(of_findings("space"))
    columns |= {name: numbers(of_findings(name)) for name in ("start", "end")}
    for prefix, places in (("", of_findings("at")), ("other_", of_findings("other"))):
        columns[f"{prefix}what"] = texts(place.what for place in places)
        columns[f"{prefix}file"] = texts(place.file for place in places)
        columns[f"{prefix}line"] = numbers(place.line for place in places)
    columns["other_device"] = numbers(finding.other.device for finding in findings)
    columns["other_block"] = numbers(finding.other.block for finding in findings)
    columns["repeats"] = numbers(of_findings("repeats")).astype("int64")
    columns["message"] = texts(of_findings("message"))
    return pd.DataFrame(columns)


@dataclass
class Verdict:
    parts: set[str]  # of the checks that ran
    losses: list[str] = field(default_factory=list)  # records are missing, so even a finding may be false
    gaps: list[str] = field(default_factory=list)  # the findings are true, but there may be more
    notes: list[str] = field(default_factory=list)
    launches: int = 0
    _found: list[Fault] = field(default_factory=list)

    @property
    def checks(self) -> list[str]:
        return [check for check, parts in PARTS.items() if self.parts & set(parts)]

    @property
    def findings(self) -> list[Fault]:
        return merge_repeats(self._found)

    @property
    def status(self) -> int:
        if not self.losses and any(finding.severity == "error" for finding in self._found):
            return FAULTY
        return UNDECIDED if self.losses or self.gaps else CLEAN

    def add(self, check: str, findings: Iterable[Fault]) -> None:
        unwanted = {kind for part, kinds in PARTS.get(check, {}).items() if part not in self.parts for kind in kinds}
        for finding in findings:  # one by one, since a check that gives up keeps what it had found
            if finding.kind not in unwanted:
                self._found.append(replace(finding, check=check))

    def frame(self) -> pd.DataFrame:
        for message in (*self.losses, *self.gaps, *self.notes):
            warnings.warn(message, OptapWarning, stacklevel=3)
        frame = findings_frame(self.findings)
        frame.attrs["complete"] = not (self.losses or self.gaps)
        return frame
