"""Starts the probes of the device runtimes that the program has loaded, as the taps do for `optap.profile()`."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any


def load_watcher(order: dict[str, Any]) -> ctypes.PyDLL:
    """It hooks the runtimes that are loaded, and so is told of them only if there are any."""
    if not order["runtimes"]:
        return ctypes.PyDLL(order["watcher"])
    with _exported("OPTAP_HOOKS", order["hooks"]):
        return ctypes.PyDLL(order["watcher"], os.RTLD_GLOBAL)


def follow_hooked_runtimes(order: dict[str, Any], core: ctypes.CDLL) -> Callable[[], None]:
    undo = ExitStack()
    hip, ascend = (_loaded(order["hook_libraries"].get(name)) for name in ("HIP", "Ascend"))
    if hip:
        hip.optap_hip_resume()
        undo.callback(hip.optap_hip_flush)
    if ascend:
        if _loaded("libmsprofiler.so"):
            ascend.optap_ascend_forgo_mspti()
        undo.callback(ascend.optap_ascend_flush)
    for name, hooks in (("HIP", hip), ("Ascend", ascend)):
        if name in order["runtimes"] and not hooks:
            core.optap_warn_unrecorded(f"{name} could not be hooked: start the program with `optap run`".encode())
    return undo.close


def follow_cuda(order: dict[str, Any]) -> Callable[[], object] | None:
    """None until the program has started the driver. Returns what stops the probe."""
    settings, driver = order["settings"], _loaded("libcuda.so.1")
    if not (
        driver and "OPTAP_CUPTI_FOLDERS" in settings and driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0
    ):
        return None
    probe = ctypes.CDLL(settings["OPTAP_CUDA_PROBE"])
    if "torch" in sys.modules:
        from ...pytorch.kineto import is_profiling_with_kineto

        if is_profiling_with_kineto():
            probe.optap_cuda_yield()
    with _exported("OPTAP_CUPTI_FOLDERS", settings["OPTAP_CUPTI_FOLDERS"]):
        probe.InitializeInjection()
    return probe.optap_cuda_stop


def _loaded(library: str | None) -> ctypes.CDLL | None:
    with suppress(OSError):
        return ctypes.CDLL(library, os.RTLD_NOLOAD) if library else None
    return None


@contextmanager
def _exported(name: str, value: str) -> Iterator[None]:
    """For a probe's C code to read as it starts. `os.environ` never has it."""
    os.putenv(name, value)
    try:
        yield
    finally:
        os.putenv(name, os.environ[name]) if name in os.environ else os.unsetenv(name)
