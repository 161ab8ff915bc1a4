"""A frame's rows as CSV, a batch at a time and with no Python per row."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import IO

import pyarrow as pa
import pyarrow.csv

from optap.query.derived import WithDerivedColumns
from optap.query.query import Query
from optap.records import DEVICES, FRAMES
from optap.sinks.files.tables import csv_cell
from optap.util.arrays import bounded_slices


def write_frames(query: Query, folder: Path) -> None:
    rows, simulated = WithDerivedColumns(query), True in query.values(DEVICES, "simulated")
    for frame in FRAMES.values():
        with (folder / f"{frame.name}.csv").open("xb") as file:
            write_rows(frame.full_schema.names, rows.scan(frame), file, simulated=simulated)


def write_rows(columns: list[str], tables: Iterable[pa.Table], file: IO[bytes], *, simulated: bool = False) -> None:
    """A file may be read without the others, so each says for itself that its session is simulated."""
    marked = simulated and "simulated" not in columns
    names = columns + ["simulated"] * marked
    file.write(f"{','.join(names)}\n".encode())
    for table in tables:
        for batch in (batch for part in bounded_slices(table, 1 << 15) for batch in part.to_batches()):
            mark = [pa.repeat(pa.scalar(True), len(batch))] if marked else []
            safe = pa.RecordBatch.from_arrays([*map(_safe, batch.columns), *mark], names=names)
            pyarrow.csv.write_csv(safe, file, pyarrow.csv.WriteOptions(include_header=False))


def _safe(column: pa.Array) -> pa.Array:
    if not pa.types.is_dictionary(column.type):
        return column
    return pa.array(map(csv_cell, column.dictionary.to_pylist()), pa.string()).take(column.indices)
