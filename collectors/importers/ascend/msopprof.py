"""msopprof's files: OpBasicInfo.csv has a launch, and each file beside it has a group of counters for every core."""

from __future__ import annotations

import json
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from optap.collectors.importers.ascend import vocabulary
from optap.collectors.importers.ascend.tasks import block_counts
from optap.collectors.importers.format import ImportContext
from optap.collectors.importers.parsing.runs import Run, communicates
from optap.collectors.importers.parsing.tables import Table
from optap.records import KERNELS, Batch


def read_launches(tables: Sequence[Table], context: ImportContext) -> Iterator[Batch]:
    folders: dict[Path, list[Table]] = defaultdict(list)
    for table in tables:
        if table.kind in ("launches", "cores"):
            folders[table.path.absolute().parent].append(table)
    run, clock_ns = Run(context, "ascend", 0), 0
    for folder, group in folders.items():
        launches = [rows for table in group if table.kind == "launches" for rows in table.chunks(context)]
        cores = [table for table in group if table.kind == "cores"]
        is_one = sum(map(len, launches)) == 1
        if cores and not is_one:
            context.warn(f"the counters in {folder} are left out: they need an OpBasicInfo.csv with one launch")
        for rows in launches:
            context.warn("msopprof records no start times, so its kernels are placed end to end from time 0")
            durations = rows.durations("taskdurationus", "us")
            ends = clock_ns + np.cumsum(durations.clip(0))
            clock_ns = int(ends[-1])
            cores_used = rows.names("optype").to_pylist()  # never empty, except in a row of totals
            names, pids = rows.names("opname"), rows.integers("pid", 0)
            yield from run.rows(
                KERNELS,
                ends - durations,
                durations,
                name=names,
                device=run.devices(pids, rows.integers("deviceid", 0)),
                stream=0,
                engine=[vocabulary.engine(core) for core in cores_used],
                timing="device",
                communication=communicates(names),
                counters=_mean_counters(cores, context) if is_one else None,
                pid=pids,
                **block_counts(rows),
            )


def _mean_counters(tables: Sequence[Table], context: ImportContext) -> str | None:
    """Each counter's mean over the cores that have it. Several files repeat the time and cycle counts."""
    means: dict[str, float] = {}
    for table in tables:
        readings: dict[str, list[float]] = defaultdict(list)
        for rows in table.chunks(context):
            for title, key in vocabulary.counter_columns(rows).items():
                readings[title] += [value for value in rows.measures(key) if value is not None]
        means = {title: statistics.mean(values) for title, values in readings.items() if values} | means
    return json.dumps(means) if means else None
