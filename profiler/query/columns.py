"""Reads just the columns that an analysis needs, and builds its result."""

from __future__ import annotations

import inspect
import itertools
import traceback
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd
import pyarrow as pa

from optap.errors import OptapWarning
from optap.query.rows import Scannable
from optap.records import KERNELS, TRANSFERS, Frame
from optap.util.arrays import Flags, int_array, presence, raw_values

MISSING = -1


def read(query: Scannable, frame: Frame, *columns: str, only: str | None = None) -> pd.DataFrame:
    """In stored order. Text is categorical, and a null number is MISSING so that its column stays int64.

    `only` names one of the columns, and keeps the rows in which it is true or, if it is not a flag, not null.
    """
    return to_frame(_table(query, frame, columns, only))


def read_tasks(query: Scannable, *columns: str) -> pd.DataFrame:
    """Kernels, then transfers, with `is_kernel`. A transfer's name is its direction; what it lacks is null or false."""
    kernels = _table(query, KERNELS, columns)
    stored = ["direction" if name == "name" else name for name in columns]
    transfers = _table(query, TRANSFERS, [name for name in stored if name in TRANSFERS.schema.names])
    arrays = [
        transfers[name] if name in transfers.column_names else _blank(field.type, transfers.num_rows)
        for name, field in zip(stored, kernels.schema, strict=True)
    ]
    tasks = to_frame(pa.concat_tables([kernels, pa.Table.from_arrays(arrays, schema=kernels.schema)]))
    return tasks.assign(is_kernel=np.arange(len(tasks)) < kernels.num_rows)


def integer_frame(rows: Iterable[Sequence[Any]], columns: Sequence[str]) -> pd.DataFrame:
    return pd.DataFrame(np.array(list(rows), np.int64).reshape(-1, len(columns)), columns=list(columns))


def optional(values: npt.ArrayLike, present: Flags | None = None) -> pd.arrays.IntegerArray:
    """A nullable column. By default, MISSING becomes null."""
    numbers = np.array(values, np.int64)
    return pd.arrays.IntegerArray(numbers, numbers == MISSING if present is None else ~present)


def warn(message: str) -> None:
    """Tells the caller what a result leaves out, at the caller's own line."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    own_frames = sum(1 for _ in itertools.takewhile(lambda name: name.startswith(("optap.", "functools")), modules))
    warnings.warn(message, OptapWarning, stacklevel=own_frames + 1)


def _table(query: Scannable, frame: Frame, columns: Sequence[str], only: str | None = None) -> pa.Table:
    tables = query.scan(frame, columns)
    if only:
        is_flag = frame.schema.field(only).type == pa.bool_()
        tables = (table.filter(table[only] if is_flag else table[only].is_valid()) for table in tables)
    return pa.concat_tables([frame.no_rows.select(columns), *tables])


def _blank(type: pa.DataType, rows: int) -> pa.Array:
    return pa.repeat(False, rows) if type == pa.bool_() else pa.nulls(rows, type)


def to_frame(table: pa.Table) -> pd.DataFrame:
    table = table.unify_dictionaries()
    arrays = [_filled(array) if array.null_count and array.type == pa.int64() else array for array in table.columns]
    frame: pd.DataFrame = pa.table(arrays, names=table.column_names).to_pandas(split_blocks=True)
    return frame


def _filled(numbers: pa.ChunkedArray) -> pa.Array:
    if numbers.null_count == len(numbers):
        return int_array(np.full(len(numbers), MISSING))
    array = numbers.combine_chunks()
    return int_array(np.where(np.asarray(presence(array)), raw_values(array), MISSING))
