"""Builds the probes that depend on the program's Python and PyTorch. Run by that Python, in a process of its own.

It prints each library's path, or why there is none. Importing PyTorch would take seconds and much memory, so what
the build needs to know is read from its files.
"""

from __future__ import annotations

import json
import runpy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ....probe.compiler import CORE_VARIABLE, BuildError
from ....probe.settings import settings
from ...pytorch.loader import build_probe
from ...pytorch.stacks import build_frames


def main(folder: str) -> None:
    builds = {
        "pytorch": lambda: build_probe(_describe_torch(Path(folder)), settings[CORE_VARIABLE]),
        "frames": build_frames,
    }
    built = {}
    for name, build in builds.items():
        try:
            built[name] = str(build())
        except (BuildError, OSError) as error:
            built[name] = str(error).lstrip("/")
    print(json.dumps(built))


def _describe_torch(folder: Path) -> Any:
    version = SimpleNamespace(**runpy.run_path(str(folder / "version.py")))
    has_new_strings = b"_ZNSt7__cxx1112basic_string" in (folder / "lib/libc10.so").read_bytes()
    return SimpleNamespace(
        __file__=str(folder / "__init__.py"),
        __version__=version.__version__,
        version=version,
        _C=SimpleNamespace(_GLIBCXX_USE_CXX11_ABI=has_new_strings),
    )
