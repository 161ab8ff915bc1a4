"""What a reader must be told beside a result, wherever it is shown."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from optap.errors import OptapWarning
from optap.store.metadata import SessionInfo
from optap.transport.status import Status
from optap.util.text import plural

_TIMING_CAVEATS = {
    "simulated": "device times are simulated, not measured",
    "enqueue": "some device times are only those of the host's call (timing 'enqueue'), not of the device's work",
    "event": "some device times are taken between events (timing 'event'), and include the gap to each",
}


def caveats_of(timings: set[str]) -> list[str]:
    return [caveat for timing, caveat in _TIMING_CAVEATS.items() if timing in timings]


def losses(account: SessionInfo | Status) -> Iterator[str]:
    dropped, invalid = account.dropped, account.invalid
    if dropped:
        yield f"{plural(dropped, 'record')} dropped: the figures are too low by that much"
    if invalid:
        yield f"{plural(invalid, 'record')} with impossible times left out"
    if account.unrecorded:
        yield f"the session is not whole: {plural(account.unrecorded, 'process')} went unrecorded"
    if isinstance(account, SessionInfo) and (account.interrupted or not account.has_ended):
        yield "the session is unfinished (still running, or killed), so its last records may be missing"


@contextmanager
def warnings_noted() -> Iterator[list[str]]:
    """After the block, the list holds what its analyses warned of, each thing once."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", OptapWarning)
        yield messages
    messages += dict.fromkeys(str(warning.message) for warning in caught if warning.category is OptapWarning)
