"""Stores the packets of spool files as a session."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from optap.errors import OptapError
from optap.pipeline.consumer import Consumer
from optap.store.manifest import create_session
from optap.wire.packets import PacketError, decode_from_producer
from optap.wire.spool import read_spool


def replay(spools: Sequence[Path], directory: Path) -> None:
    sessions = {_session_of(spool) for spool in spools}
    if len(sessions) > 1:
        raise OptapError(f"these spools are from different sessions: {', '.join(sorted(sessions))}")
    session = sessions.pop()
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


def _session_of(spool: Path) -> str:
    try:
        return decode_from_producer(next(read_spool(spool), b"")).session
    except PacketError as error:
        raise OptapError(f"{spool} does not begin with a whole packet: {error}") from None
