"""The one place that reads CSV: as the vendors write it, and as editors and spreadsheets save it again."""

from __future__ import annotations

import csv
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from optap.collectors.importers.format import ImportContext, TraceFile
from optap.collectors.importers.limits import LimitError, check_blank_lines
from optap.collectors.importers.parsing.cells import Rows
from optap.errors import OptapError, describe
from optap.util import text

MAX_HEADER_LINE = 100
MAX_LINE_CHARACTERS = 1 << 20
_CHUNK_CHARACTERS = 2 << 20
_SEPARATORS = ",;\t"

# For each kind of table, a pattern per column that it must have. They match the keys of `column_key`.
Signatures = Mapping[str, Sequence[str]]


def column_key(title: str) -> str:
    """What all spellings of a title share: ``Start Time(us)`` and ``start_time (µs)`` give ``starttimeus``."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", title).lower().replace("\N{GREEK SMALL LETTER MU}", "u"))


@dataclass(frozen=True)
class Table:
    file: TraceFile
    kind: str
    separator: str
    header_line: int
    titles: list[str]

    @property
    def path(self) -> Path:
        return self.file.path

    @property
    def keys(self) -> list[str]:
        return [column_key(title) for title in self.titles]

    def chunks(self, context: ImportContext, enough: int | None = None) -> Iterator[Rows]:
        """The rows below the header, a bounded number at a time.

        A row that lacks cells is refused, unless its first `enough` will do: it then keeps only those, with a warning.
        """
        with context.open(self.path) as stream:
            lines = _Lines(self.path, _as_text(stream, self.file))
            records = self._records(lines, context, enough or len(self.titles))
            while True:
                chunk, limit = [], lines.characters + _CHUNK_CHARACTERS
                for record in records:
                    chunk.append(record)
                    if lines.characters > limit or len(chunk) * len(self.titles) > _CHUNK_CHARACTERS:
                        break
                if not chunk:
                    return
                yield Rows(self.path, self.separator, self.titles, self.keys, chunk, lines.unended)

    def _records(self, lines: _Lines, context: ImportContext, enough: int) -> Iterator[tuple[int, list[str]]]:
        reader = csv.reader(
            itertools.islice(lines, self.header_line, None), delimiter=self.separator, skipinitialspace=True
        )
        width, last, short_lines = len(self.titles), self.header_line, []
        last_filled = last
        try:
            for cells in reader:
                first, last = last + 1, lines.count
                lines.row_began = lines.characters
                if lines.exhausted and first < last:
                    raise OptapError(f"{self.path}, line {first}: a quotation mark is never closed")
                if not any(map(str.strip, cells)):
                    check_blank_lines(last - last_filled)
                    continue
                last_filled = last
                if lines.exhausted or (len(cells) < width and lines.unended):
                    context.note_cut(self.path, first)
                elif enough <= len(cells) < width:
                    short_lines.append(first)
                    yield first, cells[:enough] + [""] * (width - enough)
                elif len(cells) < width or any(map(str.strip, cells[width:])):
                    raise OptapError(
                        f"{self.path}, line {first}: the header has {width} columns and this row has {len(cells)}"
                    )
                elif not self._repeats_header(cells):
                    yield first, cells
        except csv.Error as error:
            raise OptapError(f"{self.path}, line {last + 1}: {describe(error)}") from None
        if short_lines:
            others = f" (and {text.plural(len(short_lines) - 1, 'more row')})" if short_lines[1:] else ""
            context.warn(
                f"{self.path}, line {short_lines[0]}{others}: the row lacks a cell, so others may have shifted; "
                f"it is read as far as {text.printable(self.titles[enough - 1])}"
            )

    def _repeats_header(self, cells: list[str]) -> bool:
        """As where slices were joined with cat. A byte-order mark may precede the first title."""
        return cells[1].strip() == self.titles[1] and [cell.strip() for cell in cells[2:4]] == self.titles[2:4]


def find_table(file: TraceFile, signatures: Signatures) -> Table | None:
    """Looks past title rows for a header, and takes the first kind whose signature it meets."""
    lines = itertools.islice(_as_text(io.BytesIO(file.head), file), MAX_HEADER_LINE)
    for (number, line), separator in itertools.product(enumerate(lines, 1), _SEPARATORS):
        if separator not in line or line.lstrip().startswith(("{", "[")) or '": ' in line:  # JSON
            continue
        try:
            titles = [title.strip() for title in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
        except csv.Error:  # binary data, such as a profiler keeps beside its tables
            return None
        while titles and not titles[-1]:
            titles.pop()
        keys = "\n".join(map(column_key, titles))
        for kind, patterns in signatures.items():
            if all(re.search(f"^(?:{pattern})$", keys, re.MULTILINE) for pattern in patterns):
                return Table(file, kind, separator, number, titles)
    return None


def _as_text(stream: IO[bytes], file: TraceFile) -> io.TextIOWrapper:
    return io.TextIOWrapper(stream, json.detect_encoding(file.head), "backslashreplace", newline="")


class _Lines:
    """Feeds the CSV parser, and keeps what it does not report: where it is, and how the file ended."""

    def __init__(self, path: Path, stream: IO[str]) -> None:
        self._path, self._stream = path, stream
        self.count = self.characters = self.row_began = 0
        self.unended = False  # the last line has no line end, so it may have been cut
        self.exhausted = False  # a row that arrives after this ended inside quotation marks

    def __iter__(self) -> Iterator[str]:
        while line := self._stream.readline(MAX_LINE_CHARACTERS + 1):
            self.count += 1
            self.characters += len(line)
            if len(line) > MAX_LINE_CHARACTERS:
                raise OptapError(f"{self._path}, line {self.count}: longer than {MAX_LINE_CHARACTERS:,} characters")
            if self.characters - self.row_began > _CHUNK_CHARACTERS:  # quoted cells may hold line breaks
                raise LimitError(f"the row in line {self.count} is longer", f"{_CHUNK_CHARACTERS:,} characters")
            self.unended = line[-1] not in "\r\n"
            yield line
        self.exhausted = True
