"""Turns one process's notes for the host-memory checks into rows."""

from __future__ import annotations

import numpy as np

from optap.collectors.ring import layout
from optap.collectors.ring.callers import Callers
from optap.collectors.ring.reader import Records
from optap.collectors.ring.texts import Texts
from optap.records import MEMORY_CALLS, Batch
from optap.util.arrays import factorize, int_array, text_array


class MemoryCalls:
    def __init__(self, texts: Texts, epoch_offset_ns: int) -> None:
        self._texts, self._epoch_offset_ns = texts, epoch_offset_ns
        self._callers = Callers()
        self._process = 0

    def decode(self, rows: Records, rank_id: int, pid: int) -> Batch:
        starts = rows["start_ns"] + self._epoch_offset_ns
        self._process = self._process or int(starts[0])
        codes, stacks = factorize(rows["caller"])
        callers = self._callers.resolve(map(self._texts.raw, stacks.tolist()))
        lines = np.array([caller.line or 0 for caller in callers]).take(codes)
        returns = rows["action"] == layout.ACTIONS.index("return")
        choices = {"action": layout.ACTIONS, "space": layout.SPACES, "runtime": layout.RUNTIMES}
        return MEMORY_CALLS.batch(
            len(rows),
            **{name: text_array(rows[name] % len(names), names) for name, names in choices.items()},
            name=self._texts.names(rows["name"]),
            address=rows["address"],
            offset=np.where(returns, 0, rows["value"]),
            bytes=int_array(rows["bytes"], rows["bytes"] >= 0),
            owner=int_array(rows["owner"], rows["owner"] != 0),
            status=int_array(rows["value"], returns),
            file=text_array(codes, [caller.file for caller in callers]),
            line=int_array(lines, lines > 0),
            library=text_array(codes, [caller.library for caller in callers]),
            start_ns=starts,
            process=self._process,
            tid=rows["tid"],
            rank_id=rank_id,
            pid=pid,
        )
