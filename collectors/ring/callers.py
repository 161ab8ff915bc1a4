"""Turns the frames that probe/callers.c noted into the line of the program that made a call.

This happens while the program runs, since its files may be rebuilt or out of reach by the time of a check.
"""

from __future__ import annotations

import functools
import itertools
import os
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from optap.util import text

_INSTALLED = re.compile(
    r"^/(usr/)?lib(64)?/|-packages/|^/usr/(local/)?include/|^/(usr/local/cuda|opt/rocm)|/include/CL/"
)
_FOREIGN_CALLS = re.compile(r"/(libffi|_ctypes\.|_cffi_backend\.)[^/]*$")
_INTERPRETER = re.compile(r"/(lib)?python[\d.]*t?(\.so[\d.]*)?$")
_FRAME = re.compile(rb"^([np]) ([0-9a-f]+) (.*)$", re.MULTILINE)
_SOURCE_LINE = re.compile(r"(.+):([1-9]\d*)( \(discriminator \d+\))?")
_TIMEOUT_S = 60
_MOST_REMEMBERED = 1 << 16


class Caller(NamedTuple):
    file: str | None = None  # with no line, a module and an offset in it
    line: int | None = None
    library: str | None = None  # the module or Python file that called the runtime itself


class _StackFrame(NamedTuple):
    path: str
    place: int  # an offset in a module, or a line of Python


class Callers:
    def __init__(self) -> None:
        self._lines: dict[_StackFrame, _StackFrame | None] = {}

    def resolve(self, stacks: Iterable[bytes]) -> list[Caller]:
        parsed = [_parse(stack) for stack in stacks]
        if len(self._lines) > _MOST_REMEMBERED:
            self._lines.clear()
        unknown = defaultdict(set)
        for frame in (frame for native, _ in parsed for frame in _own_frames(native)):
            if frame not in self._lines:
                unknown[frame.path].add(frame.place)
        for module, offsets in unknown.items():
            lines = _source_lines(module, offsets)
            self._lines |= {_StackFrame(module, offset): lines.get(offset) for offset in offsets}
        return [self._choose(native, python) for native, python in parsed]

    def _choose(self, native: list[_StackFrame], python: list[_StackFrame]) -> Caller:
        if not native:
            return Caller()
        library = text.valid(python[0].path if python and _FOREIGN_CALLS.search(native[0].path) else native[0].path)
        own = _own_frames(native)
        for source in [*(self._lines[frame] for frame in own), *python[-1:]]:
            if source:
                return Caller(text.valid(source.path), source.place, library)
        module, offset = (own or native)[0]
        return Caller(text.valid(f"{module}+{offset:#x}"), None, library)


def _parse(stack: bytes) -> tuple[list[_StackFrame], list[_StackFrame]]:
    frames = _FRAME.findall(stack)
    return (
        [_StackFrame(os.fsdecode(path), int(offset, 16)) for kind, offset, path in frames if kind == b"n"],
        [_StackFrame(os.fsdecode(path), int(line)) for kind, line, path in frames if kind == b"p" and line.isdigit()],
    )


def _own_frames(native: list[_StackFrame]) -> list[_StackFrame]:
    """An interpreter may well have line tables, but its lines are not the program's."""
    inside_python = itertools.takewhile(
        lambda frame: not (_FOREIGN_CALLS.search(frame.path) or _INTERPRETER.search(frame.path)), native
    )
    return [frame for frame in inside_python if not _INSTALLED.search(frame.path)]


@functools.cache
def _addr2line() -> str | None:
    return shutil.which("addr2line") or shutil.which("llvm-addr2line")


def _source_lines(module: str, offsets: Iterable[int]) -> dict[int, _StackFrame]:
    """Where code was inlined from a system header, the line is that of the code that used it."""
    if not (tool := _addr2line()):
        return {}
    try:
        done = subprocess.run(
            [tool, "--addresses", "--inlines", f"--exe={module}"],
            input="".join(f"{offset:#x}\n" for offset in offsets).encode(),
            capture_output=True,
            env={**os.environ, "DEBUGINFOD_URLS": ""},
            start_new_session=True,  # Ctrl-C is for the program
            timeout=_TIMEOUT_S,
        )
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return {}
    lines: dict[int, _StackFrame] = {}
    offset = 0
    for answer in os.fsdecode(done.stdout).split("\n"):
        if re.fullmatch("0x[0-9a-f]+", answer):
            offset = int(answer, 16)
        elif (found := _SOURCE_LINE.fullmatch(answer)) and not _INSTALLED.search(file := os.path.normpath(found[1])):
            lines.setdefault(offset, _StackFrame(file, int(found[2])))
    return lines
