"""Tables as CSV that a spreadsheet opens as text and a terminal shows as text."""

from __future__ import annotations

import csv
from typing import IO, Any

import pandas as pd

from optap.util.text import printable

_FORMULA_STARTS = ("=", "+", "-", "@")


def write_csv(frame: pd.DataFrame, file: IO[str]) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(csv_cell, frame.columns))
    writer.writerows([csv_cell(value) for value in row] for row in frame.itertuples(index=False))


def csv_cell(value: Any) -> Any:
    if not isinstance(value, str):
        return "" if pd.isna(value) else value
    cell = printable(value, keep="\n\t")
    return f"'{cell}" if cell.lstrip().startswith(_FORMULA_STARTS) else cell
