"""Keeps text from programs and files as text: valid Unicode that no terminal will act on."""

import re
from collections.abc import Iterable

# Controls, line and paragraph separators, direction overrides, and the surrogates of undecodable bytes.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_UNITS = ((3600 * 10**9, "h"), (10**9, "s"), (10**6, "ms"), (10**3, "us"))
_BYTE_UNITS = ((2**40, "TiB"), (2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB"))
_NOUNS = {"samples": "stack record", "off_cpu": "scheduler record"}  # a row may stand for many samples, or waits


def from_bytes(raw: bytes) -> str:
    r"""Decodes UTF-8. An invalid byte becomes its escape, such as ``\xff``, so distinct names stay distinct."""
    return raw.decode("utf-8", "backslashreplace")


def to_bytes(text: str) -> bytes:
    """Encodes any string, giving undecodable bytes from the operating system back as they were."""
    try:
        return text.encode("utf-8", "surrogateescape")
    except UnicodeEncodeError:
        return text.encode("utf-8", "backslashreplace")


def valid(text: str) -> str:
    return from_bytes(to_bytes(text))


def printable(text: str, keep: str = "") -> str:
    """Spells out each character that a terminal would act on, except those in `keep`."""
    return _UNPRINTABLE.sub(lambda found: found[0] if found[0] in keep else ascii(found[0])[1:-1], text)


def encodable(text: str, encoding: str) -> str:
    return text.encode(encoding, "replace").decode(encoding)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def sentence(words: str) -> str:
    return words[:1].upper() + words[1:].removesuffix(".") + "."


def number_runs(numbers: Iterable[int]) -> dict[str, int]:
    """Consecutive numbers as "3" or "10-12", in order, with how many each stands for."""
    distinct = set(numbers)
    firsts, lasts = (sorted(number for number in distinct if number + side not in distinct) for side in (-1, 1))
    return {f"{a}-{b}" if a < b else str(a): b - a + 1 for a, b in zip(firsts, lasts, strict=True)}


def count_rows(rows_by_frame: dict[str, int]) -> str:
    """Such as "3 ops, 1 memory record". Devices and metrics are not events, and are left out."""
    return ", ".join(
        plural(rows, _NOUNS.get(name) or (name[:-1].replace("_", " ") if name.endswith("s") else f"{name} record"))
        for name, rows in rows_by_frame.items()
        if rows and name not in ("devices", "metrics")
    )


def format_duration(nanoseconds: int) -> str:
    return _scaled(nanoseconds, _UNITS, "ns")


def format_bytes(count: int) -> str:
    return _scaled(count, _BYTE_UNITS, "B")


def compact_shapes(shapes: object) -> str | None:
    """[[8, 64], [], [64]] as 8x64 64."""
    axes = re.findall(r"\[([-\d, ]+)\]", shapes) if isinstance(shapes, str) else []
    return " ".join(re.sub(r", ?", "x", shape) for shape in axes) or None


def _scaled(amount: int, units: tuple[tuple[int, str], ...], smallest: str) -> str:
    for size, unit in units:
        if abs(amount) >= size * 0.9995:
            value = amount / size
            return f"{value:.{2 if abs(value) < 9.995 else 1 if abs(value) < 99.95 else 0}f} {unit}"
    return f"{amount} {smallest}"
