"""optap's own words, which go to stderr so that stdout stays the program's or the report's."""

from __future__ import annotations

import sys
from contextlib import suppress

from optap.util.text import printable


def say(*messages: str) -> None:
    with suppress(OSError, ValueError):  # a closed stderr must not change the exit status
        if sys.stderr:
            sys.stderr.writelines(f"optap: {printable(message)}\n" for message in messages)
            sys.stderr.flush()
