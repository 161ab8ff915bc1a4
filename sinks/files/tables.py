"""Tables as CSV and JSON that a spreadsheet opens as text and a terminal shows as text."""

from __future__ import annotations

import csv
import json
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


def write_json(frame: pd.DataFrame, file: IO[str]) -> None:
    """A list of row objects, with exact integers and only ASCII."""
    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    # DEL is the one control character that json leaves as it is.
    lines = [json.dumps(row).replace("\x7f", "\\u007f") for row in rows]
    file.write("[\n" + ",\n".join(lines) + "\n]\n" if lines else "[]\n")
