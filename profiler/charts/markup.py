"""Builds HTML in which any string is escaped, unless it was itself built here."""

from __future__ import annotations

import html
from collections.abc import Iterable

from optap.util.text import printable


class Markup(str):
    __slots__ = ()


Content = str | Iterable["Content"] | None

_VOID = {"input", "meta", "br"}


def clipped(text: object, most: int) -> str:
    whole = printable(str(text)[: most + 1])
    return whole if len(whole) <= most else whole[: most - 1] + "…"


def join(*contents: Content) -> Markup:
    return Markup("".join(map(_rendered, contents)))


def tag(element: str, /, *contents: Content, **attributes: object) -> Markup:
    """`class_` and `data_value` give class and data-value. An attribute that is None or False is left out."""
    pairs = "".join(
        f" {name.rstrip('_').replace('_', '-')}" + ("" if value is True else f'="{html.escape(printable(str(value)))}"')
        for name, value in attributes.items()
        if value is not None and value is not False
    )
    return Markup(f"<{element}{pairs}>" + ("" if element in _VOID else f"{join(*contents)}</{element}>"))


def _rendered(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else html.escape(printable(content))
    return "" if content is None else "".join(map(_rendered, content))
