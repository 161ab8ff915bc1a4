"""kernel_details.csv and op_summary.csv: one row for each task that ran on the device."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from optap.collectors.importers.ascend import vocabulary
from optap.collectors.importers.ascend.timeline import NO_STREAM, Timeline
from optap.collectors.importers.parsing.cells import Rows
from optap.collectors.importers.parsing.runs import ABSENT, Lookup, Run, communicates, possible
from optap.collectors.importers.parsing.tables import Table
from optap.frameworks.communication import is_communication
from optap.records import KERNELS, STEPS, Batch
from optap.util.arrays import Integers

_UNITS = ("us", "ns", "ms")
_NAMES = ("opname", "name")
_STARTS = [f"{task}starttime{unit}" for task in ("", "task") for unit in (*_UNITS, "")]
_DURATIONS = [f"{task}duration{unit}" for task in ("", "task") for unit in _UNITS]
_EPOCH_FROM_NS = 10**17


class TaskReader:
    def __init__(self, run: Run, timeline: Timeline, several_files: bool) -> None:
        self.ordinals: set[int] = set()  # of the devices that had tasks
        self._run, self._timeline = run, timeline
        self._earlier = Lookup() if several_files else None
        self._first_on_device: dict[int, Path] = {}
        self._steps: dict[int, tuple[int, int]] = {}

    def read(self, table: Table, default_ordinal: int) -> Iterator[Batch]:
        """Leaves out the tasks that an earlier table had, as after a second export."""
        fingerprints, start_unit = [], None
        keys = table.keys
        essential = [next(key for key in spellings if key in keys) for spellings in (_NAMES, _STARTS, _DURATIONS)]
        _, start_key, duration_key = essential
        # Huawei's own test data has a row that lacks a cell.
        for rows in table.chunks(self._run.context, enough=max(map(keys.index, essential)) + 1):
            start_unit = start_unit or _start_unit(rows, start_key)
            starts, durations = rows.moments(start_key, start_unit), rows.durations(duration_key, duration_key[-2:])
            if starts.max() >= _EPOCH_FROM_NS:
                starts[starts == 0] = ABSENT  # never collected
            ordinals = rows.integers("deviceid", default_ordinal)
            columns = self._columns(rows, ordinals) | self._timeline.origin(starts)
            self._note_steps(rows.integers("stepid", ABSENT), starts, durations)

            for batch in self._run.rows(KERNELS, starts, durations, **columns):
                if batch.frame is KERNELS and self._earlier is not None:
                    fingerprints.append(_fingerprints(batch))
                    batch = Batch(KERNELS, batch.table.filter(self._earlier.get(fingerprints[-1]) == ABSENT))
                    if batch.table.num_rows and "deviceid" not in keys:
                        self._note_assumed_device(table.path, default_ordinal)
                yield batch
        if self._earlier is not None:
            for some in fingerprints:
                self._earlier.add(some, np.zeros_like(some))

    def steps(self) -> Iterator[Batch]:
        """A step lasts from its first task to its last."""
        starts, ends = np.array(list(self._steps.values()), np.int64).reshape(-1, 2).T
        columns = {"step": list(self._steps), "source": "profiler", "pid": self._timeline.pid}
        return self._run.rows(STEPS, starts, ends - starts, **columns)

    def _columns(self, rows: Rows, ordinals: Integers) -> dict[str, Any]:
        self.ordinals.update(np.unique(ordinals).tolist())
        names = rows.names(rows.first_of(*_NAMES))
        engines = [vocabulary.engine(core) for core in rows.texts(rows.first_of("tasktype", "acceleratorcore"))]
        op_types = rows.texts(rows.first_of("optype", "type"))
        # In a graph, a task is named after its node.
        by_type = np.array([is_communication(op_type or "") for op_type in op_types], np.bool_)
        communication = communicates(names) | by_type | (np.array(engines) == "link")
        streams = rows.integers("streamid", ABSENT)
        return {
            "name": names,
            "op_type": op_types,
            "device": self._run.devices(self._timeline.pid, ordinals),
            "stream": np.where(streams != ABSENT, streams, np.where(communication, NO_STREAM, 0)),
            "engine": engines,
            "timing": "device",
            "communication": communication,
            "counters": _counters(rows),
            "pid": self._timeline.pid,
            **vocabulary.collective_columns(names.to_pylist()),
            **block_counts(rows),
            **self._tensors(rows, "input"),
            **self._tensors(rows, "output"),
        }

    def _tensors(self, rows: Rows, side: str) -> dict[str, list[str | None]]:
        def shapes(cell: str) -> str | None:
            if cell.strip('"') == "N/A":
                return None
            if (parsed := vocabulary.shapes_json(cell)) is None:
                self._run.context.warn(f"{rows.path} has {side} shapes that are not lists of sizes; they are left out")
            return parsed

        return {
            f"{side}_shapes": rows.parse(f"{side}shapes", shapes),
            f"{side}_dtypes": rows.parse(f"{side}datatypes", vocabulary.dtypes_json),
        }

    def _note_assumed_device(self, path: Path, ordinal: int) -> None:
        first = self._first_on_device.setdefault(ordinal, path)
        if first != path and not all("slice" in file.name.lower() for file in (first, path)):
            self._run.context.warn(
                f"{first} and {path} name no device, so they are taken for one; "
                "if they are from different devices or runs, give each a folder of its own"
            )

    def _note_steps(self, steps: Integers, starts: Integers, durations: Integers) -> None:
        valid = possible(starts, durations) & (steps != ABSENT)
        rows = np.flatnonzero(valid)[np.argsort(steps[valid])]
        numbers, places = np.unique(steps[rows], return_index=True)
        firsts, lasts = (
            np.minimum.reduceat(starts[rows], places),
            np.maximum.reduceat((starts + durations)[rows], places),
        )
        for step, first, last in zip(numbers.tolist(), firsts.tolist(), lasts.tolist(), strict=True):
            known = self._steps.get(step, (first, last))
            self._steps[step] = min(first, known[0]), max(last, known[1])


def block_counts(rows: Rows) -> dict[str, list[int | None]]:
    return {
        "block_dim": rows.optional_integers(rows.first_of("blockdim", "blocknum")),
        "mix_block_dim": rows.optional_integers(rows.first_of("mixblockdim", "mixblocknum")),
    }


def _fingerprints(kernels: Batch) -> Integers:
    facts = (kernels.table[name].to_pylist() for name in ("start_ns", "duration_ns", "device", "name"))
    return np.array([hash(task) for task in zip(*facts, strict=True)], np.int64)


def _start_unit(rows: Rows, key: str) -> str:
    """Old versions leave the unit out of the title, and some of them count nanoseconds."""
    if key.endswith(_UNITS):
        return key[-2:]
    if any("." in cell or "," in cell for cell in rows.cells(key)):
        return "us"
    if rows.moments(key, "ns").min() < _EPOCH_FROM_NS:
        rows.refuse(key, 0, "could be microseconds or nanoseconds: add (us) or (ns) to the column's title")
    return "ns"


def _counters(rows: Rows) -> list[str | None] | None:
    columns = {title: rows.measures(key) for title, key in vocabulary.counter_columns(rows).items()}
    if not columns:
        return None
    encode = msgspec.json.Encoder().encode
    counted = (
        {title: value for title, value in zip(columns, values, strict=True) if value is not None}
        for values in zip(*columns.values(), strict=True)
    )
    return [encode(counters).decode() if counters else None for counters in counted]
