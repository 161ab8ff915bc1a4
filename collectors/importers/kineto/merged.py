"""Takes apart a trace into which a tool has merged several ranks' traces."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from optap.collectors.importers.format import ImportContext
from optap.collectors.importers.kineto.events import Gathered
from optap.collectors.importers.kineto.row_buffer import Rows
from optap.collectors.importers.parsing.nesting import NONE, Numbers, pick
from optap.collectors.importers.parsing.runs import Lookup
from optap.errors import OptapError
from optap.util.arrays import Flags

# SGLang puts a label such as [TP00-DP01-PP02] before each pid.
_PARALLEL_LABEL = re.compile(r"\[TP\d[^]]*\]")
_RANK_LABEL = re.compile(r"(?<![a-z])rank[-_=: ]*([0-9]{1,9})(?![0-9])", re.IGNORECASE)


class MergedRank(NamedTuple):
    rank: int
    is_named: bool  # or else its rank is only its place in the file
    holds: Callable[[Rows], Flags]


def parts_of(path: Path, trace: Gathered, context: ImportContext) -> list[MergedRank]:
    """Empty for one process's own trace."""
    return _by_label(trace) or _by_launcher(path, trace, context)


def _by_label(trace: Gathered) -> list[MergedRank]:
    pids = [str(pid) for pid in trace.processes]
    places = {code: _place(found[0]) for code, pid in enumerate(pids) if (found := _PARALLEL_LABEL.match(pid))}
    numbers = _numbered(set(places.values()))
    ranks = {code: numbers[place] for code, place in places.items()}
    if not ranks:
        for pid, code in trace.processes.items():
            if found := _RANK_LABEL.search(f"{pid} | {trace.process_titles.get(pid, '')}"):
                ranks[code] = int(found[1])
        ranks |= trace.process_ranks
        if len(set(ranks.values())) < 2:
            return []
    by_process = np.array([ranks.get(code, NONE) for code in range(len(pids))], np.int64)
    # A track with no label, such as the profiler's own, belongs to no rank in particular. One with work must.
    if any((by_process[buffer.columns("process")[0]] == NONE).any() for buffer in trace.buffers):
        return []
    return _parts(set(ranks.values()), lambda rows: by_process[rows["process"]], are_named=True)


def _place(label: str) -> tuple[int, int, int]:
    found = {kind: int(number) for kind, number in re.findall(r"([A-Z]{2})([0-9]{1,4})", label)}
    return found.get("DP", 0), found.get("PP", 0), found["TP"]


def _numbered(places: set[tuple[int, int, int]]) -> dict[tuple[int, int, int], int]:
    """TP counts fastest. Where attention is data-parallel, a DP group is part of a TP group and adds no ranks."""
    stages, width = (1 + max((place[axis] for place in places), default=0) for axis in (1, 2))
    has_replicas = len({place[1:] for place in places}) < len(places)
    return {(dp, pp, tp): (dp * has_replicas * stages + pp) * width + tp for dp, pp, tp in places}


def _by_launcher(path: Path, trace: Gathered, context: ImportContext) -> list[MergedRank]:
    """With no labels, each process that calls a device's runtime is a rank, and has the tasks that it launched."""
    (callers,) = trace.calls.columns("process")
    # Old traces spell one pid both as a number and as a string.
    pids = trace.process_numbers()
    launchers = list(dict.fromkeys(pids[np.unique(callers)].tolist()))
    if len(launchers) < 2:
        return []
    by_process = np.array([launchers.index(pid) if pid in launchers else 0 for pid in pids.tolist()], np.int64)
    (correlations,) = trace.calls.columns("correlation")
    correlations, ranks = correlations[correlations > 0], by_process[callers[correlations > 0]]
    by_correlation = Lookup.of(correlations, ranks)
    if (by_correlation.get(correlations) != ranks).any():
        raise OptapError(f"{path} merges processes whose correlation ids clash: import the traces it was made from")
    tracks, launches = trace.tasks.columns("process", "correlation")
    ranks = by_correlation.get(launches)
    by_track = np.zeros_like(by_process)  # for the tasks whose launch is not in the trace
    by_track[tracks[ranks != NONE]] = ranks[ranks != NONE]

    def ranks_of(rows: Rows) -> Numbers:
        if "stream" not in (rows.dtype.names or ()):
            return pick(by_process, rows["process"])
        found = by_correlation.get(rows["correlation"])
        return np.where(found == NONE, by_track[rows["process"]], found)

    context.warn(f"{path} merges {len(launchers):,} processes and names no ranks, so they are numbered as they appear")
    return _parts(set(range(len(launchers))), ranks_of, are_named=False)


def _parts(ranks: set[int], ranks_of: Callable[[Rows], Numbers], are_named: bool) -> list[MergedRank]:
    def part(rank: int) -> MergedRank:
        return MergedRank(rank, are_named, lambda rows: np.equal(ranks_of(rows), rank))

    return [part(rank) for rank in sorted(ranks)]
