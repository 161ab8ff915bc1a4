"""The regression gate: which rows of a diff fail it, and when it cannot decide."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from optap.analysis.caveats import is_incomplete
from optap.analysis.step_diff import CHANCE_WAIT_NS, LEADING
from optap.errors import OptapError
from optap.query.query import Query
from optap.util.text import format_duration, plural

_MATTERS_TO_THE_STEP = 0.01
_MOST_OF_THE_CHANGE = 0.75


class GateResult(NamedTuple):
    regressions: pd.DataFrame
    reasons: list[str]  # empty if there are no regressions
    doubt: str | None  # why a run with no regressions cannot pass all the same


def check_threshold(percent: float) -> None:
    if not (isinstance(percent, int | float | np.number) and percent >= 0):
        raise OptapError(f"the regression threshold is a percentage of 0 or more, not {percent!r}")


def gate(changes: pd.DataFrame, queries: Sequence[Query], names: Sequence[str], above_percent: float) -> GateResult:
    """`changes` is the diff of the two queries. A gate that compared nothing must not pass, so that is an error."""
    (before, after), (a, b) = queries, names
    if (changes["kind"] == "cause").all():  # those only inform
        raise OptapError(f"{a} and {b} have no ops or kernels to compare")
    if before.timings() and not after.timings():
        raise OptapError(f"{b} has no device times to compare with those of {a}")
    found, doubt = regressions(changes, above_percent), None
    if found.empty and is_incomplete(after):
        doubt = f"{b} is incomplete, so a regression cannot be ruled out"
    elif found.empty and changes["kind"].iloc[0] not in LEADING:
        doubt = f"there is no step or run length to compare, so a regression in {b} cannot be ruled out"
    return GateResult(found, [*_reasons(found, above_percent)], doubt)


def regressions(changes: pd.DataFrame, above_percent: float) -> pd.DataFrame:
    """The rows that fail the gate: the step, unless it is shown to be no slower, and slower work that matters to it.

    New and gone rows count through the step and their total, so a kernel that was only renamed is no regression.
    """
    kinds, above = changes["kind"], changes["percent"].fillna(np.inf) > above_percent
    step, totals = changes[kinds.isin(LEADING)], changes[kinds == "total"].set_index("clock")
    verdict, has_steps = "".join(step["change"]), (kinds == "step").any()
    fails = kinds.isin(LEADING) & above & (verdict in ("slower", "unclear"))
    host_ns, device_ns = totals["a_ns"].reindex(["host", "device"], fill_value=0)
    step_ns = step["a_ns"].sum() or host_ns
    slower, added_ns = (changes["change"] == "slower") & above, changes["delta_ns"]
    fails_alone = added_ns > max(_MATTERS_TO_THE_STEP, above_percent / 100) * step_ns

    # The step measures the host's time better than any row does, so those count only where it leaves doubt.
    on_host = kinds.isin(["outside", "total", "op"]) & (changes["clock"] == "host")
    if fails.any():
        waits_for_device = totals["delta_ns"].get("device", 0) > _MOST_OF_THE_CHANGE * step["delta_ns"].sum()
        on_host &= (added_ns > _MATTERS_TO_THE_STEP * step_ns) & (not waits_for_device)
    elif has_steps:
        on_host &= fails_alone & (verdict == "unclear")
    else:
        on_host &= fails_alone & (totals["delta_ns"].get("host", 0) > 0) & (kinds != "outside")

    # A whole run's length, and a host's step beside a simulated device, say nothing of what device time is worth.
    is_real_step = has_steps and not changes.attrs.get("simulated")
    least_ns = _MATTERS_TO_THE_STEP * (step_ns if is_real_step else device_ns)
    on_device = kinds.isin(["total", "op", "kernel"]) & (changes["clock"] == "device")
    on_device &= (added_ns > least_ns) & (totals["delta_ns"].get("device", 0) > least_ns)
    on_device &= not (is_real_step and verdict == "faster")
    work = (on_host & (verdict != "faster")) | on_device

    # Like the step, the time outside steps does not pass for being in doubt, unless one chance wait could explain it.
    in_doubt = (changes["change"] == "unclear") & above & (added_ns * step["b_calls"].sum() >= CHANCE_WAIT_NS)
    fails |= (kinds == "rest") & fails_alone & (slower | in_doubt)
    found: pd.DataFrame = changes[fails | (slower & work)]
    return found


def _reasons(found: pd.DataFrame, above_percent: float) -> Iterator[str]:
    for step in found[found["kind"].isin(LEADING)].to_dict("records"):
        times = f"{format_duration(step['a_ns'])} to {format_duration(step['b_ns'])}, {step['percent']:+,.1f}%"
        doubt = ", and noise leaves it unclear whether that is real: record more steps, or on a quieter machine"
        suffix = doubt if step["change"] == "unclear" else ""
        yield f"the {step['kind']} went from {times}, which is above {above_percent:g}%{suffix}"
    if len(found := found[~found["kind"].isin(LEADING)]):
        own = found[found["kind"] != "total"]
        worst = (own if len(own) else found).nlargest(1, "delta_ns").iloc[0]
        yield (
            f"{plural(len(found), 'regression')} above {above_percent:g}%; the largest is {worst['short_name'][:200]}, "
            f"from {format_duration(worst['a_ns'])} to {format_duration(worst['b_ns'])} on the {worst['clock']}"
        )
