"""What a rule reports, and the text formatting that rules share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pandas as pd

from optap.frameworks.framework import Role
from optap.frameworks.kernel_names import short_name
from optap.frameworks.ops import display_name, has_role
from optap.query.grouping import sum_by
from optap.query.intervals import NEVER, Intervals
from optap.util.text import format_duration

LEAST_SHARE = 0.02
LEAST_REPEATS = 3  # without steps, what happens less often may be the program's start-up

# No change to an op or a launch gains the rest, such as a wait for a core or the profiler's own cost.
OWN_WORK = ("compute", "communication", "copy", "launch", "sync", "python", "compile", "host", "other")

_LONGEST_NAME = 60


class SourceLine(NamedTuple):
    file: str | None = None
    line: int | None = None
    module: str | None = None
    function: str | None = None


NO_SOURCE = SourceLine()


@dataclass(frozen=True, eq=False)
class Finding:
    rule: str
    message: str
    evidence: str
    remedy: str
    saved: Intervals = NEVER  # the time that the remedy would take away
    key: str = ""  # tells a rule's findings apart, and is the same on every rank
    source: SourceLine = NO_SOURCE
    least_share: float = LEAST_SHARE  # of the time examined. A smaller saving is not worth a reader's attention
    causes: tuple[str, ...] = OWN_WORK  # it claims only the part of `saved` that the explanation gives to these


def sentences(*parts: object) -> str:
    """Joins the parts that are text, so that one can be written as `condition and "text"`."""
    return " ".join(part for part in parts if isinstance(part, str) and part)


def took(nanoseconds: Any) -> str:
    return format_duration(int(nanoseconds))


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.095 else f"{share:.1%}" if share >= 0.001 else "under 0.1%"


def label(name: object, longest: int = _LONGEST_NAME) -> str:
    text = display_name(str(name))
    return text if len(text) <= longest else f"{text[: longest - 3]}..."


def kernel_label(name: object) -> str:
    """Also takes the name of an op, which stands for its kernels."""
    text = str(name)
    return label(text if has_role(text, Role.BUILT_IN) else short_name(text))


def listed(items: Sequence[str], last: str = "and") -> str:
    return f" {last} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def largest(names: pd.Series[Any], weights: npt.ArrayLike = 1, most: int = 3) -> list[tuple[str, int]]:
    """The categorical names with the greatest total weights, leaving out those far behind the first."""
    totals = sum_by(names.cat.codes, weights, len(names.cat.categories))
    order = np.lexsort((np.argsort(names.cat.categories.argsort()), -totals))[:most]
    return [(names.cat.categories[at], int(totals[at])) for at in order if totals[at] > totals[order[0]] // 10]


def commonest(names: pd.Series[Any]) -> str:
    return listed([f"{label(name)} ({count:,})" for name, count in largest(names)])
