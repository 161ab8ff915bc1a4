"""What a run ends with if it ran out of memory, or was killed as the kernel kills a process that has."""

from __future__ import annotations

import shlex
import signal
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import pandas as pd

from optap.query.query import Query
from optap.records import DEVICES, FAILED_ALLOCATIONS, MEMORY_HOLDINGS
from optap.sinks.terminal.messages import say
from optap.util.text import format_bytes, plural, printable

_KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)  # the second is how a shell passes it on
_LEAST_HELD_BYTES = 64 << 20  # with less, tensors are not why
_LINES_SHOWN = 5


def say_memory(directory: Path, rows: Mapping[str, int], exit_status: int | None) -> None:
    """Says nothing if it fails, since `optap report` shows the error."""
    with suppress(Exception, KeyboardInterrupt, SystemExit):
        if rows.get(FAILED_ALLOCATIONS.name):
            _say_failure(Query.open(directory), rows[FAILED_ALLOCATIONS.name], survived=exit_status == 0)
        if rows.get(MEMORY_HOLDINGS.name) and exit_status in _KILLED:
            _say_last_holders(Query.open(directory))


def _say_failure(query: Query, count: int, survived: bool) -> None:
    from optap.analysis.out_of_memory import describe_failure, out_of_memory, out_of_memory_holders

    failure, holders = out_of_memory(query).to_dict("records")[0], out_of_memory_holders(query)
    say(f"out of memory {describe_failure(query, failure)}")
    if survived or count > 1:
        which = f"that was the last of {count:,} failed allocations" if count > 1 else "that was the only failure"
        say(which + ", and the program went on" * survived)
    _show(query, holders[(holders["device"] == failure["device"]) & (holders["pid"] == failure["pid"])], "oom-holder")


def _say_last_holders(query: Query) -> None:
    from optap.analysis.holdings import counts, holdings
    from optap.analysis.memory_lines import by_line

    known, devices = counts(query), query.table(DEVICES).to_pandas()
    known = known[known["device"].isin(devices["device"][devices["runtime"] == "host"])]
    held = by_line(holdings(query, known.drop_duplicates("pid", keep="last")))
    totals = held.groupby("pid")["bytes"].sum()
    if len(totals) and totals.max() >= _LEAST_HELD_BYTES:
        say(
            "the program was killed by SIGKILL, which is what the kernel sends when memory runs out. "
            f"At the last count, process {totals.idxmax()} held {format_bytes(totals.max())} of CPU tensors"
        )
        _show(query, held[held["pid"] == totals.idxmax()], "memory-line")


def _show(query: Query, holders: pd.DataFrame, report: str) -> None:
    from optap.analysis.holdings import describe_line

    for row in holders.head(_LINES_SHOWN).to_dict("records"):
        blocks = "" if pd.isna(row["blocks"]) else f" in {plural(row['blocks'], 'block')}"
        line = f"{format_bytes(row['bytes']):>12}{blocks}, " + ("allocated at " if blocks else "") + describe_line(row)
        sys.stderr.write(f"{printable(line)}\n")
    if len(holders):
        say(f"for all that held memory: optap report {shlex.quote(str(query.directory))} --by {report}")
