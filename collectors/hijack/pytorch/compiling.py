"""Puts a range around each compilation by torch.compile, whose ops are traces and whose time is in no op."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from .patching import Undo, begin_range, load_core, wrap

_COMPILE_RANGE = b"torch.compile: compiling"


def mark_compilations(callback: ModuleType) -> Undo:
    """Registers no callback, which torch.compiler.reset() would remove."""
    handler, core, undo = getattr(callback, "CompilationCallbackHandler", None), load_core(), ExitStack()
    scopes: list[int | None] = []

    def begin(run_callbacks: Callable[..., None], /, *arguments: Any, **keywords: Any) -> None:
        scopes.append(begin_range(core, _COMPILE_RANGE))
        run_callbacks(*arguments, **keywords)

    def end(run_callbacks: Callable[..., None], /, *arguments: Any, **keywords: Any) -> None:
        if scopes:
            core.optap_end(scopes.pop())
        run_callbacks(*arguments, **keywords)

    if hasattr(handler, "install_callbacks"):  # before it, a compilation could begin and never end
        undo.callback(wrap(handler, "run_start_callbacks", begin))
        undo.callback(wrap(handler, "run_end_callbacks", end))
    return undo.close
