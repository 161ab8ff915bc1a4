"""Gets the Ascend hooks into a program, above CANN or above the simulated runtime."""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from pathlib import Path

from optap.collectors.hijack.diagnosis import diagnose_by_trial
from optap.collectors.hijack.interpose.install import interpose, loaded_hooks, loaded_library, named_hooks
from optap.collectors.hijack.tap import Diagnosis
from optap.collectors.hijack.watcher.carrying import watch_this_process
from optap.collectors.probe.messages import leave_message
from optap.plugins import Options

_FOLDER = Path(__file__).parent
_MSTX_INJECTION = "MSTX_INJECTION_PATH"
_RUNTIME_LIBRARIES = ["libascendcl*.so*", "libacl_rt*.so*", "libruntime.so*", "libruntime_camodel.so"]
_COLLECTIVE_LIBRARIES = ["libhccl.so", "libhcomm.so"]
_PROFILER_LIBRARIES = ["libmspti.so*", "libmsprofiler.so", "libprofapi.so"]
_OPERATOR_LIBRARIES = ["libopapi*.so", "libcust_opapi.so", "libaclnn_*.so"]
_LIBRARIES = _RUNTIME_LIBRARIES + _COLLECTIVE_LIBRARIES + _PROFILER_LIBRARIES + _OPERATOR_LIBRARIES


class AscendTap:
    name = "Ascend"
    libraries = ("libascendcl*.so*", "libacl_rt*.so*")

    def prepare(self, environment: MutableMapping[str, str], core: Path, options: Options) -> None:
        outer = named_hooks(environment, _LIBRARIES)  # an outer optap's
        sources = sorted(_FOLDER.glob("*.c"))
        hooks = str(interpose(environment, core, "ascend", sources, libraries=_LIBRARIES, flags=["-ldl"]))
        if (holder := environment.get(_MSTX_INJECTION)) and holder != outer:
            message = f"mstx ranges are not recorded: {_MSTX_INJECTION} names another tool, {holder}"
            leave_message("warning", message, environment)
        else:
            environment[_MSTX_INJECTION] = hooks

    @contextmanager
    def attach(self, options: Options) -> Iterator[None]:
        may_be_profiling = loaded_library("libmsprofiler.so") and not loaded_hooks(_LIBRARIES)
        watch_this_process()
        if may_be_profiling and (hooks := loaded_hooks(_LIBRARIES)):
            hooks.optap_ascend_forgo_mspti()
        if _has_runtime() and not loaded_hooks(_LIBRARIES):
            message = "the Ascend runtime is loaded but could not be hooked: start the program with `optap run`"
            leave_message("unrecorded", message)
        try:
            yield
        finally:
            if hooks := loaded_hooks(_LIBRARIES):
                hooks.optap_ascend_flush()

    def diagnose(self) -> Diagnosis:
        return diagnose_by_trial(
            self.name,
            _FOLDER,
            if_broken="check the device with `npu-smi info`",
            if_unseen="the hooks need CANN as shared libraries",
        )


def _has_runtime() -> bool:
    """By its functions, since other software also has a libruntime.so."""
    entries = {"libascendcl.so": "aclrtSetDevice", "libacl_rt.so": "aclrtSetDevice", "libruntime.so": "rtSetDevice"}
    return any(hasattr(loaded_library(library), function) for library, function in entries.items())


TAP = AscendTap()
