"""Reports of torch.compile: what it did, and the kernels that it generated."""

from __future__ import annotations

import json
from collections.abc import Iterator

import pandas as pd

from optap.analysis.compiled import compile_summary, fusion_summary
from optap.analysis.graph_breaks import EAGER_KINDS
from optap.analysis.sampling import scaled
from optap.query.totals import categorical
from optap.records import COMPILATIONS, GENERATED_KERNELS, SAMPLES
from optap.reports.columns import ReportColumn
from optap.reports.data import ReportData
from optap.reports.declaration import Report
from optap.util.stacks import short_file
from optap.util.text import number_runs


def _source(file: object, line: object) -> str | None:
    return f"{short_file(file)}:{line}" if isinstance(file, str) else None


def _with_sources(rows: pd.DataFrame) -> pd.DataFrame:
    return rows.assign(
        kind=rows["kind"].astype(str).str.replace("_", " "),
        source=categorical([*map(_source, rows["file"], rows["line"])]),
        library=categorical([*map(_source, rows["library_file"], rows["library_line"])]),
    )


def _unknowns(rows: pd.DataFrame, data: ReportData) -> Iterator[str]:
    if not data.query.stored_rows(COMPILATIONS):
        yield "this session has only the numbers of the compiled regions, and no breaks, lines or reasons"
    elif rows["kind"].isin(EAGER_KINDS).any() and not data.query.stored_rows(SAMPLES):
        yield "without stack samples, the time lost in functions that run eagerly is unknown"


COMPILE = Report(
    name="compile",
    title="Graph breaks and compilations",
    method="compile_summary()",
    analysis=compile_summary,
    columns=[
        ReportColumn("kind", "text", "what", "As in the compilations frame."),
        ReportColumn("file", "name", "", "The innermost file of the program's own that caused it."),
        ReportColumn("line", "id", "", "The line in that file."),
        ReportColumn("function", "name", "function", "The function that has that line.", least_width=12),
        ReportColumn("library_file", "name", "", "The file inside that line, where it is a library's."),
        ReportColumn("library_line", "id", "", "The line in the library's file."),
        ReportColumn("library_function", "name", "", "The library's function."),
        ReportColumn("reason", "name", "reason", "Why the graph broke, or the guard that failed.", least_width=30),
        ReportColumn("regions", "text", "regions", "The numbers of the compiled regions.", least_width=7),
        ReportColumn("times", "count", "times", "How many times the compiler did this, in all processes."),
        ReportColumn("compile_ns", "ns", "compiling", "The time that it took. 0 if that is unknown."),
        ReportColumn("calls", "count", "calls", "How many times the compiled code ran."),
        ReportColumn("lost_ns", "ns", "lost", "An estimate of the host's time that a break or eager function cost."),
    ],
    derived=[
        ReportColumn("source", "name", "line", "The program's file and line.", least_width=16),
        ReportColumn("library", "name", "in library", "The library's file and line.", least_width=16),
    ],
    prepare=_with_sources,
    shown="kind source? reason? lost_ns? compile_ns? times function? library? calls? regions",
    bars="lost_ns compile_ns",
    needs="compilations by torch.compile",
    remarks=_unknowns,
    rows_shown=40,
    section="Compile",
    inputs={COMPILATIONS: ["kind"]},
)


def _spell_lines(lines: object) -> str:
    """Such as `model.py:9-11 loss.py:3`."""
    files: dict[str, set[int]] = {}
    for file, line, *_ in json.loads(lines) if isinstance(lines, str) else ():
        files.setdefault(short_file(file), set()).add(line)
    return " ".join(f"{file}:{','.join(number_runs(tuple(sorted(own))))}" for file, own in files.items()) or "unknown"


def _with_lines(rows: pd.DataFrame) -> pd.DataFrame:
    fused = [", ".join(json.loads(ops)) if isinstance(ops, str) else None for ops in rows["ops"]]
    return rows.assign(fused=categorical(fused), source=[*map(_spell_lines, rows["lines"])])


FUSION = Report(
    name="fusion",
    title="Generated kernels",
    method="fusion_summary()",
    analysis=scaled(fusion_summary),
    columns=[
        ReportColumn("name", "name", "kernel", "The kernel's name, as its op has it."),
        ReportColumn("ops", "text", "", "The ops that it fuses, as a JSON list."),
        ReportColumn("file", "name", "", "The file of the line that has most of those ops."),
        ReportColumn("line", "id", "", "That line."),
        ReportColumn("function", "name", "", "The function that has that line."),
        ReportColumn("lines", "text", "", "All its lines, as in the generated_kernels frame."),
        ReportColumn("backward", "flag", "backward", "Whether it is part of a backward pass."),
        ReportColumn("calls", "count", "calls", "How many times it ran."),
        ReportColumn("total_ns", "ns", "host", "The host's time in those calls. On a CPU, that is the kernel's."),
        ReportColumn("device_ns", "ns", "device", "Its time on a device."),
    ],
    derived=[
        ReportColumn("source", "name", "lines", "The lines of the ops that it fuses.", least_width=24),
        ReportColumn("fused", "name", "ops", "The ops that it fuses.", least_width=20),
    ],
    prepare=_with_lines,
    shown="name calls device_ns? total_ns? source backward? fused?",
    bars="device_ns total_ns",
    needs="kernels generated by torch.compile",
    rows_shown=40,
    section="Compile",
    inputs={GENERATED_KERNELS: ["name"]},
)
