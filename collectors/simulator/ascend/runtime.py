"""Builds the simulated Ascend runtime, and puts it in place of CANN for a program."""

from __future__ import annotations

import json
from collections.abc import MutableMapping
from contextlib import suppress
from pathlib import Path

from optap.catalog import DeviceModel, find_device
from optap.collectors.hijack.tap import prepend
from optap.collectors.probe.compiler import BuildError, build_library
from optap.errors import OptapError, describe

_FOLDER = Path(__file__).parent
_HEADERS = _FOLDER / "include"
_IMAGE_READER = _FOLDER.parent.parent / "hijack/ascend/image.c"
_RUNTIME_SOURCES = sorted(set(_FOLDER.glob("*.c")) - {_FOLDER / "acl_public.c", _FOLDER / "redirect.c"})


def replace_runtime(environment: MutableMapping[str, str], device_name: str) -> None:
    """For an Ascend chip, programs then load the simulated runtime, and compilers find its headers and libraries."""
    device = find_device(device_name)
    if device.vendor != "huawei":
        return
    try:
        libraries, redirect = _build()
    except (BuildError, OSError) as error:  # carrying on would run the program on a real device
        raise OptapError(f"the simulated runtime could not be built: {describe(error)}") from None
    environment["OPTAP_ASCEND_MODEL"] = _model_line(device)
    prepend(environment, "LD_AUDIT", redirect)
    prepend(environment, "LD_LIBRARY_PATH", libraries)
    prepend(environment, "LIBRARY_PATH", libraries)
    prepend(environment, "CPATH", _HEADERS)


def _model_line(device: DeviceModel) -> str:
    """As state.c reads it, with rates per nanosecond."""
    counts = (device.cores, device.vector_cores, device.max_events, device.memory_gib << 30)
    rates = (device.matrix_tflops * 1e3, device.memory_gb_per_s, device.host_gb_per_s)
    return " ".join(map(str, (device.target, *counts, *rates, device.launch_ns, device.dsa_numbers_per_ns)))


def _build() -> tuple[Path, Path]:
    """The folder that has the libraries under CANN's names, and the library that sends the loader there."""
    headers = "".join(header.read_text() for header in sorted(_HEADERS.rglob("*.h")))
    runtime = build_library(
        "ascend-runtime",
        [*_RUNTIME_SOURCES, _IMAGE_READER],
        [f"-I{_IMAGE_READER.parent}", "-Wl,-soname,libruntime.so", "-lm", "-ldl"],
        depends_on=headers,
    )
    public = build_library("ascend-public", [_FOLDER / "acl_public.c"], [str(runtime), "-Wl,-soname,libascendcl.so"])
    folder = public.with_suffix("")
    folder.mkdir(exist_ok=True)
    for name, library in {"libruntime.so": runtime, "libascendcl.so": public, "libacl_rt.so": public}.items():
        with suppress(FileExistsError):
            (folder / name).symlink_to(library)
    paths = {"RUNTIME": folder / "libruntime.so", "PUBLIC": folder / "libascendcl.so"}
    defines = [f"-D{macro}={json.dumps(str(path), ensure_ascii=False)}" for macro, path in paths.items()]
    freestanding = ["-nostdlib", "-ffreestanding", "-fno-stack-protector"]
    return folder, build_library("ascend-redirect", [_FOLDER / "redirect.c"], [*freestanding, *defines])
