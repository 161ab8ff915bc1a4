"""What the vendors' readers share while they turn one profiled run into rows."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from optap.collectors.importers.format import ImportContext
from optap.collectors.importers.parsing.nesting import NONE
from optap.frameworks.communication import is_communication
from optap.hardware.identity import resolve
from optap.records import DEVICES, Batch, Frame
from optap.util.arrays import Flags, Integers, int_array
from optap.util.text import plural

UNKNOWN = "unknown"
ABSENT = NONE
RANK_IN_NAME = re.compile(r"(?<![a-z])rank[-_=]?([0-9]{1,9})(?![0-9])", re.IGNORECASE)

_MS_NS, _HOUR_NS = 10**6, 3600 * 10**9
_VENDORS = {"cuda": "nvidia", "hip": "amd", "ascend": "huawei"}


class DeviceFacts(NamedTuple):
    ordinal: int
    name: str = UNKNOWN
    target: str = UNKNOWN
    uuid: str | None = None
    cores: int | None = None
    memory_bytes: int | None = None


class Run:
    """The files of one capture. As in a live run, a device is numbered once for each process that uses it."""

    def __init__(self, context: ImportContext, runtime: str, rank: int) -> None:
        self.context, self.rank, self.host = context, rank, UNKNOWN
        self.describe: Callable[[int, int], DeviceFacts] = lambda _pid, number: DeviceFacts(number)
        self._runtime = runtime
        self._devices: dict[tuple[int, int], int] = {}
        self._summaries: list[Batch] = []

    def devices(self, pids: Integers | int, numbers: Integers) -> Integers:
        """The session's numbers for devices that the file calls `numbers`."""
        pairs = list(zip(np.broadcast_to(pids, len(numbers)).tolist(), numbers.tolist(), strict=True))
        for pair in sorted(set(pairs) - set(self._devices)):
            self._add_device(*pair)
        return np.array([self._devices[pair] for pair in pairs], np.int64)

    def rows(self, frame: Frame, starts: Integers, durations: Integers, /, **columns: Any) -> Iterator[Batch]:
        """The rows with possible times, after the summaries of any new devices. The others are counted."""
        summaries, self._summaries = self._summaries, []
        yield from summaries
        table = frame.table(len(starts), start_ns=starts, duration_ns=durations, rank_id=self.rank, **columns)
        if not (keep := possible(starts, durations)).all():
            self.context.invalid += int(np.count_nonzero(~keep))
            table = table.filter(keep)
        if table.num_rows:
            yield Batch(frame, table)

    def new_ids(self, count: int) -> Integers:
        return self.context.reserve_ids(count) + np.arange(count, dtype=np.int64)

    def _add_device(self, pid: int, number: int) -> None:
        facts = self.describe(pid, number)
        identity = resolve(facts.name, vendor=_VENDORS[self._runtime], target=facts.target)
        self._devices[pid, number] = self.context.new_device()
        self._summaries.append(
            DEVICES.batch(
                1,
                device=self._devices[pid, number],
                ordinal=facts.ordinal,
                host=self.host,
                simulated=False,
                runtime=self._runtime,
                uuid=facts.uuid,
                cores=facts.cores,
                memory_bytes=facts.memory_bytes,
                rank_id=self.rank,
                pid=pid,
                **identity.columns,
            )
        )


class Lookup:
    """Integers by integer key, in 16 bytes an entry, since a trace has millions. A key's first value counts."""

    def __init__(self) -> None:
        self._keys, self._values = np.empty(0, np.int64), np.empty(0, np.int64)
        self._added: list[tuple[Integers, Integers]] = []

    @classmethod
    def of(cls, keys: Integers, values: Integers) -> Lookup:
        """Leaves out the entries whose key or value is ABSENT."""
        lookup, known = cls(), (keys != ABSENT) & (values != ABSENT)
        lookup.add(keys[known], values[known])
        return lookup

    def add(self, keys: Integers, values: Integers) -> None:
        self._added.append((keys, values))

    def get(self, keys: Integers, slack: int = 0) -> Integers:
        """ABSENT for a key that is further than `slack` from all that were added."""
        if self._added:
            all_keys, all_values = map(np.concatenate, zip((self._keys, self._values), *self._added, strict=True))
            order = np.argsort(all_keys, kind="stable")
            self._keys, self._values, self._added = all_keys[order], all_values[order], []
        if not len(self._keys):
            return np.full(len(keys), ABSENT)
        places = np.minimum(np.searchsorted(self._keys, keys - slack), len(self._keys) - 1)
        return np.where(
            (self._keys[places] >= keys - slack) & (self._keys[places] <= keys + slack), self._values[places], ABSENT
        )


def possible(starts: Integers, durations: Integers) -> Flags:
    flags: Flags = (starts >= 0) & (durations >= 0)
    return flags


def unset_times(starts: Integers, durations: Integers, others: Integers) -> Flags:
    """Which events are at time 0 only because they were never timed, to judge by the starts of `others`.

    A trace may also count from its first event, so the rest must lie far from 0.
    """
    timed = others[others > 0]
    if not len(timed):
        return np.zeros(len(starts), np.bool_)
    first, last = int(timed.min()), int(timed.max())
    unset: Flags = (starts <= 0) & ((first > _HOUR_NS) | ((durations == 0) & (first > max(last - first, _MS_NS))))
    return unset


def optional(values: Integers) -> pa.Array:
    """Null where a value is ABSENT."""
    return int_array(values, values != ABSENT)


def communicates(names: pa.Array) -> Flags:
    by_name = np.array([is_communication(name) for name in names.dictionary.to_pylist()], np.bool_)
    flags: Flags = by_name.take(names.indices.to_numpy())
    return flags


def assign_ranks(paths: Sequence[Path], stated: Sequence[int | None], context: ImportContext) -> list[int]:
    """For each run, the rank that its files state, or else the one in a name such as ``rank3`` if all have one."""
    named = [int(found[-1]) for path in paths if (found := RANK_IN_NAME.findall(str(path)))]
    if len(named) < len(paths) or len(set(named)) == 1:
        named = [0] * len(paths)
        if len(unranked := [path for path, rank in zip(paths, stated, strict=True) if rank is None]) > 1:
            context.warn(
                f"{unranked[0]} and {plural(len(unranked) - 1, 'other capture')} state no rank, so each is rank 0: "
                "give each rank of a job a name or folder like rank1, and import different runs separately"
            )
    return [fallback if rank is None else rank for rank, fallback in zip(stated, named, strict=True)]
