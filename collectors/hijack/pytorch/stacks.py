"""Builds the reader of Python frames against the program's own Python, and tells it whose files are whose."""

from __future__ import annotations

import atexit
import ctypes
import os
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import CodeType

from ...probe.compiler import CORE_VARIABLE, BuildError, build_library
from ...probe.settings import settings

STACKS_VARIABLE = "OPTAP_STACKS"


def read_frames(module_call: CodeType, foreign_folders: Iterable[str]) -> ctypes.PyDLL:
    """Returns frames.c, which reads from now until `optap_stop_reading_frames`.

    `module_call` runs a module, which is its first argument. No line in `foreign_folders` is the user's.
    """
    frames = ctypes.PyDLL(str(build_frames()))
    frames.optap_start_reading_frames(ctypes.py_object(module_call), ctypes.py_object(_prefixes(foreign_folders)))
    atexit.register(frames.optap_stop_reading_frames)
    return frames


def generated_code_folders() -> list[str]:
    """Where torch.compile has been told to write Python files. frames.c knows the usual place by its name."""
    chosen = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    return [str(Path(chosen).absolute())] if chosen else []


def _prefixes(foreign_folders: Iterable[str]) -> tuple[tuple[str, bool], ...]:
    """Whether files that start so are the user's. The first match counts, and with none they are."""
    standard = Path(os.__file__).parent
    markers = getattr(sys.modules.get("optap"), "__path__", [])
    return (
        *((f"{folder}/", False) for folder in (*foreign_folders, Path(__file__).parent)),
        *((f"{folder}/markers.py", False) for folder in markers),
        (f"{standard}/site-packages/", True),
        (f"{standard}/", False),
        ("<frozen ", False),
        ("<eval_with_key>", False),
    )


def build_frames() -> Path:
    if sys.implementation.name != "cpython":
        raise BuildError(f"{sys.implementation.name} is not CPython")
    if sysconfig.get_config_var("Py_GIL_DISABLED"):  # there, other threads replace the bytecode that a frame points to
        raise BuildError("this Python is free-threaded")
    folders = [Path(sysconfig.get_path(name)) for name in ("include", "platinclude")]
    if not (folders[0] / "Python.h").exists():
        raise BuildError(f"{folders[0]} lacks Python's headers: install python3-dev or python3-devel")
    flags = ["-DNDEBUG", *(word for folder in folders for word in ("-isystem", str(folder))), settings[CORE_VARIABLE]]
    return build_library("frames", [Path(__file__).with_name("frames.c")], flags, depends_on=sys.version)
