"""The allocations that failed, and the lines that held the memory then."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import pandas as pd

from optap.analysis.holdings import LINE, PLACE, UNKNOWN_LINE, describe_line, device_name, holdings
from optap.analysis.memory import blocks_held_at, with_ops
from optap.analysis.memory_lines import by_line
from optap.analysis.summaries import UNATTRIBUTED
from optap.frameworks.framework import Role
from optap.frameworks.ops import display_name, has_role
from optap.query.columns import optional, read
from optap.query.filters import Filter
from optap.query.grouping import Groups, first_known, stack
from optap.query.query import Query
from optap.query.totals import categorical
from optap.records import FAILED_ALLOCATIONS, MEMORY_HOLDINGS
from optap.util.text import format_bytes

_AMOUNTS = ["bytes", "allocated_bytes", "reserved_bytes"]


def out_of_memory(query: Query) -> pd.DataFrame:
    """Equal failures share a row, with the figures of their last. The latest comes first."""
    rows = read(query, FAILED_ALLOCATIONS, *PLACE, "start_ns", *_AMOUNTS, "op", "op_stack", *LINE)
    alike = Groups(rows, [*PLACE, "bytes", "op_stack", *LINE])
    rows = rows.take(alike.last_by(rows["start_ns"])).assign(failures=alike.sum(1)).reset_index(drop=True)
    names = pd.Series(categorical([_asking_op(stack) for stack in rows["op_stack"]]))
    if (names.isna() & (rows["op"] >= 0)).any():
        rows = with_ops(query.at_any_time(), rows)
        names = first_known(names, rows["name"])
    rows = rows.assign(
        name=first_known(names, default=UNATTRIBUTED),
        **{name: optional(rows[name]) for name in ("line", "library_line", *_AMOUNTS)},
    )
    columns = ["name", *LINE, *PLACE, "start_ns", *_AMOUNTS, "failures"]
    return rows[columns].sort_values("start_ns", ascending=False, ignore_index=True)


def out_of_memory_holders(query: Query) -> pd.DataFrame:
    """At the last failure of each device and process."""
    last = read(query, FAILED_ALLOCATIONS, *PLACE, "start_ns").sort_values("start_ns")
    last = last.drop_duplicates(PLACE, keep="last").reset_index(drop=True)
    parts = [holdings(query, last)]
    if not query.stored_rows(MEMORY_HOLDINGS):  # as in an imported trace
        for device, pid, start_ns in last.to_numpy().tolist():
            held = blocks_held_at(query.at_any_time().within(Filter(devices=(device,))), start_ns)
            parts.append(held[held["pid"] == pid])
    return by_line(stack(*(part[[*PLACE, *LINE, "bytes", "blocks"]] for part in parts)))


def failure_line(query: Query) -> str | None:
    """The last failure, in a sentence."""
    if not query.stored_rows(FAILED_ALLOCATIONS) or (failures := out_of_memory(query)).empty:
        return None
    return f"Out of memory {describe_failure(query, failures.to_dict('records')[0])}."


def describe_failure(query: Query, failure: Mapping[Any, Any]) -> str:
    """Completes "out of memory"."""
    asked, in_use, reserved = (None if pd.isna(failure[name]) else format_bytes(failure[name]) for name in _AMOUNTS)
    op = "a tensor" if failure["name"] == UNATTRIBUTED else display_name(failure["name"])
    line = "" if (where := describe_line(failure)) == UNKNOWN_LINE else f" at {where}"
    levels = (f", with {in_use} of tensors in use" if in_use else "") + (
        f" and {reserved} reserved" if reserved else ""
    )
    return f"on {device_name(query, failure['device'])}: {op}{line} asked for {asked or 'an unknown size'}{levels}"


def _asking_op(stack: object) -> str | None:
    """The innermost that does not just allocate for another."""
    names: list[str] = json.loads(stack) if isinstance(stack, str) else []
    return next((name for name in reversed(names) if not has_role(name, Role.ALLOCATION)), names[0] if names else None)
