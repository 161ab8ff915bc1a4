"""What the checks found in a session, and what they could not see."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import pandas as pd

from optap.errors import OptapWarning
from optap.sanitizer import PARTS
from optap.sanitizer.findings import Fault, findings_frame, merge_repeats

CLEAN, FAULTY, UNDECIDED = 0, 1, 2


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
