"""Works out, from the ops around it, what a trace leaves out of an op's own inputs.

PyTorch before 2.1 recorded no convolution's strides, but the next op receives the output, whose size shows them.
FBGEMM's lookups state neither the width of their rows nor, in backward, their indices: the two ops share those out.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from optap.collectors.simulator.model.launchers import INPUTS
from optap.collectors.simulator.model.library_work import LOOKUP, LOOKUP_BACKWARD
from optap.frameworks.tensors import OpArguments, TensorSpec
from optap.query.grouping import matches

COLUMNS = [*INPUTS[1:], "start_ns", "duration_ns", "pid", "tid"]

_FORWARD = re.compile(r"aten::_?convolution$")
_BACKWARD = re.compile(r"aten::((cudnn|miopen)_)?convolution(_transpose)?_backward$")
_TRANSPOSED = re.compile(r"conv.*transpose")
_LOOKUP = re.compile(r"fbgemm::(split|dense)_embedding_codegen_lookup_")
_LOOKUP_BACKWARD = re.compile(r"torch::autograd::CppNode<.*SplitLookupFunction_")
_LOOK_AHEAD = 48  # ops, most of which are allocations and views inside the convolution
_IMAGE_CHANNELS = 4  # an input of no more is taken for the network's own, which needs no gradient
_UNFIT = (ValueError, TypeError, LookupError, ArithmeticError, StopIteration)


class _Op(NamedTuple):
    name: str
    shapes: Any
    dtypes: Any
    values: Any = None

    @property
    def arguments(self) -> OpArguments:
        return _parsed(self.shapes, self.dtypes)


_parsed = functools.lru_cache(4096)(OpArguments)


def with_missing_inputs(ops: pd.DataFrame) -> pd.DataFrame:
    """The names and inputs to cost each op by. Those that cannot be completed stay as they are."""
    names, unstated = ops["name"], ops["input_values"].isna().to_numpy() & ops["input_shapes"].notna().to_numpy()
    forward, backward, lookups, gradients = (
        np.flatnonzero(matches(names, pattern.match) & unstated).tolist()
        for pattern in (_FORWARD, _BACKWARD, _LOOKUP, _LOOKUP_BACKWARD)
    )
    if not len(forward) + len(backward) + len(lookups):
        return ops[INPUTS]
    recorded = ops[INPUTS].astype(object).to_numpy()
    completed = recorded.copy()
    order = np.lexsort([ops[column].to_numpy() for column in ("id", "start_ns", "tid", "pid")])
    places = np.argsort(order)

    starts, durations = ops["start_ns"].to_numpy(), ops["duration_ns"].to_numpy()

    def around(row: int, *, inside: bool) -> Iterator[_Op]:
        later = order[places[row] + 1 : places[row] + _LOOK_AHEAD]
        return (_Op(*recorded[each]) for each in later[(starts[later] < starts[row] + durations[row]) == inside])

    def complete(row: int, infer: Callable[..., _Op], *others: Any) -> None:
        with suppress(*_UNFIT):
            completed[row] = infer(_Op(*recorded[row]), *others)

    for row in forward:
        complete(row, _convolution, around(row, inside=True), around(row, inside=False))
    for row in backward:
        complete(row, _convolution_backward)
    waiting: dict[int, list[int]] = {}
    for row in sorted([*lookups, *gradients], key=starts.__getitem__):
        earlier = waiting.setdefault(ops["pid"].iat[row], [])
        if _LOOKUP.match(recorded[row][0]):
            complete(row, _lookup, around(row, inside=False))
            earlier.append(row)
            continue
        gradient = _Op(*recorded[row])
        for candidate in reversed(earlier):  # backward meets them in the opposite order
            with suppress(*_UNFIT):
                completed[candidate] = lookup = _lookup(_Op(*recorded[candidate]), iter([gradient]))
                completed[row] = lookup._replace(name=LOOKUP_BACKWARD)
                earlier.remove(candidate)
                break
    return pd.DataFrame(completed, columns=INPUTS).astype("category")


def _first_tensors(ops: Iterator[_Op]) -> Iterator[TensorSpec]:
    for op in ops:
        with suppress(*_UNFIT):
            yield op.arguments.tensors_at(0)[0]


def _convolution(op: _Op, inner: Iterator[_Op], following: Iterator[_Op]) -> _Op:
    image, weight = op.arguments[0], op.arguments[1]
    transposed = any(_TRANSPOSED.search(each.name) for each in inner)
    output = next(
        tensor
        for tensor in _first_tensors(following)
        if (len(tensor.shape), tensor.shape[:1]) == (len(image.shape), image.shape[:1])
        and (tensor.shape[1] % weight.shape[1] == 0 if transposed else tensor.shape[1] == weight.shape[0])
    )
    return op._replace(values=json.dumps([None] * 3 + _settings(image, weight, output, transposed)))


def _convolution_backward(op: _Op) -> _Op:
    gradient, image, weight = (op.arguments[at] for at in range(3))
    if op.name != "aten::convolution_backward":
        gradient, image = image, gradient
    transposed = "transpose" in op.name or gradient.elements // gradient.shape[1] > image.elements // image.shape[1]
    wanted = [image.shape[1] > _IMAGE_CHANNELS, True, False]
    values = [None] * 4 + _settings(image, weight, gradient, transposed) + [wanted]
    return _of_tensors("aten::convolution_backward", gradient, image, weight)._replace(values=json.dumps(values))


def _settings(image: TensorSpec, weight: TensorSpec, output: TensorSpec, transposed: bool) -> list[Any]:
    """Stride, padding, dilation, whether transposed, output padding and groups that give this output."""
    large, small = (output, image) if transposed else (image, output)
    strides, paddings = [], []
    for size, width, count in zip(large.shape[2:], weight.shape[2:], small.shape[2:], strict=True):
        strides.append(step := max(1, round(size / count)))
        paddings.append(-((size - width - (count - 1) * step) // 2))
    return [strides, paddings, [1], transposed, [0], large.shape[1] // weight.shape[1]]


def _lookup(op: _Op, receivers: Iterator[_Op]) -> _Op:
    """Signatures vary, but a number for each table comes first, and the bags' offsets follow their indices."""
    tensors = op.arguments.tensors()
    table = max((tensor for tensor in tensors if "float" in tensor.dtype), key=lambda tensor: tensor.elements)
    integers = [tensor.elements for tensor in tensors if tensor.dtype.startswith("int")]
    tables = integers[0]
    indices, offsets, *_ = (count for count in integers if count > tables + 1)
    pooled = next(
        tensor
        for tensor in _first_tensors(receivers)
        if "float" in tensor.dtype and len(tensor.shape) == 2 and tensor.shape[0] * tables == offsets - 1
    )
    return _of_tensors(LOOKUP, TensorSpec([indices, pooled.shape[1] // tables], table.dtype), pooled, table)


def _of_tensors(name: str, *tensors: TensorSpec) -> _Op:
    return _Op(name, *(json.dumps(column) for column in zip(*tensors, strict=True)))
