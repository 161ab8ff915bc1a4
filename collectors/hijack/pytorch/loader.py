"""Builds the probe against the program's own PyTorch, and switches it on."""

from __future__ import annotations

import ctypes
import os
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType

from ...probe.compiler import CORE_VARIABLE, BuildError, build_library
from ...probe.messages import leave_message, recall, remember
from ...probe.settings import built_ahead, settings
from .kineto import yield_cupti_on_demand
from .loop import follow_loop
from .patching import Undo
from .rank import follow_default_group
from .stacks import STACKS_VARIABLE, generated_code_folders, read_frames
from .workers import note_loader_workers

SHAPES_VARIABLE = "OPTAP_SHAPES"
OLDEST_TORCH = (2, 4)


def start_probe(torch: ModuleType) -> Undo:
    """A probe that cannot work says so, and the program runs on without it."""
    leave_message("framework", "PyTorch")
    if failure := recall(str(torch.__file__)):  # or every loader worker would wait for the same failure
        leave_message("unrecorded", failure)
        return lambda: None
    undo = ExitStack()
    try:
        library = str(build_probe(torch, settings[CORE_VARIABLE]))
        probe = ctypes.CDLL(library)
        undo.callback(follow_loop(torch, library))
        undo.callback(follow_default_group())
        undo.callback(note_loader_workers())
        undo.callback(yield_cupti_on_demand(torch))
        find_site = _start_reading_frames(torch, probe, undo)
        probe.optap_torch_start(ctypes.c_bool(settings.get(SHAPES_VARIABLE) != "0"), find_site)
        undo.callback(probe.optap_torch_stop)
        os.register_at_fork(after_in_child=probe.optap_torch_after_fork)
    except Exception as error:
        undo.close()
        failure = f"PyTorch ops are not recorded: {error}"
        remember(str(torch.__file__), failure)
        leave_message("unrecorded", failure)
    return undo.close


def _start_reading_frames(torch: ModuleType, probe: ctypes.CDLL, undo: ExitStack) -> ctypes.c_void_p | None:
    """Allocations always get their lines. Returns what finds those of ops, if they are wanted."""
    for_ops = settings.get(STACKS_VARIABLE) == "1"
    try:
        foreign_folders = [*torch.__path__, *generated_code_folders()]
        frames = read_frames(torch.nn.Module._wrapped_call_impl.__code__, foreign_folders)
    except (BuildError, OSError, AttributeError) as error:
        if for_ops:
            leave_message("warning", f"ops have no source lines: {error}")
        return None
    undo.callback(frames.optap_stop_reading_frames)
    probe.optap_torch_find_callers_with(frames.optap_find_caller)
    return ctypes.cast(frames.optap_find_site, ctypes.c_void_p) if for_ops else None


def build_probe(torch: ModuleType, core: str) -> Path:
    if built_ahead:
        return build_library("pytorch", [])
    here = Path(__file__).parent
    flags = [
        *compiler_flags(torch),
        f"-DOPTAP_TORCH_IS_ROCM={int(bool(getattr(torch.version, 'hip', None)))}",
        core,
        str(build_library("redirect", [here / "redirect.c", here.parent / "interpose/tables.c"])),
        *("-ltorch_cpu", "-lc10", "-ldl"),
    ]
    library = Path(str(torch.__file__)).with_name("lib") / "libtorch_cpu.so"
    notice = f"building the probe for PyTorch {torch.__version__}; this takes about 15 s, once"
    return build_library(
        "pytorch",
        [here / "probe.cpp"],
        flags,
        depends_on=f"{torch.__version__} {torch.version.git_version} {library.stat().st_size}",
        before_compiling=lambda: leave_message("notice", notice),
    )


def compiler_flags(torch: ModuleType) -> list[str]:
    """For any C++ that is built against this PyTorch."""
    release = tuple(int(number) for number in str(torch.__version__).split(".")[:2])
    if release < OLDEST_TORCH:
        raise BuildError(f"PyTorch {torch.__version__} is older than {'.'.join(map(str, OLDEST_TORCH))}")
    root = Path(str(torch.__file__)).parent
    headers = find_headers(root)
    return [
        "-std=c++20" if release >= (2, 12) else "-std=c++17",
        "-DNDEBUG",  # or RecordFunction's layout differs from the released library's
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}",
        # Naming the compiler's own folder would put it before the C++ library's, whose headers then fail.
        *(("-isystem", str(headers)) if headers != Path("/usr/include") else ()),
        f"-L{root / 'lib'}",
    ]


def find_headers(root: Path) -> Path:
    """A wheel has them inside the package at `root`. conda-forge and Linux distributions put them in the prefix that
    has PyTorch's libraries, to which the package has links. Any other prefix might have those of another PyTorch."""
    libraries = (root / "lib/libtorch_cpu.so").resolve().parent  # PREFIX/lib, or PREFIX/lib/ARCHITECTURE
    prefix = libraries.parent if libraries.name in ("lib", "lib64") else libraries.parent.parent
    folders = list(dict.fromkeys([root / "include", prefix / "include"]))
    for folder in folders:
        if (folder / "ATen/record_function.h").exists():
            return folder
    raise BuildError(
        f"PyTorch's C++ headers are not in {' or '.join(map(str, folders))}; if it came from a Linux distribution, "
        "install its development package, such as libtorch-dev"
    )
