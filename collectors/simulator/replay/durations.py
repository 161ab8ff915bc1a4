"""The simulator's times for a session's tasks, for `what_if`, which finds this class by its entry point."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from optap.collectors.simulator.replay.recost import cost_tasks
from optap.collectors.simulator.replay.retarget import retarget
from optap.hardware.catalog import DeviceModel
from optap.plugins import Harvest
from optap.query.columns import MISSING
from optap.query.query import Query
from optap.util.arrays import Integers


class SimulatedDevice:
    def __init__(self, model: DeviceModel) -> None:
        self._model = model

    def durations_ns(self, query: Query) -> Integers:
        costs = cost_tasks(query, self._model).kernels
        return np.array([MISSING if it is None else sum(each.duration_ns for each in it) for it in costs], np.int64)

    def session(self, query: Query) -> Iterator[Harvest]:
        return retarget(query, self._model)
