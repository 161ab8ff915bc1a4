"""How commands find the stores of the daemons that are running on this host.

Each daemon holds a lock on a file that names its store. The file outlives a killed daemon, and the lock does not.
"""

from __future__ import annotations

import fcntl
import os
import secrets
from contextlib import ExitStack, suppress
from pathlib import Path

from optap.daemon.settings import Settings, default_store
from optap.store.manifest import MANIFEST
from optap.transport.address import SYSTEM_SOCKET, local_socket

_PATTERN = "*.store"
_MOST_PATH_BYTES = 4096


def announce(settings: Settings, stack: ExitStack) -> None:
    """Until `stack` closes."""
    folder = (SYSTEM_SOCKET if settings.listen.socket == SYSTEM_SOCKET else local_socket()).parent
    folder.mkdir(0o700, parents=True, exist_ok=True)
    for other in folder.glob(_PATTERN):
        with suppress(OSError):
            if not _store_named_in(other):
                other.unlink()
    draft = folder / f".{secrets.token_hex(8)}"  # under its own name, it must be whole and locked from the start
    stack.callback(draft.unlink, missing_ok=True)
    file = stack.enter_context(draft.open("xb", buffering=0))
    fcntl.flock(file, fcntl.LOCK_EX)
    file.write(bytes(settings.store_path.absolute()))
    stack.callback(draft.rename(folder / f"{draft.name[1:]}.store").unlink, missing_ok=True)


def running_stores() -> list[Path]:
    """Those of the user's own daemons, and then the system's."""
    stores = []
    for folder in (local_socket().parent, SYSTEM_SOCKET.parent):
        with suppress(OSError):
            for file in sorted(folder.glob(_PATTERN)):
                with suppress(OSError):  # it has just stopped, or is another group's
                    stores.append(_store_named_in(file))
    return [*dict.fromkeys(store for store in stores if store and os.access(store, os.R_OK | os.X_OK))]


def stored_session(name: str) -> Path | None:
    """In a running daemon's store, the one written last if there are several, or else in the default store."""
    for stores in (running_stores(), [default_store()]):
        written = {}
        for store in stores:
            with suppress(OSError):
                written[store / name] = (store / name / MANIFEST).stat().st_mtime
        if written:
            return max(written, key=written.__getitem__)
    return None


def _store_named_in(path: Path) -> Path | None:
    with path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return Path(os.fsdecode(file.read(_MOST_PATH_BYTES)))
    return None
