"""Builds ops, with their parents and self time, from a vendor's named intervals on threads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from optap.collectors.importers.parsing.nesting import NONE, Nesting, Numbers, op_names_and_stacks, pick_texts
from optap.collectors.importers.parsing.runs import ABSENT, Run, optional
from optap.frameworks.ops import step_number
from optap.frameworks.serving import LabelledRange, LabelledSteps, StepLabel, step_label
from optap.query.repeats import outermost_alike
from optap.records import OPS, STEPS, Batch
from optap.util.arrays import Integers, bool_array

BATCH_ROWS = 1 << 15


class HostEvents(NamedTuple):
    names: Integers  # codes into a list of texts
    pids: Integers
    tids: Integers
    starts: Integers
    durations: Integers

    def take(self, rows: Any) -> HostEvents:
        return HostEvents(*(column[rows] for column in self))


class HostOps:
    """An op is known by its index among the intervals, and NONE is no op."""

    def __init__(self, run: Run, texts: Sequence[str], intervals: HostEvents) -> None:
        self._run, self._texts, self._ops = run, texts, intervals
        self._first_id = run.context.reserve_ids(len(intervals.starts))
        self._nesting = Nesting(_threads(intervals.pids, intervals.tids), intervals.starts, intervals.durations)

    def batches(self, sequences: Integers, text_columns: Mapping[str, Integers]) -> Iterator[Batch]:
        self_ns = self._nesting.self_ns()
        for rows in slices(len(self_ns)):
            ops = self._ops.take(rows)
            yield from self._run.rows(
                OPS,
                ops.starts,
                ops.durations,
                id=self._first_id + rows.start + np.arange(len(ops.starts)),
                parent=self.ids(self._nesting.parents[rows]),
                name=pick_texts(ops.names, self._texts),
                self_ns=self_ns[rows],
                autograd_sequence=optional(sequences[rows]),
                repeated=self._repeated(np.arange(len(ops.starts)) + rows.start),
                finished=True,
                pid=ops.pids,
                tid=ops.tids,
                **{name: pick_texts(codes[rows], self._texts) for name, codes in text_columns.items()},
            )

    def _repeated(self, ops: Integers) -> pa.Array:
        return bool_array(outermost_alike(ops, self._nesting.parents, self._ops.names) != ops)

    def around(self, pids: Integers, tids: Integers, starts: Integers, durations: Integers | int = 0) -> Integers:
        return self._nesting.enclosing(_threads(pids, tids), starts, durations).astype(np.int64)

    def ids(self, ops: Numbers) -> pa.Array:
        return optional(np.where(ops == NONE, ABSENT, ops.astype(np.int64) + self._first_id))

    def origin(self, ops: Numbers) -> dict[str, pa.Array]:
        """The columns that tie device rows to the ops that launched them."""
        names, stacks = op_names_and_stacks(ops, self._nesting.parents, self._ops.names, self._texts)
        return {"op": self.ids(ops), "op_name": names, "op_stack": stacks}


def profiler_steps(run: Run, texts: Sequence[str], ranges: HostEvents) -> Iterator[Batch]:
    names = np.unique(ranges.names)
    numbers = {code: number for code in names if (number := step_number(texts[code])) is not None}
    labels = {code: label for code in names if (label := step_label(texts[code]))}
    if labels and not numbers:
        yield from _labelled_steps(run, ranges.take(np.isin(ranges.names, list(labels))), labels)
    steps = ranges.take(np.isin(ranges.names, list(numbers)))
    step = [numbers[code] for code in steps.names]
    yield from run.rows(STEPS, steps.starts, steps.durations, step=step, source="profiler", pid=steps.pids)


def _labelled_steps(run: Run, ranges: HostEvents, labels: dict[int, StepLabel]) -> Iterator[Batch]:
    for pid in np.unique(ranges.pids).tolist():
        own = ranges.take(ranges.pids == pid)
        found = map(LabelledRange, own.starts.tolist(), own.durations.tolist(), map(labels.__getitem__, own.names))
        steps = LabelledSteps().follow(found, final=True)
        yield from run.rows(
            STEPS, np.array(steps.pop("start_ns")), np.array(steps.pop("duration_ns")), pid=pid, **steps
        )


def slices(count: int) -> Iterator[slice]:
    return (slice(first, first + BATCH_ROWS) for first in range(0, count, BATCH_ROWS))


def _threads(pids: Integers, tids: Integers) -> Integers:
    return pids << 32 ^ tids
