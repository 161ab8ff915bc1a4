"""How much of a file system a session, a spool or a run's rings may take, so that the program keeps room to work."""

from __future__ import annotations

import os
import sys

# Of the space that would be free without this writer. The program's own needs are unknown, so it keeps the most.
SHARE = 1 / 8

# Writers do not know of each other, but they all leave this much free. Under it, a short run still fits.
_FLOOR_BYTES, _FLOOR_OF_A_SMALL_DISK = 1 << 30, 3 / 4
_SHARE_UNDER_FLOOR = 1 / 32


def room_left(path: str | os.PathLike[str], held: int = 0, *, share: float = SHARE, held_nearby: int = 0) -> int:
    """The bytes that a writer which already has `held` there may add now. Raises OSError if `path` does not exist.

    Ask before each write: the answer shrinks as others fill the disk, and grows as they clear it. `held_nearby` is
    in a daemon's other sessions, which have a share each above the floor, and one between them under it.
    """
    disk = os.statvfs(path)
    if not disk.f_blocks:  # it states no size, as ramfs and some network file systems do
        return sys.maxsize
    return room_on(disk.f_blocks * disk.f_frsize, disk.f_bavail * disk.f_frsize, held, share, held_nearby)


def room_on(size: int, free: int, held: int, share: float = SHARE, held_nearby: int = 0) -> int:
    floor = min(_FLOOR_BYTES, size * _FLOOR_OF_A_SMALL_DISK)
    above_floor = min((free + held) * share - held, free - floor)
    together = held + held_nearby
    return int(max(above_floor, (free + together) * _SHARE_UNDER_FLOOR - together, 0))
