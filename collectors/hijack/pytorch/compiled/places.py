"""Lines of the program, as Dynamo's and FX's texts give them."""

from __future__ import annotations

import functools
import os
import re
import sys
import traceback
from collections.abc import Iterable
from typing import Any, NamedTuple

_FRAME = re.compile(r'^ *File "(.+)", line (\d+), in (.+)(?:\n    (.*))?', re.MULTILINE)
_RESUMED = re.compile(r"\b(?:torch_dynamo_)?resume_in_(.+)_at_\d+$")


class Place(NamedTuple):
    file: str
    line: int
    function: str
    code: str = ""  # only for comparing, since a line may hold a secret


def function_name(name: str) -> str:
    """Dynamo makes a function of what follows a graph break, and names it after the one that it continues."""
    return _RESUMED.sub(r"\1", name)


def parse_stack(text: str) -> list[Place]:
    """Of a formatted traceback, outermost first."""
    return [
        Place(file, int(line), function_name(name), code.strip()) for file, line, name, code in _FRAME.findall(text)
    ]


def of_summaries(frames: Iterable[traceback.FrameSummary]) -> list[Place]:
    return [Place(frame.filename, frame.lineno or 0, function_name(frame.name)) for frame in frames]


def running_stack() -> list[Place]:
    frames = reversed(list(traceback.walk_stack(sys._getframe())))
    return [Place(frame.f_code.co_filename, line or 0, function_name(frame.f_code.co_name)) for frame, line in frames]


def columns(callers: list[Place], traced: list[Place]) -> dict[str, Any]:
    """The innermost line of the program's own, and the library's line inside that, if there is one."""
    own = next((place for place in reversed(callers + traced) if _is_own(place.file)), None)
    outside_torch = [place for place in traced if not place.file.startswith(_folder_of("torch"))]
    innermost = (outside_torch or traced)[-1]
    found = dict(zip(("file", "line", "function"), own or innermost))
    if own and not _is_own(innermost.file):
        found.update(zip(("library_file", "library_line", "library_function"), innermost))
    return found


@functools.lru_cache(1024)
def _is_own(file: str) -> bool:
    foreign = (_folder_of("os"), _folder_of("torch"), __file__.rsplit(os.sep, 2)[0], "<frozen ", "<eval_with_key>")
    return not (file.startswith(foreign) or "/site-packages/" in file or "/dist-packages/" in file)


def _folder_of(module: str) -> str:
    return str(sys.modules[module].__file__).rpartition(os.sep)[0] + os.sep
