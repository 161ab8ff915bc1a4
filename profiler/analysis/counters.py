"""Hardware counters, which are stored as one JSON object per kernel, as columns."""

from __future__ import annotations

import msgspec
import numpy as np
import pandas as pd

from optap.query.columns import warn
from optap.util.text import plural

_DECODER = msgspec.json.Decoder(dict[str, float | None])


def spread_counters(kernels: pd.DataFrame) -> pd.DataFrame:
    """Adds a float column per counter. A name that is taken gets the prefix `counter_`."""
    texts = kernels["counters"].cat
    if texts.categories.empty:
        return kernels
    decoded = [_decode(text) for text in texts.categories]
    codes = texts.codes.to_numpy()
    if malformed := int(np.array([*(values is None for values in decoded), False])[codes].sum()):
        warn(f"left out the malformed counters of {plural(malformed, 'kernel')}")
    # The extra row is the one that a null's code, -1, picks.
    counters = pd.DataFrame([values or {} for values in [*decoded, None]], dtype=np.float64).take(codes)
    taken = {*kernels.columns, *dir(pd.DataFrame)}
    names = []
    for name in counters.columns:
        while name in taken:
            name = f"counter_{name}"
        taken.add(name)
        names.append(name)
    return pd.concat([kernels, counters.set_axis(names, axis=1).set_axis(kernels.index)], axis=1)


def _decode(text: str) -> dict[str, float | None] | None:
    try:
        return _DECODER.decode(text)
    except (msgspec.DecodeError, RecursionError):
        return None
