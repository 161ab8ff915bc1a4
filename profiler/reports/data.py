"""What tables and charts read of a query. Each result is computed once, on an excerpt if the rows are too many."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd

from optap.analysis.breakdown import runs_on_cpu
from optap.analysis.sampling import scaled
from optap.analysis.scope import Scope
from optap.analysis.summaries import UNATTRIBUTED, kernel_summary, kernel_type_summary, op_summary
from optap.hardware.device_names import Device, device_names
from optap.query.columns import read
from optap.query.excerpts import EventStats, event_stats, excerpt
from optap.query.filters import LATEST, PROCESS, Filter
from optap.query.query import Query
from optap.records import DEVICES, KERNELS, OPS, RUNTIME_CALLS, SAMPLES, STEPS, TRANSFERS, Frame
from optap.util.text import format_duration, number_runs, plural

MOST_ROWS_HELD = 1_000_000
TIMED_FRAMES: tuple[Frame, ...] = (OPS, RUNTIME_CALLS, KERNELS, TRANSFERS)

_RUNS_LISTED = 6


class Excerpt(NamedTuple):
    query: Query
    notes: tuple[str, ...] = ()  # empty if it is the whole query


class ReportData:
    def __init__(self, query: Query) -> None:
        self.query = query
        self._results: dict[tuple[Callable[[Query], pd.DataFrame], Query], pd.DataFrame] = {}

    @cached_property
    def stats(self) -> EventStats:
        stats = event_stats(self.query)
        if stats.events:
            return stats
        sampled = event_stats(self.query, [SAMPLES])
        return replace(stats, first_ns=sampled.first_ns, last_ns=sampled.last_ns)

    @cached_property
    def devices(self) -> pd.DataFrame:
        columns = ["device", "ordinal", "name", "vendor", "runtime", "simulated", "memory_bytes", "rank_id", "pid"]
        return read(self.query, DEVICES, *columns, "host")

    @cached_property
    def simulated(self) -> bool:
        return bool(self.devices["simulated"].any())

    @cached_property
    def on_cpu(self) -> bool:
        return runs_on_cpu(self.devices)

    @cached_property
    def steps(self) -> pd.DataFrame:
        return read(self.query.with_unrecorded_steps(), STEPS, "step", "duration_ns", *PROCESS)

    @property
    def ops(self) -> pd.DataFrame:
        return self.analyze(scaled(op_summary))[0]

    @property
    def kernels(self) -> pd.DataFrame:
        return self.analyze(scaled(kernel_summary))[0]

    @property
    def kernel_types(self) -> pd.DataFrame:
        return self.analyze(scaled(kernel_type_summary))[0]

    @property
    def ops_launch_work(self) -> bool:
        return bool(self.ops["self_device_ns"][self.ops["name"] != UNATTRIBUTED].any())

    def rows(self, *frames: Frame) -> int:
        return sum(self.stats.rows[frame.name] for frame in frames)

    def excerpt_for(self, *frames: Frame) -> Excerpt:
        """For an analysis that holds these frames in memory."""
        return Excerpt(self.query) if self.rows(*frames) <= MOST_ROWS_HELD else self._excerpt

    def examined(self, scope: Scope) -> Excerpt:
        """The same for one that shows causes, which are known only within the scope."""
        if self.rows(*TIMED_FRAMES) <= MOST_ROWS_HELD:
            return Excerpt(self.query)
        return self._noted(scope.source, scope.source.row_filter)

    def analyze(
        self, analysis: Callable[[Query], pd.DataFrame], *frames: Frame
    ) -> tuple[pd.DataFrame, tuple[str, ...]]:
        """Its result on `excerpt_for` these frames, and that excerpt's notes."""
        query, notes = self.excerpt_for(*frames)
        if (analysis, query) not in self._results:
            self._results[analysis, query] = analysis(query)
        return self._results[analysis, query], notes

    def keep(self, analysis: Callable[[Query], Any], result: Any) -> None:
        """Its result on the whole query, which came about some other way."""
        self._results[analysis, self.query] = result

    def device_label(self, device: Any, *, with_rank: bool = True) -> str:
        """Such as "rank 1 · GPU 1 · H100"."""
        rank, name = self._device_names.get(device, (None, "unknown device"))
        return f"rank {rank} · {name}" if with_rank and self._has_ranks and rank is not None else name

    @cached_property
    def _has_ranks(self) -> bool:
        return self.devices["rank_id"].nunique() > 1

    @cached_property
    def _device_names(self) -> dict[int, tuple[int, str]]:
        rows = self.devices.to_dict("records")
        names = device_names(rows, with_rank=False)
        has_one = [row["ordinal"] for row in rows if row["runtime"] != "host"] == [0]  # whose number says nothing

        def label(row: Device) -> str:
            if row["runtime"] == "host" or row["name"] in ("", "unknown"):
                return names[row["device"]]
            model = str(row["name"]).removeprefix("NVIDIA ").removeprefix("AMD Instinct ")
            return model if has_one else f"{names[row['device']]} · {model}"

        return {row["device"]: (row["rank_id"], label(row)) for row in rows}

    @cached_property
    def _excerpt(self) -> Excerpt:
        row_filter = excerpt(self.query, self.stats, MOST_ROWS_HELD)
        return self._noted(self.query.within(row_filter), row_filter)

    def _noted(self, part: Query, row_filter: Filter) -> Excerpt:
        note = f"From {describe(row_filter, self.query)} only, of a run of {plural(self.stats.events, 'event')}."
        return Excerpt(part, (note,))


def describe(row_filter: Filter, query: Query) -> str:
    """Such as "steps 10-12, rank 0". Empty for a whole session."""
    chosen = {"step": row_filter.steps, "rank": row_filter.ranks}
    parts = [f"{noun}{'s' * (len(it) != 1)} {listed(it)}" for noun, it in chosen.items() if it is not None]
    if row_filter.devices is not None:
        names = device_names(query.unfiltered().table(DEVICES).to_pylist())
        known = [names[device] for device in row_filter.devices if device in names]
        parts += known[:_RUNS_LISTED] + ["…"] * (len(known) > _RUNS_LISTED) or ["no device"]
    parts += [f"range {' or '.join(names)}" for names in row_filter.ranges]
    if row_filter.span:
        (first, last), origin_ns = row_filter.span, query.origin_ns
        length = "the time" if last >= LATEST - 1 else f"the {format_duration(max(0, last + 1 - first))}"
        parts.append(
            f"{length} after {format_duration(first - origin_ns)}" if first > origin_ns else f"{length} from the start"
        )
    return ", ".join(parts)


def listed(numbers: tuple[int, ...]) -> str:
    """As the flags take them: 3,10-12."""
    runs = list(number_runs(numbers))
    return ",".join(runs[:_RUNS_LISTED] + ["…"] * (len(runs) > _RUNS_LISTED)) or "none"
