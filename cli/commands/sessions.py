"""optap sessions"""

from __future__ import annotations

import shlex
import time
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from optap.cli.options import table_options
from optap.errors import OptapError
from optap.sinks.terminal.messages import say
from optap.util.text import valid

if TYPE_CHECKING:
    from optap.daemon.inventory import StoredSession

_COUNTS = ["duration_ns", "hosts", "ranks", "records", "dropped", "disk_bytes"]
_COLUMNS = ["name", "state", "started", *_COUNTS, "command", "path"]
_COMMAND_SHOWN = 40


@click.command()
@click.argument("folder", required=False, type=click.Path(path_type=Path), metavar="[DIR]")
@click.option("--store", type=click.Path(path_type=Path), metavar="DIR", help="The same as DIR, as `daemon` spells it.")
@table_options
def sessions(folder: Path | None, store: Path | None, format: str, output: Path | None) -> None:
    """List the sessions in DIR, or in the running daemon's store, newest first.

    \b
    optap sessions
    optap sessions /data/optap --format json
    """
    import pandas as pd

    from optap.daemon.finding import running_stores
    from optap.daemon.inventory import inspect, session_folders
    from optap.daemon.settings import default_store
    from optap.sinks.results import emit
    from optap.store.manifest import MANIFEST

    given = folder or store
    if given and (given / MANIFEST).is_file():
        raise OptapError(f"{given} is a session, and a store is a folder of them: see optap report")
    stores = [given] if given else running_stores() or [default_store()]
    found = [inspect(*each) for path in stores if given or path.exists() for each in session_folders(path)]
    rows = [_row(session, for_people=format == "table") for session in sorted(found, key=_started, reverse=True)]
    frame = pd.DataFrame(rows, columns=_COLUMNS).astype(dict.fromkeys(_COUNTS, "int64"))
    if rows or format != "table":
        emit(frame.drop(columns="path") if format == "table" else frame, format, output)
    if format == "table":
        say(f"{'they are' if rows else 'there are no sessions'} in {' and '.join(map(str, stores))}")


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
