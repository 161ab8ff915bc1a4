"""Stores other profilers' files as a session. They are already on disk, so they need no bus."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

from optap.errors import OptapError, describe
from optap.ingest.consumer import COMMIT_ROWS, Pending
from optap.plugins import Harvest, discovery
from optap.store.manifest import create_session
from optap.store.metadata import ProducerInfo, SessionInfo, new_session_name
from optap.store.writer import SessionWriter
from optap.transport.status import Status
from optap.util import text
from optap.util.arrays import dictionary_bytes

_COMMIT_BYTES = 32 << 20  # of text: rows with long names fill memory long before they are many


def import_traces(paths: Sequence[Path], directory: Path) -> None:
    """Leaves a whole session, or else the folder as it was."""
    importer = discovery.importer(paths)
    status = Status(command=["optap", "import", *(text.valid(str(path)) for path in paths)])
    info = SessionInfo(name=new_session_name(), producers={"import": ProducerInfo(status=status)})
    existed = directory.exists()
    create_session(directory, info.name)
    try:
        store_harvests(importer.harvests(), directory, info)
    except BaseException as error:
        _empty(directory)  # it was empty or new, so all that is in it is ours
        if not existed:
            directory.rmdir()
        if isinstance(error, OSError):
            raise OptapError(f"cannot import into {directory}: {describe(error)}") from None
        raise


def store_harvests(harvests: Iterable[Harvest], directory: Path, info: SessionInfo) -> None:
    """Fills and ends a session that was just created. `info` has one producer, whose status takes the outcome."""
    (status,) = (producer.status for producer in info.producers.values())
    with closing(SessionWriter(directory)) as store:
        pending, size, interrupted = Pending(), 0, False
        for harvest in harvests:
            status.invalid += harvest.invalid
            status.checks = list(harvest.checks) or status.checks
            status.world_size = max(status.world_size, harvest.world_size)
            status.warnings += harvest.warnings
            interrupted |= harvest.interrupted
            for batch in harvest.batches:
                pending.add(batch)
                size += dictionary_bytes(batch.table)
            if pending.rows >= COMMIT_ROWS or size >= _COMMIT_BYTES:
                store.commit(pending.batches(), info)
                pending, size = Pending(), 0
        status.state = "interrupted" if interrupted else "finished"
        store.commit(pending.batches(), info)


def _empty(directory: Path) -> None:
    for entry in directory.iterdir():
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()
