"""Finds the structure of JSON text that may be incomplete, and mends what profilers are known to get wrong."""

from __future__ import annotations

import codecs
import json
import re
from typing import IO, NamedTuple

import numpy as np

from optap.util.arrays import Integers

_SOUND_ESCAPE = rb'\\["\\/bfnrt]|\\u(?:[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|(?![dD][89a-fA-F])[0-9a-fA-F]{4})'
_NOT_FINITE = rb"-?(?:[iI]nf(?:inity)?|nan|NaN)\b"
# Each match runs over sound text to the next flaw, so that Python is called per flaw and not per string.
_UP_TO_FLAW = re.compile(
    rb'((?:[^":,]++|"(?:[^"\\\x00-\x1f]++|%b)*+"|:(?!\s*+(?:%b|[,}]))|,(?!\s*+[]}]))*+)'
    rb'(?:("(?:[^"\\]++|\\.?)*+"?)|(:\s*+)(?:%b)?|,|\Z)' % (_SOUND_ESCAPE, _NOT_FINITE, _NOT_FINITE),
    re.DOTALL,
)
_IN_STRING = re.compile(rb"(%b)|[\\\x00-\x1f]" % _SOUND_ESCAPE)
# PyTorch writes texts as they are, quotes included. One then ends before its event's pid, or else with its line.
_EVENT_NAME = re.compile(rb'("cat": ?"\w*",\s*"name": ?")((?:[^"\n]++|"(?!(?:ph|cat|ts|pid)": ?))*?)(",\s*"pid":)')
_LINE_OF_TEXT = re.compile(
    rb'(^[ \t]*+"(?!(?:ph|cat|pid|tid|ts|dur|id|s)")[^"\n]*+": ?")(.*)("[ \t]*+[,}]?[ \t\r]*+\n)', re.MULTILINE
)
_EVENT_KEY = re.compile(rb'"(?:ph|cat|pid|tid|ts|dur)"\s*:')
_SOUND_TOKENS = re.compile(
    rb'(?:"(?:[^"\\]++|\\.)*+"(?=\s*+(?:[]:,}]|\Z))|[][{}:,\s\d.eE+-]++|true|false|null|%b)*+' % _NOT_FINITE
)
_KEY_END = re.compile(rb'"\s*:')
_BARE = re.compile(rb'(\\.)|["\\]')
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_IS_MARK = bytes(byte in b'"[]{}' for byte in range(256))


def _spell_out(error: UnicodeError) -> tuple[str, int]:
    """As text.from_bytes does, with the backslash doubled for JSON."""
    spelled, resume = codecs.backslashreplace_errors(error)
    return str(spelled).replace("\\", "\\\\"), resume


codecs.register_error("optap.json", _spell_out)


class Utf8:
    """Reads JSON in any of its encodings as valid UTF-8."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self._head = stream, stream.read(4)
        self._encoding = json.detect_encoding(self._head)
        self._decoder = codecs.getincrementaldecoder(self._encoding)("optap.json")

    def read(self, size: int) -> bytes:
        """Empty only at the end."""
        while True:
            data, self._head = self._head + self._stream.read(size), b""
            if self._encoding == "utf-8" and data.isascii() and not self._decoder.getstate()[0]:
                return data  # as nearly all is, so it is spared two copies
            if (text := self._decoder.decode(data, final=not data)) or not data:
                return text.encode()


class Brackets(NamedTuple):
    """Those outside strings."""

    positions: Integers
    depths: Integers  # just after each


def brackets(text: bytes) -> Brackets:
    plain = text.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
    positions = np.flatnonzero(np.frombuffer(plain.translate(_IS_MARK), np.bool_))
    steps = _STEPS[np.frombuffer(plain, np.uint8)[positions]]
    outside = (steps != 0) & ~np.logical_xor.accumulate(steps == 0)
    return Brackets(positions[outside], np.cumsum(steps[outside], dtype=np.int64))


def escape_quotes(text: bytes) -> bytes:
    """Escapes the bare quotes inside texts, as far as those are complete. Sound JSON stays as it is."""
    # The last member shares its line with the end of the events.
    before, key, after = _EVENT_NAME.sub(_escaped, text).rpartition(b'"traceName"')
    return _LINE_OF_TEXT.sub(_line_escaped, before) + _LINE_OF_TEXT.sub(_line_escaped, key + after)


def _line_escaped(found: re.Match[bytes]) -> bytes:
    """A line with several of an event's members is damaged in some other way."""
    return found[0] if _EVENT_KEY.search(found[2]) else _escaped(found)


def _escaped(found: re.Match[bytes]) -> bytes:
    before, inside, after = found.groups()
    escaped = _BARE.sub(lambda part: part[1] or b"\\" + part[0], inside)
    is_several_members = _KEY_END.search(inside) and _SOUND_TOKENS.fullmatch(b'"%b"' % inside)
    return found[0] if is_several_members else before + escaped + after


def mend(text: bytes) -> bytes:
    """Escapes control characters and stray backslashes, drops trailing commas, and makes inf, nan and no value null."""
    return _UP_TO_FLAW.sub(_mended, text)


def _mended(found: re.Match[bytes]) -> bytes:
    sound, string, colon = found.groups()
    if string:
        return sound + _IN_STRING.sub(lambda part: part[1] or b"\\u%04x" % ord(part[0]), string)
    return sound + colon + b"null" if colon else sound
