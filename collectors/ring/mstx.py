"""Hands the kernel reports in one process's slots to the sanitizer's recorder."""

from __future__ import annotations

import numpy as np
import numpy.typing as npt

from optap.collectors.ring import layout
from optap.collectors.ring.devices import ProcessDevices
from optap.collectors.ring.reader import Records, gather, payloads
from optap.collectors.ring.shared import PAYLOAD_BYTES
from optap.collectors.ring.texts import Texts
from optap.records import Batch
from optap.sanitizer.interfaces import Site
from optap.sanitizer.recorder import ReportRecorder


class KernelReports:
    """These go one by one, unlike other records: what a report means depends on those before it."""

    def __init__(self, texts: Texts, devices: ProcessDevices, epoch_offset_ns: int) -> None:
        self.recorder = ReportRecorder()
        self._texts, self._devices, self._epoch_offset_ns = texts, devices, epoch_offset_ns

    def decode(self, slots: Records, firsts: npt.NDArray[np.intp], rank_id: int, pid: int) -> Batch:
        heads, data = gather(slots, firsts, layout.MSTX), payloads(slots).tobytes()
        files = {id: self._texts.optional(id) for id in np.unique(heads["file"]).tolist()}
        sites = map(
            Site,
            self._devices.numbers(heads["device"]).tolist(),
            heads["launch"].tolist(),
            heads["block"].tolist(),
            map(files.get, heads["file"].tolist()),
            heads["line"].tolist(),
            heads["pc"].tolist(),
            (heads["start_ns"] + self._epoch_offset_ns).tolist(),
        )
        starts = (firsts * PAYLOAD_BYTES + layout.MSTX.itemsize).tolist()
        reports = heads[["interface_id", "length", "stored"]].tolist()
        for site, start, (interface_id, length, stored) in zip(sites, starts, reports, strict=True):
            self.recorder.report(site, interface_id, length, data[start : start + stored] if stored else None)
        return self.recorder.take(rank_id, pid)
