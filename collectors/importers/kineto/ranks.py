"""Decides which rank each file is, and refuses files that cannot be parts of one run."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from optap.collectors.importers.format import ImportContext
from optap.collectors.importers.kineto.events import Gathered
from optap.collectors.importers.kineto.header import Header
from optap.collectors.importers.kineto.steps import profiler_steps
from optap.collectors.importers.parsing.runs import RANK_IN_NAME
from optap.collectors.importers.parsing.trace_events import MAX_TIME_NS
from optap.errors import OptapError

_YEAR_2001_NS = 10**18
_TP_IN_NAME = re.compile(r"(?<![A-Za-z])TP-([0-9]{1,9})(?![0-9])")  # SGLang's


@dataclass(frozen=True)
class Extent:
    """Whose events a file holds, and from when."""

    path: Path
    host: str = ""
    pid: int | None = None  # None matches no other file
    first_ns: int = 0
    last_ns: int = 0
    steps: frozenset[int] = frozenset()
    has_tasks: bool = False

    def overlaps(self, other: Extent) -> bool:
        return self.first_ns <= other.last_ns and other.first_ns <= self.last_ns

    def conflict(self, other: Extent) -> str | None:
        """A profiler on a schedule writes a file per cycle, and those belong together."""
        if self.pid is None or (self.host, self.pid) != (other.host, other.pid):
            return "are not known to be from one process"
        if self.overlaps(other):
            return "cover the same time"
        return "hold the same steps" if self.steps & other.steps else None


def extent_of(path: Path, trace: Gathered, header: Header) -> Extent:
    first_ns, last_ns, pid, _ = trace.outline
    # Tools that rewrite a trace may make its times absolute and still keep the base.
    base_ns = 0 if first_ns >= _YEAR_2001_NS else header.base_ns
    if last_ns + base_ns > MAX_TIME_NS:
        raise OptapError(f'{path}: its times and "baseTimeNanoseconds" add up to beyond the year 2116')
    steps = frozenset(step.number for step in profiler_steps(trace))
    return Extent(path, header.host, pid, first_ns + base_ns, last_ns + base_ns, steps, trace.tasks.rows > 0)


def rank_in_name(path: Path) -> int | None:
    if ".async_llm." in path.name:  # vLLM's front end, named after a host that may be called rank0
        return None
    found = RANK_IN_NAME.search(path.name) or _TP_IN_NAME.search(path.name) or RANK_IN_NAME.search(path.parent.name)
    return int(found[1]) if found else None


@dataclass
class Rank:
    """What carries over from one of a rank's files to the next."""

    number: int
    extents: list[Extent] = field(default_factory=list)
    devices: dict[int, int] = field(default_factory=dict)  # ordinal, or NONE for the CPU, to the session's number
    collectives: Counter[str] = field(default_factory=Counter)  # issued so far, by group
    optimizer_steps: int = 0


class Ranks:
    def __init__(self, context: ImportContext, several_files: bool) -> None:
        self.several_files = several_files
        self._context = context
        self._ranks: dict[int, Rank] = {}
        self._world: tuple[int, Path] | None = None
        self._unranked: set[Path] = set()

    def admit(self, extent: Extent, stated: int | None, world_size: int | None = None) -> Rank:
        number = self._unstated(extent.path) if stated is None else stated
        rank = self._ranks.setdefault(number, Rank(number))
        for other in rank.extents:
            if conflict := extent.conflict(other):
                advice = "import them separately"
                if self._unranked & {extent.path, other.path}:
                    advice = f"a trace with no rank counts as rank 0, so name each like rank-1.json, or {advice}"
                raise OptapError(f"{other.path} and {extent.path} are both rank {number} but {conflict}: {advice}")
        rank.extents.append(extent)
        if world_size is not None:
            size, path = self._world = self._world or (world_size, extent.path)
            if size != world_size:
                raise OptapError(
                    f"{path} and {extent.path} are from different runs, of {size} and {world_size} ranks: "
                    "import them separately"
                )
            self._context.world_size = max(self._context.world_size, min(size, 2**31))
        return rank

    def has(self, extent: Extent, number: int | None) -> bool:
        """Whether another file had this part of a merged one. With no rank to go by, its pid tells."""
        return any(
            other.path != extent.path and other.overlaps(extent)
            for rank in self._ranks.values()
            for other in rank.extents
            if (other.pid == extent.pid if number is None else rank.number == number)
        )

    def is_bystander(self, extent: Extent) -> bool:
        """For a trace with no rank and no tasks: whether it is of a process beside those that do the work."""
        others = [other for rank in self._ranks.values() for other in rank.extents]
        has_workers = any(other.has_tasks or other.path not in self._unranked for other in others)
        return has_workers and all((other.host, other.pid) != (extent.host, extent.pid) for other in others)

    def _unstated(self, path: Path) -> int:
        if self.several_files and (named := rank_in_name(path)) is not None:
            self._context.warn("traces that state no rank were given the rank in their file's or folder's name")
            return named
        self._unranked.add(path)
        return 0
