"""Keeps a run with made-up values from harming the user's files.

Placeholders reach a file by many roads, and old checkpoints are deleted to make room for new ones. So no file from
before the run is changed, moved or removed, and no checkpoint is left behind for a later run to resume from. Those
writes go to a scratch folder, where the program finds them again.
"""

from __future__ import annotations

import atexit
import builtins
import functools
import glob
import io
import itertools
import os
import pathlib
import re
import shlex
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from ...probe.messages import leave_message

_CHECKPOINT = re.compile(
    r"\.(pth?|pt2|bin|ckpt|safetensors|distcp|metadata|np[yz]|pkl|pickle|joblib|onnx)(\.tar|\.gz)?$"
)
_CHECKPOINT_FOLDER = re.compile(r"(checkpoint|ckpt|step|epoch|iter)s?\D?\d+$")
_CLOCK_ERROR_NS = 2 * 10**9  # of a file server
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_stat, _rename, _unlink, _listdir = os.stat, os.rename, os.unlink, os.listdir

Function = Callable[..., Any]


def _absolute(path: Any, folder: int | None = None) -> str:
    start = "" if folder is None else os.readlink(f"/proc/self/fd/{folder}")
    return os.path.abspath(os.path.join(start, os.fsdecode(path)))


def _is_path(value: object) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


def _adds_to_log(path: Any, appends: object) -> bool:
    return bool(appends) and _is_path(path) and os.fsdecode(path).endswith(".log")


def _lost_by(command: Any) -> Iterator[str]:
    """What a plain `rm`, `mv` or `cp` would remove or replace."""
    words = [os.fsdecode(word) for word in ([command] if _is_path(command) else command)]
    if _is_path(command) or words[1:2] == ["-c"]:
        with suppress(ValueError):
            words = shlex.split(re.sub(r"&&|[;|]", " ; ", words[-1]))
    for is_end, part in itertools.groupby(words, ";".__eq__):
        program, *rest = part
        operands = [word for word in rest if not word.startswith("-")]
        if not is_end and (program := os.path.basename(program)) in ("rm", "mv", "cp"):
            for at, operand in enumerate(operands, 1):
                is_target = program != "rm" and at == len(operands)
                if os.path.isfile(operand) if is_target else program != "cp":
                    yield from map(_absolute, glob.glob(operand))


class _Entries:
    """What `os.scandir` returns."""

    def __init__(self, entries: Iterator[os.DirEntry[Any]]) -> None:
        self._entries = entries

    def __next__(self) -> os.DirEntry[Any]:
        return next(self._entries)

    def __iter__(self) -> _Entries:
        return self

    def close(self, *_: object) -> None:
        """All were read already."""

    __enter__, __exit__ = __iter__, close


class Files:
    def __init__(self, scratch: str, started_ns: int) -> None:
        self._scratch, self._started_ns = scratch, started_ns
        self._spared: set[str] = set()  # which the program takes to be gone
        self._folders: set[str] = set()  # that it has made for checkpoints

    def for_reading(self, path: Any) -> Any:
        copy = self._copy_of(_absolute(path)) if _is_path(path) else ""
        with suppress(OSError):
            return copy if stat.S_ISREG(_stat(copy).st_mode) else path
        return path

    def for_saving(self, path: Any) -> Any:
        """Always the copy, unless that would hide that the folder is missing."""
        if not _is_path(path) or not os.path.isdir(os.path.dirname(_absolute(path))):
            return path
        self.tell()
        copy = self._copy_of(_absolute(path))
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        return copy

    def divert_open(self, file: Any) -> None:
        """For a new file that turns out to be a checkpoint, whatever its name."""
        with suppress(AttributeError, OSError):
            descriptor = file.fileno()
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            if descriptor > 2 and stat.S_ISREG(os.lstat(path).st_mode) and not path.startswith(self._scratch):
                file.flush()
                self._move(path, self.for_saving(path))
                with open(path, "r+b", buffering=0) as copy:
                    copy.seek(os.lseek(descriptor, 0, os.SEEK_CUR))
                    os.dup2(copy.fileno(), descriptor, inheritable=False)

    def drop_empty_checkpoints(self) -> None:
        """A later run would try to resume from the newest folder, and find only its settings."""
        for folder in self._folders:
            if os.path.isdir(self._copy_of(folder)) and not self._is_old(folder):
                shutil.rmtree(folder, ignore_errors=True)

    def _for_writing(self, path: Any, keeps_content: bool) -> Any:
        if not _is_path(path):
            return path
        full = _absolute(path)
        if self.for_reading(full) != full:
            return self._copy_of(full)
        if not (os.path.isfile(full) and self._would_lose(full)) and (
            not _CHECKPOINT.search(full) or full.startswith(self._scratch)
        ):
            return path
        copy = self.for_saving(full)
        if os.path.isfile(full):
            shutil.copyfile(full if keeps_content else os.devnull, copy)
        return copy

    def _copy_of(self, path: str) -> str:
        return path if path.startswith(self._scratch) else self._scratch + path

    def _is_old(self, path: str) -> bool:
        """Not this run's, as no checkpoint that is in place can be. A folder is as old as its files."""
        try:
            found = os.lstat(path)
            if stat.S_ISDIR(found.st_mode):
                return any(self._is_old(os.path.join(path, name)) for name in _listdir(path))
        except OSError:
            return False
        is_file = stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode)
        if not is_file or path.startswith((self._scratch, "/proc/", "/sys/")) or path.endswith("lock"):
            return False
        is_recent = self._started_ns <= found.st_mtime_ns < time.time_ns() + _CLOCK_ERROR_NS
        return not is_recent or bool(found.st_size and _CHECKPOINT.search(path))

    def _would_lose(self, path: str) -> bool:
        """By a write to it."""
        return self._is_old(path := os.path.realpath(path)) and _stat(path).st_size > 0

    def _spares(self, path: str) -> bool:
        if is_old := self._is_old(path):
            self.tell()
            self._spared.add(path)
        return is_old

    @staticmethod
    def tell() -> None:
        message = (
            "this run's values are made up, so its checkpoints are thrown away, and older files are left as they were"
        )
        leave_message("notice", message)

    def refuse_harm(self, event: str, arguments: tuple[Any, ...]) -> None:
        """An audit hook, for shell commands, and code that took hold of a function before it was replaced."""
        if event == "open" and _is_path(arguments[0]) and arguments[2] & _WRITES:
            path = _absolute(arguments[0])
            paths = [] if _adds_to_log(path, arguments[2] & os.O_APPEND) else [*filter(self._would_lose, [path])]
        elif event in ("os.remove", "os.rename"):
            count = len(arguments) // 2
            paths = [_absolute(path, None if at < 0 else at) for path, at in zip(arguments, arguments[count:])]
            paths = [*filter(self._is_old, paths)]
        elif event in ("os.system", "subprocess.Popen"):
            paths = [*filter(self._is_old, _lost_by(arguments[event != "os.system"]))]
        else:
            return
        for path in paths:
            raise PermissionError(f"optap keeps a run with made-up values from changing {path}")

    def open(self, usual: Function, file: Any, mode: str = "r", *rest: Any, **keywords: Any) -> Any:
        writes = bool({*"wax+"} & {*mode}) and not _adds_to_log(file, "a" in mode)
        file = self._for_writing(file, "w" not in mode) if writes else self.for_reading(file)
        return usual(file, mode, *rest, **keywords)

    def open_descriptor(self, usual: Function, path: Any, flags: int, *rest: Any, **keywords: Any) -> Any:
        full = _absolute(path, keywords.get("dir_fd"))
        writes = flags & _WRITES and not _adds_to_log(full, flags & os.O_APPEND)
        chosen = self._for_writing(full, not flags & os.O_TRUNC) if writes else self.for_reading(full)
        return usual(path if chosen == full else chosen, flags, *rest, **keywords)

    def truncate(self, usual: Function, path: Any, length: int) -> None:
        usual(self._for_writing(path, length > 0), length)

    def inspect(self, usual: Function, path: Any, *rest: Any, **keywords: Any) -> Any:
        return usual(path if keywords.get("dir_fd") else self.for_reading(path), *rest, **keywords)

    def change_status(self, usual: Function, path: Any, *rest: Any, **keywords: Any) -> None:
        """An old file that was touched would pass for new."""
        path = self.for_reading(path)
        if not (_is_path(path) and self._is_old(os.path.realpath(_absolute(path, keywords.get("dir_fd"))))):
            usual(path, *rest, **keywords)

    def list_folder(self, usual: Function, path: Any = ".") -> Any:
        """With the checkpoints that the program believes to be there."""
        found = usual(path)
        copies = self._copy_of(_absolute(path)) if isinstance(path, (str, os.PathLike)) else ""
        if not os.path.isdir(copies) or copies == _absolute(path):
            return found
        names = {name for name in _listdir(copies) if os.path.isfile(os.path.join(copies, name))} - {*_listdir(path)}
        if isinstance(found, list):
            return [*found, *names]
        return _Entries(iter([*found, *(entry for entry in usual(copies) if entry.name in names)]))

    def copy(self, usual: Function, src: Any, dst: Any, **keywords: Any) -> Any:
        """A copy of a checkpoint is one too."""
        usual(src, dst if self.for_reading(src) is src else self.for_saving(dst), **keywords)
        return dst

    def make_folder(self, usual: Function, path: Any, *rest: Any, **keywords: Any) -> None:
        self.create(usual, path, *rest, **keywords)
        full = _absolute(path, keywords.get("dir_fd"))
        if _CHECKPOINT_FOLDER.search(full) and not full.startswith(self._scratch):
            self._folders.add(full)

    def remove(self, usual: Function, path: Any, *, dir_fd: int | None = None) -> None:
        full = _absolute(path, dir_fd)
        has_copy = self.for_reading(full) != full
        if has_copy:
            usual(self._copy_of(full))
        if not self._spares(full) and (not has_copy or os.path.lexists(full)):
            usual(path, dir_fd=dir_fd)

    def create(self, usual: Function, *arguments: Any, **keywords: Any) -> None:
        try:
            usual(*arguments, **keywords)
        except FileExistsError as error:
            if _absolute(error.filename2 or error.filename) not in self._spared:
                raise

    def rename(self, usual: Function, src: Any, dst: Any, **folders: int | None) -> None:
        source, target = _absolute(src, folders.get("src_dir_fd")), _absolute(dst, folders.get("dst_dir_fd"))
        copy = self._copy_of(source)
        if has_copy := copy != source and os.path.lexists(copy):
            self._move_aside(copy, target)
        if self._spares(source):
            if os.path.isdir(source):
                os.makedirs(target, exist_ok=True)
            elif not has_copy:
                open(self.for_saving(target), "wb").close()  # for the program to remove later
        elif os.path.lexists(source) or not has_copy:
            if self._spares(target) or _CHECKPOINT.search(target):
                self._move_aside(source, target)
            else:
                usual(src, dst, **folders)

    def _move_aside(self, source: str, target: str) -> None:
        copy = self.for_saving(target)
        if os.path.isdir(source):
            shutil.copytree(source, copy, dirs_exist_ok=True, copy_function=self._move)
            shutil.rmtree(source)
        else:
            self._move(source, copy)

    def _move(self, source: str, target: str) -> None:
        try:
            _rename(source, target)
        except OSError:  # to another file system
            shutil.copyfile(source, target)
            _unlink(source)


def _guard(owner: object, name: str, guard: Function) -> None:
    """Like the builtin that it replaces, a partial does not become a method where a class keeps it."""
    usual = getattr(owner, name)
    guarded = functools.update_wrapper(functools.partial(guard, usual), usual)
    setattr(owner, name, guarded)
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if usual in able:
            able.add(guarded)
    if getattr(accessor := getattr(pathlib, "_normal_accessor", None), name, None) is usual:  # Python 3.10
        setattr(accessor, name, guarded)


def protect_files(scratch: str, started_ns: int) -> Files:
    files = Files(scratch, started_ns)
    _guard(io, "open", files.open)
    builtins.open = io.open
    guards: dict[str, Function] = {
        "open": files.open_descriptor,
        "truncate": files.truncate,
        "stat": files.inspect,
        "chmod utime": files.change_status,
        "listdir scandir": files.list_folder,
        "remove unlink rmdir": files.remove,
        "mkdir": files.make_folder,
        "symlink link": files.create,
        "rename replace": files.rename,
    }
    for names, guard in guards.items():
        for name in names.split():
            _guard(os, name, guard)
    _guard(shutil, "copyfile", files.copy)
    atexit.register(files.drop_empty_checkpoints)
    sys.addaudithook(files.refuse_harm)
    return files
