"""Spells an op's inputs as the live probe does, from the C++ type names and printed values in a trace."""

from __future__ import annotations

import json
import re
from typing import Any, NamedTuple

import msgspec

from optap.collectors.importers.limits import cached_if_short

# Python's name, bytes per element, and the names that compilers and c10::toString give it.
_DTYPES: list[tuple[str, int, *tuple[str, ...]]] = [
    ("bool", 1, "Bool"),
    ("uint8", 1, "unsigned char", "Byte"),
    ("int8", 1, "signed char", "char", "Char"),
    ("int16", 2, "short", "short int", "Short"),
    ("uint16", 2, "unsigned short", "short unsigned int", "UInt16"),
    ("int32", 4, "int", "Int"),
    ("uint32", 4, "unsigned int", "UInt32"),
    ("int64", 8, "long", "long int", "long long", "long long int", "__int64", "Long"),
    ("uint64", 8, "unsigned long", "long unsigned int", "unsigned long long", "unsigned __int64", "UInt64"),
    ("float16", 2, "Half"),
    ("bfloat16", 2, "BFloat16"),
    ("float32", 4, "float", "Float"),
    ("float64", 8, "double", "Double"),
    ("complex32", 4, "complex<Half>", "ComplexHalf"),
    ("complex64", 8, "complex<float>", "ComplexFloat"),
    ("complex128", 16, "complex<double>", "ComplexDouble"),
]
_PYTHON_NAMES = {spelling: name for name, _, *spellings in _DTYPES for spelling in spellings}
_ELEMENT_BYTES = {name: size for name, size, *_ in _DTYPES}
_NOT_TENSORS = {"Scalar": "Scalar", "ScalarList": "ScalarList", "TensorList": "TensorList", "Device": ""}
_NAMESPACE = re.compile(r"\b(struct |class |\w+::)")
_RESPELLED_SIZE = re.compile(r'"(0|-?[1-9][0-9]*)"|([0-9]+)\.0\b')  # by a tool that rewrote the trace
_PLAIN_SHAPES = re.compile(rb"\[(?:\[[0-9, ]*\][, ]*)*\]")
_VALUES_FROM_INPUTS = 5


class Inputs(NamedTuple):
    shapes: str | None
    dtypes: str | None
    values: str | None


# An op's key joins its "Input Dims", their old spelling, "Input type" and, where values matter, "Concrete Inputs".
SEPARATOR = b"\0"  # which JSON never holds
_NO_INPUTS = b"null\0null\0null"
_EMPTY_INPUTS = b"[]\0null\0[]"


def with_empty_inputs(keys: list[bytes]) -> list[bytes]:
    """If shapes were recorded at all, an op without them has no inputs."""
    if all(key.startswith(b"null\0null") for key in keys):
        return keys
    return [_EMPTY_INPUTS if key == _NO_INPUTS else key for key in keys]


def spell_inputs(key: bytes) -> Inputs:
    shapes, old_shapes, dtypes, values = [*key.split(SEPARATOR), b"null"][:4]
    spelled = _shapes(shapes) or _shapes(old_shapes)
    types = _dtypes(dtypes)
    return Inputs(spelled, None if types == "[]" and spelled not in (None, "[]") else types, _values(values))


def _shapes(text: bytes) -> str | None:
    if _PLAIN_SHAPES.fullmatch(text):
        return msgspec.json.format(text, indent=0).decode()
    shapes = _list(text)
    return None if shapes is None else _RESPELLED_SIZE.sub(r"\1\2", json.dumps(shapes))


@cached_if_short(1024)
def _dtypes(text: bytes) -> str | None:
    names = _list(text)
    return None if names is None else json.dumps([_dtype(str(name)) for name in names])


@cached_if_short(1024)
def _values(text: bytes) -> str | None:
    values = _list(text) or []
    return json.dumps([_value(value) for value in values]) if len(values) >= _VALUES_FROM_INPUTS else None


def _list(text: bytes) -> list[Any] | None:
    try:
        return msgspec.json.decode(text, type=list[Any])
    except (msgspec.DecodeError, RecursionError):  # something else, or a number out of range
        return None


def element_bytes(type_name: str) -> int | None:
    dtype = _dtype(type_name)
    return 1 if dtype.startswith(("float8", "float4")) else _ELEMENT_BYTES.get(dtype)


@cached_if_short(256)
def _dtype(name: str) -> str:
    if name in _NOT_TENSORS:
        return _NOT_TENSORS[name]
    if name.startswith(("GenericList", "None", "nullptr")):
        return ""
    bare = _NAMESPACE.sub("", name)
    return _PYTHON_NAMES.get(bare, bare.lower())


def _value(printed: Any) -> Any:
    if printed in ("True", "False"):
        return printed == "True"
    if not isinstance(printed, str):
        return None
    if printed.startswith("[") and printed.endswith("]") and printed.count("[") == 1:
        return [_value(item.strip()) for item in printed[1:-1].split(",") if item.strip()]
    return int(printed) if re.fullmatch(r"-?[0-9]{1,19}", printed) else None
