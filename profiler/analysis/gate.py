"""Which rows of a diff are regressions."""

from __future__ import annotations

import numpy as np
import pandas as pd

from optap.analysis.step_diff import CHANCE_WAIT_NS, LEADING

_MATTERS_TO_THE_STEP = 0.01
_MOST_OF_THE_CHANGE = 0.75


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
