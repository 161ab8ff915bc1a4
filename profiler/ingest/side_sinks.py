"""Sinks other than the store. Each runs behind a bounded queue on its own thread, so none can hold the store up."""

from __future__ import annotations

import threading
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue

from optap.plugins import FAILURES, Sink, blame
from optap.records import Batch
from optap.store.metadata import SessionInfo

_QUEUE_BYTES = 64 << 20
_QUEUE_COMMITS = 1024


class SideSink:
    """One kind of sink, for any number of sessions."""

    def __init__(self, name: str, open_sink: Callable[[Path], Sink], missed: dict[str, int] | None = None) -> None:
        self.name, self.open_sink = name, open_sink
        self._missed = {} if missed is None else missed  # records, by the sink's name
        self._missed[name] = 0
        self._queue: SimpleQueue[tuple[Callable[[], None], int] | None] = SimpleQueue()
        self._queued_bytes = 0
        self._lock = threading.Lock()
        # A daemon thread, since a sink that hangs must not keep optap from exiting.
        self._thread = threading.Thread(target=self._work, name=f"optap-sink-{name}", daemon=True)
        self._thread.start()

    def offer(self, work: Callable[[], None], size: int, rows: int) -> bool:
        with self._lock:
            if self._queued_bytes >= _QUEUE_BYTES or self._queue.qsize() >= _QUEUE_COMMITS:
                self._missed[self.name] += rows
                return False
            self._queued_bytes += size
        self._queue.put((work, size))
        return True

    def insist(self, work: Callable[[], None]) -> None:
        self._queue.put((work, 0))

    def stop(self, patience_s: float) -> bool:
        """Returns whether it got through its queue."""
        self._queue.put(None)
        self._thread.join(patience_s)
        return not self._thread.is_alive()

    def _work(self) -> None:
        while item := self._queue.get():
            item[0]()
            with self._lock:
                self._queued_bytes -= item[1]
            del item  # or its rows would stay in memory until the next commit


class Feed:
    """One session's way into a side sink."""

    def __init__(self, side: SideSink, directory: Path, warn: Callable[[str], None]) -> None:
        self._side, self._directory, self._warn = side, directory, warn
        self._sink: Sink | None = None
        self._offered = self._failed = False

    def commit(self, batches: list[Batch], info: SessionInfo, size: int) -> None:
        if self._failed:
            return
        if self._side.offer(lambda: self._commit(batches, info), size, sum(len(batch.table) for batch in batches)):
            self._offered = True
        else:
            self._warn(f"the {self._side.name} sink cannot keep up and misses some records; the store has them all")

    def close(self) -> None:
        if self._offered:
            self._side.insist(self._close)

    def _commit(self, batches: list[Batch], info: SessionInfo) -> None:
        try:
            if not self._failed:
                if self._sink is None:
                    self._sink = self._side.open_sink(self._directory)
                self._sink.commit(batches, info)
        except FAILURES as error:
            self._failed = True
            self._warn(f"the {self._side.name} sink failed and is switched off: {blame(error)}")

    def _close(self) -> None:
        try:
            if self._sink is not None:
                self._sink.close()
        except FAILURES as error:
            if not self._failed:
                self._warn(f"the {self._side.name} sink failed as it closed: {blame(error)}")
