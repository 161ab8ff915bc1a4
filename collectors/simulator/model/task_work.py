"""The work of a task that states its own type, inputs and outputs, as Ascend's do."""

from __future__ import annotations

import math
import re

from optap.collectors.simulator.model.work import (
    MASKED_KEYS,
    NORMALIZING,
    SIMPLE,
    TRANSCENDENTAL,
    KernelWork,
    Product,
    drawing,
    gathering,
    settled,
    streaming,
)
from optap.frameworks.costs import Cost
from optap.frameworks.kernel_costs import is_tiled, kernel_cost
from optap.frameworks.tensors import OpArguments, TensorSpec, total_bytes

# Types that pass over their tensors: the kind, FLOPs per element, how often the data moves, and phases.
_STREAMING = {
    r"TransData|Transpose": ("layout", SIMPLE, 2, 2),
    r"Concat|Pack|Split|Pad|Tile|BroadcastTo|Tri[lu]|Range|OneHot|Assign|Reverse": ("layout", SIMPLE, 1, 1),
    r"Foreach\w+|SwiGlu|Rotary\w+|ApplyRotaryPosEmb|AddN|LpNormUpdate": ("elementwise", SIMPLE, 1, 1),
    r"Sin|Cos|Erf|Pows|Softplus|(Fast)?Gelu|Swish|Silu|Sigmoid|Tanh": ("elementwise", TRANSCENDENTAL, 1, 1),
    r"Apply(Adam\w*|Momentum|GradientDescent)": ("optimizer", TRANSCENDENTAL, 1, 2),
    r"Reduce[A-Z][a-z]+|LpNorm(Reduce)?|ArgM(ax|in)(WithValue)?|BNTrainingReduce|Trace": ("reduction", SIMPLE, 1, 3),
    r"(Inplace)?(Add)?(Layer|Rms|Group|Batch)Norm\w*|BNTraining\w+|BNInfer": ("normalization", NORMALIZING, 1, 2),
    r"(Log|ScaledMasked)?Softmax": ("softmax", NORMALIZING, 1, 2),
    r"(Adaptive)?(Max|Avg)Pool\w*": ("pooling", 4 * NORMALIZING, 4, 4),
    r"NLLLoss|MseLoss|CrossEntropyLoss": ("loss", SIMPLE, 1, 4),
    r"NonZero|Cumsum|TopK": ("scan", NORMALIZING, 1, 3),
}
_GATHERING = r"Gather(Elements|Nd)?|Index|Embedding|(Strided)?Slice|AsStrided"
_VARIANT = r"(Grad)?(V\d)?D?"
_SLOWER_WITH_DROPOUT = 2  # the vector cores, which apply the mask, then hold the cube cores up


def task_work(op_type: str, shapes: str, dtypes: str, output_shapes: str, output_dtypes: str) -> KernelWork | None:
    """None if the type has no formula, or the shapes do not settle the work. Raises MalformedInputs."""
    cost = kernel_cost(op_type, shapes, dtypes, output_shapes, output_dtypes)
    inputs, outputs = OpArguments(shapes, dtypes), OpArguments(output_shapes, output_dtypes)
    return settled(lambda: _work(op_type, inputs, outputs, cost))


def _work(op_type: str, inputs: OpArguments, outputs: OpArguments, cost: Cost | None) -> KernelWork:
    for pattern, (kind, per_element, moves, phases) in _STREAMING.items():
        if re.fullmatch(f"({pattern}){_VARIANT}", op_type):
            most = 1 if kind == "pooling" else None  # the shapes of its masks count bits and padding
            read, written = inputs.tensors()[:most], outputs.tensors()[:most]
            if kind == "optimizer" and not written:  # it updates all in place but the gradient
                written = [tensor for tensor in read if tensor.shape == read[0].shape][1:]
            work = streaming(kind, read, written, per_element)
            return work._replace(bytes=work.bytes * moves, phases=phases)
    if cost and cost.kind == "elementwise":
        return KernelWork(cost.kind, cost.dtype, SIMPLE * cost.flops, cost.bytes)
    if cost and cost.kind == "matmul":
        m, n = _matrix_size(outputs[0])
        product = Product(outputs[0].elements // (m * n), m, n, cost.flops // (2 * outputs[0].elements))
        return KernelWork(cost.kind, cost.dtype, cost.flops, cost.bytes, product=product)
    if cost:
        weight = outputs[0] if op_type.endswith("Filter") else inputs[1]
        n = weight.shape[1] * weight.shape[2] if is_tiled(weight) else weight.shape[0]
        product = Product(1, cost.flops // (2 * weight.elements), n, weight.elements // n)
        return KernelWork(cost.kind, cost.dtype, cost.flops, cost.bytes, product=product)
    if re.fullmatch(f"({_GATHERING}){_VARIANT}", op_type):
        return gathering("gather", inputs[0], [], outputs[0].elements)
    if op_type.startswith("DSA"):
        return drawing(outputs[0])._replace(numbers=outputs[0].elements * (8 if op_type.endswith("BitMask") else 1))
    if op_type in ("FlashAttentionScore", "FlashAttentionScoreGrad"):
        return _attention(inputs, outputs, backward=op_type.endswith("Grad"))
    raise LookupError(op_type)


def _matrix_size(matrix: TensorSpec) -> tuple[int, int]:
    if is_tiled(matrix):
        columns, rows, tile_rows, tile_columns = matrix.shape[-4:]
        return rows * tile_rows, columns * tile_columns
    rows, columns = matrix.shape[-2:]
    return rows, columns


def _attention(inputs: OpArguments, outputs: OpArguments, backward: bool) -> KernelWork:
    """The layout is not recorded, so the longest axis but the last is taken for the sequence.

    A square mask of flags is taken to be causal, and the kernel skips the blocks that it hides.
    """
    query, key = inputs[0], inputs[1]
    if len(query.shape) not in (3, 4):
        raise ValueError("another layout")
    axis = max(range(len(query.shape) - 1), key=query.shape.__getitem__)
    queries, keys = query.shape[axis], key.shape[axis]
    depth = query.shape[-1] if len(query.shape) == 4 else math.gcd(query.shape[-1], 128)
    masks = [tensor.shape[-2:] for tensor in inputs.tensors() if tensor.dtype in ("bool", "uint8")]
    if queries == keys and any(len(mask) == 2 and mask[0] == mask[1] for mask in masks):
        keys = min(keys, keys // 2 + MASKED_KEYS)
    flops = (10 if backward else 4) * query.elements * keys
    # The dropout mask is the one flat tensor of bits.
    if any(tensor.dtype == "uint8" and len(tensor.shape) == 1 for tensor in inputs.tensors()):
        flops *= _SLOWER_WITH_DROPOUT
    product = Product(query.elements // (queries * depth), queries, keys, depth)
    return KernelWork(
        "attention", query.dtype, flops, total_bytes(inputs.tensors() + outputs.tensors()), product=product
    )
