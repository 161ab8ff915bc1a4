"""Finds where the event that a sync waits for was last recorded."""

from __future__ import annotations

import numpy as np

from optap.collectors.importers.nsys.database import Export, TableRows
from optap.collectors.importers.parsing.runs import ABSENT
from optap.util.arrays import Integers

_FACTS = ("correlationId", "deviceId", "contextId", "streamId")
_KEY = np.dtype([("pid", "i8"), ("event", "i8"), ("correlation", "i8")])


class RecordedEvents:
    def __init__(self, export: Export) -> None:
        # The first entry precedes every key, and stands for none.
        keys, facts = [np.full(1, -(2**63), _KEY)], [np.full((len(_FACTS), 1), ABSENT)]
        for chunk in export.chunks("CUPTI_ACTIVITY_KIND_CUDA_EVENT", "", " ".join(["globalPid", "eventId", *_FACTS])):
            keys.append(_keys(chunk))
            facts.append(np.stack([chunk.integers(name) for name in _FACTS]))
        order = np.argsort(all_keys := np.concatenate(keys))
        self._keys, self._facts = all_keys[order], np.concatenate(facts, axis=1)[:, order]

    def awaited_by(self, syncs: TableRows) -> list[Integers]:
        """The correlation, device, context and stream of each one's event, or ABSENT."""
        keys = _keys(syncs)
        places = np.searchsorted(self._keys, keys) - 1
        found = self._keys[places]
        is_its_own = (found["pid"] == keys["pid"]) & (found["event"] == keys["event"]) & (keys["event"] != ABSENT)
        return list(self._facts[:, places * is_its_own])


def _keys(chunk: TableRows) -> np.ndarray[tuple[int], np.dtype[np.void]]:
    keys = np.empty(len(chunk.values("rowid")), _KEY)
    keys["pid"], keys["event"] = chunk.pids(), chunk.integers("eventId")
    keys["correlation"] = chunk.integers("correlationId")
    return keys
