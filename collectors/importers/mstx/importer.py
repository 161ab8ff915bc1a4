"""Kernel records as JSON Lines, for the sanitizer. docs/kernel-records.md gives the format."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from optap.collectors.importers.format import ImportContext, NoEventsError, TraceFile
from optap.errors import OptapError
from optap.records import Batch
from optap.sanitizer import CHECKS

_SIGN = re.compile(rb'"kind"\s*:\s*"(kernel_begin|alloc|device|raw)"')


def _is_surely_ours(file: TraceFile) -> bool:
    return any(b"{" in line and _SIGN.search(line) for line in file.head.replace(b"\0", b"").splitlines()[:50])


def recognizes(file: TraceFile) -> bool:
    return _is_surely_ours(file) or (".jsonl" in file.path.suffixes and b'"kind"' in file.head)


def read(files: Sequence[TraceFile], context: ImportContext) -> Iterator[Batch]:
    from optap.collectors.importers.mstx.reader import MstxReader

    ours = [file for file in files if _is_surely_ours(file)]
    if not ours:  # it may be some log that lies beside a trace, or else the user wants to know what is wrong
        try:
            for _ in MstxReader(files[0].path, 0, ImportContext()).read():
                pass
        except OptapError as error:
            raise NoEventsError(str(error)) from None
        yield from MstxReader(files[0].path, 0, context).read()
    for rank, file in enumerate(ours):
        yield from MstxReader(file.path, rank, context).read()
    context.checks = CHECKS
