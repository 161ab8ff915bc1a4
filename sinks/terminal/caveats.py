"""Says on stderr what a reader must know about the session behind a result."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from optap.analysis.caveats import caveats_of, losses, never_ended, pauses, warnings_noted
from optap.monitor.hangs import JobDiagnosis
from optap.monitor.wording import in_words
from optap.sinks.terminal.messages import say
from optap.store.metadata import SessionInfo
from optap.transport.status import Status

if TYPE_CHECKING:
    from optap.query.query import Query

_OPEN_SHOWN = 5


@contextmanager
def saying_warnings() -> Iterator[None]:
    """Says what the analyses in the block left out, after the block's own output."""
    with warnings_noted() as messages:
        yield
    say(*messages)


def say_caveats(query: Query) -> None:
    """All but a hang, which comes first, as each command that reads a session does last."""
    say(*caveats_of(query.timings()), *query.info.all_warnings)
    say_integrity(query)


def say_timings(timings: set[str]) -> None:
    say(*caveats_of(timings))


def say_losses(account: SessionInfo | Status) -> None:
    say(*losses(account))


def say_hang(diagnosis: JobDiagnosis) -> None:
    if diagnosis.was_held_up:
        say(*in_words(diagnosis))


def say_integrity(query: Query) -> None:
    say(*pauses(query), *losses(query.info))
    stuck = never_ended(query)
    more = [f"{len(stuck) - _OPEN_SHOWN:,} more"] * (len(stuck) > _OPEN_SHOWN)
    say(*(f"never ended: {what}" for what in stuck[:_OPEN_SHOWN] + more))
