"""memory_record.csv: samples of what the framework's allocator holds."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from optap.collectors.importers.format import ImportContext
from optap.collectors.importers.parsing.cells import Rows
from optap.collectors.importers.parsing.runs import Run
from optap.collectors.importers.parsing.tables import Table
from optap.errors import OptapError
from optap.records import MEMORY, Batch

# The other components are the sum of these, or the whole process as the driver sees it.
_FRAMEWORKS = ("PTA", "MindSpore")
_MAX_MEBIBYTES = 1 << 40


def memory_ordinals(tables: Sequence[Table]) -> set[int]:
    """The devices named at the start of these tables."""
    found: set[int] = set()
    for table in tables:
        with suppress(OptapError):  # reported when the samples are read
            for rows in itertools.islice(table.chunks(ImportContext()), 1):
                found.update(ordinal for ordinal in _ordinals(rows) if ordinal is not None)
    return found


def memory_samples(table: Table, run: Run, pid: int, only_ordinal: int | None) -> Iterator[Batch]:
    for rows in table.chunks(run.context):
        components, ordinals = rows.texts("component"), _ordinals(rows)
        chosen = [row for row in range(len(rows)) if components[row] in _FRAMEWORKS and ordinals[row] is not None]
        allocated, reserved = (_bytes(rows, key, chosen) for key in ("totalallocatedmb", "totalreservedmb"))
        devices = np.array([ordinals[row] if only_ordinal is None else only_ordinal for row in chosen], np.int64)
        yield from run.rows(
            MEMORY,
            rows.moments("timestampus", "us")[chosen],
            np.zeros(len(chosen), np.int64),
            event="sample",
            bytes=allocated,
            reserved_bytes=reserved,
            allocator=[components[row] for row in chosen],
            device=run.devices(pid, devices),
            pid=pid,
        )


def _ordinals(rows: Rows) -> list[int | None]:
    return rows.parse("devicetype", lambda cell: int(npu[1]) if (npu := re.fullmatch(r"NPU:(\d{1,9})", cell)) else None)


def _bytes(rows: Rows, key: str, chosen: list[int]) -> list[int | None]:
    mebibytes = rows.measures(key)
    for row in chosen:
        if not 0 <= (mebibytes[row] or 0) < _MAX_MEBIBYTES:
            rows.refuse(key, row, "is out of range")
    return [None if (amount := mebibytes[row]) is None else round(amount * 2**20) for row in chosen]
