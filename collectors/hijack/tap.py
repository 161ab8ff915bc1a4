"""What each hijacked framework or runtime provides."""

from __future__ import annotations

from collections.abc import MutableMapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple, Protocol

from optap.plugins import Options


class Diagnosis(NamedTuple):
    found: bool
    hooking: bool | None  # None when there was nothing to try it on
    detail: str  # what was found and tried, and the remedy if it does not work


class Tap(Protocol):
    name: str

    @property
    def libraries(self) -> Sequence[str]:
        """The files that show that a process uses it. A `*` matches anything."""

    def prepare(self, environment: MutableMapping[str, str], core: Path, options: Options) -> None:
        """Edits the environment of a program about to start.

        Raises BuildError if it cannot be tapped, and OptapError for options that make no sense.
        """

    def attach(self, options: Options) -> AbstractContextManager[object]:
        """Taps the calling process, which got that environment late, or leaves a warning with the remedy."""

    def diagnose(self) -> Diagnosis:
        """For `optap doctor`. Loads the runtime only in a child process: see trial.py."""


def prepend(environment: MutableMapping[str, str], variable: str, entry: Path) -> None:
    """Puts `entry` first in a colon-separated list, and keeps what the user had there."""
    others = (
        [item for item in environment[variable].split(":") if item != str(entry)] if environment.get(variable) else []
    )
    environment[variable] = ":".join([str(entry), *others])
