"""Tables as a JSON list of row objects, with exact integers and only ASCII."""

from __future__ import annotations

import json
from typing import IO

import pandas as pd


def write_json(frame: pd.DataFrame, file: IO[str]) -> None:
    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    # DEL is the one control character that json leaves as it is.
    lines = [json.dumps(row).replace("\x7f", "\\u007f") for row in rows]
    file.write("[\n" + ",\n".join(lines) + "\n]\n" if lines else "[]\n")
