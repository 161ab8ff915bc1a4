"""Finds the GPUs that were throttled while they had work."""

from __future__ import annotations

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa

from optap.analysis.throttle_reasons import LEAST_FALL, is_idle, throttled_by
from optap.query.filters import Filter
from optap.query.intervals import Intervals
from optap.query.query import Query
from optap.records import DEVICES, METRICS
from optap.transport.health import GpuReading

_LEAST_LOSS = 0.01  # of the clock's cycles, over all the readings with work
_REACH_NS = 10 * 10**9
_MOST_READINGS = 20_000


class Throttling(NamedTuple):
    device: dict[str, Any]  # its row in `devices`
    reasons: list[str]  # the commonest first
    readings: int  # in which it was throttled
    working: int  # readings in which it had work
    clock_mhz: int | None  # the median while throttled
    usual_mhz: int | None
    is_usual_seen: bool  # or else that is the card's maximum
    temperature_celsius: int | None
    power_limit_watts: int | None

    @property
    def fall(self) -> float | None:
        return 1 - self.clock_mhz / self.usual_mhz if self.clock_mhz and self.usual_mhz else None

    @property
    def loss(self) -> float:
        return (LEAST_FALL if self.fall is None else self.fall) * self.readings / self.working


def throttled_gpus(query: Query, during: Intervals) -> list[Throttling]:
    """Of all the query's ranks, since one slow GPU holds up the others. The worst comes first."""
    if not query.stored_rows(METRICS) or not during.total_ns:
        return []
    devices = {row["device"]: row for row in query.at_any_time().table(DEVICES).to_pylist() if row["uuid"]}
    cards: dict[tuple[str, str], Throttling] = {}
    for number, readings in _readings(query, during, tuple(devices)) if devices else ():
        if found := _throttling(devices[number], readings):
            cards.setdefault((found.device["host"], found.device["uuid"]), found)
    return sorted(cards.values(), key=lambda found: -found.loss)


def _readings(query: Query, during: Intervals, devices: tuple[int, ...]) -> Iterator[tuple[int, list[GpuReading]]]:
    """Where that time falls between two readings of a GPU, the one before stands for it."""
    first_ns, last_ns = int(during.starts[0]), int(during.ends[-1])
    near = query.at_any_time().within(Filter(devices=devices, span=(first_ns - _REACH_NS, last_ns)))
    columns = ["device", "start_ns", *GpuReading.__struct_fields__]
    table = pa.concat_tables([METRICS.no_rows.select(columns), *near.scan(METRICS, columns)])[-_MOST_READINGS:]
    inside: dict[int, list[GpuReading]] = defaultdict(list)
    before: dict[int, list[GpuReading]] = {}
    for row, is_inside in zip(table.to_pylist(), during.contains(table["start_ns"].to_numpy()), strict=True):
        device, at_ns = row.pop("device"), row.pop("start_ns")
        if is_inside:
            inside[device].append(GpuReading(**row))
        elif at_ns < first_ns:
            before[device] = [GpuReading(**row)]
    yield from (before | inside).items()


def _throttling(device: dict[str, Any], readings: list[GpuReading]) -> Throttling | None:
    working = [(it, reasons) for it in readings if not is_idle(it) and (reasons := throttled_by(it)) is not None]
    if not (slowed := [reading for reading, reasons in working if reasons]):
        return None
    counts = Counter(reason for _, reasons in working for reason in reasons)
    # Many cards never reach their stated maximum, so the clock that this one did run at is the better measure.
    free = [it for it, reasons in working if not reasons and "power_cap" not in (it.throttle_reasons or "")]
    seen_mhz = _median(free, "clock_mhz")
    found = Throttling(
        device,
        [reason for reason, count in counts.most_common() if 4 * count >= max(counts.values())],
        len(slowed),
        len(working),
        _median(slowed, "clock_mhz"),
        seen_mhz or _median(slowed, "max_clock_mhz"),
        bool(seen_mhz),
        _median(slowed, "temperature_celsius"),
        _median(slowed, "power_limit_watts"),
    )
    return found if found.loss >= _LEAST_LOSS and (found.fall is None or found.fall >= LEAST_FALL) else None


def _median(readings: list[GpuReading], column: str) -> int | None:
    known = [figure for reading in readings if (figure := getattr(reading, column)) is not None]
    return statistics.median_low(known) if known else None
