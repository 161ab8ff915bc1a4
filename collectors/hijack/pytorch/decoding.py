"""Gives Transformers' `generate` its steps. Sampling, beam search and assisted decoding all begin and end alike."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import ModuleType
from typing import Any

from . import loop
from .patching import Undo, wrap


def end_steps_at_tokens(stopping_criteria: ModuleType) -> Undo:
    """A call begins by choosing its mode, before any encoder runs. A step ends when it has asked whether to stop."""
    is_traced = getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", None)
    if is_traced is None:
        return lambda: None

    def then_note(event: int) -> Callable[..., Any]:
        def call(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            answer = function(*arguments, **keywords)
            if not is_traced() and loop.probe:  # torch.compile cannot trace a foreign call
                loop.probe.optap_torch_note_loop(event, 0)
            return answer

        return call

    undo = ExitStack()
    undo.callback(wrap(getattr(stopping_criteria, "StoppingCriteriaList", None), "__call__", then_note(loop.TOKEN)))
    with suppress(ImportError, AttributeError):
        configuration = importlib.import_module("transformers.generation.configuration_utils").GenerationConfig
        undo.callback(wrap(configuration, "get_generation_mode", then_note(loop.REQUEST)))
    return undo.close
