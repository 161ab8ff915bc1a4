"""The columns that are worked out on reading, so that common questions need no join.

They are computed from the whole session, whatever the filter, so a row has the same values in every part of it.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from optap.frameworks.kernel_names import short_name, short_names
from optap.query import limits, partitions
from optap.query.columns import MISSING, read, to_frame
from optap.query.filters import PROCESS, THREAD
from optap.query.grouping import locate, pick, pick_text
from optap.query.phases import PHASES, Phases
from optap.query.query import Query
from optap.query.steps import read_steps, step_of
from optap.records import KERNELS, OPS, RUNTIME_CALLS, STEPS, WINDOWS, Frame
from optap.util.arrays import Integers, int_array, map_texts, text_array

_SOURCE = ("file", "line", "module")
_LAUNCHERS = ("op", "call", "capture_op")
_OTHER = PHASES.index("other")
_BATCHES_PER_PARTITION = 4


def with_unknown_columns(frame: Frame, table: pa.Table) -> pa.Table:
    """For rows seen as they are recorded, whose derived columns depend on records that are yet to come."""
    for field in (frame.full_schema.field(column.name) for column in frame.derived):
        values = (
            map_texts(table["name"], short_name) if field.name == "short_name" else pa.nulls(len(table), field.type)
        )
        table = table.append_column(field.with_nullable(True), values)
    return table


class WithDerivedColumns:
    """Scans a query by the columns of `full_schema`. A derived column costs nothing unless it is asked for."""

    def __init__(self, query: Query) -> None:
        self._query, self._whole = query, query.unfiltered()

    def table(self, frame: Frame) -> pa.Table:
        return pa.concat_tables([frame.full_schema.empty_table(), *self.scan(frame)])

    def scan(self, frame: Frame, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        schema = frame.full_schema
        columns = columns or schema.names
        stored = [name for name in columns if name in frame.schema.names or name == "id"]  # a snapshot numbers rows
        if frame is WINDOWS:
            yield self._query.windows().select(columns)
            return
        if len(stored) == len(columns):
            yield from (self._query.with_unrecorded_steps() if frame is STEPS else self._query).scan(frame, columns)
            return
        inputs = ["start_ns", *(THREAD if frame is OPS else [*PROCESS, *_LAUNCHERS])]
        inputs += [f"capture_{name}" for name in _SOURCE if name in columns and name not in stored]
        inputs += ["name"] if "short_name" in columns else []
        for table in _batches(self._query.scan(frame, list(dict.fromkeys([*stored, *inputs])))):
            yield self._completed(frame, table, [schema.field(name) for name in columns])

    def _completed(self, frame: Frame, table: pa.Table, fields: list[pa.Field]) -> pa.Table:
        wanted = {field.name for field in fields} - {*table.column_names}
        arrays = {name: table[name] for name in table.column_names}
        if "short_name" in wanted:
            arrays["short_name"] = map_texts(
                table["name"], lambda name: self._short_names.get(name) or short_name(name)
            )
        if wanted - {"short_name"}:
            arrays |= self._of_ops(table, wanted) if frame is OPS else self._of_tasks(table, wanted)
        return pa.Table.from_arrays([arrays[field.name] for field in fields], schema=pa.schema(fields))

    def _of_ops(self, table: pa.Table, wanted: set[str]) -> dict[str, pa.Array]:
        ops = to_frame(table.select(["start_ns", *THREAD]))
        return {name: find(ops) for name, find in (("step", self._step), ("phase", self._phase)) if name in wanted}

    def _of_tasks(self, table: pa.Table, wanted: set[str]) -> dict[str, pa.Array]:
        tasks = to_frame(table.select(["start_ns", *PROCESS, *_LAUNCHERS])).assign(tid=MISSING)
        source = [name for name in _SOURCE if name in wanted]
        ops = self._launchers(OPS, tasks["op"], source)
        arrays = {name: _as_arrow(ops[name]) for name in source}
        is_replayed = (tasks["capture_op"] != MISSING).to_numpy()
        if is_replayed.any():  # from the task's own columns, since an op that ran during a pause is not stored
            picks = np.arange(len(tasks)) + len(tasks) * is_replayed
            for name in source:
                arrays[name] = pa.chunked_array([arrays[name], *table[f"capture_{name}"].chunks]).take(picks)
        if wanted.isdisjoint(["step", "phase"]):
            return arrays
        calls = self._launchers(RUNTIME_CALLS, tasks["call"], [])
        if "step" in wanted:
            arrays["step"] = self._step(_launched(tasks, calls, ops))
        if "phase" in wanted:
            # The op comes first, since torch_npu makes an op's calls later, on another thread.
            launches = _launched(tasks, ops, calls)
            known = (ops["found"] | calls["found"]).to_numpy()
            codes = np.full(len(tasks), _OTHER)
            codes[known] = self._phases.at(launches[known])
            if is_replayed.any():
                codes = self._phases_at_capture(tasks, codes)
            arrays["phase"] = text_array(codes, PHASES)
        return arrays

    def _phases_at_capture(self, tasks: pd.DataFrame, at_launch: Integers) -> Integers:
        """One graph may hold a whole step. Where a capture shows no phase, that of the replay stands."""
        captures = self._launchers(OPS, tasks["capture_op"], [])
        found, codes = captures["found"].to_numpy(), np.full(len(tasks), _OTHER)
        codes[found] = self._phases.at(_launched(tasks, captures, captures)[found])
        return np.where(codes == _OTHER, at_launch, codes)

    def _launchers(self, frame: Frame, ids: pd.Series[int], more: Sequence[str]) -> pd.DataFrame:
        """For each id, whether its row was `found`, and if so its thread, its start and some more columns."""
        rows = read(self._stored.having("id", ids[ids != MISSING]), frame, "id", "tid", "start_ns", *more)
        positions = locate(rows.pop("id"), ids)
        picked = {
            name: pick_text(column, positions) if column.dtype == "category" else pick(column, positions)
            for name, column in rows.items()
        }
        return pd.DataFrame({**picked, "found": positions >= 0})

    def _step(self, rows: pd.DataFrame) -> pa.Array:
        positions = step_of(self._steps, rows, rows["start_ns"])
        return int_array(pick(self._steps["step"], positions), positions >= 0)

    def _phase(self, rows: pd.DataFrame) -> pa.Array:
        return text_array(self._phases.at(rows), PHASES)

    @functools.cached_property
    def _steps(self) -> pd.DataFrame:
        return read_steps(self._whole)

    @functools.cached_property
    def _phases(self) -> Phases:
        return Phases(self._query)

    @functools.cached_property
    def _stored(self) -> partitions.TimeSlice:
        """Any slice finds the rows of any time by their ids."""
        return self._whole.time_slices([], partitions.LAUNCHERS_BY_ID)[0]

    @functools.cached_property
    def _short_names(self) -> dict[str, str]:
        """Told apart as in the whole session's kernel summary. Empty if the names are too many to hold."""
        names: set[str] = set()
        for table in self._whole.scan(KERNELS, ["name"]):
            names.update(table["name"].unique().to_pylist())
            if len(names) > limits.MOST_KEYS or sum(map(len, names)) > limits.MOST_KEY_BYTES:
                return {}
        return short_names(names)


def _launched(tasks: pd.DataFrame, first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """The tasks with the thread and start of their first launcher that was found, or else as they are."""
    found = [first["found"], second["found"]]
    return tasks.assign(**{it: np.select(found, [first[it], second[it]], tasks[it]) for it in ("tid", "start_ns")})


def _as_arrow(column: pd.Series[int] | pd.Series[str]) -> pa.Array:
    if column.dtype != "category":
        return int_array(column.to_numpy(), (column != MISSING).to_numpy())
    codes = column.cat.codes.to_numpy()
    return text_array(np.maximum(codes, 0), column.cat.categories.tolist(), codes >= 0)


def _batches(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Joins small tables, since each batch costs a search for its launches and steps."""
    waiting: list[pa.Table] = []
    for table in tables:
        waiting += [table] if table.num_rows else []
        if sum(map(len, waiting)) * _BATCHES_PER_PARTITION >= partitions.PARTITION_ROWS:
            yield pa.concat_tables(waiting)
            waiting = []
    if waiting:
        yield pa.concat_tables(waiting)
