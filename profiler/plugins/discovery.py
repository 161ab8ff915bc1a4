"""Finds the installed collectors, importers and sinks by their entry points."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import Any

from optap.errors import OptapError, OptapWarning
from optap.plugins import FAILURES, Collector, Importer, Sink, blame
from optap.plugins.guard import guarded


def collectors() -> list[type[Collector]]:
    entries = enumerate(_entries("optap.collectors").items())
    return [entry.load() if _is_ours(entry) else guarded(name, entry, place) for place, (name, entry) in entries]


def importer(paths: Sequence[Path]) -> Importer:
    """Ours is asked last. It takes whatever is left, and says why it cannot read that."""
    for name, entry in reversed(_entries("optap.importers").items()):
        try:
            candidate: type[Importer] = entry.load()
            is_chosen = candidate.recognizes(paths)
        except FAILURES as error:
            warnings.warn(f"the {name} importer failed and is passed over: {blame(error)}", OptapWarning, 1)
            continue
        if is_chosen:
            return candidate(paths)
    raise OptapError(f"no importer reads {paths[0]}")


def sinks() -> dict[str, Callable[[Path], Sink]]:
    """Each is imported when it is opened, so that a broken package fails as a broken sink does."""
    return {name: functools.partial(_open_sink, entry) for name, entry in _entries("optap.sinks").items()}


def simulator() -> Any:
    """The class of a simulated device. It is optap's own, and lies in a layer above the analyses that ask for it."""
    return _entries("optap.simulator")["device"].load()


def of_other_packages() -> dict[str, EntryPoint]:
    """By titles such as "toy collector"."""
    entries = (
        (kind, *named) for kind in ("collector", "sink", "importer") for named in _entries(f"optap.{kind}s").items()
    )
    return {f"{name} {kind}": entry for kind, name, entry in entries if not _is_ours(entry)}


def _open_sink(entry: EntryPoint, directory: Path) -> Sink:
    sink: Sink = entry.load()(directory)
    return sink


@functools.cache
def _installed() -> Any:
    """Read once: it opens a file for every package in the environment."""
    installed = entry_points()
    if not any(map(_is_ours, installed.select(group="optap.collectors"))):
        raise OptapError("optap's entry points were not found: install it with pip")
    return installed


def _entries(group: str) -> dict[str, EntryPoint]:
    """Ours come first, so that no other package can take the name of one."""
    found: dict[str, EntryPoint] = {}
    for entry in sorted(_installed().select(group=group), key=_is_ours, reverse=True):
        found[f"{entry.module}.{entry.name}" if entry.name in found else entry.name] = entry
    return found


def _is_ours(entry: EntryPoint) -> bool:
    return entry.module.startswith("optap.")
