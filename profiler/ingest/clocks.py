"""Puts the times of every host on the consumer's clock.

A producer's shift is chosen once. A later change would move an op against its children, which were stored before it.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from optap.store.metadata import ProducerInfo, SessionInfo
from optap.transport.status import Clock, Status
from optap.util.arrays import int_array

_MOMENTS = ("started_ns", "collected_until_ns", "switched_ns")
_LATEST_NS = 2**62 - 1
_TOLERATED_DRIFT_NS = 10_000_000


def choose_shift(clock: Clock, info: SessionInfo) -> int:
    """Clocks that cannot be told apart get one shift: NTP or PTP has aligned them better than a ping could."""
    for other in info.producers.values():
        if (
            other.clock
            and abs(clock.offset_ns - other.clock.offset_ns) <= clock.uncertainty_ns + other.clock.uncertainty_ns
        ):
            return other.shift_ns
    return clock.offset_ns if abs(clock.offset_ns) > clock.uncertainty_ns else 0


def has_drifted(producer: ProducerInfo, info: SessionInfo) -> bool:
    """Whether its rows are out of line with the first producer's. The consumer's own clock does not matter."""
    first = next(iter(info.producers.values()))
    if not (producer.clock and first.clock):
        return False
    drift_ns = (producer.clock.offset_ns - producer.shift_ns) - (first.clock.offset_ns - first.shift_ns)
    doubt_ns = producer.clock.uncertainty_ns + first.clock.uncertainty_ns
    return producer.status.host != first.status.host and abs(drift_ns) > doubt_ns + _TOLERATED_DRIFT_NS


def shift_rows(table: pa.Table, shift_ns: int) -> pa.Table:
    if not shift_ns or (index := table.schema.get_field_index("start_ns")) < 0 or table[index].null_count:
        return table
    return table.set_column(
        index, table.field(index), int_array(np.clip(table[index].to_numpy() + shift_ns, 0, _LATEST_NS))
    )


def shift_status(status: Status, shift_ns: int) -> None:
    def shifted(moment_ns: int) -> int:
        return max(0, min(moment_ns + shift_ns, _LATEST_NS))

    for name in _MOMENTS:
        if moment_ns := getattr(status, name, 0):
            setattr(status, name, shifted(moment_ns))
    for rows in status.stuck.values():
        for row in rows:
            if isinstance(start_ns := row.get("start_ns"), int):
                row["start_ns"] = shifted(start_ns)
