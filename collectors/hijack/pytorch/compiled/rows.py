"""How the hooks on the compiler record a row, and stand down where its internals are not what they expect."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ....probe.messages import leave_message
from ..patching import load_core


def record_row(frame: str, **values: Any) -> None:
    load_core().optap_record_row(json.dumps([frame, values], separators=(",", ":")).encode())


def stand_down(missing: str) -> None:
    leave_message("warning", f"{missing} are not recorded, because this release of torch.compile differs inside")


@contextmanager
def or_without(missing: str) -> Iterator[None]:
    """Whatever goes wrong in here, the compilation goes on."""
    try:
        yield
    except Exception:
        stand_down(missing)
