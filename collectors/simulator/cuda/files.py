"""Keeps a run with made-up values from harming the user's files.

Placeholders reach a file by many roads, and old checkpoints are deleted to make room for new ones. So no file from
before the run is changed, moved or removed, and no checkpoint is left behind for a later run to resume from. Those
writes go to a scratch folder, where the program finds them again.
"""

from __future__ import annotations

import builtins
import functools
import io
import os
import pathlib
import shutil
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ...probe.messages import leave_message

_CHECKPOINTS = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".distcp", ".metadata", ".npy", ".npz", ".pkl")
_WRITES = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_stat, _rename = os.stat, os.rename

Function = Callable[..., Any]


def _absolute(path: Any, folder: int | None = None) -> str:
    start = "" if folder is None else os.readlink(f"/proc/self/fd/{folder}")
    return os.path.abspath(os.path.join(start, os.fsdecode(path)))


def _is_path(value: object) -> bool:
    return isinstance(value, (str, bytes, os.PathLike))


class Files:
    def __init__(self, scratch: str, started_ns: int) -> None:
        self._scratch, self._started_ns = scratch, started_ns
        self._spared: set[str] = set()  # which the program takes to be gone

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

    def _for_writing(self, path: Any, keeps_content: bool) -> Any:
        if not _is_path(path):
            return path
        full = _absolute(path)
        if self.for_reading(full) != full:
            return self._copy_of(full)
        is_old = os.path.isfile(full) and self._is_old(os.path.realpath(full))
        if not is_old and (not full.endswith(_CHECKPOINTS) or full.startswith(self._scratch)):
            return path
        copy = self.for_saving(full)
        if os.path.isfile(full):
            shutil.copyfile(full if keeps_content else os.devnull, copy)
        return copy

    def _copy_of(self, path: str) -> str:
        return path if path.startswith(self._scratch) else self._scratch + path

    def _is_old(self, path: str) -> bool:
        """An empty file has nothing to lose, and may be a lock that others share. A folder is as old as its files."""
        try:
            found = os.lstat(path)
            if stat.S_ISDIR(found.st_mode):
                return any(self._is_old(os.path.join(path, name)) for name in os.listdir(path))
        except OSError:
            return False
        is_users = not path.startswith((self._scratch, "/proc/", "/sys/"))
        return is_users and found.st_size > 0 and found.st_mtime_ns < self._started_ns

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
        """An audit hook, for code that took hold of a function before it was replaced."""
        if event == "open" and _is_path(arguments[0]) and arguments[2] & _WRITES:
            paths = [os.path.realpath(_absolute(arguments[0]))]
        elif event in ("os.remove", "os.rename"):
            count = len(arguments) // 2
            paths = [_absolute(path, None if at < 0 else at) for path, at in zip(arguments, arguments[count:])]
        else:
            return
        for path in filter(self._is_old, paths):
            raise PermissionError(f"optap keeps a run with made-up values from changing {path}")

    def open(self, usual: Function, file: Any, mode: str = "r", *rest: Any, **keywords: Any) -> Any:
        writes = bool({*"wax+"} & {*mode})
        file = self._for_writing(file, "w" not in mode) if writes else self.for_reading(file)
        return usual(file, mode, *rest, **keywords)

    def open_descriptor(self, usual: Function, path: Any, flags: int, *rest: Any, **keywords: Any) -> Any:
        full = _absolute(path, keywords.get("dir_fd"))
        chosen = self._for_writing(full, not flags & os.O_TRUNC) if flags & _WRITES else self.for_reading(full)
        return usual(path if chosen == full else chosen, flags, *rest, **keywords)

    def truncate(self, usual: Function, path: Any, length: int) -> None:
        usual(self._for_writing(path, length > 0), length)

    def inspect(self, usual: Function, path: Any, *rest: Any, **keywords: Any) -> Any:
        try:
            return usual(path, *rest, **keywords)
        except FileNotFoundError:
            if (copy := self.for_reading(path)) is path:
                raise
        return usual(copy, *rest, **keywords)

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
            if self._spares(target) or target.endswith(_CHECKPOINTS):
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
            os.remove(source)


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
        "stat chmod utime": files.inspect,
        "remove unlink rmdir": files.remove,
        "mkdir symlink link": files.create,
        "rename replace": files.rename,
    }
    for names, guard in guards.items():
        for name in names.split():
            _guard(os, name, guard)
    sys.addaudithook(files.refuse_harm)
    return files
