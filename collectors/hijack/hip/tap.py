"""Gets the HIP hooks into a program."""

from __future__ import annotations

import os
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from optap.collectors.hijack.diagnosis import diagnose_by_trial
from optap.collectors.hijack.interpose.install import interpose, loaded_hooks
from optap.collectors.hijack.tap import Diagnosis
from optap.collectors.hijack.watcher.carrying import watch_this_process
from optap.collectors.probe.messages import leave_message
from optap.plugins import Options

_FOLDER = Path(__file__).parent
_LIBRARIES = ["libamdhip64*", "librocprofiler-register*", "librocprofiler-sdk.so*"]


class HipTap:
    name = "HIP"
    libraries = ("libamdhip64*",)

    def prepare(self, environment: MutableMapping[str, str], core: Path, options: Options) -> None:
        interpose(environment, core, "hip", sorted(_FOLDER.glob("*.c")), libraries=_LIBRARIES)

    @contextmanager
    def attach(self, options: Options) -> Iterator[None]:
        hip_came_first = not loaded_hooks(_LIBRARIES) and _has_runtime()
        watch_this_process()
        if hip_came_first and not loaded_hooks(_LIBRARIES):
            leave_message("unrecorded", "HIP is loaded but could not be hooked; start the program with `optap run`")
        elif hip_came_first:
            leave_message(
                "notice",
                "HIP was loaded before optap.profile(), so calls through pointers that the program had already "
                "looked up, as Triton does, are not seen; `optap run` sees them all",
            )
        if hooks := loaded_hooks(_LIBRARIES):
            hooks.optap_hip_resume()
        try:
            yield
        finally:
            if hooks := loaded_hooks(_LIBRARIES):
                hooks.optap_hip_flush()

    def diagnose(self) -> Diagnosis:
        library = _find_runtime()
        if library is None:
            return Diagnosis(False, None, "no libamdhip64 here; one that a program brings is hooked all the same")
        return diagnose_by_trial(
            self.name,
            _FOLDER,
            library,
            if_broken=f"if programs run on {library} without optap, set OPTAP_ROCPROFILER=0",
            if_unseen=f"its calls to {library} went past the hooks",
        )


def _has_runtime() -> bool:
    with suppress(OSError):
        return b"/libamdhip64" in Path("/proc/self/maps").read_bytes()
    return False


def _find_runtime() -> str | None:
    """In the order a program would find it, and last the copy that ROCm builds of PyTorch bring."""
    from ctypes.util import find_library

    def within(folders: list[str]) -> str | None:
        found = (path for folder in folders if folder for path in sorted(Path(folder).glob("libamdhip64.so*")))
        return next(map(str, found), None)

    torch = find_spec("torch")
    roots = [os.environ.get("ROCM_PATH") or "/opt/rocm", *((torch and torch.submodule_search_locations) or [])]
    return (
        within(os.environ.get("LD_LIBRARY_PATH", "").split(":"))
        or find_library("amdhip64")
        or within([f"{root}/lib" for root in roots])
    )


TAP = HipTap()
