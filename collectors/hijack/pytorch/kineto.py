"""Gives way to the program's own torch.profiler. CUPTI serves one tool, and the program's results come first."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .patching import Undo, wrap

CUDA_PROBE_VARIABLE = "OPTAP_CUDA_PROBE"


def yield_cupti_on_demand(torch: ModuleType) -> Undo:
    probe = os.environ.get(CUDA_PROBE_VARIABLE)
    if not (probe and torch.version.cuda):
        return lambda: None

    def yield_then_prepare(prepare: Callable[..., Any], config: Any, activities: Any, *more: Any, **named: Any) -> Any:
        if torch.profiler.ProfilerActivity.CUDA in activities:
            ctypes.CDLL(probe).optap_cuda_yield()
        return prepare(config, activities, *more, **named)

    return wrap(torch.autograd.profiler, "_prepare_profiler", yield_then_prepare)
