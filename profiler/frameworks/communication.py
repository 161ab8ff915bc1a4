"""Which kernels are communication, by the patterns of configs/communication.toml and the user's own."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path

import msgspec

from optap.errors import OptapError, describe
from optap.util.user_files import own_file, read_toml

_VARIABLE = "OPTAP_COMMUNICATION"
_READ_CHARACTERS = 4096  # the rest of a longer name is template arguments
_INNERMOST_ARGUMENTS = re.compile(r"<[^<>]*>")
_LENGTH = re.compile(r"L?([1-9]\d{0,3})")


class _Library(msgspec.Struct, forbid_unknown_fields=True):
    kernels: list[str] = []
    signatures: list[str] = []
    compute: list[str] = []


class _Patterns:
    def __init__(self, path: Path | Traversable) -> None:
        libraries = []
        for name, table in read_toml(path).items():
            try:
                libraries.append(msgspec.convert(table, _Library))
            except msgspec.ValidationError as error:
                raise OptapError(f"{path}, [{name}]: {describe(error)}") from None
        self._kernels, self._signatures, self._compute = (
            _compiled(path, (pattern for library in libraries for pattern in getattr(library, key)))
            for key in _Library.__struct_fields__
        )

    def classify(self, function: str, signature: str) -> bool | None:
        """None where no pattern matches."""
        if any(pattern.search(function) for pattern in self._compute):
            return False
        found = any(pattern.search(function) for pattern in self._kernels)
        return found or any(pattern.search(signature) for pattern in self._signatures) or None


def is_communication(kernel_name: str) -> bool:
    """Whether a kernel exchanges data with other devices, or waits for them."""
    return _is_communication(kernel_name[:_READ_CHARACTERS])


@functools.cache
def load_own_patterns() -> list[_Patterns]:
    """The user's, which override the shipped ones. Raises OptapError for a file that is wrong."""
    own = own_file("communication.toml", _VARIABLE)
    return [_Patterns(own)] if own else []


@functools.cache
def _shipped_patterns() -> _Patterns:
    return _Patterns(files("optap.configs") / "communication.toml")


@functools.lru_cache(maxsize=1 << 12)
def _is_communication(signature: str) -> bool:
    function = _function(signature)
    answers = (patterns.classify(function, signature) for patterns in (*load_own_patterns(), _shipped_patterns()))
    return next((answer for answer in answers if answer is not None), False)


def _compiled(path: Path | Traversable, patterns: Iterable[str]) -> list[re.Pattern[str]]:
    try:
        return [re.compile(pattern, re.IGNORECASE) for pattern in patterns]
    except re.error as error:
        raise OptapError(f"{path}: {error.pattern!r} is not a regular expression: {error}") from None


def _function(signature: str) -> str:
    """With its namespaces, and without return type, template arguments and parameters."""
    if signature.startswith("_Z"):
        scopes, position = [], 3 if signature.startswith("_ZN") else 2
        while length := _LENGTH.match(signature, position):
            position = length.end() + int(length[1])
            scopes.append(signature[length.end() : position])
            if not signature.startswith("_ZN"):
                break
        return "::".join(scope for scope in scopes if not scope.startswith("_GLOBAL__N")) or signature
    text, removed = signature.replace("(anonymous namespace)::", "").removeprefix("void "), 1
    while removed:
        text, removed = _INNERMOST_ARGUMENTS.subn("", text)
    return re.split(r"[<(]", text, maxsplit=1)[0]
