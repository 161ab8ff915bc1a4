"""What the hooks on Python functions share."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

from ...probe.compiler import CORE_VARIABLE
from ...probe.settings import settings

Undo = Callable[[], None]

_OWN_FOLDER = __file__.rpartition(os.sep)[0] + os.sep


def load_core() -> ctypes.CDLL:
    core = ctypes.PyDLL(settings[CORE_VARIABLE])  # its calls are shorter than giving up the GIL
    core.optap_intern.argtypes = [ctypes.c_char_p, ctypes.c_size_t]
    core.optap_begin_vital_range.restype = ctypes.c_void_p
    core.optap_has_budget.restype = ctypes.c_bool
    core.optap_end.argtypes = [ctypes.c_void_p]
    return core


def begin_range(core: ctypes.CDLL, name: bytes) -> int | None:
    """Returns what `core.optap_end` takes. It explains a wait, so a budget does not leave it out."""
    scope: int | None = core.optap_begin_vital_range(core.optap_intern(name, len(name)))
    return scope


def wrap(owner: object, name: str, around: Callable[..., Any]) -> Undo:
    """Sends calls of `owner.name` to `around`, with the original first. A release that lacks the name is left alone."""
    original = getattr(owner, name, None)
    if original is None:
        return lambda: None

    @functools.wraps(original)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        try:
            return around(original, *arguments, **keywords)
        except BaseException as error:  # from Python 3.11, this keeps the hook out of the traceback
            while (entry := error.__traceback__) and entry.tb_frame.f_code.co_filename.startswith(_OWN_FOLDER):
                error.with_traceback(entry.tb_next)  # a frozen dataclass would refuse an assignment
            raise

    setattr(owner, name, wrapper)
    return lambda: setattr(owner, name, original)
