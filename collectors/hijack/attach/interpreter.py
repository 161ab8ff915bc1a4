"""Finds the CPython in another process, from its memory alone: its files may have been replaced since it started."""

from __future__ import annotations

import mmap
import os
import re
import struct
import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from pathlib import Path
from typing import NamedTuple

from optap.collectors.hijack import processes
from optap.collectors.hijack.python.layouts import Layout, find_layout

_LOAD, _DYNAMIC = 1, 2
_STRINGS, _SYMBOLS, _GNU_HASH = 5, 6, 0x6FFFFEF5
_NEVER_UNLOADED = re.compile(r"lib(c|m|dl|util|pthread)[.-]")
_FIRST_SEEN_IN = {"Py_NewRef": 10, "PyCMethod_New": 9}  # later versions have Py_Version
_MOST_THREADS = 1 << 16


class Mapping(NamedTuple):
    addresses: range
    is_code: bool
    offset: int
    path: str

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]


def mappings(pid: int) -> list[Mapping]:
    """Those of files."""
    found = []
    for row in (line.split(maxsplit=5) for line in os.fsdecode(processes.read(pid, "maps")).split("\n")):
        if len(row) == 6 and row[5].startswith("/"):
            addresses = range(*(int(end, 16) for end in row[0].split("-")))
            found.append(Mapping(addresses, "x" in row[1], int(row[2], 16), row[5].removesuffix(" (deleted)")))
    return found


class Memory:
    """It stays that of one program: after an exit or exec, it raises OSError rather than reach another's."""

    def __init__(self, pid: int) -> None:
        self.descriptor = os.open(f"/proc/{pid}/mem", os.O_RDWR)
        weakref.finalize(self, os.close, self.descriptor)

    def read(self, address: int, size: int) -> bytes:
        if not 0 < address < 1 << 62 or len(data := os.pread(self.descriptor, size, address)) < size:
            raise ProcessLookupError
        return data

    def unpack(self, format: str, address: int) -> tuple[int, ...]:
        return struct.unpack(format, self.read(address, struct.calcsize(format)))

    def word(self, address: int) -> int:
        return self.unpack("Q", address)[0]

    def write(self, address: int, data: bytes) -> None:
        os.pwrite(self.descriptor, data, address)


class Image:
    """A 64-bit ELF file, as it is loaded at `base`."""

    def __init__(self, memory: Memory, base: int) -> None:
        self._memory = memory
        table, count = memory.unpack("32xQ16xH", base) if memory.read(base, 5) == b"\x7fELF\2" else (0, 0)
        segments = [memory.unpack("I12xQ16xQ", base + table + 56 * number) for number in range(count)]
        loaded = [(start, start + size) for kind, start, size in segments if kind == _LOAD] or [(0, 0)]
        self._bias = base - loaded[0][0]
        self.addresses = range(base, self._bias + loaded[-1][1])
        self._tables: dict[int, int] = {}
        for start, size in (segment[1:] for segment in segments if segment[0] == _DYNAMIC):
            for tag, value in struct.iter_unpack("QQ", memory.read(self._bias + start, size)):
                self._tables[tag] = value if value >= base else value + self._bias  # only glibc relocates them

    @property
    def padding(self) -> range:
        """From the end of its variables to the end of their page. It is writable, and nothing uses it."""
        return range(self.addresses.stop, self.addresses.stop + -self.addresses.stop % mmap.PAGESIZE)

    def symbol(self, name: str) -> int | None:
        if (table := self._tables.get(_GNU_HASH)) is None:
            return None
        memory, wanted = self._memory, name.encode() + b"\0"
        bucket_count, first, filter_words = memory.unpack("III", table)
        buckets = table + 16 + 8 * filter_words
        code = reduce(lambda code, byte: (code * 33 + byte) & 0xFFFFFFFF, name.encode(), 5381)
        (number,) = memory.unpack("I", buckets + 4 * (code % bucket_count))
        while number:
            text, section, value = memory.unpack("I2xHQ", self._tables[_SYMBOLS] + 24 * number)
            if section and memory.read(self._tables[_STRINGS] + text, len(wanted)) == wanted:
                return self._bias + value
            is_last = memory.unpack("I", buckets + 4 * (bucket_count + number - first))[0] & 1
            number = 0 if is_last else number + 1
        return None


class Interpreter:
    """Its methods raise OSError once the process has ended."""

    def __init__(self, pid: int, memory: Memory, file: Mapping, image: Image, runtime: int) -> None:
        self.pid, self.memory, self.image, self.runtime = pid, memory, image, runtime
        self._file = file
        if address := image.symbol("Py_Version"):
            minor = memory.word(address) >> 16 & 0xFF
        else:
            minor = next((minor for name, minor in _FIRST_SEEN_IN.items() if image.symbol(name)), 8)
        self.version = 3, minor

    @classmethod
    def find(cls, pid: int) -> Interpreter | None:
        """Raises PermissionError if the system forbids looking."""
        memory, program = Memory(pid), str(Path(f"/proc/{pid}/exe").readlink()).removesuffix(" (deleted)")
        for file in mappings(pid):
            if not file.offset and (file.path == program or file.name.startswith("libpython3")):
                with suppress(OSError):
                    image = Image(memory, file.addresses.start)
                    if image.symbol("Py_GetVersion") and (runtime := image.symbol("_PyRuntime")):
                        return cls(pid, memory, file, image, runtime)
        return None

    @property
    def layout(self) -> Layout:
        """Raises UnknownPython."""
        return find_layout(self.version, self.memory.descriptor, self.runtime)

    @property
    def command(self) -> Path | None:
        """A `python` of the same build. A program that embeds the library may have none."""
        program, prefix = Path(f"/proc/{self.pid}/exe").readlink(), Path(self._file.path).parents[1]
        name = "python{}.{}".format(*self.version)
        found = (program, prefix / "bin" / name, prefix.parent / "bin" / name)
        return next((path for path in found if path.name.startswith("python") and path.exists()), None)

    def is_running(self) -> bool:
        """Neither starting nor ending."""
        finalizing = self.memory.word(self.runtime + 32) if self.version >= (3, 13) else None
        places = startup_offsets(self.version[1], finalizing)
        return bool(self.memory.unpack("i", self.runtime + places[0])[0]) and not self.memory.word(
            self.runtime + places[1]
        )

    def main_interpreter(self) -> int:
        return self.memory.word(self.runtime + self.layout.main_interpreter)

    def main_thread(self) -> int:
        """Its state is the oldest, and so the last. No other can be written to, since it may be freed at any time."""
        thread = self.memory.word(self.main_interpreter() + self.layout.first_thread)
        for _ in range(_MOST_THREADS):
            if not (older := self.memory.word(thread + 8)):
                return thread
            thread = older
        raise ProcessLookupError

    def paddings(self) -> Iterator[range]:
        yield self.image.padding
        for file in mappings(self.pid):
            if not file.offset and _NEVER_UNLOADED.match(file.name):
                yield Image(self.memory, file.addresses.start).padding


def startup_offsets(minor: int, finalizing: int | None) -> tuple[int, int]:
    """Of `initialized` and `_finalizing` in _PyRuntime. From 3.13 the process itself says where the second is."""
    return (finalizing - 8, finalizing) if finalizing else (16, 24) if minor >= 11 else (12, 16)
