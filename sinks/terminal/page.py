"""Prose for people, wrapped to the terminal."""

from __future__ import annotations

import os
from typing import IO

from rich.console import Console
from rich.text import Text

from optap.util.text import encodable, printable

_NARROWEST = 40


def console_for(file: IO[str], pipe_width: int) -> Console:
    """As wide as COLUMNS says, or else as the terminal."""
    has_width = file.isatty() or os.environ.get("COLUMNS", "").isdecimal()
    return Console(file=file, width=None if has_width else pipe_width, highlight=False, emoji=False)


class Page:
    def __init__(self, file: IO[str], *, pipe_width: int = 80, widest: int = 100) -> None:
        self._console = console_for(file, pipe_width)
        self._width = max(_NARROWEST, min(self._console.width, widest))

    def write(self, text: str = "", style: str = "", *, lead: str = "", note: str = "", wrap: bool = True) -> None:
        """The lead goes in the margin of the first line. Paths and commands stay whole, so that they can be copied."""
        text = encodable(printable(text), self._console.encoding)
        body = Text.assemble((text, style), (note and f" {note}", "dim"))
        for number, line in enumerate(body.wrap(self._console, self._width - len(lead)) if wrap else [body]):
            line.rstrip()
            self._console.print(Text.assemble((" " * len(lead) if number else lead, "cyan"), line), soft_wrap=True)
