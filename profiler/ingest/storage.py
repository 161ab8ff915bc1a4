"""A consumer's way to the disk: what is done when there is no room, and when the session's files are taken away."""

from __future__ import annotations

import errno
import math
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from optap.errors import OptapError
from optap.ingest.totals import RowCounts
from optap.records import DEVICES, FRAMES, Batch
from optap.store.home import SOCKET_FILE, SessionFolder
from optap.store.manifest import MANIFEST, Manifest, read_manifest, write_manifest
from optap.store.metadata import SessionInfo
from optap.store.snapshot import Snapshot
from optap.store.writer import NoRoomError, Room, SessionWriter
from optap.util.room import room_left
from optap.util.text import valid

MAX_COUNT = 2**63 - 1
_CUTS = 3  # tries at a part of the rows, each smaller than the last


class Loss(NamedTuple):
    rows: int
    warning: str


class Lease(NamedTuple):
    """A daemon's terms for a folder in its store. Its producers keep what it refuses, so it drops and moves nothing."""

    room: Room
    is_intact: Callable[[], bool]


class Storage:
    def __init__(
        self,
        session: str,
        directory: Path,
        say: Callable[[str], None],
        lease: Lease | None,
        totals: RowCounts,
        *,
        leave_room: bool,
    ) -> None:
        self.totals = totals  # of what is stored; a daemon keeps none
        self._say, self._lease = say, lease
        self._losses: list[Loss] = []
        self._totals_are_stale = False
        self._folder = folder = SessionFolder(directory, session, [SOCKET_FILE])
        try:
            if not (directory / MANIFEST).exists():  # the program was quicker
                folder.move_to(self._next_folder())
                write_manifest(folder.path, Manifest(session=SessionInfo(name=session)))
            self.first_info = read_manifest(folder.path).session
            self.sink = SessionWriter(folder.path)
        except BaseException:
            folder.close()
            raise
        self._room: Room = lease.room if lease else lambda held: room_left(folder.path, held)
        if not leave_room:
            self._room = lambda _held: sys.maxsize
        self.sink.limit_space(self._room)

    @property
    def directory(self) -> Path:
        return self._folder.path

    def commit(self, batches: list[Batch], info: SessionInfo) -> None:
        """Stores `info` with the losses added to it. Raises if it stores nothing."""
        try:
            self._commit(batches, info)
        except OSError:
            if self.sink.is_intact():
                raise
            self._commit(batches, info)  # the folder went in the middle of the write

    def take_losses(self) -> list[Loss]:
        """Since it was last asked."""
        losses, self._losses = self._losses, []
        return losses

    def close(self) -> None:
        self.sink.close()
        self._folder.close()
        if self._folder.is_relocated:
            self._say(valid(f"the session could not move back to {self._folder.home}, and stays in {self.directory}"))

    def _commit(self, batches: list[Batch], info: SessionInfo) -> None:
        if not self.sink.is_intact():
            self._resume()
        fitting, losses = batches, list[Loss]()
        for cuts_left in reversed(range(_CUTS + 1)):
            try:
                self.sink.commit(fitting, _with_losses(info, self._losses + losses))
                break
            except NoRoomError as error:
                if self._lease:
                    raise
                fitting = _first_rows(fitting, error.share * 0.8 if cuts_left > 1 else 0)
                warning = (
                    f"{self._folder.home} has used its share of the disk's free space, and the rest is left to the "
                    "program: records are being dropped. Free some space, or give -o a folder on a larger disk"
                )
                losses = [Loss(_count(batches) - _count(fitting), warning)]
        self._losses += losses
        if self._lease:
            return
        self.totals.add(fitting)
        if self._totals_are_stale:
            self._recount()

    def _resume(self) -> None:
        folder, directory = self._folder, self._next_folder()
        rows = self.sink.resume_in(directory, folder.last_location)
        folder.move_to(directory)
        self.sink.limit_space(self._room)
        if rows:
            warning = f"files of the session in {folder.home} were removed during the run: their records are dropped"
            self._losses.append(Loss(rows, warning))
            self._totals_are_stale = True

    def _next_folder(self) -> Path:
        folder = self._folder
        folder.wait_until_quiet()
        if self._lease and not self._lease.is_intact():  # the daemon opens the session anew
            raise FileNotFoundError(errno.ENOENT, "gone")
        if self._lease or folder.is_ours():
            return folder.path
        temporary = folder.make_temporary()
        self._say(valid(f"{folder.path} was removed or moved: the session goes on in {temporary} until the run ends"))
        return temporary

    def _recount(self) -> None:
        with suppress(OptapError):  # more has gone, and the next commit comes back here
            snapshot, totals = Snapshot(self.directory), type(self.totals)()
            totals.add(Batch(frame, table) for frame in FRAMES.values() for table in snapshot.scan(frame))
            self.totals, self._totals_are_stale = totals, False


def _with_losses(info: SessionInfo, losses: list[Loss]) -> SessionInfo:
    if not losses:
        return info
    warnings = dict.fromkeys([*info.warnings, *(valid(loss.warning) for loss in losses)])
    unwritten = min(info.unwritten + sum(loss.rows for loss in losses), MAX_COUNT)
    return msgspec.structs.replace(info, unwritten=unwritten, warnings=list(warnings))


def _first_rows(batches: list[Batch], share: float) -> list[Batch]:
    """Later rows refer to devices, so those are all kept."""
    cut = (
        Batch(frame, table if frame is DEVICES else table[: math.ceil(len(table) * share)]) for frame, table in batches
    )
    return [batch for batch in cut if len(batch.table)]


def _count(batches: list[Batch]) -> int:
    return sum(len(batch.table) for batch in batches)
