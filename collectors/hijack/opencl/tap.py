"""Gets the OpenCL layer into a program, through its loader's OPENCL_LAYERS."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterator, MutableMapping, Set
from contextlib import contextmanager
from pathlib import Path

from optap.collectors.hijack.diagnosis import diagnose_by_trial
from optap.collectors.hijack.interpose.install import interpose
from optap.collectors.hijack.tap import Diagnosis, prepend
from optap.collectors.probe.compiler import build_library
from optap.collectors.probe.messages import leave_message
from optap.plugins import Options

_FOLDER = Path(__file__).parent
_CHECK = _FOLDER / "check/loader.c"
_LAYERS_VARIABLE = "OPENCL_LAYERS"
_COPY_VARIABLE = "OPTAP_OPENCL_LAYERS"  # see restore_layer_list in layer.c
_IN_BLOCK_VARIABLE = "OPTAP_OPENCL_IN_BLOCK"  # see bind_functions there


class OpenCLTap:
    name = "OpenCL"
    libraries = ("libOpenCL*",)

    def prepare(self, environment: MutableMapping[str, str], core: Path, options: Options) -> None:
        layer = build_library("opencl", sorted(_FOLDER.glob("*.c")), [str(core), "-ldl"])
        interpose(environment, core, "loader-check", [_CHECK], libraries=[*self.libraries, layer.name])
        # The first layer is nearest the driver, so the user's own see what the program sees.
        prepend(environment, _LAYERS_VARIABLE, layer)
        environment[_COPY_VARIABLE] = environment[_LAYERS_VARIABLE]

    @contextmanager
    def attach(self, options: Options) -> Iterator[None]:
        if not (layer := os.environ.get(_COPY_VARIABLE, "").partition(":")[0]):
            yield  # it could not be built, which has been said
            return
        libraries = _loaded_libraries()
        if os.path.realpath(layer) not in libraries and _has_driver(libraries):
            leave_message(
                "unrecorded",
                "OpenCL is not recorded: it was in use before optap.profile(). Make the first OpenCL call "
                "inside a profile() block, or start the program with `optap run`",
            )
        os.environ[_IN_BLOCK_VARIABLE] = "1"
        try:
            yield
        finally:
            os.environ.pop(_IN_BLOCK_VARIABLE, None)
            if os.path.realpath(layer) in _loaded_libraries():
                flush = ctypes.CDLL(layer).optap_opencl_flush
                flush.restype = None
                flush()

    def diagnose(self) -> Diagnosis:
        return diagnose_by_trial(
            self.name,
            _FOLDER,
            if_broken="check the driver with clinfo",
            if_unseen="the first loader on the library path must read OPENCL_LAYERS, as ocl-icd 2.3 and later do",
        )


def _loaded_libraries() -> set[str]:
    try:
        maps = os.fsdecode(Path("/proc/self/maps").read_bytes())
    except OSError:
        return set()
    rows = (line.split(maxsplit=5) for line in maps.split("\n"))
    return {row[5] for row in rows if len(row) == 6 and "x" in row[1] and ".so" in row[5]}


def _has_driver(libraries: Set[str]) -> bool:
    """Asks without starting OpenCL. A loader reads its layers when it loads the drivers, at the first call."""
    loaders = {library for library in libraries if Path(library).name.startswith("libOpenCL")}
    # Loaders and drivers both export this function, and a library that links one leads to the same address.
    return bool(loaders and _entry_points(libraries) - _entry_points(loaders))


def _entry_points(libraries: Set[str]) -> set[int]:
    libc = ctypes.CDLL(None)  # rather than a CDLL of each library, which would keep it loaded for ever
    libc.dlopen.restype = libc.dlsym.restype = ctypes.c_void_p
    addresses = set()
    for library in libraries:
        if handle := ctypes.c_void_p(libc.dlopen(os.fsencode(library), os.RTLD_LAZY | os.RTLD_NOLOAD)):
            addresses.add(libc.dlsym(handle, b"clGetExtensionFunctionAddress"))
            libc.dlclose(handle)
    return addresses - {None}


TAP = OpenCLTap()
