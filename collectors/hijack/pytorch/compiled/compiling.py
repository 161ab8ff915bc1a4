"""Makes each compilation by torch.compile one op and one range, and notes which regions are an optimizer's step."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from types import ModuleType
from typing import Any

from .. import loop
from ..patching import Undo, begin_range, load_core, wrap
from .compilations import record_backward

_COMPILING = b"torch.compile: compiling"


def mark_compilations(callback: ModuleType) -> Undo:
    """Registers no callback, which torch.compiler.reset() would remove."""
    handler, core, undo = getattr(callback, "CompilationCallbackHandler", None), load_core(), ExitStack()
    watched_tracers: set[ModuleType] = set()

    def begin(install: Callable[..., AbstractContextManager[Any]], /, *arguments: Any, **keywords: Any) -> ExitStack:
        """PyTorch enters the result at once."""
        # Not yet imported when this hook was set.
        if (tracer := sys.modules.get("torch._dynamo.symbolic_convert")) and tracer not in watched_tracers:
            watched_tracers.add(tracer)
            undo.callback(_find_optimizer_regions(tracer))
        with ExitStack() as compiling:
            compiling.callback(core.optap_end, begin_range(core, _COMPILING))
            triggers = [getattr(each, "name", "") for each in arguments]
            if "LAZY_BACKWARD" in triggers:
                compiling.callback(record_backward, str(arguments[-1]), time.monotonic_ns())
            # A CUDA graph is recorded from real ops, and its kernels are theirs.
            records_graph = "CUDAGRAPH_RECORDING" in triggers
            if (probe := loop.probe) and not records_graph:
                compiling.callback(probe.optap_torch_end_compiling, probe.optap_torch_begin_compiling(_COMPILING))
            compiling.enter_context(install(*arguments, **keywords))
            return compiling.pop_all()

    undo.callback(wrap(handler, "install_callbacks", begin))
    return undo.close


def _find_optimizer_regions(tracer: ModuleType) -> Undo:
    """Dynamo makes a translator for the frame that it compiles, at each attempt, and for each call that it inlines.

    It mostly splits a step in several regions. The one that runs `step` knows the optimizer, and the one that would
    have run the hooks ends the step, even where `step` itself has fallen back to running eagerly.
    """
    torch = sys.modules["torch"]
    optimizer = 0

    def note_frame(initialize: Callable[..., None], translator: Any, /, *arguments: Any, **keywords: Any) -> None:
        nonlocal optimizer
        initialize(translator, *arguments, **keywords)
        code, is_outermost = getattr(translator, "f_code", None), isinstance(translator, tracer.InstructionTranslator)
        if is_outermost:
            owner = getattr(translator, "f_locals", {}).get("self")
            is_step = getattr(code, "co_name", "") == "step" and issubclass(type(owner), torch.optim.Optimizer)
            optimizer = id(owner) if is_step else 0
        ends_step = code is loop.step_hook_code
        if loop.probe and (is_outermost or ends_step):
            name = f"Torch-Compiled Region: {torch._guards.CompileContext.current_compile_id()}"
            loop.probe.optap_torch_describe_region(name.encode(), optimizer, ends_step)

    return wrap(getattr(tracer, "InstructionTranslatorBase", None), "__init__", note_frame)
