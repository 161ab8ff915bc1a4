"""What an op or a range means, by its name, in whichever framework it comes from."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable

from optap.frameworks.costs import Cost
from optap.frameworks.framework import Phase, Role
from optap.frameworks.pytorch import PYTORCH

_FRAMEWORKS = (PYTORCH,)
_PHASES = [(phase, re.compile(names)) for framework in _FRAMEWORKS for phase, names in framework.phases.items()]


def pattern(*roles: Role) -> str:
    """A regular expression for the start of the names that have any of these roles."""
    return "|".join(framework.roles[role] for framework in _FRAMEWORKS for role in roles if role in framework.roles)


@functools.cache
def matcher(*roles: Role) -> Callable[[str], object]:
    """A test of whether a name has any of these roles."""
    return re.compile(pattern(*roles), re.DOTALL).match


def has_role(name: str, role: Role) -> bool:
    return bool(matcher(role)(name))


def phase_of(name: str) -> Phase | None:
    """None where it depends on what runs before and after, as for most operators."""
    return next((phase for phase, names in _PHASES if names.match(name)), None)


def step_number(name: str) -> int | None:
    """Of a range with the role STEP."""
    return next((int(found[1]) for each in _FRAMEWORKS if (found := each.step_number.fullmatch(name))), None)


def compiled_version(name: str) -> tuple[int, str] | None:
    """Which version of which compiled function an op runs. The first version is 0."""
    matches = (framework.compiled_version.match(name) for framework in _FRAMEWORKS)
    return next(((int(found[2]), found[1]) for found in matches if found), None)


def compiled_region(name: str) -> str | None:
    """The `region` in `compilations` that an op runs."""
    return next((found[1] for each in _FRAMEWORKS if (found := each.compiled_region.match(name))), None)


def unnumbered(name: str) -> str:
    """Without the serial number that would give each call of a range a name of its own."""
    for framework in _FRAMEWORKS if "=" in name or "#" in name else ():
        name = framework.serial_number.sub("", name)
    return name


def display_name(name: str, backward_prefix: str = "") -> str:
    """With the long prefix of a backward op replaced."""
    for framework in _FRAMEWORKS:
        name = name.replace(framework.backward_prefix, backward_prefix)
    return name


def op_cost(name: str, shapes: str | None, dtypes: str | None, values: str | None = None) -> Cost | None:
    """None if the op has no formula, or the recorded inputs do not determine its cost. Raises MalformedInputs."""
    if shapes is None or dtypes is None:
        return None
    return next(filter(None, (framework.cost(name, shapes, dtypes, values) for framework in _FRAMEWORKS)), None)


def has_formula(name: str) -> bool:
    return any(framework.has_formula(name) for framework in _FRAMEWORKS)


def is_product(name: str) -> bool:
    """Whether it multiplies matrices, as convolutions and attention do too."""
    return any(framework.is_product(name) for framework in _FRAMEWORKS)


def values_matter(name: str) -> bool:
    """Whether its cost depends on inputs that are not tensors, which are then recorded as `input_values`."""
    return any(framework.values_matter(name) for framework in _FRAMEWORKS)
