"""A step, as it waits to be sent as a span."""

from __future__ import annotations

from typing import NamedTuple


class StepSpan(NamedTuple):
    session: str
    step: int
    start_ns: int
    duration_ns: int
    source: str
    rank_id: int
    pid: int
