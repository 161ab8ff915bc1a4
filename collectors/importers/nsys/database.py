"""Read-only access to an export, whose tables and columns vary with the version and with what was traced."""

from __future__ import annotations

import os
import shutil
import sqlite3
import struct
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import compress, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from optap.collectors.importers.format import ImportContext
from optap.collectors.importers.limits import MAX_NAME_CHARACTERS, check_text
from optap.collectors.importers.parsing.host_ops import BATCH_ROWS
from optap.collectors.importers.parsing.runs import ABSENT
from optap.errors import OptapError, describe
from optap.util import text
from optap.util.arrays import Flags, Integers, text_array

UNNAMED = "(unnamed)"

_MAX_PARAMETERS = 999  # the limit of older SQLite builds
_CHUNK_BYTES = 16 << 20


class TableRows:
    """Some rows of a table. A column that the table lacks has no values."""

    def __init__(self, where: str, columns: Mapping[str, Sequence[Any]]) -> None:
        self._where, self._columns = where, columns

    def values(self, column: str) -> Sequence[Any]:
        return self._columns[column]

    def integers(self, column: str, default: int = ABSENT) -> Integers:
        values = self._columns[column]
        if not set(map(type, values)) <= {int, type(None)}:
            row = next(row for row, value in enumerate(values) if not isinstance(value, int | None))
            cause = f"{column} is {repr(values[row])[:40]}, not a whole number"
            raise OptapError(f"{self._where}, row {self._columns['rowid'][row]}: {cause}")
        numbers: Integers = pa.array(values, pa.int64()).fill_null(default).to_numpy()
        return numbers

    def pids(self) -> Integers:
        return process_ids(self.integers("globalPid", 0))

    def only(self, kept: Flags) -> TableRows:
        return TableRows(self._where, {name: list(compress(values, kept)) for name, values in self._columns.items()})


def process_ids(global_ids: Integers) -> Integers:
    """A global id packs the machine, then 24 bits of process, then 24 bits of thread."""
    return global_ids >> 24 & 0xFFFFFF


class Export:
    def __init__(self, path: Path, connection: sqlite3.Connection, context: ImportContext, is_cut: bool) -> None:
        self.path, self._connection, self._context, self._is_cut = path, connection, context, is_cut
        self._bytes_read = 0  # of text
        connection.text_factory = self._decode
        # Views are left out, since one can compute for ever.
        self.tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}
        self._unreported_bytes = path.stat().st_size

    def columns(self, table: str) -> set[str]:
        found = self._connection.execute(f"PRAGMA table_info({table})") if table in self.tables else ()
        return {row[1] for row in found}

    def chunks(self, table: str, required: str, optional: str = "") -> Iterator[TableRows]:
        """Column names are separated by spaces. A table that is absent has no rows."""
        if not (present := self.columns(table)):
            return
        if lacking := [name for name in required.split() if name not in present]:
            raise OptapError(f"{self.path}, table {table}: there is no column {lacking[0]}")
        names = ["rowid", *required.split(), *optional.split()]
        selected = ", ".join(f'"{name}"' if name in present else "NULL" for name in names[1:])
        rows = self._rows(f"SELECT rowid, {selected} FROM {table}")
        while chunk := self._next_chunk(rows):
            # SQLite does not tell how much it has read. A cell takes some 8 bytes.
            self.report_progress(8 * len(chunk) * len(names))
            yield TableRows(f"{self.path}, table {table}", dict(zip(names, zip(*chunk, strict=True), strict=True)))

    def strings(self, ids: Integers) -> dict[int, str]:
        """Looked up as needed, since with NVTX the table can hold millions."""
        wanted, found = np.unique(ids).tolist() if "StringIds" in self.tables else [], {}
        began = self._bytes_read
        for first in range(0, len(wanted), _MAX_PARAMETERS):
            some = wanted[first : first + _MAX_PARAMETERS]
            query = f"SELECT id, CAST(value AS TEXT) FROM StringIds WHERE id IN ({','.join('?' * len(some))})"
            for id, value in self._rows(query, some):
                check_text(self._bytes_read - began, "names")
                if value:
                    found[id] = value
        return found

    def names(self, ids: Integers) -> pa.Array:
        strings = self.strings(ids)
        distinct, rows = np.unique(ids, return_inverse=True)
        return text_array(rows, [strings.get(id, UNNAMED) for id in distinct.tolist()])

    def report_progress(self, count: int | None = None) -> None:
        count = self._unreported_bytes if count is None else min(count, self._unreported_bytes)
        self._unreported_bytes -= count
        self._context.on_bytes_read(count)

    def _next_chunk(self, rows: Iterator[Any]) -> list[Any]:
        chunk: list[Any] = []
        full = self._bytes_read + _CHUNK_BYTES
        while len(chunk) < BATCH_ROWS and self._bytes_read < full and (some := list(islice(rows, 64))):
            chunk += some
        return chunk

    def _decode(self, raw: bytes) -> str:
        self._bytes_read += len(raw)
        return text.from_bytes(raw)

    def _rows(self, query: str, parameters: Sequence[int] = ()) -> Iterator[Any]:
        try:
            yield from self._connection.execute(query, parameters)
        except sqlite3.DatabaseError as error:
            if not (self._is_cut and error.sqlite_errorname == "SQLITE_CORRUPT"):
                raise


@contextmanager
def open_export(path: Path, context: ImportContext) -> Iterator[Export]:
    context.path = path
    with path.open("rb") as file:
        header = file.read(32).ljust(32, b"\0")
    if not header.startswith(b"SQLite"):
        raise OptapError(f"{path} is a gzipped database: gunzip it first, since SQLite reads in place")
    page_bytes, pages = struct.unpack_from(">H10xI", header, 16)
    page_bytes = 1 << 16 if page_bytes == 1 else page_bytes
    size = path.stat().st_size
    if is_cut := size < page_bytes * pages:
        context.truncated = True
        context.warn(f"{path} is cut off; the rows that can still be read are kept")
    try:
        with ExitStack() as stack:
            source = path
            if is_cut and page_bytes and size % page_bytes:
                # SQLite would fill up the last page with zeros, and read them as values.
                source = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="optap-"))) / "pages"
                shutil.copyfile(path, source)
                os.truncate(source, size - size % page_bytes)
            export = Export(path, stack.enter_context(closing(_connect(source))), context, is_cut)
            yield export
            export.report_progress()
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorname", None) == "SQLITE_TOOBIG":
            raise OptapError(f"{path}: a cell is larger than the limit of {MAX_NAME_CHARACTERS:,} bytes") from None
        state = "is cut off" if is_cut else "is damaged"
        raise OptapError(f"{path} {state} ({text.printable(describe(error))}): export it again") from None


def schema_text(path: Path) -> bytes:
    try:
        with closing(_connect(path)) as connection:
            return " ".join(str(name) for (name,) in connection.execute("SELECT name FROM sqlite_master")).encode()
    except sqlite3.Error:
        return b""


def stated_rank(path: Path) -> int | None:
    """Of an export that traced MPI in one rank."""
    with open_export(path, ImportContext()) as export:
        ranks = {rank for chunk in export.chunks("MPI_RANKS", "", "rank") for rank in chunk.integers("rank").tolist()}
    return min(ranks) if len(ranks) == 1 and 0 <= min(ranks) < 2**31 else None


def _connect(path: Path) -> sqlite3.Connection:
    # Immutable: no lock and no journal beside the file, so a read-only folder works too.
    connection = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro&immutable=1", uri=True)
    connection.text_factory = text.from_bytes
    connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_NAME_CHARACTERS)
    connection.execute("PRAGMA writable_schema = ON")  # writes nothing; lets a file shorter than it claims be read
    return connection
