"""Writes the result of a SQL query, whose columns may have any name and any type."""

from __future__ import annotations

import json
import math
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import IO, Any

import pandas as pd
from rich.cells import cell_len
from rich.console import Console

from optap.sinks.files.output import write_out
from optap.sinks.results import emit
from optap.sinks.terminal.table import GAP, shorten
from optap.util.text import encodable, plural, printable

_ROWS_SHOWN = 2000
_WIDEST_TEXT = 100


def emit_sql_result(result: pd.DataFrame, format: str, output: Path | None, top: int | None) -> None:
    if format == "table" and list(result.columns) == ["explain_key", "explain_value"]:
        write_out(lambda file: file.write(printable("".join(result["explain_value"]), keep="\n")), output)
        return
    if format == "table":
        write_out(partial(_write_table, result, top or _ROWS_SHOWN), output)
        return
    convert, rows = _as_json if format == "json" else _as_scalar, result.iloc[:top].copy()
    for name, column in rows.items():
        if column.dtype.kind not in "iub":
            rows[name] = pd.Series([*map(convert, column)], dtype=object)
    emit(rows, format, output)


def _write_table(result: pd.DataFrame, limit: int, file: IO[str]) -> None:
    """Unlike a report's table, it keeps every column, the headings as they were written, and every digit."""
    encoding, columns = Console(file=file).encoding, []
    for name, column in result.iloc[:limit].items():
        texts = ["NULL" if value is None else printable(str(value)) for value in map(_as_scalar, [name, *column])]
        heading, *cells = (shorten(encodable(text, encoding), _WIDEST_TEXT) for text in texts)
        width = max(map(cell_len, [heading, *cells]))
        cells = [heading, ("─" if encoding.startswith("utf") else "-") * width, *cells]
        padded = ((" " * (width - cell_len(cell)), cell) for cell in cells)
        columns.append([space + cell if column.dtype.kind in "iuf" else cell + space for space, cell in padded])
    file.writelines((" " * GAP).join(row).rstrip() + "\n" for row in zip(*columns, strict=True))
    if len(result) > limit:
        file.write(f"and {plural(len(result) - limit, 'more row')}\n")
    if result.attrs["simulated"] and not file.isatty():
        file.write("(simulated times)\n")
    file.flush()


def _as_scalar(value: Any) -> Any:
    if isinstance(value, float) and math.isinf(value):
        return value
    plain = _as_json(value)
    return json.dumps(plain, ensure_ascii=False) if isinstance(plain, list | dict) else plain


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [*map(_as_json, value)]
    if pd.isna(value) or (isinstance(value, float) and math.isinf(value)):
        return None
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    if hasattr(value, "item"):  # one of numpy's numbers
        return value.item()
    return value if isinstance(value, str | int | float) else str(value)
