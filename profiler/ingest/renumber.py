"""Makes ids and device numbers unique in a session, whose producers each count from their own start."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from optap.records import Batch
from optap.store.metadata import ID_BLOCK_BITS, ProducerInfo, SessionInfo
from optap.transport.packets import PacketError
from optap.util.arrays import Integers, present_values, raw_values

_MAX_NEW_PER_PACKET = 4096
_MAX_MAPPED = 1 << (53 - ID_BLOCK_BITS)


def renumber(batch: Batch, producer: ProducerInfo, info: SessionInfo) -> pa.Table:
    table = batch.table
    for index, column in enumerate(batch.frame.columns):
        if column.refers_to is None or (chunks := table.column(index)).null_count == table.num_rows:
            continue
        field, shift = ("id_blocks", ID_BLOCK_BITS) if column.refers_to == "id" else ("devices", 0)
        mapping: dict[int, int] = getattr(producer, field)
        (array,) = chunks.chunks  # as decoded: one chunk, with no offset
        keys = _keys(present_values(array), shift)
        if new := [key for key in keys if key not in mapping]:
            taken = sum(len(getattr(other, field)) for other in info.producers.values())
            if len(new) > _MAX_NEW_PER_PACKET or taken + len(new) > _MAX_MAPPED:
                raise PacketError(f"column {column.name} of a packet is spread over too many numbers")
            mapping.update((key, taken + offset) for offset, key in enumerate(new))
        moves = [(mapping[key] - key) << shift for key in keys]
        if any(moves):
            numbers = raw_values(array)
            moved = numbers + (
                moves[0] if len(keys) == 1 else np.take(moves, np.searchsorted(keys, numbers >> shift), mode="clip")
            )
            array = pa.Array.from_buffers(pa.int64(), len(array), [array.buffers()[0], pa.py_buffer(moved)])
            table = table.set_column(index, table.field(index), array)
    return table


def _keys(numbers: Integers, shift: int) -> list[int]:
    low, high = int(numbers.min()) >> shift, int(numbers.max()) >> shift
    keys: list[int] = [low] if low == high else np.unique(numbers >> shift).tolist()
    return keys
