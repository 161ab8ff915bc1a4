"""Bounds on what a file may ask for, far beyond any real trace, so that a small one cannot cost gigabytes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from itertools import islice
from typing import Any, TypeVar, cast

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from optap.errors import OptapError
from optap.records import Batch
from optap.util.arrays import text_bytes, text_lengths

Key = TypeVar("Key", bound=Hashable)
Parser = TypeVar("Parser", bound=Callable[..., Any])

MAX_NAME_CHARACTERS = 1 << 20
MAX_TEXT_BYTES = 128 << 20  # in a batch of rows
MAX_DISTINCT = 4_000_000
MAX_DEVICES = 1 << 14
MAX_TRACKS = 1 << 16
MAX_BLANK_LINES = 100_000  # in a row
TEXT_BYTES_PER_RECORD = 16 << 10
DISTINCT_TEXT_ALLOWANCE, DISTINCT_TEXT_RATIO = 16 << 20, 10  # so only a gzipped file can have too much
GZIP_ALLOWANCE, GZIP_RATIO = 64 << 20, 400  # traces shrink 10 to 50 times, and one repeated letter 1,000 times

_LONGEST_CACHED, _LONGEST_UNCOUNTED = 4096, 256
# These repeat other texts, so they may well outgrow the file.
_DERIVED = ("op_stack", "module", "module_classes", "counters")
_GUNZIP = "gunzip it first if it is a real trace"


class LimitError(OptapError):
    """The importer adds which file it was reading."""

    def __init__(self, what: str, limit: str) -> None:
        super().__init__(f"{what} than the limit of {limit}")


def check_text(size: int, what: str) -> None:
    if size > MAX_TEXT_BYTES:
        raise LimitError(f"its {what} are larger in all", f"{MAX_TEXT_BYTES >> 20} MiB")


def check_unpacking(unpacked_bytes: int, packed_bytes: int) -> None:
    if unpacked_bytes > GZIP_ALLOWANCE + GZIP_RATIO * packed_bytes:
        raise LimitError("it unpacks to more", f"{GZIP_RATIO} times its size: {_GUNZIP}")


def check_blank_lines(count: int) -> None:
    if count > MAX_BLANK_LINES:
        raise LimitError("it has more blank lines in a row", f"{MAX_BLANK_LINES:,}")


class _TextRoom:
    def __init__(self, what: str, file_bytes: int) -> None:
        self._what, self._left = what, DISTINCT_TEXT_ALLOWANCE + DISTINCT_TEXT_RATIO * file_bytes

    def take(self, key: object) -> None:
        if isinstance(key, str) and len(key) > MAX_NAME_CHARACTERS:
            raise LimitError(f"the text {key[:40]!r}... is longer", f"{MAX_NAME_CHARACTERS:,} characters")
        if isinstance(key, str | bytes):
            self._left -= len(key)
        elif isinstance(key, tuple):
            self._left -= sum(len(part) for part in key if isinstance(part, str))
        if self._left < 0:
            limit = f"{DISTINCT_TEXT_ALLOWANCE >> 20} MiB plus {DISTINCT_TEXT_RATIO} times its size: {_GUNZIP}"
            raise LimitError(f"its distinct {self._what} are larger in all", limit)


class Codes(dict[Key, int]):
    """Numbers keys in the order they first appear, within the limits on what is held."""

    def __init__(self, what: str, file_bytes: int, most: int | None = None) -> None:
        self._what, self._most = what, most or MAX_DISTINCT
        self._room = _TextRoom(what, file_bytes)

    def __missing__(self, key: Key) -> int:
        self._room.take(key)
        if len(self) == self._most:
            raise LimitError(f"it has more distinct {self._what}", f"{self._most:,}")
        self[key] = len(self)
        return len(self) - 1

    def of(self, keys: list[Key]) -> npt.NDArray[np.int32]:
        return np.fromiter(map(self.__getitem__, keys), np.int32, len(keys))

    def since(self, code: int) -> list[Key]:
        """The keys with this code or a later one, in order."""
        return list(islice(reversed(self), len(self) - code))[::-1]


def cached_if_short(entries: int) -> Callable[[Parser], Parser]:
    """lru_cache, for a function of a file's text, which would otherwise keep thousands of huge ones."""

    def decorate(parse: Parser) -> Parser:
        cached = functools.lru_cache(entries)(parse)
        return cast(Parser, lambda text, *more: (cached if len(text) <= _LONGEST_CACHED else parse)(text, *more))

    return decorate


class RowLimits:
    """What the rows of any format may add up to. An export spells out each row's texts, and draws each track."""

    def __init__(self, file_bytes: int) -> None:
        self._room = MAX_TEXT_BYTES
        self._long_texts, self._hashes = _TextRoom("texts", file_bytes), set[int]()
        self._tracks: dict[str, set[int]] = {"pid": set(), "tid": set(), "stream": set()}

    def check(self, batch: Batch) -> None:
        table: pa.Table = batch.table
        self._room += TEXT_BYTES_PER_RECORD * table.num_rows - int(text_bytes(table).sum())
        if self._room < 0:
            limit = f"{MAX_TEXT_BYTES >> 20} MiB plus {TEXT_BYTES_PER_RECORD >> 10} KiB a record"
            raise LimitError("its records hold more text", limit)
        for column in batch.frame.columns:
            if column.type == "text" and column.name not in _DERIVED:
                self._note_long_texts(table[column.name].combine_chunks().dictionary)
        for name in self._tracks.keys() & table.column_names:
            self._tracks[name].update(pc.unique(table[name]).to_pylist())
            if len(self._tracks[name]) > MAX_TRACKS:
                raise LimitError(f"it has more distinct {name}s", f"{MAX_TRACKS:,}")

    def _note_long_texts(self, texts: pa.Array) -> None:
        """A table's rows pass through without being held, so no reader has counted their texts."""
        for text in texts.filter(text_lengths(texts) > _LONGEST_UNCOUNTED).to_pylist():
            if hash(text) not in self._hashes:
                self._hashes.add(hash(text))
                self._long_texts.take(text)
