"""Preloads the watcher, and lists the variables that it carries to every descendant. settings.c reads the list."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable, MutableMapping
from contextlib import suppress
from pathlib import Path

from optap.collectors.hijack.processes import seccomp_level
from optap.collectors.probe.compiler import CARRIED_VARIABLE, BuildError, build_library

_FOLDER = Path(__file__).parent
_SOURCES = [*sorted(_FOLDER.glob("*.c")), _FOLDER.parent / "interpose/tables.c"]
_FLAGS = ["-nostdlib", "-fno-stack-protector", "-U_FORTIFY_SOURCE", "-lgcc"]
_SEPARATOR = "\x1f"

# The watcher gives this default too, but a program's own defaults replace the watcher's.
_ASAN_OPTION = "verify_asan_link_order=0"
# How an item of each of these lists is marked. A tap that adds to one puts its library first.
_LISTS = {"LD_PRELOAD": "0", "LD_AUDIT": "1", "ASAN_OPTIONS": "2", "OPENCL_LAYERS": "FOPENCL_LAYERS"}
# What users set for the probes.
_CHOICES = ("OPTAP_ASCEND_TIMING", "OPTAP_CUPTI", "OPTAP_ROCPROFILER", "OPTAP_WERROR")


def preload_watcher(environment: MutableMapping[str, str], names: Iterable[str], runtimes: Iterable[str]) -> None:
    """A descendant that lacks any of the variables `names` gets them back when it loads one of `runtimes`."""
    for_loader = {"LD_PRELOAD": str(build_watcher()), "ASAN_OPTIONS": _ASAN_OPTION}
    settings = [f"{_LISTS[name]}={item}" for name, item in for_loader.items()]
    settings.append(f"DOPTAP_RUNTIMES={' '.join(runtimes)}")
    settings.append(f"DOPTAP_SECCOMP={seccomp_level()}")
    for name in dict.fromkeys([*names, *_CHOICES]):
        if (value := environment.get(name)) is not None and _SEPARATOR not in value:
            settings.append(f"{_LISTS[name]}={value.split(':')[0]}" if name in _LISTS else f"D{name}={value}")
    environment[CARRIED_VARIABLE] = _SEPARATOR.join(settings)
    for name, item in for_loader.items():
        environment[name] = f"{environment[name]}:{item}" if name in environment else item


def watch_this_process() -> None:
    """For a running process that got its environment late: hooks the runtimes that it has loaded, and later ones.

    Function pointers that the program has already looked up stay unhooked.
    """
    with suppress(BuildError, OSError):  # a tap finds its hooks missing, if its runtime is there
        ctypes.CDLL(str(build_watcher()), os.RTLD_GLOBAL)


def build_watcher() -> Path:
    return build_library("watcher", _SOURCES, _FLAGS)
