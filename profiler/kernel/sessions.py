"""Stores a machine's own records as a temporary session."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from optap.hardware.identity import resolve
from optap.ingest.importing import store_harvests
from optap.plugins import Harvest
from optap.query.query import Query
from optap.records import DEVICES
from optap.sanitizer import CHECKS
from optap.sanitizer.interfaces import Site
from optap.sanitizer.recorder import ReportRecorder
from optap.session import Session
from optap.store.manifest import create_session
from optap.store.metadata import ProducerInfo, SessionInfo
from optap.store.scratch import ScratchFolder
from optap.transport.status import Status


def temporary_session(chip: str, devices: int, chunks: Iterable[list[Any]]) -> Session:
    folder, numbers = ScratchFolder(), list(range(devices))
    info = SessionInfo(name="machine", producers={"machine": ProducerInfo(status=Status(checks=list(CHECKS)))})
    place = {"host": "", "runtime": "ascend", "simulated": True, "rank_id": 0, "pid": 0}

    def harvests() -> Iterator[Harvest]:
        yield Harvest([DEVICES.batch(devices, device=numbers, ordinal=numbers, **place, **resolve(chip).columns)])
        recorder = ReportRecorder()
        for chunk in chunks:
            for *site, interface_id, length, buffer in chunk:
                recorder.report(Site(*site), interface_id, length, buffer)
            yield Harvest([recorder.take()])

    create_session(folder.path, info.name)
    store_harvests(harvests(), folder.path, info)
    return Session(lambda: Query.open(folder))
