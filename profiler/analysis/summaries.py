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
from optap.query.histogram import OTHER_NAMES, DurationHistogram
from optap.query.limits import Keys, Limit, limited
from optap.query.query import Query, Rewritten
from optap.query.repeats import repeated_in
from optap.query.rows import Scannable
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

    @staticmethod
    def within_limits(query: Query) -> Query:
        limit = Limit([query], OP_NAMES, "op names")
        stacks = {KERNELS: ["op_stack"], TRANSFERS: ["op_stack"]}
        return Rewritten(limit.applied(query), stacks, partial(_limited_stacks, limit)) if limit.is_reached else query

    def __init__(self, max_names: int | None = None) -> None:
        self._max_names = max_names
        self._host = DurationHistogram(["self_ns"], max_names)
        self._device_ns: Counter[str] = Counter()
        self._self_device_ns: Counter[str] = Counter()

    def add(self, batch: Batch) -> None:
        if batch.frame is OPS:
            ops = batch.table.select(self.reads[OPS][:-1]).append_column("call", bool_array(~repeated_in(batch.table)))
            for rows in ops.combine_chunks().to_batches():
                # An op that never ended has no duration to speak of.
                ended = rows if rows["finished"].true_count == len(rows) else rows.filter(rows["finished"])
                sums = {"self_ns": ended["self_ns"].to_numpy()}
                durations = ended["duration_ns"].to_numpy()
                if ended["call"].false_count:
                    sums["calls"] = raw_values(ended["call"]).astype(np.int64)
                    durations = durations * sums["calls"]
                self._host.add(ended["name"], durations, **sums)
        elif batch.frame in self.reads:
            for op_name, stack, duration_ns in _by_origin(batch.table):
                self._add_device_time(self._self_device_ns, op_name, duration_ns)
                for name in dict.fromkeys(stack):
                    self._add_device_time(self._device_ns, name, duration_ns)

    def __add__(self, other: Self) -> Self:
        merged = copy.copy(self)
        merged._host = self._host + other._host
        merged._device_ns, merged._self_device_ns = self._device_ns.copy(), self._self_device_ns.copy()
        merged._device_ns.update(other._device_ns)  # Counter's + would drop a total of zero
        merged._self_device_ns.update(other._self_device_ns)
        return merged

    def frame(self) -> pd.DataFrame:
        host = self._host.frame()
        summary = host.reindex(list({*host.index, *self._device_ns, *self._self_device_ns}), fill_value=0)
        for column, totals in (("device_ns", self._device_ns), ("self_device_ns", self._self_device_ns)):
            summary[column] = np.array([totals[name] for name in summary.index], np.int64)
        columns = ["calls", "total_ns", "self_ns", "device_ns", "self_device_ns", "p50_ns", "p99_ns"]
        return _ranked(summary[columns], summary["self_ns"] + summary["self_device_ns"])

    def _add_device_time(self, totals: Counter[str], name: str, duration_ns: int) -> None:
        is_full = self._max_names is not None and len(totals) >= self._max_names
        totals[OTHER_NAMES if is_full and name not in totals else name] += duration_ns


class KernelSummary:
    reads: ClassVar[dict[Frame, list[str]]] = {KERNELS: ["name", "duration_ns", "engine"]}

    @staticmethod
    def within_limits(query: Query) -> Query:
        return limited(query, KERNEL_NAMES, "kernel names")

    def __init__(self, max_names: int | None = None) -> None:
        self._tally, self._max_names = DurationHistogram(max_names=max_names), max_names
        self._engines: dict[str, frozenset[str]] = {}

    def add(self, batch: Batch) -> None:
        if batch.frame is KERNELS:
            for rows in batch.table.select(self.reads[KERNELS]).combine_chunks().to_batches():
                self._tally.add(rows["name"], rows["duration_ns"].to_numpy())
                self._note_engines(_engines_by_name(rows))

    def _note_engines(self, found: Iterable[tuple[str, frozenset[str]]]) -> None:
        for name, engines in found:
            if name in self._engines:
                self._engines[name] |= engines
            elif self._max_names is None or len(self._engines) < self._max_names:
                self._engines[name] = engines

    def __add__(self, other: Self) -> Self:
        merged = copy.copy(self)
        merged._tally = self._tally + other._tally
        merged._engines = self._engines.copy()
        merged._note_engines(other._engines.items())
        return merged

    def frame(self) -> pd.DataFrame:
        summary = self._tally.frame()
        summary["mean_ns"] = summary["total_ns"] // summary["calls"]
        engines = [", ".join(sorted(self._engines.get(name, ["unknown"]))) for name in summary.index]
        summary["engine"] = pd.Categorical(engines, pd.Index(sorted(set(engines)), dtype=str))
        columns = ["calls", "total_ns", "min_ns", "mean_ns", "p50_ns", "p99_ns", "max_ns", "engine"]
        return with_short_names(_ranked(summary[columns], summary["total_ns"]))


class KernelTypeSummary(KernelSummary):
    """Kernels of one `op_type` together. Those without one go by their short name."""

    @staticmethod
    def within_limits(query: Query) -> Query:
        return limited(
            Rewritten(query, {KERNELS: ["name", "op_type"]}, _named_by_type, ["name"]), KERNEL_NAMES, "kernel types"
        )


class CallSummary(KernelSummary):
    """Runtime calls that returned."""

    reads: ClassVar[dict[Frame, list[str]]] = {RUNTIME_CALLS: ["name", "duration_ns", "finished"]}

    @staticmethod
    def within_limits(query: Query) -> Query:
        return limited(query, {RUNTIME_CALLS: ["name"]}, "names of runtime calls")

    def add(self, batch: Batch) -> None:
        for rows in batch.table.filter(batch.table["finished"]).combine_chunks().to_batches():
            self._tally.add(rows["name"], rows["duration_ns"].to_numpy())

    def frame(self) -> pd.DataFrame:
        return super().frame().drop(columns=["engine", "short_name"])


def summarize(kind: type[OpSummary | KernelSummary], query: Query) -> pd.DataFrame:
    work = partial(_summary_of, kind)
    summary: OpSummary | KernelSummary = kind.within_limits(query).map_partitions(list(kind.reads), work, operator.add)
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
    spelled: list[str] = []
    for first in range(0, len(column.dictionary), _STACKS_AT_ONCE):
        stacks = [*map(_names_in, column.dictionary.slice(first, _STACKS_AT_ONCE).to_pylist())]
        names = pa.chunked_array([pa.array(itertools.chain(*stacks), pa.string()).dictionary_encode()])
        kept = iter(limit.keeps([names]).tolist())
        for stack in stacks:
            spelled.append(msgspec.json.encode([name if next(kept) else OTHER_NAMES for name in stack]).decode())
    return {"op_stack": text_array(column.indices.fill_null(0).to_numpy(), spelled, presence(column))}


def _by_origin(table: pa.Table) -> Iterator[tuple[str, list[str], int]]:
    """Device time for each launching op and chain of ops around it."""
    origins = table.select(_DEVICE_COLUMNS).unify_dictionaries().group_by(["op_name", "op_stack"], use_threads=False)
    for row in origins.aggregate([("duration_ns", "sum")]).to_pylist():
        op_name = UNATTRIBUTED if row["op_name"] is None else row["op_name"]
        yield op_name, _names_in(row["op_stack"]) or [op_name], row["duration_ns_sum"]


def _names_in(stack: str | None) -> list[str]:
    try:
        names = msgspec.json.decode(stack or "[]")
    except (msgspec.DecodeError, RecursionError):
        return []
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def tells_engines(kernels: pd.DataFrame) -> bool:
    """Whether a table of kernels should show that column. A GPU has only one."""
    return "engine" in kernels and not kernels["engine"].isin(["gpu", "unknown"]).all()


def _ranked(summary: pd.DataFrame, weight: pd.Series[int]) -> pd.DataFrame:
    names = sorted(summary.index)
    order = weight.loc[names].sort_values(ascending=False, kind="stable").index
    ranked = summary.loc[order].reset_index(drop=True)
    ranked.insert(0, "name", pd.CategoricalIndex(order, categories=pd.Index(names, dtype=str)))
    return ranked
