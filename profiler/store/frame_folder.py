"""Keeps a frame's folder such that other Parquet readers, which take every file in it, see each row once."""

from __future__ import annotations

import ctypes
import os
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from optap.store.manifest import Part, sync
from optap.store.part_file import draft_of

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def surviving(folder: Path, parts: Sequence[Part]) -> list[Part]:
    try:
        names = set(os.listdir(folder))  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError):
        return []
    return [part for part in parts if part.file in names or draft_of(folder / part.file).name in names]


def link_parts(source: Path, folder: Path, parts: Sequence[Part]) -> None:
    """Those that can be: they may be going away, or be on another file system."""
    for part in parts:
        for path in (source / part.file, draft_of(source / part.file)):
            with suppress(OSError):
                folder.mkdir(exist_ok=True)
                (folder / part.file).hardlink_to(path)
                break


def reconcile(folder: Path, parts: Sequence[Part]) -> None:
    """Leaves the committed parts under their names, and no others. Call it while no merge is being written."""
    twin = folder.with_name(f".{folder.name}.swap")
    shutil.rmtree(twin, ignore_errors=True)
    wanted = {folder / part.file for part in parts}
    shown = set(folder.glob("[0-9]*-[0-9]*.parquet"))
    drafts = {draft_of(path): path for path in wanted - shown if draft_of(path).exists()}
    if not (drafts and _swap(folder, twin, shown - wanted, drafts)):
        # A kill between these leaves other readers short of rows, which optap still finds in the draft.
        for path in shown - wanted:
            path.unlink()
        for draft, path in drafts.items():
            draft.rename(path)
    for draft in folder.glob(".*.draft"):
        draft.unlink()


def _swap(folder: Path, twin: Path, leaving: set[Path], drafts: dict[Path, Path]) -> bool:
    """Makes the whole change in one step, through a twin of hard links. NFS, for one, cannot."""
    try:
        twin.mkdir()
        for path in set(folder.iterdir()) - leaving:
            (twin / drafts.get(path, path).name).hardlink_to(path)
        sync(twin)
        exchange = getattr(ctypes.CDLL(None), "renameat2", None)
        if not exchange or exchange(_AT_FDCWD, bytes(twin), _AT_FDCWD, bytes(folder), _RENAME_EXCHANGE):
            return False
    except OSError:
        return False
    else:
        sync(folder.parent)
        return True
    finally:
        shutil.rmtree(twin, ignore_errors=True)
