"""Finds the traces among some paths, and has each format read its own."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path

from optap.collectors.importers.format import HEAD_BYTES, Format, ImportContext, NoEventsError, TraceFile
from optap.collectors.importers.limits import LimitError, RowLimits
from optap.collectors.importers.parsing.audit import Audit
from optap.errors import OptapError, describe
from optap.plugins import Harvest
from optap.records import Batch
from optap.util import text

_PROGRESS_FROM_BYTES = 8 << 20
_KNOWN = "a PyTorch, Ascend, rocprof or Nsight Systems trace"


class TraceImporter:
    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        folders = sorted(path.parent.name for path in Path(__file__).parent.glob("*/importer.py"))
        formats: list[Format] = [import_module(f"{__package__}.{folder}.importer") for folder in folders]
        self._claims: list[tuple[Format, list[TraceFile]]] = [(format, []) for format in formats]
        self._unclaimed: list[tuple[Path, bool]] = []  # and whether it is empty
        seen: dict[Path, bool] = {}  # a file named twice counts once
        for path in paths:
            files = sorted(file for file in path.rglob("*") if file.is_file()) if path.is_dir() else [path]
            for file in files:
                if file.resolve() not in seen:
                    seen[file.resolve()] = self._claim(file)
            # One of several files, as from a shell's pattern, may be a rank's that was never written.
            is_lost = len(paths) > 1 and (path, True) in self._unclaimed
            if not (is_lost or any(seen[file.resolve()] for file in files)):
                relation = (
                    "is not an optap session, and does not hold" if path.is_dir() else "is not an optap session or"
                )
                raise OptapError(f"{path} {relation} {_KNOWN}")
        if not any(seen.values()):
            raise OptapError(f"{paths[0]} is empty, and so are the other files")

    @staticmethod
    def recognizes(paths: Sequence[Path]) -> bool:
        return True

    def harvests(self) -> Iterator[Harvest]:
        total_bytes = sum(file.path.stat().st_size for _, files in self._claims for file in files)
        with _progress_bar(total_bytes) as advance:
            context = ImportContext(advance, total_bytes)
            has_read, row_limits = False, RowLimits(total_bytes)
            for format, files in self._claims:
                try:
                    for batch in _audited(format, files, context, row_limits) if files else ():
                        has_read = True
                        yield Harvest([batch])
                except LimitError as error:
                    raise OptapError(f"{context.path}: {error}") from None
                except NoEventsError as error:
                    context.unread.append(error)
        if context.unread and not has_read:
            raise context.unread[0]
        yield Harvest(
            invalid=context.invalid,
            warnings=[text.valid(str(warning)) for warning in (*context.warnings, *context.unread, *self._lost())],
            checks=context.checks,
            interrupted=context.truncated,
            world_size=context.world_size,
        )

    def _lost(self) -> Iterator[str]:
        """The files that were meant to be traces, to judge by their names, as when a rank died before writing."""
        read = [file.path for _, files in self._claims for file in files]
        shapes, kinds = set(map(_name_shape, read)), set(map(_kind, read))
        for path, is_empty in self._unclaimed:
            if is_empty and (_kind(path) in kinds or path in self._paths):
                yield f"{path} is empty, so what it should hold is missing"
            elif _name_shape(path) in shapes:
                yield f"{path} is left out: it is named like the traces beside it, but is damaged or no trace"

    def _claim(self, path: Path) -> bool:
        try:
            if path.exists() and not path.is_file():
                raise OptapError(f"{path} is not a regular file: save the trace first, since it is read more than once")
            with ImportContext().open(path) as stream:
                file = TraceFile(path, stream.read(HEAD_BYTES))
        except FileNotFoundError:
            raise OptapError(f"{path} does not exist") from None
        except OSError as error:
            raise OptapError(f"cannot read {path}: {describe(error)}") from None
        for format, files in self._claims:
            if format.recognizes(file):
                if not any(_is_gzipped_copy(file, other) for other in files):
                    files.append(file)
                return True
        self._unclaimed.append((path, not file.head.strip(b"\0 \t\r\n")))
        return False


def _audited(format: Format, files: list[TraceFile], context: ImportContext, limits: RowLimits) -> Iterator[Batch]:
    with closing(Audit(context)) as audit:
        for batch in format.read(sorted(files, key=lambda file: file.path), context):
            limits.check(batch)
            if not audit.holds_back(batch):
                yield batch
        yield from audit.released()


def _name_shape(path: Path) -> str:
    return re.sub(r"\d+", "0", path.name.removesuffix(".gz"))


def _kind(path: Path) -> str:
    return Path(path.name.removesuffix(".gz")).suffix


def _is_gzipped_copy(a: TraceFile, b: TraceFile) -> bool:
    """As gzip --keep leaves."""
    return a.head == b.head and len({str(file.path.absolute()).removesuffix(".gz") for file in (a, b)}) == 1


@contextmanager
def _progress_bar(total_bytes: int) -> Iterator[Callable[[int], None]]:
    if total_bytes < _PROGRESS_FROM_BYTES or not (sys.stderr and sys.stderr.isatty()):
        yield lambda _count: None
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress

    with Progress(
        *Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True), transient=True
    ) as bar:
        task = bar.add_task("Importing", total=total_bytes)
        yield lambda count: bar.advance(task, count)
