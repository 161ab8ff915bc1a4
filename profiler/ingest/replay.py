"""Stores the packets of spool files as a session."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from optap.errors import OptapError
from optap.ingest.consumer import Consumer
from optap.ingest.reruns import JobRun
from optap.ingest.survey import survey
from optap.store.manifest import create_session
from optap.transport.packets import PacketError, decode_from_producer
from optap.transport.spool_file import read_spool


def replay(spools: Sequence[Path], directory: Path) -> None:
    sessions = {_session_of(spool) for spool in spools}
    if len(sessions) > 1:
        raise OptapError(f"these spools are from different sessions: {', '.join(sorted(sessions))}")
    session = sessions.pop()
    if len(spools) > 1:
        _refuse_reruns(spools)
    create_session(directory, session)
    consumer = Consumer(session, directory, lambda _warning: None, leave_room=False)  # the session keeps them
    for spool in spools:
        try:
            for payload in read_spool(spool):
                consumer.accept_directly(payload)
        except PacketError as error:
            consumer.warn(f"{error}; the packets before that are kept")
    consumer.close()
    if consumer.has_failed:
        raise OptapError(f"{directory} could not be written in full; the spools are untouched")


def _refuse_reruns(spools: Sequence[Path]) -> None:
    runs = {spool: JobRun.of(survey(spool, lambda _warning: None).status) for spool in spools}
    for spool, run in runs.items():
        if run.repeats(other for path, other in runs.items() if path != spool):
            raise OptapError(
                f"{spool} and another of these spools are from different runs of the job: import each run alone"
            )


def _session_of(spool: Path) -> str:
    try:
        return decode_from_producer(next(read_spool(spool), b"")).session
    except PacketError as error:
        raise OptapError(f"{spool} does not begin with a whole packet: {error}") from None
