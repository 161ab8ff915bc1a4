"""Hardware counters, which are stored as one JSON object per kernel, as columns."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import msgspec
import numpy as np
import pandas as pd
import pyarrow as pa

from optap.query.columns import warn
from optap.util.text import plural

_DECODER = msgspec.json.Decoder(dict[str, float | None])


def spread_counters(kernels: pd.DataFrame) -> pd.DataFrame:
    """Adds a float column per counter."""
    texts = kernels["counters"].cat
    if texts.categories.empty:
        return kernels
    decoded = [_decode(text) for text in texts.categories]
    codes = texts.codes.to_numpy()
    if malformed := int(np.array([*(values is None for values in decoded), False])[codes].sum()):
        warn(f"left out the malformed counters of {plural(malformed, 'kernel')}")
    # The extra row is the one that a null's code, -1, picks.
    counters = pd.DataFrame([values or {} for values in [*decoded, None]], dtype=np.float64).take(codes)
    names = list(counter_columns(counters.columns, kernels.columns))
    return pd.concat([kernels, counters.set_axis(names, axis=1).set_axis(kernels.index)], axis=1)


def counter_columns(counters: Iterable[str], columns: Iterable[str]) -> dict[str, str]:
    """The counter that each new column holds. A name that is taken gets the prefix `counter_`."""
    taken, named = {*columns, *dir(pd.DataFrame)}, {}
    for counter in counters:
        name = counter
        while name in taken or name in named:
            name = f"counter_{name}"
        named[name] = counter
    return named


def counters_in(column: pa.ChunkedArray) -> list[str]:
    texts = sorted(column.unique().drop_null().to_pylist())
    return list({counter: None for text in texts for counter in _decode(text) or ()})


def counter_values(column: pa.ChunkedArray, counters: Sequence[str]) -> list[pa.Array]:
    texts = column.combine_chunks()
    decoded = [_decode(text) or {} for text in texts.dictionary.to_pylist()]
    return [pa.array([values.get(name) for values in decoded], pa.float64()).take(texts.indices) for name in counters]


def _decode(text: str) -> dict[str, float | None] | None:
    try:
        return _DECODER.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None
