"""Ties device tasks to the calls that launched them, calls to ops, and collectives to their place in a group."""

from __future__ import annotations

from collections import Counter

import numpy as np

from optap.collectors.importers.kineto.events import KERNEL, Gathered
from optap.collectors.importers.kineto.row_buffer import Rows
from optap.collectors.importers.parsing.nesting import NONE, Nesting, Numbers, pick
from optap.collectors.importers.parsing.runs import Lookup
from optap.frameworks.communication import is_communication
from optap.util.arrays import Flags, Integers


def _rows_by_key(keys: Integers) -> Lookup:
    """Keys below 1 stand for none."""
    return Lookup.of(keys[keys > 0], np.flatnonzero(keys > 0))


class Links:
    """Ops and calls are known by their row in the buffer, or NONE."""

    def __init__(self, trace: Gathered) -> None:
        self._trace = trace
        threads, starts, durations = trace.ops.columns("thread", "start", "duration")
        threads_with_ops = np.unique(threads)
        nesting = Nesting(threads, starts, durations)
        del threads, starts, durations
        self.parents, self.self_ns = nesting.parents, nesting.self_ns()
        self.call_ops = np.empty(trace.calls.rows, np.int32)
        for where, rows in trace.calls.batches():
            self.call_ops[where] = nesting.enclosing(rows["thread"], rows["start"], rows["duration"])
        self.memory_ops = np.empty(trace.memory.rows, np.int32)
        for where, rows in trace.memory.batches():
            self.memory_ops[where] = nesting.enclosing(rows["thread"], rows["start"])
        del nesting

        self._by_external = _rows_by_key(trace.ops.columns("external")[0])
        for where, rows in trace.calls.batches():  # some versions number one thread in two ways
            elsewhere = ~np.isin(rows["thread"], threads_with_ops)
            self.call_ops[where][elsewhere] = self._named_ops(rows[elsewhere])
        correlations, self.call_threads = trace.calls.columns("correlation", "thread")
        self._by_correlation = _rows_by_key(correlations)
        names, used = list(trace.names), np.unique(trace.tasks.columns("name")[0])
        self._communicates = np.zeros(len(names), np.bool_)
        self._communicates[used] = [is_communication(names[code]) for code in used.tolist()]

    def calls(self, correlations: Integers) -> Numbers:
        return self._by_correlation.get(correlations)

    def origins(self, tasks: Rows) -> tuple[Numbers, Numbers]:
        """The call and the op of each. A graph launch is the call of many, and some have none in the trace."""
        calls = self.calls(tasks["correlation"])
        ops = pick(self.call_ops, calls)
        ops[calls == NONE] = self._named_ops(tasks[calls == NONE])
        return calls, ops

    def communication(self, tasks: Rows) -> Flags:
        communication: Flags = self._communicates[tasks["name"]] & (tasks["kind"] == KERNEL)
        return communication

    def _named_ops(self, rows: Rows) -> Numbers:
        # Where Kineto knew of no op, older versions repeat the correlation, which may equal some op's id by chance.
        return self._by_external.get(np.where(rows["external"] == rows["correlation"], NONE, rows["external"]))


class Collectives:
    """The description and sequence number of each communication kernel: its own, or else its op's.

    Where the trace has no sequence numbers, the ops are counted per group, as the live probe does.
    """

    def __init__(self, trace: Gathered, links: Links, issued: Counter[str]) -> None:
        self._links = links
        launchers = [links.origins(tasks[links.communication(tasks)])[1] for _, tasks in trace.tasks.batches()]
        launching = np.concatenate([np.empty(0, np.int32), *launchers])
        described: list[tuple[int, int, int, int]] = []
        for where, ops in trace.ops.batches() if len(launching) else ():
            rows = np.flatnonzero(ops["collective"] != NONE)
            rows = rows[np.isin(rows + where.start, launching)]
            columns = (ops["start"][rows], rows + where.start, ops["collective"][rows], ops["sequence"][rows])
            described += zip(*(column.tolist() for column in columns), strict=True)
        described.sort()
        table = list(trace.collectives)
        self._sequences = np.array([sequence for *_, sequence in described], np.int64)
        for index, (_, _, code, sequence) in enumerate(described):
            group = table[code].group
            if sequence == NONE and group is not None and not table[code].is_point_to_point:
                self._sequences[index] = issued[group]
                issued[group] += 1
        self._by_op = Lookup.of(np.array([row for _, row, _, _ in described], np.int64), np.arange(len(described)))
        self._codes = np.array([code for _, _, code, _ in described], np.int32)
        self._counted = np.array([*(not entry.is_point_to_point for entry in table), True])

    def of(self, tasks: Rows, ops: Numbers) -> tuple[Numbers, Numbers]:
        """A collective's op may launch other kernels too, such as a cast, and those get NONE."""
        found = self._by_op.get(ops.astype(np.int64))
        codes = np.where(tasks["collective"] != NONE, tasks["collective"], pick(self._codes, found))
        sequences = np.where(tasks["sequence"] != NONE, tasks["sequence"], pick(self._sequences, found))
        communication = self._links.communication(tasks)
        return np.where(communication, codes, NONE), np.where(communication & self._counted[codes], sequences, NONE)
