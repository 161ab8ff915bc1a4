"""Builds backend.cpp against the program's own PyTorch, and calls it."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from ...hijack.pytorch.loader import compiler_flags
from ...hijack.pytorch.patching import load_core
from ...probe.compiler import CORE_VARIABLE, build_library
from ...probe.messages import leave_message


def _load() -> ctypes.CDLL:
    notice = f"building the simulated GPU for PyTorch {torch.__version__}; this takes about 30 s, once"
    path = build_library(
        "simulated-gpu",
        [Path(__file__).with_name("backend.cpp")],
        [*compiler_flags(torch), "-O1", os.environ[CORE_VARIABLE], "-ltorch_cpu", "-lc10"],
        depends_on=f"{torch.__version__} {torch.version.git_version}",
        before_compiling=lambda: leave_message("notice", notice),
    )
    loaded = ctypes.PyDLL(str(path))
    loaded.optap_cuda_begin.restype = ctypes.c_void_p
    loaded.optap_cuda_is_placeholder.restype = ctypes.c_bool
    return loaded


library, _core = _load(), load_core()
_core.optap_begin_op.restype = ctypes.c_void_p


def handle(owner: torch.UntypedStorage | torch.Generator) -> ctypes.c_void_p:
    return ctypes.c_void_p(owner._cdata)


def tensors_in(arguments: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]


def keep(tensor: torch.Tensor) -> torch.Tensor:
    """For a result of `emulating` that the device would write to its memory."""
    library.optap_cuda_count(handle(tensor.untyped_storage()))
    return tensor


@contextmanager
def emulating(call: str = "optap::emulation") -> Iterator[ctypes.c_void_p]:
    """The block's time is not the program's. Its ops launch nothing, and their results take no device memory."""
    opened = ctypes.c_void_p(library.optap_cuda_begin(call.encode()))
    try:
        yield opened
    finally:
        library.optap_cuda_end(opened)


@contextmanager
def launching(kernel: str, work: Callable[[], str], *, is_collective: bool = False) -> Iterator[None]:
    """The block emulates one kernel. `work` then gives what the collector needs to cost it."""
    with emulating("cudaLaunchKernel") as call:
        yield
        library.optap_cuda_launch(call, kernel.encode(), work().encode(), is_collective)


@contextmanager
def as_op(name: bytes) -> Iterator[None]:
    """Records the block as one op. The timeline replaces its time if it is built in, or a graph's launch."""
    scope = _core.optap_begin_op(_core.optap_intern(name, len(name)), 0, ctypes.c_int64(-1))
    try:
        yield
    finally:
        _core.optap_end(scope)
