"""Tells which frame of a stack is the innermost one in the program's own code."""

from __future__ import annotations

import re
from collections.abc import Sequence

from optap.util.stacks import Site, is_own, package_of

_RUNPY = re.compile(r"<frozen runpy>|.*/runpy\.py$")
_CONSOLE_SCRIPT = re.compile(r".*/bin/[^/.]+$")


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
            if is_own(stack[place].file):
                return place
        for place in places:
            file = stack[place].file
            if file == "<string>" or (
                (package := package_of(file)) and (package == started or package in self._programs)
            ):
                return place  # "<string>" is python -c, but also the methods that dataclasses makes
        return None

    def _installed_program(self, stack: Sequence[Site]) -> str | None:
        """The package that `python -m`, a console script or a path into site-packages started."""
        root = stack[0]
        if not (_RUNPY.match(root.file) or (root.function == "<module>" and _is_entry(root.file))):
            return None
        for site in stack[bool(_CONSOLE_SCRIPT.match(root.file)) :]:
            if package := package_of(site.file):
                if package != "torch":  # torchrun starts the program, and is not it
                    self._programs.add(package)
                return package
            if is_own(site.file):
                break
        return None


def _is_entry(file: str) -> bool:
    return bool(_CONSOLE_SCRIPT.match(file) or package_of(file))
