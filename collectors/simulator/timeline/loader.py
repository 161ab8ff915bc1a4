"""Which worker's batch each fetch from a data loader takes, and when the workers would have made them."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from optap.collectors.simulator.timeline.clock import Clock
from optap.util.arrays import Integers

_MOST_AHEAD = 4096
_BETWEEN_BATCHES_NS = 100_000  # in any longer gap, the worker had nothing to do


@dataclass(eq=False)
class Worker:
    clock: Clock = field(default_factory=Clock)
    free_ns: int = 0
    batches: int = 0
    has_ended: bool = False


class WorkerBatch:
    """It takes the time between its `knots` that `lengths` gives, once it is asked for and its worker is free."""

    def __init__(self, worker: Worker, knots: Integers, lengths: Integers) -> None:
        self.worker, self.is_first = worker, not worker.batches
        self.start_ns, self.end_ns = int(knots[0]), int(knots[-1])
        self.ready_ns = 0  # predicted
        self._knots, self._offsets = knots, np.r_[0, np.cumsum(lengths)]
        worker.batches += 1

    def make(self, asked_ns: int) -> None:
        worker = self.worker
        start_ns = max(asked_ns, worker.free_ns + min(self.start_ns - worker.clock.last_ns, _BETWEEN_BATCHES_NS))
        self.ready_ns = worker.free_ns = start_ns + int(self._offsets[-1])
        worker.clock.extend(self._knots, start_ns + self._offsets)


class Prefetched:
    """The batches that have been begun and not fetched, oldest first."""

    def __init__(self) -> None:
        self._batches: deque[WorkerBatch] = deque(maxlen=_MOST_AHEAD)

    def add(self, worker: Worker, knots: Integers, lengths: Integers) -> WorkerBatch:
        self._batches.append(batch := WorkerBatch(worker, knots, lengths))
        return batch

    def take(self, fetched_ns: int) -> WorkerBatch | None:
        """None for the fetch that finds the loader exhausted."""
        for batch in self._batches:
            if batch.end_ns <= fetched_ns:
                self._batches.remove(batch)
                return batch
        return None

    def forget(self, worker: Worker) -> None:
        """A loop that is left early never fetches what its workers had made."""
        self._batches = deque((batch for batch in self._batches if batch.worker is not worker), _MOST_AHEAD)
