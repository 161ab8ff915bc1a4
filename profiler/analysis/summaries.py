"""The op and kernel tables. The same code serves a live run and a stored session, a batch at a time."""

from __future__ import annotations

import copy
import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import ClassVar, Self

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from optap.frameworks.kernel_names import short_name, with_short_names
from optap.query.grouping import largest_first
from optap.query.limits import Keys, Limit, limited
from optap.query.query import Query, Rewritten
from optap.query.repeats import repeated_in
from optap.query.rows import Scannable
from optap.query.totals import OTHER_NAMES, Totals, categorical
from optap.records import KERNELS, OPS, RUNTIME_CALLS, TRANSFERS, Batch, Frame
from optap.util.arrays import bool_array, presence, raw_values, text_array

UNATTRIBUTED = "(unattributed)"
OP_NAMES: Keys = {OPS: ["name"], KERNELS: ["op_name"], TRANSFERS: ["op_name"]}
KERNEL_NAMES: Keys = {KERNELS: ["name"]}

_DEVICE_COLUMNS = ["duration_ns", "op_name", "op_stack"]
_STACKS_AT_ONCE = 1 << 15


class OpSummary:
    reads: ClassVar[dict[Frame, list[str]]] = {
        OPS: ["name", "duration_ns", "self_ns", "finished", "repeated"],
        KERNELS: _DEVICE_COLUMNS,
        TRANSFERS: _DEVICE_COLUMNS,
    }

    def __init__(self, max_names: int | None = None) -> None:
        self._totals = Totals(["name"], ["self_ns", "device_ns", "self_device_ns"], max_names)

    def add(self, batch: Batch) -> None:
        if batch.frame is OPS:
            self._add_ops(batch.table)
        elif batch.frame in self.reads:
            self._add_tasks(batch.table)

    def __add__(self, other: Self) -> Self:
        merged = copy.copy(self)
        merged._totals = self._totals + other._totals
        return merged

    def frame(self) -> pd.DataFrame:
        columns = ["name", "calls", "total_ns", "self_ns", "device_ns", "self_device_ns", "p50_ns", "p99_ns"]
        summary = self._totals.frame()[columns]
        return largest_first(summary, summary["self_ns"] + summary["self_device_ns"])

    def _add_ops(self, table: pa.Table) -> None:
        ops = table.select(self.reads[OPS][:-1]).append_column("call", bool_array(~repeated_in(table)))
        for rows in ops.combine_chunks().to_batches():
            # An op that never ended has no duration.
            ended = rows if rows["finished"].true_count == len(rows) else rows.filter(rows["finished"])
            codes = self._totals.name_codes(ended["name"])
            calls = raw_values(ended["call"]) if ended["call"].false_count else slice(None)
            self._totals.add_durations(codes[calls], raw_values(ended["duration_ns"])[calls])
            self._totals.add_sums(codes, self_ns=raw_values(ended["self_ns"]))

    def _add_tasks(self, table: pa.Table) -> None:
        own, enclosing = Counter[str](), Counter[str]()
        tasks = table.select(_DEVICE_COLUMNS).unify_dictionaries().group_by(["op_name", "op_stack"], use_threads=False)
        for row in tasks.aggregate([("duration_ns", "sum")]).to_pylist():
            op_name = UNATTRIBUTED if row["op_name"] is None else row["op_name"]
            own[op_name] += row["duration_ns_sum"]
            for name in dict.fromkeys(_names_in(row["op_stack"]) or [op_name]):
                enclosing[name] += row["duration_ns_sum"]
        self._totals.add_sums(self._totals.codes_of(zip(own)), self_device_ns=list(own.values()))
        self._totals.add_sums(self._totals.codes_of(zip(enclosing)), device_ns=list(enclosing.values()))


class KernelSummary:
    reads: ClassVar[dict[Frame, list[str]]] = {KERNELS: ["name", "duration_ns", "engine"]}

    def __init__(self, max_names: int | None = None) -> None:
        self._totals, self._max_names = Totals(["name"], max_keys=max_names), max_names
        self._engines: dict[str, frozenset[str]] = {}

    def add(self, batch: Batch) -> None:
        if batch.frame is KERNELS:
            for rows in batch.table.select(self.reads[KERNELS]).combine_chunks().to_batches():
                self._totals.add_durations(self._totals.name_codes(rows["name"]), raw_values(rows["duration_ns"]))
                self._note_engines(_engines_by_name(rows))

    def _note_engines(self, found: Iterable[tuple[str, frozenset[str]]]) -> None:
        for name, engines in found:
            if name in self._engines:
                self._engines[name] |= engines
            elif self._max_names is None or len(self._engines) < self._max_names:
                self._engines[name] = engines

    def __add__(self, other: Self) -> Self:
        merged = copy.copy(self)
        merged._totals = self._totals + other._totals
        merged._engines = self._engines.copy()
        merged._note_engines(other._engines.items())
        return merged

    def frame(self) -> pd.DataFrame:
        summary = _durations(self._totals)
        engines = [", ".join(sorted(self._engines.get(name, ["unknown"]))) for name in summary["name"]]
        return with_short_names(summary.assign(engine=categorical(engines)))


def op_summary(query: Query) -> pd.DataFrame:
    if (limit := Limit([query], OP_NAMES, "op names")).is_reached:
        stacks = {KERNELS: ["op_stack"], TRANSFERS: ["op_stack"]}
        query = Rewritten(limit.applied(query), stacks, partial(_limited_stacks, limit))
    return _summarize(OpSummary, query)


def kernel_summary(query: Query) -> pd.DataFrame:
    return _summarize(KernelSummary, limited(query, KERNEL_NAMES, "kernel names"))


def kernel_type_summary(query: Query) -> pd.DataFrame:
    """Kernels of one `op_type` together. Those without one go by their short name."""
    by_type = Rewritten(query, {KERNELS: ["name", "op_type"]}, _named_by_type, ["name"])
    return _summarize(KernelSummary, limited(by_type, KERNEL_NAMES, "kernel types"))


def call_summary(query: Query) -> pd.DataFrame:
    """Runtime calls that returned."""
    query = limited(query, {RUNTIME_CALLS: ["name"]}, "names of runtime calls")
    return _durations(query.map_partitions([RUNTIME_CALLS], _call_totals, operator.add))


def _call_totals(rows: Scannable) -> Totals:
    totals = Totals(["name"])
    for table in rows.scan(RUNTIME_CALLS, ["name", "duration_ns", "finished"]):
        for calls in table.filter(table["finished"]).combine_chunks().to_batches():
            totals.add_durations(totals.name_codes(calls["name"]), raw_values(calls["duration_ns"]))
    return totals


def _durations(totals: Totals) -> pd.DataFrame:
    summary = totals.frame()
    summary["mean_ns"] = summary["total_ns"] // summary["calls"]
    columns = ["name", "calls", "total_ns", "min_ns", "mean_ns", "p50_ns", "p99_ns", "max_ns"]
    return largest_first(summary[columns], summary["total_ns"])


def _summarize(kind: type[OpSummary | KernelSummary], query: Query) -> pd.DataFrame:
    work = partial(_summary_of, kind)
    summary: OpSummary | KernelSummary = query.map_partitions(list(kind.reads), work, operator.add)
    return summary.frame()


def _summary_of(kind: type[OpSummary | KernelSummary], rows: Scannable) -> OpSummary | KernelSummary:
    summary = kind()
    for frame, columns in kind.reads.items():
        for table in rows.scan(frame, columns):
            summary.add(Batch(frame, table))
    return summary


def _engines_by_name(kernels: pa.RecordBatch) -> Iterator[tuple[str, frozenset[str]]]:
    names, engines = kernels["name"], kernels["engine"]
    for engine in engines.indices.unique():
        own = frozenset([engines.dictionary[engine.as_py()].as_py()])
        codes = names.indices.filter(pc.equal(engines.indices, engine)).unique()
        yield from ((name, own) for name in names.dictionary.take(codes).to_pylist())


def _named_by_type(kernels: pa.Table) -> dict[str, pa.Array]:
    names, types = (column.combine_chunks() for column in kernels.columns)
    texts = [*map(short_name, names.dictionary.to_pylist()), *types.dictionary.to_pylist()]
    type_codes = types.indices.fill_null(-1).to_numpy()
    return {"name": text_array(np.where(type_codes < 0, names.indices, type_codes + len(names.dictionary)), texts)}


def _limited_stacks(limit: Limit, tasks: pa.Table) -> dict[str, pa.Array]:
    column = tasks["op_stack"].combine_chunks()
    encoded: list[str] = []
    for first in range(0, len(column.dictionary), _STACKS_AT_ONCE):
        stacks = [*map(_names_in, column.dictionary.slice(first, _STACKS_AT_ONCE).to_pylist())]
        names = pa.chunked_array([pa.array(itertools.chain(*stacks), pa.string()).dictionary_encode()])
        kept = iter(limit.keeps([names]).tolist())
        for stack in stacks:
            encoded.append(msgspec.json.encode([name if next(kept) else OTHER_NAMES for name in stack]).decode())
    return {"op_stack": text_array(column.indices.fill_null(0).to_numpy(), encoded, presence(column))}


def _names_in(stack: str | None) -> list[str]:
    try:
        names = msgspec.json.decode(stack or "[]")
    except (msgspec.DecodeError, RecursionError):
        return []
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def has_ops(summary: pd.DataFrame) -> bool:
    return bool((summary["name"] != UNATTRIBUTED).any())


def tells_engines(kernels: pd.DataFrame) -> bool:
    """Whether a table of kernels should show that column. A GPU has only one."""
    return "engine" in kernels and not kernels["engine"].isin(["gpu", "unknown"]).all()
