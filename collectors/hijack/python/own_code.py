"""Tells which frame of a stack is the innermost one in the program's own code."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import optap

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/([^/]+)")
_STANDARD_OR_GENERATED = re.compile(
    r".*/lib(64)?/python3\.?\d+t?(\.zip)?/"
    r"|.*/\w\w/c[a-z2-7]{51}\.py$"  # torch.compile's, wherever its cache is
    r"|<(?!stdin>|console>|(i?python-input|ipython)-)"
    r"|$"
)
_OPTAP = tuple(f"{folder}/" for folder in {Path(optap.__file__).parent, Path(__file__).parents[2]})
_RUNPY = re.compile(r"<frozen runpy>|.*/runpy\.py$")
_CONSOLE_SCRIPT = re.compile(r".*/bin/[^/.]+$")


class Site(NamedTuple):
    file: str
    line: int
    function: str


class OwnCode:
    """Remembers which installed packages were run as programs, since other threads' stacks do not show that."""

    def __init__(self) -> None:
        self._programs: set[str] = set()

    def innermost(self, stack: Sequence[Site]) -> int | None:
        """`stack` is outermost first. An installed program's frames count only where there is no better one."""
        started = self._installed_program(stack)
        is_launched = started is not None and not _RUNPY.match(stack[0].file)
        places = range(len(stack) - 1, 0 if is_launched else -1, -1)
        for place in places:
            if _is_own(stack[place].file):
                return place
        for place in places:
            file = stack[place].file
            if file == "<string>" or (
                (package := _package(file)) and (package == started or package in self._programs)
            ):
                return place  # "<string>" is python -c, but also the methods that dataclasses makes
        return None

    def _installed_program(self, stack: Sequence[Site]) -> str | None:
        """The package that `python -m`, a console script or a path into site-packages started."""
        root = stack[0]
        if not (_RUNPY.match(root.file) or (root.function == "<module>" and _is_entry(root.file))):
            return None
        for site in stack[bool(_CONSOLE_SCRIPT.match(root.file)) :]:
            if package := _package(site.file):
                if package != "torch":  # torchrun starts the program, and is not it
                    self._programs.add(package)
                return package
            if _is_own(site.file):
                break
        return None


def _is_entry(file: str) -> bool:
    return bool(_CONSOLE_SCRIPT.match(file) or _package(file))


@functools.lru_cache(4096)
def _package(file: str) -> str | None:
    return found[1] if (found := _INSTALLED.match(file)) and not file.startswith(_OPTAP) else None


@functools.lru_cache(4096)
def _is_own(file: str) -> bool:
    return not (file.startswith(_OPTAP) or _INSTALLED.match(file) or _STANDARD_OR_GENERATED.match(file))
