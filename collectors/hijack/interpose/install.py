"""Gets a runtime's hooks, written with hook.h, into a program. hip/tap.py shows how a tap uses this."""

from __future__ import annotations

import ctypes
import os
from collections.abc import MutableMapping, Sequence
from contextlib import suppress
from pathlib import Path

from optap.collectors.probe.compiler import CACHE_VARIABLE, BuildError, build_library

_FOLDER = Path(__file__).parent
_HOOKS_VARIABLE = "OPTAP_HOOKS"
_SOURCES = sorted(set(_FOLDER.glob("*.c")) - {_FOLDER / "watcher.c"})
_WATCHER_FLAGS = ["-nostdlib", "-fno-stack-protector", "-U_FORTIFY_SOURCE", "-lgcc"]
_ASAN_OPTION = "verify_asan_link_order=0"


def interpose(
    environment: MutableMapping[str, str],
    core: Path,
    name: str,
    sources: Sequence[Path],
    *,
    libraries: Sequence[str],
    flags: Sequence[str] = (),
) -> Path:
    """Builds the hooks in `sources`, and has them put on each of `libraries` that the program loads.

    `libraries` are file names or sonames, in which `*` matches anything. Returns the hook library, which a
    runtime may also be told to load as a tool: it is then still one copy, with one state.
    """
    watcher = _build_watcher()
    if any(separator in str(watcher) for separator in " :$"):
        raise BuildError(
            f"the loader cannot preload from {str(watcher.parent)!r}: "
            f"set {CACHE_VARIABLE} to a folder with no space, colon or $ in its path"
        )
    hooks = build_library(name, [*sources, *_SOURCES], [f"-I{_FOLDER}", "-fexceptions", str(core), *flags])
    patterns = " ".join(libraries)
    others = [entry for entry in _entries(environment, _HOOKS_VARIABLE) if not entry.startswith(f"{patterns}=")]
    environment[_HOOKS_VARIABLE] = ":".join([*others, f"{patterns}={hooks}"])
    # Last, since some preloaded libraries insist on being first.
    _append(environment, "LD_PRELOAD", str(watcher))
    # The watcher gives this default too, but a program's own defaults replace the watcher's.
    _append(environment, "ASAN_OPTIONS", _ASAN_OPTION)
    return hooks


def hook_this_process() -> None:
    """For a running process whose environment `interpose` has edited: hooks loaded runtimes and later ones.

    Function pointers that the program has already looked up stay unhooked.
    """
    if _HOOKS_VARIABLE in os.environ:
        with suppress(BuildError, OSError):  # the tap finds its hooks missing, if its runtime is there
            ctypes.CDLL(str(_build_watcher()), os.RTLD_GLOBAL)


def named_hooks(environment: MutableMapping[str, str], libraries: Sequence[str]) -> str | None:
    """The path of the hook library that `environment` has for `libraries`."""
    entries = (entry.partition("=") for entry in _entries(environment, _HOOKS_VARIABLE))
    return next((hooks for patterns, _, hooks in entries if patterns == " ".join(libraries)), None)


def loaded_hooks(libraries: Sequence[str]) -> ctypes.CDLL | None:
    """The hook library for `libraries`, if this process has had cause to load it."""
    hooks = named_hooks(os.environ, libraries)
    return loaded_library(hooks) if hooks else None


def loaded_library(name: str) -> ctypes.CDLL | None:
    with suppress(OSError):
        return ctypes.CDLL(name, os.RTLD_NOLOAD)
    return None


def _build_watcher() -> Path:
    return build_library("watcher", [_FOLDER / "watcher.c"], _WATCHER_FLAGS)


def _entries(environment: MutableMapping[str, str], variable: str) -> list[str]:
    return environment[variable].split(":") if environment.get(variable) else []


def _append(environment: MutableMapping[str, str], variable: str, entry: str) -> None:
    if entry not in (entries := _entries(environment, variable)):
        environment[variable] = ":".join([*entries, entry])
