"""The file or folder that -o names: never one that the command reads, and never left half written."""

from __future__ import annotations

import gzip
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, cast

from optap.errors import OptapError


def check_output(output: Path | None, *inputs: Path) -> None:
    """Compares files and not their names, since links give one file many."""
    if output is None:
        return
    from optap.records import FRAMES
    from optap.store.manifest import MANIFEST

    for path in (Path(os.path.realpath(output)), Path(os.path.realpath(output.parent)) / output.name):
        in_frame = path.parent.name in FRAMES and (path.parent.parent / MANIFEST).exists()
        if in_frame or (path.name == MANIFEST and path.exists()):
            raise OptapError(f"{output} is part of a session: choose another output")
    if not output.is_file():
        return
    existing = output.stat()
    for source in inputs:
        is_session = (source / MANIFEST).exists()  # which may hold the user's reports beside its own files
        for root in [source / name for name in (MANIFEST, *FRAMES)] if is_session else [source]:
            for file in root.rglob("*") if root.is_dir() else [root]:
                with suppress(OSError):
                    if os.path.samestat(existing, file.stat()):
                        relation = "is the input" if file == source else "is a file of the input"
                        raise OptapError(f"{output} {relation} {source}: choose another output")


def write_out(write: Callable[[IO[str]], object], output: Path | None, *, as_utf8: bool = False) -> None:
    if output is None:
        if as_utf8 and hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(encoding="utf-8")
        write(sys.stdout)
        return
    check_output(output)
    with replacing(output) as file:
        write(file)


@contextmanager
def replacing(path: Path) -> Iterator[IO[str]]:
    """An error in the block leaves the file as it was."""
    if _is_stream(path):
        with path.open("a", encoding="utf-8", newline="") as stream:
            yield stream
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".optap-{secrets.token_hex(6)}")
    if existed := os.path.lexists(target):
        os.close(os.open(path, os.O_WRONLY))  # a rename would not respect its permissions
    try:
        file = draft.open("x", encoding="utf-8", newline="")
    except OSError as error:
        if not (existed and isinstance(error, PermissionError)):
            raise OSError(error.errno, error.strerror, str(path)) from None
        with tempfile.TemporaryFile("w+", encoding="utf-8", newline="") as scratch:  # only the file is writable
            yield scratch
            scratch.seek(0)
            with path.open("w", encoding="utf-8", newline="") as old:
                shutil.copyfileobj(scratch, old)
        return
    try:
        with file:
            if existed:
                shutil.copymode(target, draft)
            yield file
        try:
            draft.replace(target)
        except OSError:  # it is mounted there, or is another user's in a sticky folder
            shutil.copyfile(draft, target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def new_file(path: Path) -> Iterator[IO[bytes]]:
    """Leaves a whole file or none. A pipe or a terminal, such as /dev/stdout, holds nothing to overwrite."""
    is_stream = path.is_fifo() or path.is_char_device()
    if os.path.lexists(path) and not is_stream:
        raise OptapError(f"{path} already exists: remove it, or choose another name")
    file = path.open("wb" if is_stream else "xb")
    try:
        with file, gzip.GzipFile("", "wb", 3, file, 0) if path.suffix == ".gz" else file as target:
            yield cast(IO[bytes], target)
    except BaseException:
        if not is_stream:
            path.unlink()
        raise


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    existed = os.path.lexists(path)
    if existed and (not path.is_dir() or any(path.iterdir())):
        raise OptapError(f"{path} already exists: CSV files go into a new or empty folder")
    path.mkdir(parents=True, exist_ok=True)
    try:
        yield path
    except BaseException:
        for file in path.glob("*.csv"):
            file.unlink()
        if not existed:
            path.rmdir()
        raise


def _is_stream(path: Path) -> bool:
    """/dev/stdout is one even when the shell has sent it to a file."""
    if path.exists() and not path.is_file():
        return True
    names_descriptor = path.is_symlink() and Path(os.path.realpath(path.parent)).is_relative_to("/proc")
    return names_descriptor or str(path) in ("/dev/stdout", "/dev/stderr")
