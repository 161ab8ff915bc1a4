"""Builds the 64-byte queue entry of a random number task. dsa_builder.c does the same for C programs."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from optap.collectors.ring.random_tasks import DISTRIBUTIONS as DISTRIBUTIONS
from optap.collectors.ring.random_tasks import DTYPES as DTYPES
from optap.errors import OptapError

OP_TYPES = {
    "bitmask": "DSAGenBitMask",
    "uniform": "DSARandomUniform",
    "normal": "DSARandomNormal",
    "truncated_normal": "DSARandomTruncatedNormal",
}

_ENTRY = struct.Struct("<B7xI2xBx5Q8x")  # a 64-bit value is its low word and then its high word
_ENTRY_TYPE = 15
_KERNEL_CREDIT = 100
_IMMEDIATE_BYTES = 8

# A bit each for the dropout ratio, minimum, maximum, mean and deviation; then the seed and the count.
_PARAMETERS = {"bitmask": 0b00001, "uniform": 0b00110, "normal": 0b11000, "truncated_normal": 0b11000}
_SEED, _COUNT = 1 << 5, 1 << 6
_DISTRIBUTION_AT, _DTYPE_AT, _ALGORITHM_AT, _VALID_AT, _IMMEDIATES_AT = 1, 4, 7, 10, 15
_FIELD_BITS = {"entry_type": 6, "start": 1, "algorithm": 3, "valid_bitmap": 5, "immediate_bitmap": 7}


class Violation(IntEnum):
    """The same numbers as optapDsaViolation in optap_dsa.h."""

    NOT_ONE_OUTPUT = 1
    NO_WORKSPACE = 2
    TOO_FEW_INPUTS = 3
    IMMEDIATE_TOO_LONG = 4
    UNKNOWN_DISTRIBUTION = 5
    UNKNOWN_DTYPE = 6
    BAD_ADDRESS = 7
    FIELD_TOO_WIDE = 8


class DsaError(OptapError):
    def __init__(self, violation: Violation, detail: str) -> None:
        super().__init__(f"DSA task: {detail} ({violation.name})")
        self.violation = violation


@dataclass(frozen=True)
class TaskDefinition:
    """An operand that is None is read from its input's address. Any other is an immediate, little-endian."""

    distribution: str
    dtype: str  # of input1
    inputs: Sequence[int]  # addresses: count, seed, input1, then input2 and the counter where there are such
    outputs: Sequence[int]
    workspaces: Sequence[int]
    count: bytes | int | None = None
    seed: bytes | int | None = None
    input1: bytes | None = None  # the dropout ratio, minimum or mean
    input2: bytes = b""  # the maximum or deviation; an immediate exactly when input1 is
    # These go into the entry as they are.
    entry_type: int = _ENTRY_TYPE
    start: int = 1
    algorithm: int = 0  # Philox
    valid_bitmap: int | None = None  # the parameters in use; by default, those of the distribution
    immediate_bitmap: int | None = None  # the operands that are no addresses; by default, those given above

    @property
    def has_input2(self) -> bool:
        return len(self.inputs) == 5 or (len(self.inputs) == 4 and len(self.workspaces) == 2)


class Task(NamedTuple):
    entry: bytes
    parameters: bytes  # input1 and input2, which must be copied to the last workspace before the launch


def build(task: TaskDefinition) -> Task:
    """Raises DsaError for the first rule that the definition breaks."""
    _check(task)
    if task.input1 is None:
        parameters = list(task.inputs[2 : 3 + task.has_input2])
    else:
        parameters = [_immediate("input1", task.input1)]
        parameters += [_immediate("input2", task.input2)] if task.has_input2 else []
    seed = task.inputs[1] if task.seed is None else _immediate("seed", task.seed)
    count = task.inputs[0] if task.count is None else _immediate("count", task.count)
    used = _PARAMETERS[task.distribution]
    operands = {used: task.input1, _SEED: task.seed, _COUNT: task.count}
    immediates = sum(bits for bits, operand in operands.items() if operand is not None)
    control = (
        task.start
        | DISTRIBUTIONS.index(task.distribution) << _DISTRIBUTION_AT
        | DTYPES.index(task.dtype) << _DTYPE_AT
        | task.algorithm << _ALGORITHM_AT
        | (used if task.valid_bitmap is None else task.valid_bitmap) << _VALID_AT
        | (immediates if task.immediate_bitmap is None else task.immediate_bitmap) << _IMMEDIATES_AT
    )
    state = task.workspaces[0] if len(task.workspaces) == 2 else task.inputs[-1]
    addresses = task.outputs[0], state, task.workspaces[-1]
    entry = _ENTRY.pack(task.entry_type, control, _KERNEL_CREDIT, *addresses, seed, count)
    return Task(entry, struct.pack(f"<{len(parameters)}Q", *parameters))


def describe(entry: bytes) -> dict[str, str | int | None]:
    """An entry that `build` made, as the columns of `kernels` that the Ascend hook would give it."""
    _, control, _, _, _, _, seed, count = _ENTRY.unpack(entry)
    distribution, immediates = DISTRIBUTIONS[control >> _DISTRIBUTION_AT & 7], control >> _IMMEDIATES_AT
    return {
        "op_type": OP_TYPES[distribution],
        "engine": "dsa",
        "distribution": distribution,
        "random_dtype": DTYPES[control >> _DTYPE_AT & 7],
        "seed": _signed(seed) if immediates & _SEED else None,
        "random_count": _signed(count) if immediates & _COUNT else None,
    }


def random_task(distribution: str, dtype: str, *, seed: int | None, count: int) -> TaskDefinition:
    """The usual form, for a model that has no memory: operands are immediates, and every address is zero."""
    inputs = [0] * (3 if distribution == "bitmask" else 4)
    return TaskDefinition(distribution, dtype, inputs, [0], [0, 0], count, seed, bytes(_IMMEDIATE_BYTES))


def _check(task: TaskDefinition) -> None:
    if len(task.outputs) != 1:
        raise DsaError(Violation.NOT_ONE_OUTPUT, f"it needs exactly one output, not {len(task.outputs)}")
    if not task.workspaces:
        raise DsaError(Violation.NO_WORKSPACE, "it needs a workspace")
    if len(task.inputs) < 3:
        raise DsaError(Violation.TOO_FEW_INPUTS, f"it needs at least three inputs, not {len(task.inputs)}")
    if task.distribution not in DISTRIBUTIONS:
        raise DsaError(Violation.UNKNOWN_DISTRIBUTION, f"{task.distribution!r} is none of {', '.join(DISTRIBUTIONS)}")
    if task.dtype not in DTYPES:
        raise DsaError(Violation.UNKNOWN_DTYPE, f"{task.dtype!r} is none of {', '.join(DTYPES)}")
    for field, bits in _FIELD_BITS.items():
        if not 0 <= (value := getattr(task, field) or 0) < 1 << bits:
            raise DsaError(Violation.FIELD_TOO_WIDE, f"{field} must be from 0 to {(1 << bits) - 1}, not {value}")
    for address in (*task.inputs, *task.outputs, *task.workspaces):
        if not 0 <= address < 2**64:
            raise DsaError(Violation.BAD_ADDRESS, f"{address:#x} is not a 64-bit address")


def _immediate(name: str, value: bytes | int) -> int:
    if isinstance(value, bytes):
        if len(value) <= _IMMEDIATE_BYTES:
            return int.from_bytes(value, "little")
    elif -(2**63) <= value < 2**64:
        return int(value) % 2**64
    raise DsaError(Violation.IMMEDIATE_TOO_LONG, f"{name} does not fit in {_IMMEDIATE_BYTES} bytes")


def _signed(word: int) -> int:
    return word - (word >> 63 << 64)
