"""How Python code in the profiled program tells the user something: through optap, not on its stderr."""

from __future__ import annotations

import ctypes
import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from .compiler import CORE_VARIABLE
from .settings import settings

RINGS_VARIABLE = "OPTAP_RINGS"
SIMULATED_NPU = "torch_npu"  # a "framework" message, left only on the simulated runtime

_LONGEST = 1000


def leave_message(kind: str, message: str, environment: Mapping[str, str] = settings) -> None:
    """A "warning" is kept in the session, a "notice" only shown, and "unrecorded" is as optap_warn_unrecorded."""
    with suppress(KeyError, OSError):
        address, core = os.fsencode(environment[RINGS_VARIABLE]), ctypes.CDLL(environment[CORE_VARIABLE])
        core.optap_post(address, kind.encode(), _encode(message))


def remember(key: str, fact: str) -> None:
    """For the session's other processes, as far as they can reach its folder."""
    with suppress(KeyError, OSError, ValueError):
        _link(key).symlink_to(os.fsdecode(_encode(fact)))  # making a link is atomic


def recall(key: str) -> str | None:
    with suppress(KeyError, OSError, ValueError):
        return os.readlink(_link(key))  # noqa: PTH115 - it is no path
    return None


def _encode(text: str) -> bytes:
    return text.encode(errors="backslashreplace")[:_LONGEST]


def _link(key: str) -> Path:
    return Path(settings[RINGS_VARIABLE]).with_name(f"fact-{hashlib.sha256(_encode(key)).hexdigest()[:16]}")
