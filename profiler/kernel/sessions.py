"""Stores a machine's own records as a temporary session."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain

from optap.analysis.narrowing import Narrowing
from optap.analysis.view import View
from optap.devices import resolve
from optap.info import Producer, SessionInfo, Status
from optap.pipeline.importing import store_harvests
from optap.plugins import Harvest
from optap.records import DEVICES, Batch
from optap.sanitizer import CHECKS
from optap.session import Session
from optap.store.manifest import create_session
from optap.store.scratch import ScratchFolder
from optap.store.snapshot import Snapshot


def temporary_session(chip: str, devices: int, batches: Iterable[Batch]) -> Session:
    folder, numbers = ScratchFolder(), list(range(devices))
    info = SessionInfo(name="machine", producers={"machine": Producer(status=Status(checks=list(CHECKS)))})
    place = {"host": "", "runtime": "ascend", "simulated": True, "rank_id": 0, "pid": 0}
    summary = DEVICES.batch(devices, device=numbers, ordinal=numbers, **place, **resolve(chip).columns)
    create_session(folder.path, info.name)
    store_harvests((Harvest([batch]) for batch in chain([summary], batches)), folder.path, info)
    return Session(lambda: View(Snapshot(folder), Narrowing()))
