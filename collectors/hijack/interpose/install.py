"""Gets a runtime's hooks, written with hook.h, into a program. hip/tap.py shows how a tap uses this."""

from __future__ import annotations

import ctypes
import os
from collections.abc import MutableMapping, Sequence
from contextlib import suppress
from pathlib import Path

from optap.collectors.probe.compiler import build_library

_FOLDER = Path(__file__).parent
_HOOKS_VARIABLE = "OPTAP_HOOKS"
_SOURCES = sorted(_FOLDER.glob("*.c"))


def interpose(
    environment: MutableMapping[str, str],
    core: Path,
    name: str,
    sources: Sequence[Path],
    *,
    libraries: Sequence[str],
    flags: Sequence[str] = (),
) -> Path:
    """Builds the hooks in `sources`, and has the watcher put them on each of `libraries` that the program loads.

    `libraries` are file names or sonames, in which `*` matches anything. Returns the hook library, which a
    runtime may also be told to load as a tool: it is then still one copy, with one state.
    """
    hooks = build_library(name, [*sources, *_SOURCES], [f"-I{_FOLDER}", "-fexceptions", str(core), *flags])
    load_with(environment, libraries, hooks)
    return hooks


def load_with(environment: MutableMapping[str, str], libraries: Sequence[str], hooks: Path) -> None:
    """Has the watcher load `hooks`, and call its `optap_bind_hooks`, when one of `libraries` arrives."""
    patterns = " ".join(libraries)
    others = [entry for entry in _entries(environment) if not entry.startswith(f"{patterns}=")]
    environment[_HOOKS_VARIABLE] = ":".join([*others, f"{patterns}={hooks}"])


def named_hooks(environment: MutableMapping[str, str], libraries: Sequence[str]) -> str | None:
    """The path of the hook library that `environment` has for `libraries`."""
    entries = (entry.partition("=") for entry in _entries(environment))
    return next((hooks for patterns, _, hooks in entries if patterns == " ".join(libraries)), None)


def loaded_hooks(libraries: Sequence[str]) -> ctypes.CDLL | None:
    """The hook library for `libraries`, if this process has had cause to load it."""
    hooks = named_hooks(os.environ, libraries)
    return loaded_library(hooks) if hooks else None


def loaded_library(name: str) -> ctypes.CDLL | None:
    with suppress(OSError):
        return ctypes.CDLL(name, os.RTLD_NOLOAD)
    return None


def _entries(environment: MutableMapping[str, str]) -> list[str]:
    return environment[_HOOKS_VARIABLE].split(":") if environment.get(_HOOKS_VARIABLE) else []
