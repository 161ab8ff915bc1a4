"""Prose for people, wrapped to the terminal."""

from __future__ import annotations

from typing import IO

from rich.console import Console
from rich.text import Text

from optap.util.text import printable

_NARROWEST = 40


class Page:
    def __init__(self, file: IO[str], *, pipe_width: int = 80, widest: int = 100) -> None:
        self._console = Console(file=file, width=None if file.isatty() else pipe_width, highlight=False, emoji=False)
        self._width = max(_NARROWEST, min(self._console.width, widest))

    def write(self, text: str = "", style: str = "", *, lead: str = "", note: str = "", wrap: bool = True) -> None:
        """The lead goes in the margin of the first line. Paths and commands stay whole, so that they can be copied."""
        text = printable(text).encode(self._console.encoding, "replace").decode(self._console.encoding)
        body = Text.assemble((text, style), (note and f" {note}", "dim"))
        for number, line in enumerate(body.wrap(self._console, self._width - len(lead)) if wrap else [body]):
            line.rstrip()
            self._console.print(Text.assemble((" " * len(lead) if number else lead, "cyan"), line), soft_wrap=True)
