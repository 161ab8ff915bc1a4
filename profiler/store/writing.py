"""What the store's sink does beyond any other sink: it keeps to its room, and notices files that have gone."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from optap.plugins import Sink

Room = Callable[[int], int]  # from the bytes that a session holds to those that it may add


class NoRoomError(OSError):
    def __init__(self, share: float) -> None:
        super().__init__("no room, since the rest of the disk's free space is left to other programs")
        self.share = share  # of the rows, about, that would fit


class StoreSink(Sink, Protocol):
    @property
    def held_bytes(self) -> int: ...

    @property
    def stored_rows(self) -> dict[str, int]:
        """By frame."""

    def keep_to(self, room: Room) -> None:
        """From now on, rows that do not fit raise NoRoomError. Devices and the manifest are always written."""

    def is_intact(self) -> bool:
        """Whether all that it committed is still there."""

    def carry_on(self, directory: Path, source: Path) -> int:
        """Goes on in `directory` with what is left in `source`, which may be the same. Returns the rows lost."""
