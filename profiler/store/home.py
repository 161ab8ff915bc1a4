"""Where a run's session is, given a program that may clear, remove or move the folder which the user chose."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from optap.errors import OptapError
from optap.store.manifest import MANIFEST, create_session, read_manifest, sync

SOCKET_FILE = "broker.path"  # in the folder of a running job with a private broker
_QUIET_S, _MAX_POLLS = 0.1, 30


class SessionFolder:
    """A folder that was taken away is not made again until the end.

    The program may still be removing its parent, or be about to make either, and would fail if optap had got there
    first. Until then the session is kept in a temporary folder on the same file system.
    """

    def __init__(self, home: Path, session: str, extra_files: Sequence[str] = ()) -> None:
        """`extra_files` are small ones that belong with the session while it runs."""
        self.path = self.home = home
        self._absolute_home, self._session = home.absolute(), session
        self.is_relocated = False
        self._mode = 0o777
        self._descriptor: int | None = None  # finds the folder again after a move
        self._extras: dict[str, bytes] = {}
        with suppress(OSError):
            self._open()
            self._mode = home.stat().st_mode & 0o777
            self._extras = {name: (home / name).read_bytes() for name in extra_files}

    @property
    def last_location(self) -> Path:
        """The folder that was last written to, wherever it is now."""
        return self.path if self._descriptor is None else Path(f"/proc/self/fd/{self._descriptor}")

    def wait_until_quiet(self) -> None:
        """A file that is written while the program is still removing the folder would make that fail."""
        before = None
        for _ in range(_MAX_POLLS):
            if (names := [*os.walk(self.path)]) == before or not names:
                return
            before = names
            time.sleep(_QUIET_S)

    def is_ours(self) -> bool:
        """Whether `path` is still the same folder, and no other run has taken it."""
        try:
            if self._descriptor is None or not os.path.samestat(os.fstat(self._descriptor), self.path.stat()):
                return False
            return read_manifest(self.path).session.name == self._session
        except OSError:
            return False
        except OptapError:  # it has been cleared
            return True

    def make_temporary(self) -> Path:
        """Starts an empty session for `move_to`."""
        *choices, last = self._safe_parents()
        for parent in choices:
            with suppress(OSError):
                return self._start_in(parent)
        return self._start_in(last)

    def move_to(self, path: Path) -> None:
        self.path, self.is_relocated = path, path != self.home
        self._open()
        for name, content in self._extras.items():
            with suppress(OSError):
                (path / name).write_bytes(content)

    def close(self) -> None:
        """Moves the session back home, unless that would replace or copy anything."""
        self._release()
        with suppress(OSError):
            for name in self._extras:
                (self.path / name).unlink(missing_ok=True)
            if self.is_relocated:
                self._move_back()

    def _move_back(self) -> None:
        home, temporary = self._absolute_home, self.path
        home.mkdir(self._mode, parents=True, exist_ok=True)
        entries = sorted(temporary.iterdir(), key=lambda entry: entry.name == MANIFEST)
        if not any(os.path.lexists(home / entry.name) for entry in entries):
            for entry in entries:
                entry.rename(home / entry.name)
            self.path = self.home if self.home.exists() else home  # the working directory may have gone too
            self.is_relocated = False
            temporary.rmdir()
            sync(home)

    def _safe_parents(self) -> list[Path]:
        """As far as can be from what the program clears, which is seldom its working directory."""
        home = Path(os.path.realpath(self._absolute_home))
        device = next(parent for parent in home.parents if parent.exists()).stat().st_dev
        parents = [*reversed(home.parents)]
        with suppress(OSError):
            parents.insert(0, Path.cwd())
        near = [path for path in parents if path.exists() and path.stat().st_dev == device]
        return [*(path for path in near if not path.is_relative_to(home)), Path(tempfile.gettempdir())]

    def _start_in(self, parent: Path) -> Path:
        path = Path(tempfile.mkdtemp(prefix=f"optap-{self._session}-", dir=parent))
        try:
            create_session(path, self._session)
        except OptapError as error:
            path.rmdir()
            raise OSError(str(error)) from None
        return path

    def _open(self) -> None:
        self._release()
        self._descriptor = os.open(self.path, os.O_PATH | os.O_DIRECTORY)

    def _release(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
