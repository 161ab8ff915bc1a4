"""The verdict's lines on throttled GPUs."""

from __future__ import annotations

from collections.abc import Iterator

from optap.advice.findings import listed, percent
from optap.analysis.ranks import ranks_in
from optap.analysis.throttle_reasons import REASONS
from optap.analysis.throttling import Throttling, throttled_gpus
from optap.hardware.device_names import device_name
from optap.query.intervals import Intervals
from optap.query.query import Query
from optap.util.text import plural

_MOST_NAMED = 3


def throttling_lines(query: Query, examined: Intervals) -> Iterator[str]:
    if query.row_filter.steps is None:  # what lies between the pieces is the same run
        examined = Intervals.between(examined.starts[:1], examined.ends[-1:])
    found = throttled_gpus(query, examined)
    for gpu in found[:_MOST_NAMED]:
        whose = " of rank {rank_id} on {host}".format(**gpu.device) * (len(ranks_in(query.unfiltered())) > 1)
        why = listed([REASONS[reason] + _evidence(gpu, reason) for reason in gpu.reasons])
        when = f"in {gpu.readings:,} of {plural(gpu.working, 'reading')} with work"
        yield f"{device_name(gpu.device)}{whose} was throttled by {why} {when}: {_fall(gpu)}"
    if more := len(found[_MOST_NAMED:]):
        yield f"and {plural(more, 'more GPU')}"


def _evidence(gpu: Throttling, reason: str) -> str:
    figures = {"thermal": (gpu.temperature_celsius, "C"), "power_cap": (gpu.power_limit_watts, "W")}
    figure, unit = figures.get(reason, (None, ""))
    return "" if figure is None else f" ({figure} {unit})"


def _fall(gpu: Throttling) -> str:
    if gpu.fall is None:
        return "how far its clock fell is unknown"
    usual = f"{'' if gpu.is_usual_seen else 'its maximum of '}{gpu.usual_mhz:,}"
    return f"its clock fell {percent(gpu.fall)}, from {usual} to {gpu.clock_mhz:,} MHz"
