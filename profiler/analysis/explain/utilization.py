"""Model FLOPs utilization: the FLOPs of a step's matrix products, against what the device could do in that time."""

from __future__ import annotations

import warnings
from typing import NamedTuple

from optap.analysis.activity import ProcessActivity
from optap.analysis.rates import flop_summary
from optap.errors import OptapWarning
from optap.query.filters import Filter


class Utilization(NamedTuple):
    share: float
    tflop_per_s: float
    peak_tflops: float
    precision: str
    covered: float  # the share of the compute kernels' time whose FLOPs are known


def utilization(activity: ProcessActivity, length_ns: int) -> Utilization | None:
    """None if the catalog lacks the device, or no product has shapes."""
    if activity.device is None or not (model := activity.model) or not length_ns:
        return None
    with warnings.catch_warnings(action="ignore", category=OptapWarning):  # `covered` says what is left out
        costed = flop_summary(activity.query.within(Filter(devices=(int(activity.device["device"]),))))
    products = costed[costed["kind"] != "elementwise"]
    if not (flops := products["flops"].sum()):
        return None
    precision = str(products.groupby("dtype", observed=True)["flops"].sum().idxmax())
    # Nothing records whether TF32 was allowed, but a rate above float32's peak shows it.
    if precision == "float32" and products["tflop_per_s"].max() > model.peak_tflops(precision):
        precision = "tf32"
    rate, peak = flops / length_ns / 1000, model.peak_tflops(precision)
    covered = costed["time_ns"].sum() / max(activity.kernels["duration_ns"].sum(), 1)
    return Utilization(rate / peak, rate, peak, precision, min(float(covered), 1))
