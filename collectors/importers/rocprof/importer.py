"""AMD's CSV traces: rocprofv3's kernels, copies, API calls, markers and agents, and older rocprof's kernels."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from optap.collectors.importers.format import ImportContext, NoEventsError, TraceFile
from optap.collectors.importers.parsing.runs import Run, assign_ranks
from optap.collectors.importers.parsing.tables import Table, find_table
from optap.records import Batch

_TIMES = ("starttimestamp|beginns", "endtimestamp|endns")
_SIGNATURES = {
    # Before kernels: it may have their columns, but has a row for each counter of each kernel.
    "counters": ("kernelname", "countername", "countervalue"),
    "kernels": ("kernelname", "agentid|gpuid", *_TIMES),
    "untimed": ("kernelname", "agentid|gpuid", "queueid"),
    "incomplete": ("dispatchid|kernelid|queueindex", "queueid"),
    "copies": ("direction", "sourceagentid", "destinationagentid", *_TIMES),
    "calls": ("domain", "function", *_TIMES),
    "agents": ("nodeid", "agenttype", "name"),
    "stats": ("name", "calls", "totaldurationns"),
}
_TRACE = "give the kernel_trace.csv of the same run"
_NO_EVENTS = {
    "stats": f"holds only rocprof's totals: {_TRACE}, or rocprof v1's results.csv",
    "counters": f"holds only counters: {_TRACE}, which rocprofv3 writes with --kernel-trace",
    "untimed": "lacks the kernels' start or end times: give a trace that has both, as from rocprof --timestamp on",
    "incomplete": "lacks the column with the kernels' names, or the one with their GPUs",
    "agents": f"only lists devices: {_TRACE} with it, or their folder",
}
_OUTPUT_NAME = re.compile(
    r"(.*?)[_.]?(kernel_trace|memory_copy_trace|[a-z]+_api_trace|agent_info)(.*?)(?:\.gz)?$", re.IGNORECASE
)


class _Name(NamedTuple):
    prefix: str
    output: str
    suffix: str


def recognizes(file: TraceFile) -> bool:
    return find_table(file, _SIGNATURES) is not None


def read(files: Sequence[TraceFile], context: ImportContext) -> Iterator[Batch]:
    from optap.collectors.importers.rocprof.reader import RocprofReader

    tables = [table for file in files if (table := find_table(file, _SIGNATURES))]
    if all(table.kind in _NO_EVENTS for table in tables):
        raise NoEventsError(f"{tables[0].path} {_NO_EVENTS[tables[0].kind]}")
    for table in tables:
        if table.kind in ("untimed", "incomplete"):
            context.warn(f"{table.path} {_NO_EVENTS[table.kind]}")
    runs = _runs([table for table in tables if table.kind == "agents" or table.kind not in _NO_EVENTS])
    ranks = assign_ranks([run[0].path for run in runs], [None] * len(runs), context)
    for run, rank in zip(runs, ranks, strict=True):
        # Unless told otherwise, rocprofv3 names its files after the process.
        prefix = _name(run[0]).prefix
        pid = int(prefix) if re.fullmatch("[0-9]{1,9}", prefix) else 0
        yield from RocprofReader(Run(context, "hip", rank), pid).read(run)


def _runs(tables: list[Table]) -> list[list[Table]]:
    """Agent and correlation numbers hold only within a process, whose files share a folder and a prefix."""
    runs = []
    for group in _grouped(tables, lambda table: (table.path.absolute().parent, _name(table).prefix)):
        outputs = [output for table in group if (output := _name(table).output)]
        is_several = len(set(outputs)) < len(outputs)  # as when a second run's files were saved with (1) or _2 added
        for run in _grouped(group, lambda table: _name(table).suffix) if is_several else [group]:
            is_renamed = sum(table.kind == "kernels" for table in run) > 1  # so nothing says which belong together
            runs += [[table] for table in run] if is_renamed else [run]
    return [run for run in runs if any(table.kind != "agents" for table in run)]


def _name(table: Table) -> _Name:
    found = _OUTPUT_NAME.match(table.path.name)
    return _Name(*found.groups()) if found else _Name("", "", "")


def _grouped(tables: list[Table], key: Callable[[Table], Hashable]) -> list[list[Table]]:
    groups: dict[Hashable, list[Table]] = defaultdict(list)
    for table in tables:
        groups[key(table)].append(table)
    return list(groups.values())
