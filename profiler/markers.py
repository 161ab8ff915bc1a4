"""Ranges and steps that a program marks by itself. They do nothing unless it is being recorded."""

from __future__ import annotations

import ctypes
import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

from optap.util.text import to_bytes

CORE_VARIABLE = "OPTAP_PROBE_CORE"
_EXPLICIT_STEP = 1

Function = TypeVar("Function", bound=Callable[..., Any])


@functools.cache
def adopt_settings() -> None:
    """Under `optap run`, gets back from the watcher the variables that a parent process dropped."""
    if restore := getattr(ctypes.CDLL(None), "optap_restore_settings", None):
        restore.restype = ctypes.c_char_p
        for setting in restore().split(b"\x1f"):
            if setting.startswith(b"DOPTAP_"):
                os.environb.setdefault(*setting[1:].split(b"=", 1))


@functools.cache
def _load_core(path: str) -> ctypes.CDLL | None:
    try:
        core = ctypes.PyDLL(path)  # these calls are shorter than giving up the GIL
    except OSError:
        return None
    core.optap_intern.argtypes = [ctypes.c_char_p, ctypes.c_size_t]
    core.optap_intern.restype = ctypes.c_uint32
    core.optap_begin_range.argtypes = [ctypes.c_uint32]
    core.optap_begin_range.restype = ctypes.c_void_p
    core.optap_end.argtypes = [ctypes.c_void_p]
    return core


def _core() -> ctypes.CDLL | None:
    # torch.compile cannot trace a foreign call, and profiling must not change what it compiles.
    if "torch.compiler" in sys.modules and sys.modules["torch.compiler"].is_compiling():
        return None
    adopt_settings()
    path = os.environ.get(CORE_VARIABLE)
    return _load_core(path) if path else None


class range:
    """Records a block, or each call of a decorated function, as a row of the ``ranges`` frame."""

    def __init__(self, name: str) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a range's name must be a string, not {type(name).__name__}")
        self._name = name
        self._open: list[tuple[ctypes.CDLL, int | None] | None] = []

    def __enter__(self) -> None:
        core = _core()
        if core is None:
            self._open.append(None)
            return
        raw = to_bytes(self._name)
        self._open.append((core, core.optap_begin_range(core.optap_intern(raw, len(raw)))))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        begun = self._open.pop()
        if begun is not None:
            begun[0].optap_end(begun[1])

    def __call__(self, function: Function) -> Function:
        name = self._name

        def call(*arguments: Any, **keywords: Any) -> Any:
            with range(name):
                return function(*arguments, **keywords)

        async def call_and_await(*arguments: Any, **keywords: Any) -> Any:
            with range(name):
                return await function(*arguments, **keywords)

        wrapper = call_and_await if inspect.iscoroutinefunction(function) else call
        return cast(Function, functools.wraps(function)(wrapper))


def step() -> None:
    """Ends a step. A process that never calls this ends one each time its optimizer does."""
    core = _core()
    if core is not None:
        core.optap_step(_EXPLICIT_STEP)
