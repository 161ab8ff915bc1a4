"""Reads the probe's counts of tensor memory by allocating line. A count is the rows of one device at one time."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import numpy.typing as npt
import pandas as pd

from optap.hardware.device_names import device_names
from optap.query.columns import MISSING, read
from optap.query.grouping import Groups, locate_rows
from optap.query.query import Query
from optap.query.rows import Filtered, having
from optap.records import DEVICES, MEMORY_HOLDINGS
from optap.util.stacks import shown_path

PLACE = ["device", "pid"]
LINE = ["file", "line", "function", "library_file", "library_line"]
UNKNOWN_LINE = "(line unknown)"

_AMOUNTS = ["bytes", "small_bytes", "least_bytes", "blocks"]


def counts(query: Query) -> pd.DataFrame:
    """A row for each, in order of time."""
    last_rows = Filtered(query, ["blocks"], lambda table: np.asarray(table["blocks"].is_null()))
    return read(last_rows, MEMORY_HOLDINGS, *PLACE, "rank_id", "start_ns", "moment").sort_values(
        "start_ns", kind="stable", ignore_index=True
    )


def holdings(query: Query, chosen: pd.DataFrame) -> pd.DataFrame:
    """The rows of some counts that hold anything, with `count` as the position of theirs in `chosen`."""
    rows = read(having(query, "start_ns", chosen["start_ns"]), MEMORY_HOLDINGS, *PLACE, "start_ns", *LINE, *_AMOUNTS)
    rows["count"] = locate_rows(chosen[[*PLACE, "start_ns"]], rows)
    return rows[(rows["count"] >= 0) & (rows["bytes"] > 0)].reset_index(drop=True)


def small_blocks_at(query: Query, moments: pd.DataFrame) -> pd.DataFrame:
    """What each line held in small blocks both before and after each moment, whose position is `moment`."""
    known, moments = counts(query), moments[[*PLACE, "start_ns"]].assign(moment=np.arange(len(moments)))
    known = known[[*PLACE, "start_ns"]].assign(counted_ns=known["start_ns"].astype("Int64"))
    before, after = (
        pd.merge_asof(moments.sort_values("start_ns"), known, on="start_ns", by=PLACE, direction=direction)
        for direction in ("backward", "forward")
    )
    after["counted_ns"] = after["counted_ns"].fillna(before["counted_ns"])
    sides = []
    for side in (before, after):
        side = side.dropna().astype("int64")
        sides.append(side.assign(start_ns=side["counted_ns"]))
    both = pd.concat(sides, ignore_index=True)
    chosen = both.drop_duplicates([*PLACE, "start_ns"])
    rows = holdings(query, chosen).merge(both[[*PLACE, "start_ns", "moment"]])
    lines = Groups(rows, ["moment", *LINE])
    small = np.where(lines.sum(1) == 2, lines.min(rows["small_bytes"]), 0)
    return lines.keys.assign(bytes=small).take(np.flatnonzero(small > 0))


def has_line(rows: pd.DataFrame) -> npt.NDArray[np.bool_]:
    return np.asarray(rows["file"].notna() | rows["library_file"].notna())


def own_line(row: Mapping[Any, Any]) -> str | None:
    """Such as "train.py:12"."""
    if not isinstance(file := row["file"], str):
        return None
    file = shown_path(file)
    return file if pd.isna(row["line"]) or row["line"] == MISSING else f"{file}:{row['line']}"


def library_line(row: Mapping[Any, Any]) -> str | None:
    file = row["library_file"]
    return f"{shown_path(file)}:{row['library_line']}" if isinstance(file, str) else None


def describe_line(row: Mapping[Any, Any]) -> str:
    own, library = own_line(row), library_line(row)
    return f"{own} (in {library})" if own and library else own or library or UNKNOWN_LINE


def device_name(query: Query, device: int) -> str:
    return device_names(query.unfiltered().table(DEVICES).to_pylist()).get(device, "an unknown device")
