"""Threads and streams laid end to end on one axis, so that one integer, a position, is both a lane and a moment."""

from __future__ import annotations

from enum import IntEnum, auto
from typing import Literal, NamedTuple

import numpy as np
import numpy.typing as npt
import pandas as pd

from optap.errors import OptapError
from optap.query.intervals import Intervals
from optap.util.arrays import Integers

_LEAST_MARGIN_NS = 60_000_000_000


class TooLong(OptapError):
    pass


class Lane(NamedTuple):
    role: Literal["driver", "helper", "worker", "stream"]
    rank: int
    pid: int
    tid: int = -1
    device: int = -1
    stream: int = -1
    context: int = -1
    level: int = 0  # tells apart tasks of one stream that ran side by side

    @property
    def process(self) -> tuple[int, int]:
        return self.rank, self.pid


class Kind(IntEnum):
    """What a lane waits for."""

    LAUNCH = 0
    EVENT = auto()
    SYNC = auto()
    QUEUE = auto()  # room for another launch
    THREAD = auto()
    BATCH = auto()
    REQUEST = auto()  # for a batch
    COLLECTIVE = auto()
    DEADLINE = auto()  # a collective that was done before it was needed
    RANK = auto()
    OUTSIDE = auto()  # something before or after the steps examined, so the wait takes no time in a replay


class Lanes:
    """Collects what the graph is made of. Whatever time a lane does not spend in a wait is its own work."""

    def __init__(self, period: Intervals) -> None:
        first_ns, last_ns = int(period.starts[0]), int(period.ends[-1])
        margin_ns = max(last_ns - first_ns, _LEAST_MARGIN_NS)
        self.origin_ns, self.stride = first_ns - margin_ns, last_ns - first_ns + 2 * margin_ns
        self.first_ns = first_ns
        self.skews: dict[int, int] = {}  # how far each rank's clock is ahead
        self.numbers: dict[Lane, int] = {}
        self.marks: list[Integers] = []
        self.exits: list[Integers] = []  # where lanes end that have to keep up with the steps
        self.waits: list[Integers] = []
        self.links: list[Integers] = []
        self.wraps: list[Integers] = []
        self.handed: list[Integers] = []

    def at(self, lane: Lane, moments: npt.ArrayLike) -> Integers:
        number = self.numbers.setdefault(lane, len(self.numbers))
        if (number + 1) * self.stride >= 2**63:
            raise TooLong("too many threads and streams over too long a time: choose a part with --steps or --time")
        since = np.asarray(moments, np.int64) - self.origin_ns - self.skews.get(lane.rank, 0)
        positions: Integers = number * self.stride + np.clip(since, 2, self.stride // 8 * 7)
        return positions

    def outset(self, lane: Lane) -> Integers:
        """A position before any other of the lane."""
        return self.at(lane, [0]) - 1

    def during(self, lane: Lane, moments: Intervals) -> Intervals:
        return Intervals.between(self.at(lane, moments.starts), self.at(lane, moments.ends))

    def placed(self, lane: Lane, rows: pd.DataFrame) -> pd.DataFrame:
        """The rows with a position for `start_ns`."""
        return rows.assign(start_ns=self.at(lane, rows["start_ns"]))

    def wait(self, kind: Kind, starts: Integers, ends: Integers) -> None:
        self.waits.append(np.stack(np.broadcast_arrays(np.minimum(starts, ends - 1), ends, kind)))

    def link(self, kind: Kind, sources: Integers, waits: Integers) -> None:
        """Each wait, given by its end, lasts until another lane has reached the source."""
        self.links.append(np.stack(np.broadcast_arrays(sources, waits, kind)))

    def wrap(self, sources: Integers, targets: Integers) -> None:
        """If the steps were repeated, each target would come after the source of the round before."""
        self.wraps.append(np.stack([sources, targets]))

    def hand_over(self, origins: Integers, starts: Integers, ends: Integers) -> None:
        """Work that one lane does for another, such as a kernel for its launch. It is part of whatever that is in."""
        self.handed.append(np.stack([origins, starts, ends]))


def joined(parts: list[Integers], columns: int) -> Integers:
    return np.concatenate([np.empty((columns, 0), np.int64), *parts], axis=1)
