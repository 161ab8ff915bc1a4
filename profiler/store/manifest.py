"""session.json: the list of parts that make up a session. Replacing it is what commits them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Annotated

import msgspec

from optap.errors import OptapError, describe
from optap.store.metadata import SessionInfo
from optap.transport.status import Count

FORMAT = "optap-session"
FORMAT_VERSION = 1
MANIFEST = "session.json"
_DRAFT = f".{MANIFEST}"


class Part(msgspec.Struct, frozen=True):
    file: Annotated[str, msgspec.Meta(pattern=r"\A[0-9]+-[0-9]+\.parquet\Z")]
    rows: Count
    first_ns: int | None = None  # the earliest and latest start, so that a filter can skip the part
    last_ns: int | None = None
    unfinished: Count = 0  # rows that never ended, so that finding them needs no full scan
    bytes: Count = 0  # zero in older sessions, which have no checksum either
    crc32: Count = 0  # of the whole file

    def starts_within(self, span: tuple[int, int]) -> bool:
        return self.first_ns is None or self.last_ns is None or (self.first_ns <= span[1] and self.last_ns >= span[0])


class Manifest(msgspec.Struct, kw_only=True):
    format: str = FORMAT
    version: int = FORMAT_VERSION
    session: SessionInfo
    parts: dict[str, list[Part]] = {}


class _ManifestHeader(msgspec.Struct):
    format: str
    version: int


def read_manifest(directory: Path) -> Manifest:
    path = directory / MANIFEST
    try:
        raw = path.read_bytes().removeprefix(b"\xef\xbb\xbf")  # an editor's byte order mark
    except (FileNotFoundError, NotADirectoryError):
        problem = f"is not an optap session: it has no {MANIFEST}" if directory.exists() else "does not exist"
        raise OptapError(f"{directory} {problem}") from None
    except OSError as error:
        raise OptapError(f"cannot read {path}: {describe(error)}") from None
    try:
        header = msgspec.json.decode(raw, type=_ManifestHeader)
        if header.format != FORMAT:
            raise OptapError(f"{path} was not written by optap")
        if header.version > FORMAT_VERSION:
            raise OptapError(
                f"{directory} has session format {header.version}, and this optap reads up to {FORMAT_VERSION}: "
                "upgrade optap"
            )
        return msgspec.json.decode(raw, type=Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise OptapError(f"{path} is damaged: {describe(error)}") from None


def write_manifest(directory: Path, manifest: Manifest) -> None:
    draft = directory / _DRAFT
    try:
        draft.write_bytes(msgspec.json.format(msgspec.json.encode(manifest), indent=1) + b"\n")
        sync(draft)
        draft.replace(directory / MANIFEST)
    except OSError:
        draft.unlink(missing_ok=True)
        raise
    sync(directory)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def create_session(directory: Path, name: str) -> None:
    """Claims an empty or new folder, and leaves a session there that already opens."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        if any(directory.iterdir()):
            raise FileExistsError
        # Of two runs given one folder, one wins. A reader never sees an empty manifest.
        (directory / _DRAFT).touch(exist_ok=False)
        if (directory / MANIFEST).exists():
            raise FileExistsError
        write_manifest(directory, Manifest(session=SessionInfo(name=name)))
    except FileExistsError:
        problem = "is not empty" if directory.is_dir() else "is a file"
        raise OptapError(f"{directory} {problem}: choose a new or empty output folder") from None
    except OSError as error:
        raise OptapError(f"cannot write to {directory}: {describe(error)}") from None
