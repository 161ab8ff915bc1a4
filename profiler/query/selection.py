"""Checks the steps, ranks, devices, time and ranges that a user asks for against what a session has."""

from __future__ import annotations

import difflib
import heapq
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from optap.errors import OptapError
from optap.frameworks.ops import unnumbered
from optap.hardware.device_names import device_name, device_names
from optap.query.columns import warn
from optap.query.excerpts import EVENT_FRAMES, HOST_FRAMES, event_stats
from optap.query.query import Query
from optap.records import DEVICES, RANGES, SAMPLES, STEPS
from optap.util.text import format_duration

_NAMES_SHOWN = 8
_MOST_COMPARED, _CHARACTERS = 2000, 100


def device_numbers(query: Query, wanted: Sequence[int | str]) -> tuple[int, ...]:
    """Values of the `device` column, from such values and from names such as "gpu 0"."""
    rows, asked = query.table(DEVICES).to_pylist(), set(wanted)
    numbers = [it for it in wanted if isinstance(it, int)]
    numbers += [row["device"] for row in rows if device_name(row).lower() in asked]
    if not numbers:
        known = ", ".join(list(dict.fromkeys(map(device_name, rows)))[:_NAMES_SHOWN]) or "no devices"
        raise OptapError(f"the session has none of the devices asked for: it has {known}")
    return tuple(numbers)


def ambiguous_device(query: Query, wanted: Sequence[int | str]) -> str | None:
    """Says what a bare number stands for, if it could be taken for the program's own."""
    rows, asked = query.table(DEVICES).to_pylist(), set(wanted)
    for row in rows:
        if row["device"] in asked and (row["runtime"] == "host" or row["device"] != row["ordinal"]):
            meaning = f"--devices {row['device']} is {device_names(rows)[row['device']]}"
            return f"{meaning}: for the program's own numbers, write gpu0 or npu0"
    return None


def require_matches(query: Query, chosen: Mapping[str, Any]) -> None:
    """`chosen` has the arguments of `Session.narrow`. Raises OptapError if one of them matches nothing."""
    for option, wanted in chosen.items():
        if wanted is not None and (known := _instead(query, option, wanted)):
            asked = "nothing in the time" if option == "time" else f"none of the {option}"
            raise OptapError(f"the session has {asked} asked for: {known}")


def _instead(query: Query, option: str, wanted: Any) -> str | None:
    """What the session has, if none of it is wanted."""
    if option == "time":
        length_ns = event_stats(query, EVENT_FRAMES + HOST_FRAMES).last_ns - query.origin_ns
        return f"it lasts {format_duration(length_ns)}" if wanted[0] * 1e9 > length_ns else None
    sources = {"steps": (STEPS, "step"), "ranks": (DEVICES, "rank_id"), "devices": (DEVICES, "device")}
    frame, column = sources.get(option, (RANGES, "name"))
    known = query.with_unrecorded_steps().values(frame, column) | (
        query.values(SAMPLES, column) if option == "ranks" else set()
    )
    names = sorted({*map(unnumbered, known)}) if frame is RANGES else []
    if {*known, *names}.intersection(wanted):
        return None
    if names:
        more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
        listed = ", ".join(repr(name[:60]) for name in names[:_NAMES_SHOWN])
        return f"it has {listed}{more}; the nearest to {wanted[0][:60]!r} is {nearest_name(wanted[0], names)!r}"
    return f"its {option} run from {min(known)} to {max(known)}" if known else f"it has no {option}"


def warn_of_unknown_ranges(query: Query, asked: Iterable[str]) -> None:
    known = query.unfiltered().values(RANGES, "name")
    names = {*map(unnumbered, known)}
    for name in dict.fromkeys(asked):
        if name not in known and name not in names:
            instead = f"the nearest is {nearest_name(name, names)!r}" if names else "it has no ranges"
            warn(f"the session has no range named {name[:_CHARACTERS]!r}: {instead}")


def nearest_name(name: str, names: Collection[str]) -> str:
    """One that holds the name comes first, as `## backward ##` does for `backward`."""
    wanted = name[:_CHARACTERS].casefold()
    matcher = difflib.SequenceMatcher(b=wanted)

    def likeness(other: str) -> float:
        matcher.set_seq1(other[:_CHARACTERS].casefold())
        return matcher.ratio()

    candidates = [other for other in names if wanted in other.casefold()] or names
    alike_in_length = heapq.nsmallest(_MOST_COMPARED, candidates, key=lambda it: (abs(len(it) - len(name)), it))
    return max(alike_in_length, key=likeness)[:_CHARACTERS]
