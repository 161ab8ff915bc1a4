"""The sessions in a store, as a frame."""

from __future__ import annotations

import shlex
import time
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import pandas as pd

from optap.daemon.inventory import StoredSession, inspect, session_folders
from optap.errors import OptapError
from optap.store.manifest import MANIFEST
from optap.util.text import valid

_COUNTS = ["duration_ns", "hosts", "ranks", "records", "dropped", "disk_bytes"]
_COLUMNS = ["name", "state", "started", *_COUNTS, "command", "path"]
_COMMAND_SHOWN = 40


def list_sessions(stores: Sequence[Path], *, for_people: bool = False) -> pd.DataFrame:
    """Newest first. For people, times and commands are shorter and there are no paths."""
    if session := next((store for store in stores if (store / MANIFEST).is_file()), None):
        raise OptapError(f"{session} is a session, not a folder of sessions: see optap report")
    found = sorted((inspect(*each) for store in stores for each in session_folders(store)), key=_started, reverse=True)
    rows = pd.DataFrame([_row(each, for_people=for_people) for each in found], columns=_COLUMNS)
    return rows.astype(dict.fromkeys(_COUNTS, "int64")).drop(columns=["path"] * for_people)


def _started(session: StoredSession) -> float:
    return min((status.started_ns / 1e9 for status in session.statuses if status.started_ns), default=session.written)


def _row(session: StoredSession, *, for_people: bool) -> dict[str, object]:
    statuses, started = session.statuses, datetime.fromtimestamp(_started(session)).astimezone()
    timed = [status for status in statuses if status.started_ns and status.collected_until_ns]
    span = (min(each.started_ns for each in timed), max(each.collected_until_ns for each in timed)) if timed else (0, 0)
    command = shlex.join(next((status.command for status in statuses if status.command), []))
    return {
        "name": valid(session.directory.name),
        "state": session.state(time.time()),
        "started": f"{started:%Y-%m-%d %H:%M}" if for_people else started.isoformat(timespec="seconds"),
        "duration_ns": max(0, span[1] - span[0]),
        "hosts": len({status.host for status in statuses if status.host}),
        "ranks": len({rank.rank_id for status in statuses for rank in status.health.ranks}),
        "records": min(session.records, 2**63 - 1),
        "dropped": min(session.info.dropped, 2**63 - 1) if session.info else 0,
        "disk_bytes": session.bytes,
        "command": f"{command[: _COMMAND_SHOWN - 2]}.." if for_people and len(command) > _COMMAND_SHOWN else command,
        "path": valid(str(session.directory.absolute())),
    }
