"""Model FLOPs utilization: the FLOPs of a step's matrix products, against what the device could do in that time."""

from __future__ import annotations

import warnings
from typing import NamedTuple

from optap.analysis.activity import ProcessActivity
from optap.analysis.rates import flop_summary
from optap.errors import OptapWarning
from optap.frameworks.framework import Role
from optap.frameworks.ops import matcher
from optap.query.filters import Filter
from optap.query.grouping import matches, pick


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
    known_ns = max(costed["time_ns"].sum(), products["time_ns"].sum() + _not_products_ns(activity))
    covered = known_ns / max(activity.kernels["duration_ns"].sum(), 1)
    return Utilization(rate / peak, rate, peak, precision, min(float(covered), 1))


def _not_products_ns(activity: ProcessActivity) -> int:
    """The time of kernels that are known to add nothing: a built-in op launched them, and no product is around it."""
    tree, kernels = activity.tree, activity.kernels
    is_plain = matches(tree.ops["name"], matcher(Role.BUILT_IN)) & (
        tree.nearest(matches(tree.ops["name"], matcher(Role.MAY_MULTIPLY))) < 0
    )
    return int(kernels["duration_ns"][pick(is_plain, kernels["op"], 0) > 0].sum())
