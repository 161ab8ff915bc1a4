"""Says on stderr what a reader must know about the session behind a result."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from optap.analysis.caveats import caveats_of, losses, warnings_noted
from optap.cli.messages import say
from optap.text import format_duration, plural

if TYPE_CHECKING:
    from optap.session import Session

_OPEN_SHOWN = 5


@contextmanager
def saying_warnings() -> Iterator[None]:
    """Says what the analyses in the block left out, after the block's own output."""
    with warnings_noted() as messages:
        yield
    _say_each(messages)


def say_caveats(session: Session) -> None:
    """All of them, as each command that reads a session does last."""
    say_timings(session._view.timings())
    _say_each(session.integrity.warnings)
    say_integrity(session)


def say_timings(timings: set[str]) -> None:
    _say_each(caveats_of(timings))


def say_losses(dropped: int, invalid: int) -> None:
    _say_each(losses(dropped, invalid))


def say_integrity(session: Session) -> None:
    from optap.monitor.explain import explain
    from optap.monitor.hangs import diagnose_stored

    info = session._view.snapshot.info
    if len(windows := session.windows):
        longest = windows.groupby("rank_id")["duration_ns"].agg(["size", "sum"]).max()
        length, count = format_duration(longest["sum"]), plural(longest["size"], "window")
        say(f"recorded for {length} in {count}, and paused otherwise")
    _say_each(losses(info.dropped, info.invalid, info.finished))
    if (diagnosis := diagnose_stored(info)).hung or diagnosis.with_role("victim"):
        _say_each(explain(diagnosis))
    stuck = session._never_ended()
    more = [f"{len(stuck) - _OPEN_SHOWN:,} more"] * (len(stuck) > _OPEN_SHOWN)
    _say_each(f"never ended: {what}" for what in stuck[:_OPEN_SHOWN] + more)


def _say_each(messages: Iterable[str]) -> None:
    for message in messages:
        say(message)
