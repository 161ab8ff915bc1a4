"""An argument that names a session: by its path, or by its name in a daemon's store."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from optap.sinks.terminal.messages import say


class SessionPath(click.Path):
    def __init__(self) -> None:
        super().__init__(path_type=Path, readable=False)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        given = os.fsdecode(super().convert(value, param, ctx))
        return Path(given) if ctx and ctx.resilient_parsing else find_session(os.fsdecode(value)) or Path(given)


def find_session(name: str) -> Path | None:
    """Whatever is in the working directory comes first, and `./NAME` is always a path."""
    if not name or "/" in name or os.path.lexists(name):
        return None
    from optap.daemon.finding import stored_session

    with suppress(RuntimeError):  # a user with no home has no store
        if found := stored_session(name):
            say(f"reading {found}")
            return found
    return None


def titles(*paths: Path) -> list[str]:
    """The last part of each path, unless those are alike."""
    names = [path.absolute().name if path.name != ".." else path.resolve().name for path in paths]
    return names if len(set(names)) == len(names) else [*map(str, paths)]
