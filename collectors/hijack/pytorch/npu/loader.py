"""Builds the hooks against the program's own torch_npu, and switches them on."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType

from ....probe.compiler import CORE_VARIABLE, BuildError, build_library
from ....probe.messages import SIMULATED_NPU, leave_message, recall, remember
from ....probe.settings import settings
from ..loader import build_probe, compiler_flags
from ..patching import Undo
from .mstx import record_mstx

_FOLDER = Path(__file__).parent


def follow_torch_npu(torch: ModuleType, torch_npu: ModuleType) -> Undo:
    """Each part that cannot work says so, and the others go on."""
    undo = ExitStack()
    if "OPTAP_ASCEND_MODEL" in os.environ:  # the simulated runtime is in place
        leave_message("framework", SIMULATED_NPU)

    def attempt(loss: str, part: Callable[[], object]) -> None:
        key = f"{torch_npu.__file__}: {loss}"
        if not (failure := recall(key)):  # or every loader worker would wait for the same failure
            try:
                part()
            except Exception as error:
                remember(key, failure := f"{loss}: {error}")
        if failure:
            leave_message("warning", failure)

    attempt(
        "kernels from torch_npu's task queue have no PyTorch op",
        lambda: undo.callback(_follow_queues(torch, torch_npu)),
    )
    attempt("the memory of NPU tensors is not recorded", lambda: _read_allocator(torch, torch_npu))
    if mstx := getattr(getattr(torch_npu, "_C", None), "_mstx", None):
        undo.callback(record_mstx(mstx))
    return undo.close


def _follow_queues(torch: ModuleType, torch_npu: ModuleType) -> Undo:
    tables = build_library("virtual-table", [_FOLDER / "virtual_table.c", _FOLDER.parents[1] / "interpose/tables.c"])
    hooks = _load(torch, torch_npu, "queue", "-fno-access-control", str(tables))
    hooks.optap_npu_follow_queues.restype = hooks.optap_npu_await_queues.restype = ctypes.c_bool
    if not hooks.optap_npu_follow_queues():
        raise BuildError(f"the queue of torch_npu {torch_npu.__version__} could not be hooked")

    def await_queues() -> None:
        if not hooks.optap_npu_await_queues():
            leave_message("warning", "the last ops have no kernels: torch_npu's task queue stood still for 5 s")

    return await_queues


def _read_allocator(torch: ModuleType, torch_npu: ModuleType) -> None:
    probe = ctypes.CDLL(str(build_probe(torch, settings[CORE_VARIABLE])))
    reader = _load(torch, torch_npu, "allocator")
    probe.optap_torch_read_levels_with(reader.optap_npu_read_levels)
    listeners = probe.optap_torch_note_block, probe.optap_torch_note_failure
    torch_npu.npu._lazy_call(lambda: reader.optap_npu_follow_blocks(*listeners))


def _load(torch: ModuleType, torch_npu: ModuleType, name: str, *more_flags: str) -> ctypes.CDLL:
    root = _root(torch_npu)
    flags = [
        *compiler_flags(torch),
        # With -isystem, another acl.h on CPATH would come first. So their warnings are silenced another way.
        *(f"-I{root / 'include'}", f"-I{root / 'include/third_party/acl/inc'}", "-w"),
        *more_flags,
        settings[CORE_VARIABLE],
        *(f"-L{root / 'lib'}", "-ltorch_npu", "-lc10"),
    ]
    notice = f"building the probe for the {name} of torch_npu {torch_npu.__version__}; this is done once"
    library = build_library(
        f"npu-{name}",
        [_FOLDER / f"{name}.cpp"],
        flags,
        depends_on=f"{torch.__version__} {torch_npu.__version__} {(root / 'lib/libtorch_npu.so').stat().st_size}",
        before_compiling=lambda: leave_message("notice", notice),
    )
    return ctypes.CDLL(str(library))


def _root(torch_npu: ModuleType) -> Path:
    return Path(str(torch_npu.__file__)).parent
