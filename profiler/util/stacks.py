"""A sampled Python stack: its frames, which of them are the program's own, and short names for them."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

_INSTALLED = re.compile(r".*/(?:site|dist)-packages/([^/]+)")
_STANDARD_OR_GENERATED = re.compile(
    r".*/lib(64)?/python3\.?\d+t?(\.zip)?/"
    r"|.*/\w\w/c[a-z2-7]{51}\.py$"  # torch.compile's, wherever its cache is
    r"|<(?!stdin>|console>|(i?python-input|ipython)-)"
    r"|$"
)
_LIBRARY_FOLDER = re.compile(r".*/((site|dist)-packages|lib(64)?/python3\.?\d+t?)/")
_FORKS = "multiprocessing/process.py"
_OPTAP = f"{Path(__file__).parents[1]}/"


class Site(NamedTuple):
    file: str
    line: int
    function: str


_decode = msgspec.json.Decoder(list[Site]).decode


def frames_of(stack: str) -> list[Site]:
    """From a row of `samples`, outermost first. Like a traceback, it leaves out importlib and optap's hooks.

    A forked worker still has its parent's frames, to which it will never return, and so those are left out too.
    """
    try:
        frames = _decode(stack)
    except msgspec.MsgspecError:
        frames = []
    forks = [at for at, it in enumerate(frames) if it.function.endswith("_bootstrap") and it.file.endswith(_FORKS)]
    frames = frames[max(forks, default=0) :]
    frames = [it for it in frames[:-1] if not it.file.startswith(_OPTAP)] + frames[-1:]
    return [it for it in frames if not it.file.startswith("<frozen importlib")] or frames or [Site("", 0, "(unknown)")]


def is_importing(stack: str) -> bool:
    return "<frozen importlib" in stack


def own_frames(frames: Sequence[Site], own_file: str | None) -> list[Site]:
    """`own_file` is the row's `file`, which is in a package if that is run as the program."""
    return [frame for frame in frames if frame.file == own_file or is_own(frame.file)]


@functools.lru_cache(4096)
def package_of(file: str) -> str | None:
    return found[1] if (found := _INSTALLED.match(file)) and not file.startswith(_OPTAP) else None


@functools.lru_cache(4096)
def is_own(file: str) -> bool:
    return not (file.startswith(_OPTAP) or _INSTALLED.match(file) or _STANDARD_OR_GENERATED.match(file))


@functools.lru_cache(4096)
def short_file(file: str) -> str:
    """A library's path from where it is installed, and of any other file only the name."""
    return file[found.end() :] if (found := _LIBRARY_FOLDER.match(file)) else file.rpartition("/")[2]


def shown_path(file: str) -> str:
    """A library's path from where it is installed, and any other from the working folder, so that it can be opened."""
    if _LIBRARY_FOLDER.match(file):
        return short_file(file)
    with suppress(OSError):  # the working folder may be gone
        return file.removeprefix(f"{Path.cwd()}/")
    return file


def function_label(file: str, function: str) -> str:
    return f"{function} ({short_file(file)})" if file else function


def line_label(file: object, line: object, function: object, shorten: Callable[[str], str] = short_file) -> str:
    """Such as "train.py:12 in main". A frame's missing values will do, and with no file it is empty."""
    if not (isinstance(file, str) and file):
        return ""
    is_named = isinstance(function, str) and function != "<module>"
    return f"{shorten(file)}:{line}" + f" in {function}".replace(".<locals>", "") * is_named
