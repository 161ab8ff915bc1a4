"""Decides which rank each file is, and refuses files that cannot be parts of one run."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from optap.collectors.importers.format import ImportContext
from optap.collectors.importers.runs import RANK_IN_NAME
from optap.errors import OptapError


@dataclass(frozen=True)
class Extent:
    """Whose events a file holds, and from when."""

    path: Path
    host: str = ""
    pid: int | None = None  # None matches no other file
    first_ns: int = 0
    last_ns: int = 0
    steps: frozenset[int] = frozenset()

    def conflict(self, other: Extent) -> str | None:
        """A profiler on a schedule writes a file per cycle, and those belong together."""
        if self.pid is None or (self.host, self.pid) != (other.host, other.pid):
            return "are not known to be from one process"
        if self.first_ns <= other.last_ns and other.first_ns <= self.last_ns:
            return "cover the same time"
        return "hold the same steps" if self.steps & other.steps else None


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
        return rank

    def _unstated(self, path: Path) -> int:
        if self.several_files and (found := RANK_IN_NAME.search(path.name) or RANK_IN_NAME.search(path.parent.name)):
            self._context.warn("traces that state no rank were given the rank in their file's or folder's name")
            return int(found[1])
        self._unranked.add(path)
        return 0
