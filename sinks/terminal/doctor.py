"""The findings of `optap doctor`. Remedies are sentences, which a table would cut short."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from typing import IO

from optap.collectors.hijack.tap import Diagnosis
from optap.util.text import printable


def write_diagnoses(findings: Mapping[str, Diagnosis], file: IO[str]) -> None:
    for name, (found, hooking, detail) in findings.items():
        verdict = "not found" if not found else {True: "works", False: "FAILS", None: "untried"}[hooking]
        lead = f"{printable(name):<{max(map(len, findings)) + 2}}{verdict:<11}"
        wrapped = textwrap.fill(printable(detail), 100, initial_indent=lead, subsequent_indent=" " * len(lead))
        file.write(f"{wrapped or lead}\n")
