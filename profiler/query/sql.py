"""SQL on DuckDB. Each frame is a table that scans a Query, so DuckDB itself never opens a session's files."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import duckdb
import pandas as pd
import pyarrow as pa
import pyarrow.dataset

from optap.errors import OptapError
from optap.query.counters import counter_columns, counter_values, counters_in
from optap.query.derived import WithDerivedColumns
from optap.query.query import Query
from optap.records import FRAMES, KERNELS, Frame
from optap.util.text import printable

# In this order: nothing can be set after the last.
_SETTINGS = {
    "allow_persistent_secrets": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "enable_progress_bar": False,
    "python_enable_replacements": False,
    "enable_external_access": False,
    "lock_configuration": True,
}
_MAX_MESSAGE = 500


def run_sql(query: Query, sql: str) -> pd.DataFrame:
    """The result of the last statement."""
    if not isinstance(sql, str):
        raise OptapError(f"sql takes the text of a query, not {sql!r}")
    if re.search("[\0\ud800-\udfff]", sql):
        raise OptapError("the query has a NUL character, or bytes that are not UTF-8")
    failures: list[Exception] = []
    # Large sorts and joins spill to disk, by default in the working directory.
    with (
        tempfile.TemporaryDirectory(prefix="optap-sql-") as spill,
        duckdb.connect(config={"temp_directory": spill}) as db,
    ):
        for name, value in _SETTINGS.items():
            db.execute(f"SET {name} = {value}")
        rows = WithDerivedColumns(query)
        for frame in FRAMES.values():
            db.register(frame.name, _FrameDataset(query, rows, frame, failures))
        # On the main thread, DuckDB does not notice Ctrl-C during a long join.
        with ThreadPoolExecutor(1, "optap-sql") as worker:
            try:
                return worker.submit(_result, db, sql).result()
            except (duckdb.Error, pa.ArrowException, OSError, ValueError, OverflowError) as error:
                raise failures[0] if failures else _explained(error) from None
            finally:
                db.interrupt()


def _result(db: duckdb.DuckDBPyConnection, sql: str) -> pd.DataFrame:
    if not db.extract_statements(sql):
        raise OptapError("the query is empty: try SELECT * FROM ops LIMIT 5")
    relation = db.sql(sql)
    result = pa.table({}) if relation is None else relation.to_arrow_table()
    return pd.DataFrame(dict(zip(_distinct(result.column_names), map(_to_series, result.columns), strict=True)))


class _Scanner(NamedTuple):
    reader: pa.RecordBatchReader

    def to_reader(self) -> pa.RecordBatchReader:
        return self.reader


class _FrameDataset(pyarrow.dataset.Dataset):  # type: ignore[misc]
    """DuckDB tells a Dataset, and no other kind of Arrow source, which columns it needs. It uses only these members."""

    def __init__(self, query: Query, rows: WithDerivedColumns, frame: Frame, failures: list[Exception]) -> None:
        self._rows, self._frame, self._failures = rows, frame, failures
        self._counters: dict[str, str] = {}
        if frame is KERNELS:
            found = {name: None for table in query.scan(frame, ["counters"]) for name in counters_in(table["counters"])}
            self._counters = counter_columns(found, frame.full_schema.names)

    @property
    def schema(self) -> pa.Schema:
        return pa.schema([*self._frame.full_schema, *((name, pa.float64()) for name in self._counters)])

    def scanner(self, columns: Sequence[str] | None = None, filter: Any = None) -> _Scanner:
        schema = self.schema
        schema = pa.schema([schema.field(name) for name in columns or schema.names])
        return _Scanner(pa.RecordBatchReader.from_batches(schema, self._batches(schema.names, filter)))

    def _batches(self, columns: list[str], condition: Any) -> Iterator[pa.RecordBatch]:
        # Arrow does not list the columns of an expression. Its text names them all, and at worst a few more.
        text = "" if condition is None else str(condition)
        needed = [it for it in self.schema.names if it in columns or re.search(rf"(?<!\w){re.escape(it)}(?!\w)", text)]
        try:
            for table in self._tables(needed):
                yield from (table if condition is None else table.filter(condition)).select(columns).to_batches()
        except (OptapError, MemoryError) as error:
            self._failures.append(error)  # DuckDB passes on only the text of its traceback
            raise

    def _tables(self, columns: list[str]) -> Iterator[pa.Table]:
        counters = {name: counter for name, counter in self._counters.items() if name in columns}
        stored = [name for name in columns if name not in counters]
        if counters and "counters" not in stored:
            stored.append("counters")
        for table in self._rows.scan(self._frame, stored):
            values = counter_values(table["counters"], list(counters.values())) if counters else []
            yield pa.table([*table.columns, *values], names=[*table.column_names, *counters])


def _explained(error: Exception) -> Exception:
    if isinstance(error, duckdb.OutOfMemoryException | MemoryError):
        return MemoryError(str(error))
    if isinstance(error, duckdb.PermissionException):
        return OptapError("a query can only read the session's tables: it cannot use files, extensions or the network")
    # After the first paragraph, DuckDB repeats the query and points into it.
    message = " ".join(re.split(r"\n+LINE \d+:", str(error))[0].split())
    if missing := re.match(r"Catalog Error: Table with name (.*) does not exist", message):
        message = f"there is no table {missing[1][:100]}: the tables are {', '.join(FRAMES)}"
    return OptapError(f"the query failed: {printable(message[:_MAX_MESSAGE])}")


def _distinct(names: Sequence[str]) -> list[str]:
    """A join may give several columns of one name, which JSON could not hold."""
    chosen: dict[str, None] = {}
    for name in names:
        new, number = name, 0
        while new in chosen or (number and new in names):
            new = f"{name}_{(number := number + 1)}"
        chosen[new] = None
    return list(chosen)


def _to_series(column: pa.ChunkedArray) -> pd.Series[Any]:
    """Integers never pass through a float: not where there are nulls, nor as the 128-bit sums of DuckDB."""
    if pa.types.is_decimal(column.type):
        with suppress(pa.ArrowInvalid):
            column = column.cast(pa.float64() if column.type.scale else pa.int64())
    if pa.types.is_decimal(column.type):
        return pd.Series([value if value is None else int(value) for value in column.to_pylist()], dtype=object)
    if pa.types.is_nested(column.type):
        return pd.Series(column.to_pylist(), dtype=object)
    if pa.types.is_integer(column.type) and column.null_count:
        return pd.Series(
            column.to_pandas(types_mapper=lambda it: pd.UInt64Dtype() if it == pa.uint64() else pd.Int64Dtype())
        )
    return pd.Series(column.to_pandas())
