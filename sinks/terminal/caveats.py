"""Says on stderr what a reader must know about the session behind a result."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from optap.analysis.caveats import caveats_of, losses, warnings_noted
from optap.sinks.terminal.messages import say
from optap.util.text import format_duration, plural

if TYPE_CHECKING:
    from optap.monitor.hangs import JobDiagnosis
    from optap.session import Session
    from optap.store.metadata import SessionInfo
    from optap.transport.status import Status

_OPEN_SHOWN = 5


@contextmanager
def saying_warnings() -> Iterator[None]:
    """Says what the analyses in the block left out, after the block's own output."""
    with warnings_noted() as messages:
        yield
    _say_each(messages)


def say_caveats(session: Session) -> None:
    """All of them, as each command that reads a session does last."""
    say_timings(session.query.timings())
    _say_each(session.integrity.warnings)
    say_integrity(session)


def say_timings(timings: set[str]) -> None:
    _say_each(caveats_of(timings))


def say_losses(account: SessionInfo | Status) -> None:
    _say_each(losses(account))


def say_hang(diagnosis: JobDiagnosis) -> None:
    from optap.monitor.explain import explain

    if diagnosis.was_held_up:
        _say_each(explain(diagnosis))


def say_integrity(session: Session) -> None:
    from optap.monitor.hangs import diagnose_stored

    info = session.query.snapshot.info
    if len(windows := session.windows):
        longest = windows.groupby("rank_id")["duration_ns"].agg(["size", "sum"]).max()
        length, count = format_duration(longest["sum"]), plural(longest["size"], "window")
        say(f"recorded for {length} in {count}, and paused otherwise")
    say_losses(info)
    say_hang(diagnose_stored(info))
    stuck = session._never_ended()
    more = [f"{len(stuck) - _OPEN_SHOWN:,} more"] * (len(stuck) > _OPEN_SHOWN)
    _say_each(f"never ended: {what}" for what in stuck[:_OPEN_SHOWN] + more)


def _say_each(messages: Iterable[str]) -> None:
    for message in messages:
        say(message)
