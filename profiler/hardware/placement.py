"""Which engine of an Ascend chip runs an op, and what it puts out, by the rules of configs/placement.toml."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from importlib.resources import files
from typing import Literal

import msgspec


class Case(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    engine: Literal["ai_core", "ai_vector", "mixed", "ai_cpu", "dsa"]
    dtypes: tuple[str, ...] | None = None
    families: tuple[str, ...] | None = None
    scalar: bool = False

    def covers(self, family: str) -> bool:
        return self.families is None or family in self.families


class Output(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    shape: tuple[int, ...]
    integers_become: str

    def dtype(self, input_dtype: str) -> str:
        return self.integers_become if input_dtype.startswith(("int", "uint", "bool")) else input_dtype


class Rule(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    op_type: str
    source: str
    ops: tuple[str, ...]
    cases: tuple[Case, ...]
    output: Output | None = None

    def engine(self, family: str, dtype: str, shape: Sequence[int]) -> str | None:
        """For the op's first input. None where the rule is silent."""
        for case in self.cases:
            if case.covers(family) and (case.dtypes is None or dtype in case.dtypes) and not (case.scalar and shape):
                return case.engine
        return None

    def fast_dtypes(self, family: str) -> list[str]:
        """The dtypes that the rule names as keeping the op off AI CPU."""
        fast = (case for case in self.cases if case.engine != "ai_cpu" and case.covers(family))
        return [dtype for case in fast for dtype in case.dtypes or ()]


def find_rule(op: str) -> Rule | None:
    """By PyTorch's name for the op, or CANN's type."""
    return _rules().get(op.removesuffix("_"))


@functools.cache
def _rules() -> dict[str, Rule]:
    tables = msgspec.toml.decode((files("optap.configs") / "placement.toml").read_bytes())
    rules = [msgspec.convert({"op_type": op_type, **table}, Rule) for op_type, table in tables.items()]
    return {op: rule for rule in rules for op in rule.ops}
