"""Gives Transformers' `generate` its steps. Sampling, beam search and assisted decoding all begin and end alike."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType, ModuleType
from typing import Any

from . import loop
from .patching import Undo, wrap

_Sizes = Callable[[tuple[Any, ...], dict[str, Any]], int]
_LENGTH_BITS = 24  # as in step.h


def end_steps_at_tokens(generation: ModuleType) -> Undo:
    """A call begins by choosing its mode, before any encoder runs. A step ends when it has asked whether to stop."""
    is_traced = getattr(sys.modules.get("torch.compiler"), "is_dynamo_compiling", None)
    if is_traced is None:
        return lambda: None

    def then_note(event: int, sizes: _Sizes) -> Callable[..., Any]:
        def call(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
            answer = function(*arguments, **keywords)
            # torch.compile cannot trace a foreign call.
            if not is_traced() and loop.probe and not _is_drafting():
                loop.probe.optap_torch_note_loop(event, sizes(arguments, keywords))
            return answer

        return call

    undo = ExitStack()
    for owner, method, around in (
        ("GenerationConfig", "get_generation_mode", then_note(loop.REQUEST, lambda *_: 0)),
        ("GenerationMixin", "_prepare_generated_length", then_note(loop.PROMPT, _prompt_sizes)),
        ("StoppingCriteriaList", "__call__", then_note(loop.TOKEN, _sequence_length)),
    ):
        undo.callback(wrap(getattr(generation, owner, None), method, around))
    return undo.close


def _is_drafting() -> bool:
    """An assistant model has `generate` calls of its own, inside each step of the request."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "get_candidates":
        frame = frame.f_back
    return frame is not None


def _prompt_sizes(_arguments: tuple[Any, ...], keywords: dict[str, Any]) -> int:
    shape: tuple[int, ...] = getattr(keywords.get("inputs_tensor"), "shape", ())
    if len(shape) < 2:
        return 0
    is_text = keywords.get("model_input_name") in ("input_ids", "inputs_embeds")
    # With an encoder, or a prompt of embeddings, the sequence that grows is not the prompt.
    return int((shape[0] << _LENGTH_BITS | shape[1] * is_text) << _LENGTH_BITS | keywords.get("input_ids_length", 0))


def _sequence_length(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> int:
    shape: tuple[int, ...] = getattr(arguments[1] if len(arguments) > 1 else keywords.get("input_ids"), "shape", ())
    return int(shape[1]) if len(shape) > 1 else 0
