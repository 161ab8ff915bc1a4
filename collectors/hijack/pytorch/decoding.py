"""Gives Transformers' `generate` its steps. Sampling, beam search and assisted decoding all end a round alike."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .patching import Undo, load_core, wrap

_DECODING_STEP = 2  # OPTAP_STEP_SOURCE_DECODING


def end_steps_at_tokens(stopping_criteria: ModuleType) -> Undo:
    """A step ends when the loop has asked whether to stop."""
    end_step, is_compiling = load_core().optap_step, getattr(sys.modules.get("torch.compiler"), "is_compiling", None)
    if is_compiling is None:
        return lambda: None

    def ask_then_end_step(ask: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        answer = ask(*arguments, **keywords)
        if not is_compiling():  # torch.compile cannot trace a foreign call
            end_step(_DECODING_STEP)
        return answer

    return wrap(getattr(stopping_criteria, "StoppingCriteriaList", None), "__call__", ask_then_end_step)
