"""Builds the simulated Ascend runtime, and puts it in place of CANN for a program."""

from __future__ import annotations

import json
from collections.abc import MutableMapping
from contextlib import suppress
from pathlib import Path

from optap.collectors.hijack.tap import prepend
from optap.collectors.probe.compiler import BuildError, build_library
from optap.errors import OptapError, describe
from optap.hardware.catalog import DeviceModel, find_device

_FOLDER = Path(__file__).parent
_HEADERS = _FOLDER / "include"
_IMAGE_READER = _FOLDER.parent.parent / "hijack/ascend/image.c"
_PUBLIC_SOURCES = [_FOLDER / name for name in ("acl_public.c", "acl_base.c", "acl_sharing.c")]
_RUNTIME_SOURCES = sorted({*_FOLDER.glob("*.c")} - {*_PUBLIC_SOURCES, _FOLDER / "absent.c", _FOLDER / "redirect.c"})
_ABSENT_LIBRARIES = (
    "libacl_op_compiler.so",
    "libacl_tdt_channel.so",
    "libge_runner.so",
    "libgraph.so",
    "libhccl.so",
    "libmsprofiler.so",
)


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
    if "ASCEND_HOME_PATH" not in environment:
        environment.update(ASCEND_HOME_PATH=str(libraries.parent), ASCEND_OPP_PATH=str(libraries.parent / "opp"))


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
    public = build_library("ascend-public", _PUBLIC_SOURCES, [str(runtime), "-Wl,-soname,libascendcl.so", "-lm"])
    above = [str(public), str(runtime)]
    absent = build_library("ascend-absent", [_FOLDER / "absent.c"], ["-Wl,--no-as-needed", *above])
    operators = build_library(
        "ascend-operators",
        sorted(_FOLDER.glob("operators/*.c")),
        [*above, "-Wl,-soname,libopapi.so", "-lm"],
        depends_on=absent.name,
    )
    libraries = {"libruntime.so": runtime, "libascendcl.so": public, "libacl_rt.so": public, "libopapi.so": operators}
    libraries["libnnopbase.so"] = operators
    folder = _install(operators.with_suffix(""), libraries | dict.fromkeys(_ABSENT_LIBRARIES, absent))
    names = {"RUNTIME": "libruntime.so", "PUBLIC": "libascendcl.so", "OPERATORS": "libopapi.so"}
    defines = [f"-D{macro}={json.dumps(str(folder / name), ensure_ascii=False)}" for macro, name in names.items()]
    freestanding = ["-nostdlib", "-ffreestanding", "-fno-stack-protector"]
    return folder, build_library("ascend-redirect", [_FOLDER / "redirect.c"], [*freestanding, *defines])


def _install(home: Path, libraries: dict[str, Path]) -> Path:
    """Lays `home` out as CANN's folder, as far as torch_npu checks it."""
    for part in ("lib64", "compiler", "opp", "runtime"):
        (home / part).mkdir(parents=True, exist_ok=True)
    for name, library in libraries.items():
        with suppress(FileExistsError):
            (home / "lib64" / name).symlink_to(library)
    return home / "lib64"
