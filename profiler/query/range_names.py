"""Which of the range names that a user asks for a session lacks, and what was probably meant."""

from __future__ import annotations

import difflib
import heapq
from collections.abc import Collection, Iterable

from optap.frameworks.ops import unnumbered
from optap.query.columns import warn
from optap.query.query import Query
from optap.records import RANGES

_MOST_COMPARED, _CHARACTERS = 2000, 100


def warn_of_unknown_ranges(query: Query, asked: Iterable[str]) -> None:
    known = query.unfiltered().values(RANGES, "name")
    names = {*map(unnumbered, known)}
    for name in dict.fromkeys(asked):
        if name not in known and name not in names:
            instead = f"the nearest is {nearest(name, names)!r}" if names else "it has no ranges"
            warn(f"the session has no range named {name[:_CHARACTERS]!r}: {instead}")


def nearest(name: str, names: Collection[str]) -> str:
    """One that holds the name comes first, as `## backward ##` does for `backward`."""
    wanted = name[:_CHARACTERS].casefold()
    matcher = difflib.SequenceMatcher(b=wanted)

    def likeness(other: str) -> float:
        matcher.set_seq1(other[:_CHARACTERS].casefold())
        return matcher.ratio()

    candidates = [other for other in names if wanted in other.casefold()] or names
    alike_in_length = heapq.nsmallest(_MOST_COMPARED, candidates, key=lambda it: (abs(len(it) - len(name)), it))
    return max(alike_in_length, key=likeness)[:_CHARACTERS]
