"""The columns that describe a task of Ascend's random number unit, the DSA."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from optap.collectors.ring.layout import RANDOM_TASK
from optap.util.arrays import int_array, text_array

# In the order of the codes in a queue entry.
DISTRIBUTIONS = ("bitmask", "uniform", "normal", "truncated_normal")
DTYPES = ("int32", "int64", "uint32", "uint64", "bfloat16", "float16", "float32")

_CODES = 8  # each takes three bits


def random_columns(kernels: npt.NDArray[np.void], on_dsa: npt.NDArray[Any]) -> dict[str, pa.Array]:
    """See `random` in probe/records.h."""
    if not on_dsa.any():
        return {}
    bits, tasks = kernels["random"], kernels.view(RANDOM_TASK)

    def named(codes: npt.NDArray[Any], names: tuple[str, ...]) -> pa.Array:
        return text_array(codes % _CODES, [*names, *["unknown"] * (_CODES - len(names))], on_dsa)

    return {
        "distribution": named(bits, DISTRIBUTIONS),
        "random_dtype": named(bits >> 3, DTYPES),
        "seed": int_array(tasks["seed"], on_dsa & (bits & 0x40 != 0)),
        "random_count": int_array(tasks["random_count"], on_dsa & (bits & 0x80 != 0)),
    }
