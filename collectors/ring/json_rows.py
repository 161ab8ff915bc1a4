"""Rows that the program spells out as JSON, for frames whose rows are few and mostly text."""

from __future__ import annotations

import json
from collections.abc import Mapping

import pyarrow as pa

from optap.collectors.ring.reader import Records
from optap.collectors.ring.texts import Texts
from optap.plugins import Harvest
from optap.records import COMPILATIONS, GENERATED_KERNELS, Batch
from optap.util import text

_FRAMES = {frame.name: frame for frame in (COMPILATIONS, GENERATED_KERNELS)}


def decode_json_rows(
    rows: Records, texts: Texts, process: Mapping[str, int], epoch_offset_ns: int, harvest: Harvest
) -> None:
    tables: dict[str, list[pa.Table]] = {}
    for id in rows["json"].tolist():
        try:
            name, values = json.loads(texts.raw(id))
            if "start_ns" in values:
                values["start_ns"] += epoch_offset_ns
            values = {key: _storable(value) for key, value in values.items()}
            table = _FRAMES[name].table(1, **values, **process)
        except (ValueError, KeyError, TypeError, AttributeError, OverflowError):  # cut short, or written over
            harvest.invalid += 1
        else:
            tables.setdefault(name, []).append(table)
    for name, parts in tables.items():
        whole = pa.concat_tables(parts).unify_dictionaries().combine_chunks()
        harvest.batches.append(Batch(_FRAMES[name], whole))


def _storable(value: object) -> object:
    """A file's name need not be UTF-8."""
    return text.from_bytes(value.encode(errors="surrogateescape")) if isinstance(value, str) else value
