"""Steps from the ranges with which vLLM and SGLang label each pass of their model."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

_COUNT = r"([0-9]{1,12})(?![0-9])"
_SEQUENCES = rf"{_COUNT}(?:\([a-z]*{_COUNT}[^)]*\))?"  # and their tokens. Later figures in the brackets vary by version
_VLLM = re.compile(rf"execute_(?:[0-9]+_)?context_{_SEQUENCES}_generation_{_SEQUENCES}")
_SGLANG = re.compile(r"step\[(\w+)( [^\]]*)\]")
_SGLANG_FIELD = re.compile(rf" (\w+)={_COUNT}")
# The passes of a draft model are left to the step before.
_SGLANG_STAGES = {
    **dict.fromkeys(["extend", "prefill", "split_prefill"], "prefill"),
    **dict.fromkeys(["decode", "verify", "target_verify"], "decode"),
    "mixed": "mixed",
}
_LONGEST_GAP_NS = 10**9  # after a longer one the server had no request, or recording was paused


class StepLabel(NamedTuple):
    stage: str
    batch_size: int | None
    prompt_tokens: int | None
    new_tokens: int | None


def step_label(name: str) -> StepLabel | None:
    if found := _VLLM.fullmatch(name):
        prompts, decoded = int(found[1]), int(found[3])
        stage = "mixed" if prompts and decoded else "prefill" if prompts else "decode"
        prompt_tokens, new_tokens = (int(tokens) if tokens else None for tokens in (found[2], found[4]))
        return StepLabel(stage, prompts + decoded, prompt_tokens, new_tokens) if prompts or decoded else None
    if not (found := _SGLANG.fullmatch(name)) or (mode := found[1].lower()) not in _SGLANG_STAGES:
        return None
    stage, fields = _SGLANG_STAGES[mode], {key: int(count) for key, count in _SGLANG_FIELD.findall(found[2])}

    def first(*keys: str) -> int | None:
        return next((fields[key] for key in keys if key in fields), None)

    prompt_tokens = 0 if stage == "decode" else first("toks", "ext", "c_sq")
    new_tokens = 0 if stage == "prefill" else first("bs") if mode == "decode" else first("dec", "g_sq")
    return StepLabel(stage, first("bs"), prompt_tokens, new_tokens)


class LabelledRange(NamedTuple):
    start_ns: int
    duration_ns: int
    label: StepLabel

    @property
    def end_ns(self) -> int:
        return self.start_ns + self.duration_ns


class LabelledSteps:
    """One process's. A label covers only the model, so its step goes on through sampling and scheduling to the next.

    But a server may have waited for the request of a prefill, so the time before one is in no step.
    """

    def __init__(self, first_number: int = 0) -> None:
        self._number = first_number
        self._held: LabelledRange | None = None

    def follow(self, ranges: Iterable[LabelledRange], *, final: bool = False) -> dict[str, Any]:
        """The columns of the steps that these ranges complete."""
        steps = []
        for latest in sorted(ranges, key=lambda it: it.start_ns):
            held, self._held = self._held, latest
            if held and latest.start_ns < held.end_ns:  # one pass with two labels
                self._held = max(held, latest, key=lambda it: it.duration_ns)
            elif held:
                goes_on = latest.label.stage != "prefill" and latest.start_ns - held.end_ns < _LONGEST_GAP_NS
                steps.append(held._replace(duration_ns=latest.start_ns - held.start_ns) if goes_on else held)
        if final and self._held:
            steps.append(self._held)
            self._held = None
        self._number += len(steps)
        return {
            "step": [*range(self._number - len(steps), self._number)],
            "start_ns": [step.start_ns for step in steps],
            "duration_ns": [step.duration_ns for step in steps],
            "source": "label",
            **{name: [getattr(step.label, name) for step in steps] for name in StepLabel._fields},
        }
