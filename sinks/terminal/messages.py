"""optap's own words, which go to stderr so that stdout stays the program's or the report's."""

from __future__ import annotations

import sys
from contextlib import suppress

from optap.util.text import printable


def say(message: str) -> None:
    with suppress(OSError, ValueError):  # a closed stderr must not change the exit status
        if sys.stderr:
            sys.stderr.write(f"optap: {printable(message)}\n")
            sys.stderr.flush()
