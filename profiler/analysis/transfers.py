"""Copies and fills, with the bandwidth they reached."""

from __future__ import annotations

import numpy as np
import pandas as pd

from optap.query.columns import MISSING, optional, read
from optap.query.grouping import Groups, ratio, stack
from optap.query.query import Query
from optap.query.rows import Scannable
from optap.records import TRANSFERS

_KEYS = ["direction", "device"]
_SUMS = ["calls", "total_ns", "sized_calls", "bytes", "timed_bytes", "timed_ns"]


def transfer_summary(query: Query) -> pd.DataFrame:
    sums = query.map_partitions([TRANSFERS], _sums, _merged)
    sized = (sums["sized_calls"] > 0).to_numpy()
    summary = sums[[*_KEYS, "calls", "total_ns"]].assign(
        bytes=optional(sums["bytes"], sized),
        mean_bytes=optional(sums["bytes"] // np.maximum(sums["sized_calls"], 1), sized),
        gb_per_s=ratio(sums["timed_bytes"], sums["timed_ns"]),
        best_gb_per_s=sums["best_gb_per_s"],
    )
    return summary.sort_values(["device", "total_ns"], ascending=[True, False], ignore_index=True)


def _sums(rows: Scannable) -> pd.DataFrame:
    transfers = read(rows, TRANSFERS, *_KEYS, "bytes", "duration_ns", "timing")
    sizes, durations = transfers["bytes"].to_numpy(), transfers["duration_ns"].to_numpy()
    sized = sizes != MISSING
    # The time it took to enqueue a copy says nothing of the link.
    timed = sized & (durations > 0) & (transfers["timing"] != "enqueue").to_numpy()
    each = transfers[_KEYS].assign(
        calls=1,
        total_ns=durations,
        sized_calls=sized,
        bytes=sizes * sized,
        timed_bytes=sizes * timed,
        timed_ns=durations * timed,
        best_gb_per_s=ratio(sizes, durations * timed),
    )
    return _merged(each)


def _merged(*parts: pd.DataFrame) -> pd.DataFrame:
    rows = stack(*parts)
    groups = Groups(rows, _KEYS)
    best = np.full(len(groups), np.nan)
    np.fmax.at(best, groups.codes, rows["best_gb_per_s"].to_numpy())
    return groups.keys.assign(**{name: groups.sum(rows[name]) for name in _SUMS}, best_gb_per_s=best)
