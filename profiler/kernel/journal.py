"""Keeps a machine's reports for its own checks."""

from __future__ import annotations

import marshal
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from optap.sanitizer.interfaces import Site

if TYPE_CHECKING:
    from optap.records import Batch

_CHUNK_REPORTS = 1 << 14


class Journal:
    """Compressed, since a program under `optap run` may make millions and never ask for them."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._recent: list[Any] = []

    def add(self, site: Site, interface_id: int, length: int, buffer: bytes | None) -> None:
        self._recent.append((*site, interface_id, length, buffer))
        if len(self._recent) == _CHUNK_REPORTS:
            self._chunks.append(zlib.compress(marshal.dumps(self._recent), 1))
            self._recent = []

    def batches(self) -> Iterator[Batch]:
        from optap.sanitizer.recorder import ReportRecorder

        recorder = ReportRecorder()
        for chunk in [*self._chunks, None]:
            for *site, interface_id, length, buffer in marshal.loads(zlib.decompress(chunk)) if chunk else self._recent:
                recorder.report(Site(*site), interface_id, length, buffer)
            yield recorder.take()
