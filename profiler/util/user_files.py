"""The TOML files with which a user adds to optap's own data."""

from __future__ import annotations

import os
import tomllib
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any

from optap.errors import OptapError, describe


def own_path(name: str, variable: str) -> Path:
    """The file need not exist."""
    config = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))  # noqa: PTH111 - never raises
    return Path(os.environ.get(variable) or config / "optap" / name)


def own_file(name: str, variable: str) -> Path | None:
    """None if the user has none. One that the variable names must exist, which reading it will tell."""
    path = own_path(name, variable)
    return path if os.environ.get(variable) or os.path.exists(path) else None  # noqa: PTH110 - never raises


def read_toml(path: Path | Traversable) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_bytes().decode("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise OptapError(f"cannot read {path}: {describe(error)}") from None
