"""What a reader must be told beside a result, wherever it is shown."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from optap.errors import OptapWarning
from optap.records import OPS, RUNTIME_CALLS
from optap.store.metadata import SessionInfo
from optap.transport.status import Status
from optap.util.text import format_duration, plural

if TYPE_CHECKING:  # the end of a run that has no tables to show does not wait for pandas
    from optap.query.query import Query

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
        yield f"the session is incomplete: {plural(account.unrecorded, 'process')} went unrecorded"
    if isinstance(account, SessionInfo) and (account.interrupted or not account.has_ended):
        yield "the session is unfinished (still running, or killed), so its last records may be missing"


def is_incomplete(query: Query) -> bool:
    return not query.info.finished or query.info.dropped > 0


def pauses(query: Query) -> Iterator[str]:
    from optap.analysis.sampling import sample_of
    from optap.analysis.windows import Windows

    if query.info.budgets:
        yield f"sampled under a budget: ops and kernels were recorded in {sample_of(query).words}"
    elif len(windows := Windows(query).frame):
        longest = windows.groupby("rank_id")["duration_ns"].agg(["size", "sum"]).max()
        length, count = format_duration(longest["sum"]), plural(longest["size"], "window")
        yield f"recorded for {length} in {count}, and paused otherwise"


def never_ended(query: Query) -> list[str]:
    """A line for each open runtime call, and each open op that has no open op inside it."""
    from optap.query.frames import to_pandas

    calls, ops = (to_pandas(query.unfinished(frame)) for frame in (RUNTIME_CALLS, OPS))
    return [
        f"{row['name'][:200]} (rank {row['rank_id']}, pid {row['pid']}, thread {row['tid']}), "
        f"open for {format_duration(row['duration_ns'])}"
        for rows in (calls, ops[~ops["id"].isin(ops["parent"].dropna())])
        for row in rows.to_dict("records")
    ]


@contextmanager
def warnings_noted() -> Iterator[list[str]]:
    """After the block, the list holds what its analyses warned of, each thing once."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", OptapWarning)
        yield messages
    messages += dict.fromkeys(str(warning.message) for warning in caught if warning.category is OptapWarning)
