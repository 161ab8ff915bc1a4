"""Gives way to the program's own torch.profiler where the hooks on libcupti cannot see it."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...probe.settings import settings
from .patching import Undo, wrap

CUDA_PROBE_VARIABLE = "OPTAP_CUDA_PROBE"


def yield_cupti_on_demand(torch: ModuleType) -> Undo:
    """For a build that has CUPTI linked in. Kineto may take it at the first profile, even one of the CPU alone."""
    probe = settings.get(CUDA_PROBE_VARIABLE)
    if not (probe and torch.version.cuda):
        return lambda: None

    def yield_then_prepare(prepare: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        subscribe = getattr(ctypes.CDLL(torch._C.__file__), "cuptiSubscribe", None)
        ctypes.CDLL(probe).optap_cuda_yield_unless_hooked(subscribe)
        return prepare(*arguments, **named)

    return wrap(torch.autograd.profiler, "_prepare_profiler", yield_then_prepare)


def is_profiling_with_kineto() -> bool:
    """Newer releases of Kineto do not subscribe, so CUPTI would let the probe take their buffers."""
    torch = sys.modules.get("torch")
    profiler = sys.modules.get("torch.autograd.profiler")
    if not (torch and profiler and torch.version.cuda) or "torch.profiler._cupti.monitor" in sys.modules:
        return False
    # A schedule that is warming up has CUPTI already, and shows only in the count of its steps.
    counts_steps = "ProfilerStep" in getattr(getattr(profiler, "KinetoStepTracker", None), "_step_dict", ())
    return counts_steps or bool(getattr(profiler, "_is_profiler_enabled", False))
