"""Gets the CUDA probe into a program: the driver and NVTX each load a library that a variable names."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from pathlib import Path

from optap.collectors.hijack.diagnosis import diagnose_by_trial
from optap.collectors.hijack.interpose.install import interpose, load_with, loaded_library
from optap.collectors.hijack.pytorch.kineto import CUDA_PROBE_VARIABLE, is_profiling_with_kineto
from optap.collectors.hijack.tap import Diagnosis
from optap.collectors.probe.compiler import build_library
from optap.collectors.probe.messages import leave_message
from optap.plugins import Options

_FOLDER = Path(__file__).parent
_INJECTION = "CUDA_INJECTION64_PATH"
_NVTX_INJECTION = "NVTX_INJECTION64_PATH"
_NO_TOOL = (None, "", "none")


class CudaTap:
    name = "CUDA"
    libraries = ("libcuda.so*",)

    def prepare(self, environment: MutableMapping[str, str], core: Path, options: Options) -> None:
        ours = environment.get(CUDA_PROBE_VARIABLE)  # an outer optap's
        library = build_library("cuda", sorted(_FOLDER.glob("*.c")), [str(core), "-ldl"])
        load_with(environment, self.libraries, library)
        environment[CUDA_PROBE_VARIABLE] = probe = str(library)
        if (holder := environment.get(_INJECTION)) not in (*_NO_TOOL, ours):
            message = f"CUDA is not recorded: another profiler holds CUPTI ({_INJECTION} names {holder})"
            leave_message("warning", message, environment)
            return
        interpose(environment, core, "cupti", [_FOLDER / "hooks/cupti.c"], libraries=["libcupti*.so*"], flags=[probe])
        environment[_INJECTION] = probe
        if environment.get(_NVTX_INJECTION) in (*_NO_TOOL, ours):
            environment[_NVTX_INJECTION] = probe
        environment["OPTAP_CUPTI_FOLDERS"] = ":".join(_cupti_folders())

    @contextmanager
    def attach(self, options: Options) -> Iterator[None]:
        if os.environ.get(CUDA_PROBE_VARIABLE, "") != os.environ.get(_INJECTION):
            yield
            return
        probe = ctypes.CDLL(os.environ[CUDA_PROBE_VARIABLE])
        if is_profiling_with_kineto():  # it began before the hooks could see it
            probe.optap_cuda_yield()
        if _driver_has_started():  # otherwise it injects the probe by itself, if it starts within the block
            probe.InitializeInjection()
        try:
            yield
        finally:
            probe.optap_cuda_stop()

    def diagnose(self) -> Diagnosis:
        return diagnose_by_trial(
            self.name,
            _FOLDER,
            if_broken="check the driver with nvidia-smi",
            if_unseen="CUPTI must be installed, and held by no other tool",
        )


def _driver_has_started() -> bool:
    """Asks without loading or starting it: a started driver makes fork unusable for CUDA."""
    driver = loaded_library("libcuda.so.1")
    return driver is not None and driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0


def _cupti_folders() -> list[str]:
    """For a program that brings no CUPTI of its own: a toolkit's, or conda's or a wheel's beside optap."""
    toolkits = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda", "/opt/cuda"]
    folders = [Path(root, lib) for root in toolkits if root for lib in ("extras/CUPTI/lib64", "lib64")]
    folders += [Path(sys.prefix, "lib")]
    folders += [Path(root, "nvidia", wheel, "lib") for root in sys.path if root for wheel in ("cu13", "cuda_cupti")]
    return [str(folder) for folder in folders if os.access(folder, os.R_OK) and any(folder.glob("libcupti.so*"))]


TAP = CudaTap()
