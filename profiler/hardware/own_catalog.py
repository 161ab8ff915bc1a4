"""Changes the user's own catalog, and keeps all else that is in the file, comments included."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import tomlkit

from optap.errors import OptapError, describe
from optap.hardware.catalog import catalog_with
from optap.util.user_files import read_toml


def save_device(path: Path, name: str, figures: dict[str, dict[str, Any]]) -> None:
    """`figures` holds the keys to set in the device's table, by their source. Those of source "" get none."""
    path = Path(os.path.realpath(path))  # a link stays one
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        document = tomlkit.parse(path.read_bytes().decode("utf-8-sig") if path.exists() else "")
        _update(document, name, figures)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            draft.write_bytes(document.as_string().encode())
            catalog_with(read_toml(draft), str(path))
            if path.exists():
                shutil.copymode(path, draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except (OSError, ValueError) as error:
        raise OptapError(f"cannot write {path}: {describe(error)}") from None


def _update(document: Any, name: str, figures: dict[str, dict[str, Any]]) -> None:
    name = next((key for key in document if key.lower() == name.lower()), name)
    table = document.setdefault(name, tomlkit.table())
    with _before_trailing_comments(table), _before_trailing_comments(table.get("sources")):
        for values in figures.values():
            table.update(values)
        _cite(table, figures)


@contextmanager
def _before_trailing_comments(table: Any) -> Iterator[None]:
    """They head the next table, though tomlkit counts them to this one and would add keys after them."""
    body = table.value.body if isinstance(table, tomlkit.items.Table) else []
    trailing = []
    while body and body[-1][0] is None:
        trailing.append(body.pop())
    yield
    body.extend(reversed(trailing))


def _cite(table: Any, figures: dict[str, dict[str, Any]]) -> None:
    is_inline = isinstance(table, tomlkit.items.InlineTable)
    sources = table.setdefault("sources", tomlkit.inline_table() if is_inline else tomlkit.table())
    replaced = {figure for values in figures.values() for figure in values}
    for source, cited in list(sources.items()):
        if not (kept := [figure for figure in cited if figure not in replaced]):
            del sources[source]
        elif kept != cited:
            sources[source] = kept
    for source, values in figures.items():
        if source and values:
            sources[source] = [*sources.get(source, []), *values]
