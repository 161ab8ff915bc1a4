"""Advice for people: a short paragraph for each finding, wrapped to the terminal."""

from __future__ import annotations

from typing import IO, Any

import pandas as pd

from optap.advice.findings import percent
from optap.sinks.terminal.page import Page
from optap.util.stacks import shown_path
from optap.util.text import format_duration, plural

_INDENT = "   "
_LABEL_WIDTH = 10
_MINOR = 0.2  # findings that save less than this share leave the step bound as it was


def write_advice(advice: pd.DataFrame, file: IO[str], *, limit: int | None = None) -> None:
    page = Page(file)
    page.write(advice.attrs["scope"], "dim")
    if advice.empty and advice.attrs["examined_ns"]:
        page.write(f"No rule found a fault. {advice.attrs['bound']}")
    elif len(advice) and advice["saving_share"].sum() < _MINOR:
        page.write(advice.attrs["bound"])
    for number, finding in enumerate(advice.iloc[:limit].to_dict("records"), 1):
        page.write()
        page.write(finding["message"], "bold", lead=f"{number}. ", note=f"[{finding['rule']}]")
        parts = {
            "Saving": _saving(finding, advice.attrs["steps"]),
            "Cause": _cause(finding),
            "Evidence": finding["evidence"],
            "Where": _where(finding),
            "Remedy": finding["remedy"],
        }
        for label, text in parts.items():
            if text:
                page.write(text, lead=_INDENT + label.ljust(_LABEL_WIDTH), wrap=label != "Where")
    if limit and len(advice) > limit:
        page.write()
        page.write(f"and {plural(len(advice) - limit, 'more finding')}", "dim")


def write_top_advice(advice: pd.DataFrame, file: IO[str], limit: int, command: str) -> None:
    """Without the evidence, for which it names the command."""
    page = Page(file)
    page.write()
    for number, finding in enumerate(advice.iloc[:limit].to_dict("records"), 1):
        notes = [
            finding["saving_ns"] and f"saves up to {percent(finding['saving_share'])}",
            finding["simulated"] and "simulated",
            isinstance(finding["overlaps"], str) and f"overlaps with {finding['overlaps']}",
        ]
        note = ", ".join(note for note in notes if isinstance(note, str))
        page.write(finding["message"], "bold", lead=f"{number}. ", note=note and f"({note})")
        if where := _where(finding):
            page.write(where, lead=_INDENT, wrap=False)
        page.write(finding["remedy"], lead=_INDENT)
    more = f" and {plural(len(advice) - limit, 'more finding')}" if len(advice) > limit else ""
    page.write(f"For the evidence{more}: {command}", "dim", wrap=False)


def _saving(finding: dict[Any, Any], steps: int) -> str:
    saving_ns = finding["saving_ns"]
    if not saving_ns:
        return ""
    each = f", {format_duration(saving_ns // steps)} a step" if steps > 1 else ""
    text = f"Up to {format_duration(saving_ns)} ({percent(finding['saving_share'])} of the time{each})"
    text += ", from simulated times." if finding["simulated"] else "."
    return text + (f" Overlaps with {finding['overlaps']}." if isinstance(finding["overlaps"], str) else "")


def _cause(finding: dict[Any, Any]) -> str:
    if not isinstance(cause := finding["cause"], str):
        return ""
    is_whole = finding["cause_ns"] >= 0.95 * finding["saving_ns"]
    return cause if is_whole else f"{cause}, for {percent(finding['cause_ns'] / finding['saving_ns'])} of the saving"


def _where(finding: dict[Any, Any]) -> str:
    if not isinstance(file := finding["file"], str):
        return ""
    within = [name for name in (finding["module"], finding["function"]) if isinstance(name, str) and name != "<module>"]
    return f"{shown_path(file)}:{finding['line']}" + (f", in {within[0]}" if within else "")
