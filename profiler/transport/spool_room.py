"""How large a spool may grow. All those in a folder, as of a job's ranks, keep to one share of its disk together."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

from optap.util.room import room_left

_LISTING_SHARE = 1 / 50  # of the time, since the folder may hold a data set


class SpoolRoom:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._others_bytes = 0
        self._list_again_at = float("-inf")

    def left(self, own_bytes: int) -> int:
        """Raises OSError if the folder is gone."""
        if (began := time.monotonic()) >= self._list_again_at:
            self._others_bytes = self._measure_others()
            self._list_again_at = began + (time.monotonic() - began) / _LISTING_SHARE
        return room_left(self._path.parent, own_bytes + self._others_bytes)

    def _measure_others(self) -> int:
        total = 0
        with suppress(OSError), os.scandir(self._path.parent) as entries:
            for entry in entries:
                if entry.name.endswith(".spool") and entry.name.startswith("optap-") and entry.name != self._path.name:
                    with suppress(OSError):  # delivered just now
                        total += entry.stat(follow_symlinks=False).st_size
        return total
