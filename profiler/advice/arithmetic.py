"""Rules for ops that compute more slowly than the hardware can, as with a bad shape or dtype."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from optap.advice.costed_calls import CostedCalls
from optap.advice.findings import Finding, kernel_label, label, largest, listed, percent, sentences, took
from optap.advice.timeline import ProcessTimeline
from optap.frameworks.framework import Role
from optap.frameworks.ops import matcher
from optap.frameworks.tensors import OpArguments, dtype_bytes
from optap.query.grouping import first_known, matches, pick_text, sum_by
from optap.query.intervals import bounds
from optap.util.text import compact_shapes, format_bytes, plural

_FIXED_COST_NS = 5_000  # of a kernel, whatever its dtype
# How cuBLAS, cuDNN, CUTLASS and Tensile name their kernels, for traces without shapes.
_TF32_KERNEL = re.compile(r"tf32|tensorop_s1688(gemm|fprop|[dw]grad)(_optimized|_analytic)?_\d")
_FLOAT32_KERNEL = re.compile(r"sgemm|scudnn|f32f32_f32f32_f32|grad\w*_engine\w*<float|^Cijk_[A-Za-z]+_[A-Za-z]+_SB?_")
_FLOAT64_KERNEL = re.compile(r"dgemm|f64f64|tensorop_d884|^Cijk_[A-Za-z]+_[A-Za-z]+_DB?_")
_UNALIGNED_KERNEL = re.compile(r"tensorop\w*_(b?f16|[sh]16816)\w*_align[12]\b")
_SMALLEST_AXIS = 64  # padding a shorter one adds more work than it saves
_SHORTEST_JUDGED_NS = 30_000
_LEAST_FLOPS_PER_BYTE_ON_CPU = 10
_FEW_ROWS, _LEAST_WEIGHT_BYTES = 8, 1 << 20


def unaligned_shapes(timeline: ProcessTimeline, costed: CostedCalls) -> Iterator[Finding]:
    if not timeline.on_device:
        return
    groups, rows = costed.groups, costed.rows
    on_ascend = timeline.on_ascend
    axes = pd.Series([_odd_axis(group, on_ascend) for group in groups.to_dict("records")], dtype=int)
    # A misaligned product that runs as fast as an aligned one can be expected to needs no advice.
    expected_ns = groups["ideal_ns"] * (2 if timeline.model else 1.25) + _FIXED_COST_NS
    shares = (1 - expected_ns / groups["time_ns"]).clip(0, 0.5) * (axes > 0)
    by_name = matches(rows["name"], _UNALIGNED_KERNEL.search) & (rows["group"] < 0).to_numpy()
    gains_ns = np.where(
        by_name, (rows["duration_ns"] - _FIXED_COST_NS).clip(0) / 3, rows["duration_ns"] * costed.of_rows(shares)
    )
    if not gains_ns.any():
        return
    own = rows[gains_ns > 0]
    lost = sum_by(rows["group"], gains_ns, len(groups))
    if lost.any():
        worst, axis = groups.iloc[lost.argmax()], int(axes[int(lost.argmax())])
        multiple = _multiple(worst["dtype"], axis, on_ascend)
        example = (
            f"The worst is {_call(worst)}, where {axis} is not a multiple of {multiple}: {_rate(timeline, worst)}."
        )
        padding = f"Pad {axis} to {-(-axis // max(multiple, 64)) * max(multiple, 64)}"
    else:
        example = f"The library chose its kernel for unaligned operands, {kernel_label(own['name'].mode()[0])}."
        padding = "Pad the matrices' sizes to multiples of 64"
    yield Finding(
        "unaligned_shapes",
        "Matrix sizes are not aligned for the matrix units",
        f"{plural(len(own), 'kernel')} took {took(own['duration_ns'].sum())}. {example}",
        f"{padding}, in the layer that has it: often a vocabulary, a hidden size or a sequence length.",
        timeline.faster(rows, gains_ns),
        source=timeline.source(rows["op"], gains_ns),
    )


def _odd_axis(group: dict[Any, Any], on_ascend: bool) -> int:
    """The length of a row of either matrix, if that misaligns the next row; or 0."""
    if group["kind"] != "matmul" or dtype_bytes(group["dtype"]) > 2:
        return 0
    tensors = OpArguments(group["input_shapes"], group["input_dtypes"]).tensors()
    lengths = [tensor.shape[-1] for tensor in tensors if len(tensor.shape) > 1 and tensor.shape[-1] >= _SMALLEST_AXIS]
    return max((length for length in lengths if length % _multiple(group["dtype"], length, on_ascend)), default=0)


def _multiple(dtype: str, length: int, on_ascend: bool) -> int:
    """A GPU loads 16 bytes at a time. Ascend's cube takes tiles of 32, and long rows move best in lines of 512."""
    return (16 if not on_ascend else 512 if length > 1024 else 32) // max(1, dtype_bytes(dtype))


def under_roofline(timeline: ProcessTimeline, costed: CostedCalls) -> Iterator[Finding]:
    groups, rows = costed.groups, costed.rows
    # The best rate of a run may be that of data in the cache, so it takes a wider margin than the catalog's.
    # So does attention, whose softmax is not in the count.
    margins = np.where((groups["kind"] == "attention") | (timeline.model is None), 10, 5)
    slow = groups["time_ns"] > np.maximum(groups["ideal_ns"] * margins, _SHORTEST_JUDGED_NS)
    if timeline.on_cpu:
        slow &= groups["flops"] > _LEAST_FLOPS_PER_BYTE_ON_CPU * groups["bytes"]
    explained_ns = sum_by(rows["group"], timeline.claimed.within(*bounds(rows)), len(groups))
    slow &= explained_ns * 10 < groups["time_ns"] * groups["calls"]
    gains = (groups["time_ns"] - 2 * groups["ideal_ns"] - _FIXED_COST_NS) * groups["calls"]
    totals_ns = sum_by(rows["group"], rows["duration_ns"], len(groups))
    for name, own in groups[slow].groupby("name", observed=True):
        chosen = groups.index.isin(own.index)
        gains_ns = rows["duration_ns"] * costed.of_rows(gains / np.maximum(totals_ns, 1) * chosen)
        worst = own.iloc[gains[chosen].argmax()]
        yield Finding(
            "under_roofline",
            f"{label(name)} runs far below what the {'CPU' if timeline.on_cpu else 'device'} can do",
            f"{plural(int(own['calls'].sum()), 'call')} took {took(totals_ns[chosen].sum())}. "
            f"The worst is {_call(worst)}: {_rate(timeline, worst)}.",
            _roofline_remedy(worst, timeline.on_cpu),
            timeline.faster(rows, gains_ns),
            str(name),
            timeline.source(rows["op"], gains_ns),
            least_share=0.05 if timeline.on_cpu else 0.02,
        )


def _roofline_remedy(group: pd.Series[Any], on_cpu: bool) -> str:
    if on_cpu and dtype_bytes(group["dtype"]) == 2:
        return f"This CPU seems to have no fast {group['dtype']} arithmetic. Use float32."
    return {
        "elementwise": "That is typical of strided or transposed operands. Keep tensors in one layout, or let "
        "torch.compile fuse the op with its neighbours.",
        "convolution": "Try memory_format=torch.channels_last and channel counts that are multiples of 8"
        + ("." if on_cpu else ", and let the library choose its algorithm by timing (cudnn.benchmark = True)."),
        "attention": "Let scaled_dot_product_attention use its fastest kernel: 16-bit inputs, a head size of 64 or "
        "128, and is_causal in place of a mask.",
    }.get(group["kind"], "Make the operands contiguous, and merge thin or small products into one larger one.")


def wide_matmuls(timeline: ProcessTimeline, costed: CostedCalls) -> Iterator[Finding]:
    groups, rows, model = costed.groups, costed.rows, timeline.model
    unknown = (rows["group"] < 0).to_numpy() & timeline.on_device
    in_tf32 = matches(rows["name"], _TF32_KERNEL.search)
    names = first_known(pick_text(groups["name"], rows["group"]), rows["name"].reset_index(drop=True))
    # Whether 16 bits are faster on a CPU or an OpenCL device depends on the model.
    has_matrix_units = timeline.device is not None and timeline.device["runtime"] not in ("opencl", "other")
    for dtype, pattern in (("float64", _FLOAT64_KERNEL), ("float32", _FLOAT32_KERNEL)):
        chosen = costed.of_rows((groups["dtype"] == dtype) & (groups["kind"] != "elementwise")) > 0
        chosen |= unknown & (matches(rows["name"], pattern.search) | (in_tf32 & (dtype == "float32")))
        if not chosen.any() or (dtype == "float32" and not has_matrix_units):
            continue
        own = rows[chosen]
        gains_ns = (own["duration_ns"] - _FIXED_COST_NS).clip(0) / np.where(in_tf32[chosen], 3, 2)
        tf32_share = own["duration_ns"][in_tf32[chosen]].sum() / max(1, own["duration_ns"].sum())
        top = [f"{kernel_label(name)} ({took(ns)})" for name, ns in largest(names[chosen], own["duration_ns"], 2)]
        narrower = "float16" if dtype == "float32" else "float32"
        speedup = model.peak_tflops(narrower) / model.peak_tflops("tf32" if tf32_share > 0.5 else dtype) if model else 0
        yield Finding(
            f"{dtype}_matmul",
            f"Matrix products and convolutions run in {dtype}",
            sentences(
                f"{plural(len(own), 'kernel' if timeline.on_device else 'call')} took "
                f"{took(own['duration_ns'].sum())}, mostly in {listed(top)}.",
                tf32_share >= 0.05 and f"TF32 already covers {percent(tf32_share)} of that time.",
                model and speedup >= 1.5 and f"The {model.name}'s peak is {speedup:.0f} times as high in {narrower}.",
            ),
            _precision_remedy(timeline, dtype, tf32_share),
            timeline.faster(own, gains_ns),
            source=timeline.source(own["op"], gains_ns),
        )


def _precision_remedy(timeline: ProcessTimeline, dtype: str, tf32_share: float) -> str:
    if dtype == "float64":
        return "Unless the precision is needed, convert to float32. Tensors made from NumPy arrays are often float64."
    model = timeline.model
    if model and "bfloat16" not in model.tflops:
        return "Run the model under torch.autocast with float16, and a GradScaler for training. Check the accuracy."
    return sentences(
        "Run the model under torch.autocast with bfloat16, and check the accuracy.",
        model
        and "tf32" in model.tflops
        and model.vendor != "huawei"
        and tf32_share < 0.5
        and 'A smaller step is torch.set_float32_matmul_precision("high"), which allows TF32.',
    )


def weight_bound(timeline: ProcessTimeline, costed: CostedCalls) -> Iterator[Finding]:
    """A product with few rows takes as long as reading its weights does."""
    if not (timeline.steps["source"] == "decoding").any():
        return
    groups, rows = costed.groups, costed.rows
    widths = np.array([dtype_bytes(dtype) for dtype in groups["dtype"]])
    is_layer = matches(groups["name"], matcher(Role.LINEAR)) & (groups["bytes"] >= _LEAST_WEIGHT_BYTES)
    is_thin = is_layer & (widths > 1) & (groups["flops"] * widths <= 2 * _FEW_ROWS * groups["bytes"])
    own = rows[costed.of_rows(is_thin) > 0]
    if own.empty:
        return
    read_bytes, time_ns = int((groups["bytes"] * groups["calls"])[is_thin].sum()), int(own["duration_ns"].sum())
    largest_group = groups[is_thin].nlargest(1, "bytes").iloc[0]
    gains_ns = (own["duration_ns"] - _FIXED_COST_NS).clip(0) / 2
    yield Finding(
        "weight_bound",
        "Generating a token is limited by reading the weights",
        f"Products with {_FEW_ROWS} rows or fewer read {format_bytes(read_bytes // len(timeline.steps))} a step and "
        f"took {took(time_ns)}, at {read_bytes / max(time_ns, 1):,.1f} GB/s. The largest is {_call(largest_group)}.",
        "Halve the weights with a narrower dtype or by quantizing. Or generate several sequences in one batch, which "
        "reads the weights once for all of them.",
        timeline.faster(own, gains_ns),
        source=timeline.source(own["op"], gains_ns),
        least_share=0.1,
    )


def _call(group: pd.Series[Any]) -> str:
    return f"{label(group['name'])} on {group['dtype']} {label(compact_shapes(group['input_shapes']) or 'scalars')}"


def _rate(timeline: ProcessTimeline, group: pd.Series[Any]) -> str:
    per_ns = group["flops"] / group["time_ns"]
    if group["kind"] == "elementwise":
        rate = f"{group['bytes'] / group['time_ns']:,.1f} GB/s"
    else:
        rate = f"{per_ns / 1000:,.1f} TFLOP/s" if per_ns >= 1000 else f"{per_ns:,.1f} GFLOP/s"
    roof = f"the {timeline.model.name}'s roofline" if timeline.model else "the best rate that this run reached"
    return f"{rate}, {percent(group['ideal_ns'] / group['time_ns'])} of {roof}"
