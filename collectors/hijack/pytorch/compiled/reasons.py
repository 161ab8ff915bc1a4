"""Shortens Dynamo's reasons to a line that holds no value of the program's but shapes, dtypes and plain numbers."""

from __future__ import annotations

import re

_MASK = "***"
_LONGEST = 300

_CALLED = re.compile(r"\b(?:builtin operator|builtin|function|method) `([\w.]+)(?:\(\))?`")
_TENSOR = re.compile(r"^(expected type of|tensor) '(.*?)' (?=[a-z_ ]+ mismatch|to be a tensor)")
# These keys are the names of variables and attributes.
_NAMED = r"(?:\b[LG]|\._(?:modules|parameters|buffers)|\.__dict__)\['(\w+)'\]"
_STRING = r"""(?:\bb)?('(?:[^'\\]|\\.)*(?:'|$)|"(?:[^"\\]|\\.)*(?:"|$))"""
_COMMENT = re.compile(r"\s+#.*|, type=.*| Cached backend.*| \(HINT: .*|; .*")
_LONG_NUMBER = re.compile(r"(?<![\w.])\d{9,}")  # an address, or an account
_PLAIN = re.compile(
    r"(?:-?\d[\d.]*(?:e[-+]?\d+)?|True|False|None|inf|nan|torch\.\w+"
    r"|[\w.\[\]*]+\.(?:size|stride)\(\)|[][(), */%+-])+"
)
_IDENTITY = re.compile(r"___check_(obj|type)_id\((.*), [\d*]+\)")


def break_reason(message: str) -> str:
    """The first line is a fixed text where an explanation follows. In older releases, values follow its first words."""
    title, _, rest = message.strip().partition("\n")
    if title.startswith("generic_jump"):
        return "Data-dependent branching"
    if "Explanation:" not in rest:
        return re.split(r"""[][(){}:='"`]""", title)[0].strip()[:_LONGEST]
    called = _CALLED.search(rest.partition("Explanation:")[2].partition("\n")[0])
    return f"{title}: {called[1]}" if called else title


def guard_reason(message: str) -> str:
    """Of a text such as `0/0: tensor 'x' size mismatch at index 0. expected 2, actual 3  # comment`."""
    text = _TENSOR.sub(r"\1 \2 ", re.sub(r"^[!\d/]+: ", "", message).partition("\n")[0])
    text = re.sub(f"{_NAMED}|{_STRING}", _name_or_mask, text)
    text = _LONG_NUMBER.sub(_MASK, _COMMENT.sub("", text)).strip()
    if identity := _IDENTITY.match(text):
        return f"{identity[2]} {'is another object' if identity[1] == 'obj' else 'has another type'}"[:_LONGEST]
    subject, *compared = re.split(r"( == | != | is not | is | in )", text[:_LONGEST], maxsplit=1)
    if compared and not all(map(_is_plain, compared[1].split())):
        compared[1] = _MASK
    return "".join([subject, *compared])


def _name_or_mask(found: re.Match[str]) -> str:
    return _MASK if not found[1] else found[1] if found[0][0] in "LG" else f".{found[1]}"


def _is_plain(word: str) -> bool:
    return not _PLAIN.sub("", word)
