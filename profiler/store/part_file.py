"""Finds a part's file and reads it, refusing one that is damaged."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from optap.store.manifest import Part

_BLOCK_BYTES = 1 << 18
_ROWS_FOR_THREADS = 1 << 15  # fewer are decoded in the time that it takes to hand them out


def draft_of(path: Path) -> Path:
    """Hidden from pandas, and from DuckDB's *.parquet."""
    return path.with_name(f".{path.stem}.draft")


def open_part(path: Path) -> pa.NativeFile:
    """A merged part is committed as a draft, and gets its name a moment later."""
    for name in (path, draft_of(path)):
        with suppress(FileNotFoundError):
            return pa.OSFile(bytes(name))
    return pa.OSFile(bytes(path))


def checksum(file: pa.NativeFile) -> int:
    crc32 = 0
    for offset in range(0, file.size(), _BLOCK_BYTES):
        crc32 = zlib.crc32(file.read_at(_BLOCK_BYTES, offset), crc32)
    return crc32


def verify(file: pa.NativeFile, part: Part) -> None:
    """Parquet's own checksums leave out the footer and the page headers.

    Older parts have no checksum, and one of another size was rewritten by another tool. `read_part` checks those
    as far as they can be.
    """
    if file.size() == part.bytes and checksum(file) != part.crc32:
        raise ValueError("its checksum is wrong")


def read_part(
    file: pa.NativeFile, part: Part, schema: pa.Schema, row_range: range, *, use_threads: bool = True
) -> Iterator[pa.Table]:
    """Yields a range of its rows, a row group at a time. Call `verify` first."""
    is_verified = file.size() == part.bytes
    parquet = pq.ParquetFile(file, pre_buffer=False, page_checksum_verification=not is_verified)
    groups = [parquet.metadata.row_group(index).num_rows for index in range(parquet.num_row_groups)]
    if sum(groups) != part.rows:
        raise ValueError(f"it has {sum(groups)} rows, not {part.rows}")
    names = parquet.schema.names if is_verified else _column_names(parquet)
    stored, first = [name for name in schema.names if name in names], 0
    for index, rows in enumerate(groups):
        start, stop = max(row_range.start - first, 0), min(row_range.stop - first, rows)
        if start < stop:
            table = parquet.read_row_group(index, stored, use_threads=use_threads and rows >= _ROWS_FOR_THREADS)
            if stored and table.num_rows != rows:
                raise ValueError(f"a row group has {table.num_rows} rows, not {rows}")
            if not is_verified:
                table.validate(full=True)
            yield _conform(table, schema).slice(start, stop - start)
        first += rows


def _column_names(parquet: pq.ParquetFile) -> list[str]:
    """The footer has them twice, so a damaged name need not pass for a column that the part lacks."""
    names: list[str] = parquet.schema_arrow.names
    if encoded := (parquet.metadata.metadata or {}).get(b"ARROW:schema"):
        written = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded)))
        if written.names != names:
            raise ValueError("its two lists of columns differ")
    return names


def _conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """A column added after the part was written reads as null."""
    arrays = [
        table[field.name] if field.name in table.column_names else pa.nulls(table.num_rows, field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(arrays, schema=schema)
