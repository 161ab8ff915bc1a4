"""Workload files: what one step does, and the faults to inject. docs/simulator.md describes the format."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Iterable
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from optap.errors import OptapError, describe
from optap.hardware.catalog import choose, suggest
from optap.util.user_files import read_toml

SHIPPED = ("transformer", "decode", "cnn")
MOST_RANKS, MOST_STEPS = 4096, 10**9

Size = int | str  # a number, or arithmetic on the workload's sizes
_Index = Annotated[int, msgspec.Meta(ge=0, le=MOST_STEPS)]
_Stream = Annotated[int, msgspec.Meta(ge=0, le=1023)]
_OPERATIONS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}


class _WorkloadTable(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class WorkloadOp(_WorkloadTable, frozen=True):
    op: str | None = None
    copy: Literal["host_to_device", "device_to_host", "device_to_device"] | None = None
    wait: _Stream | None = None
    args: list[str | bool | int | float | list[bool | Size]] = []
    stream: _Stream | None = None
    keep: bool = False

    def __post_init__(self) -> None:
        if sum(each is not None for each in (self.op, self.copy, self.wait)) != 1:
            raise ValueError("an entry needs exactly one of `op`, `copy` and `wait`")


class WorkloadBlock(_WorkloadTable, frozen=True):
    ops: list[WorkloadOp]
    range: str | None = None
    repeat: Size = 1


class _InjectedFault(_WorkloadTable, frozen=True, tag_field="kind"):
    rank: _Index = 0


class SlowRank(_InjectedFault, frozen=True, tag="slow_rank"):
    factor: Annotated[float, msgspec.Meta(ge=1, le=1000)] = 1.5
    step: _Index = 0


class HungCollective(_InjectedFault, frozen=True, tag="hung_collective"):
    step: _Index = 3
    seconds: Annotated[float, msgspec.Meta(gt=0, le=10**6)] = 60


class ClockDrift(_InjectedFault, frozen=True, tag="clock_drift"):
    ppm: Annotated[float, msgspec.Meta(ge=-(10**5), le=10**5)] = 100
    offset_ms: Annotated[float, msgspec.Meta(ge=-(10**9), le=10**9)] = 0


class Leak(_InjectedFault, frozen=True, tag="leak"):
    mib_per_step: Annotated[float, msgspec.Meta(ge=0.001, le=10**6)] = 64
    op: str | None = None
    step: _Index = 0


class Workload(_WorkloadTable, frozen=True):
    step: Annotated[list[WorkloadBlock], msgspec.Meta(min_length=1)]
    device: str = "H100"
    ranks: Annotated[int, msgspec.Meta(ge=1, le=MOST_RANKS)] = 1
    steps: Annotated[int, msgspec.Meta(ge=1, le=MOST_STEPS)] = 10
    dtype: str | None = None
    sizes: dict[str, Size] = {}
    resident_bytes: Size = 0
    faults: list[SlowRank | HungCollective | ClockDrift | Leak] = []


def is_workload(name: str) -> bool:
    """Anything else that exists is a session or a trace."""
    return name.lower() in SHIPPED or _is_file(name) or not (Path(name).exists() or re.search(r"[/.]", name))


def find_workload(name: str) -> Workload:
    """A shipped one's name, or the path of a file."""
    table = read_toml(Path(name) if _is_file(name) else _shipped(name))
    try:
        if "extends" in table:
            base = read_toml(_shipped(msgspec.convert(table.pop("extends"), str)))
            sizes = msgspec.convert(table.get("sizes", {}), dict[str, Any])
            if "step" not in table and (unused := sorted(sizes.keys() - base["sizes"].keys())):
                raise _unknown_size(unused[0], base["sizes"])
            table = base | table | {"sizes": base["sizes"] | sizes}
        return msgspec.convert(table, Workload)
    except (msgspec.ValidationError, OptapError) as error:
        raise OptapError(f"{name}: {describe(error)}") from None


def _is_file(name: str) -> bool:
    return name.lower().endswith(".toml")


def _shipped(name: str) -> Traversable:
    return files("optap.configs") / "workloads" / f"{choose('workload', name, SHIPPED)}.toml"


def _unknown_size(name: str, known: Iterable[str]) -> OptapError:
    close = suggest(name, known)
    return OptapError(f"no size is named {name!r}" + (f": did you mean {close}?" if close else ""))


class Sizes:
    """Works out + - * and // on whole numbers and named sizes, each of which may use those before it."""

    def __init__(self, named: dict[str, Size]) -> None:
        self._values: dict[str, int] = {}
        for name, size in named.items():
            self._values[name] = self(size)

    def __call__(self, size: Size) -> int:
        try:
            value = self._evaluate(ast.parse(str(size).strip(), mode="eval").body)
        except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
            raise OptapError(f"{str(size)[:80]!r} is not a size: use whole numbers, names, + - * and //") from None
        if not 0 <= value < 2**62:
            raise OptapError(f"the size {str(size)[:80]!r} is {'negative' if value < 0 else 'too large'}")
        return value

    def _evaluate(self, node: ast.expr) -> int:
        match node:
            case ast.Constant(value=int(value)):
                return int(value)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -self._evaluate(operand)
            case ast.Name(id=name) if name in self._values:
                return self._values[name]
            case ast.Name(id=name):
                raise _unknown_size(name, self._values)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATIONS:
                return int(_OPERATIONS[type(op)](self._evaluate(left), self._evaluate(right)))
        raise ValueError
