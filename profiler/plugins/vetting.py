"""Makes another package's harvest safe to send. It shares packets with ours, and a bad packet is rejected whole."""

from __future__ import annotations

import operator
from dataclasses import replace

import pyarrow.compute as pc

from optap.plugins import Harvest
from optap.records import FRAMES, MAX_ID, MAX_TIME, Batch
from optap.util.text import valid

_OWN_BITS = 48  # of a collector's ids and device numbers; its place is above them


def vetted(harvest: Harvest, place: int) -> Harvest:
    """Leaves out rows with impossible times, and counts them. Raises for what cannot be mended."""
    if not isinstance(harvest, Harvest):
        raise TypeError(f"collect must return a Harvest, not {type(harvest).__name__}")
    given = [_apart(_conforming(batch), place) for batch in harvest.batches]
    batches = [*map(_possible, given)]
    impossible = sum(len(before.table) - len(after.table) for before, after in zip(given, batches, strict=True))
    return replace(
        harvest,
        batches=batches,
        stuck=[_possible(_apart(_conforming(batch), place)) for batch in harvest.stuck],
        process_readings=[],  # these would go into statuses unchecked
        gpu_readings={},
        dropped=_count(harvest.dropped),
        invalid=_count(harvest.invalid) + impossible,
        warnings=_texts(harvest.warnings),
        notices=_texts(harvest.notices),
    )


def _conforming(batch: Batch) -> Batch:
    if not isinstance(batch, Batch) or FRAMES.get(batch.frame.name) is not batch.frame:
        raise TypeError("a harvest's batches must come from a frame in optap.records, as from KERNELS.batch()")
    return Batch(batch.frame, batch.table.cast(batch.frame.schema))


def _apart(batch: Batch, place: int) -> Batch:
    frame, table = batch
    for index, column in enumerate(frame.columns):
        if column.refers_to:
            moved = pc.add(table.column(index), place << _OWN_BITS)
            if pc.any(pc.or_(pc.less(moved, 0), pc.greater_equal(moved, MAX_ID))).as_py():
                raise ValueError(f"{column.name} of {frame.name} must be from 0 to 2^{_OWN_BITS}")
            table = table.set_column(index, table.field(index), moved)
    return Batch(frame, table)


def _possible(batch: Batch) -> Batch:
    frame, table = batch
    for name in (column.name for column in frame.columns if column.limit == MAX_TIME):
        if table[name].null_count < len(table):
            possible = pc.and_(pc.greater_equal(table[name], 0), pc.less(table[name], MAX_TIME)).fill_null(True)
            table = table if pc.all(possible).as_py() else table.filter(possible)
    return Batch(frame, table)


def _count(number: int) -> int:
    if number < 0:
        raise ValueError(f"a harvest cannot count {number} records")
    return operator.index(number)  # msgpack takes no numpy integer


def _texts(texts: list[str]) -> list[str]:
    return [valid(str(text)) for text in ([texts] if isinstance(texts, str) else texts)]
