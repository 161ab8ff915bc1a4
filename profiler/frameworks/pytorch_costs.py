"""The cost formulas of PyTorch's operators."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from optap.frameworks.costs import Cost, cost_or_none
from optap.frameworks.tensors import OpArguments, TensorSpec, dtype_bytes, special_tensors, total_bytes

Formula = Callable[[OpArguments], Cost]


def base_name(name: str) -> str:
    """What an operator shares with its in-place variant: `add` for `aten::add_`."""
    return name.removeprefix("aten::").removesuffix("_")


def cost(name: str, shapes: str, dtypes: str, values: str | None) -> Cost | None:
    if (formula := _formula(name)) is None:
        return None
    arguments = OpArguments(shapes, dtypes, values)
    if not (kinds := special_tensors(dtypes)):
        return cost_or_none(lambda: formula(arguments))
    left_at = _SPARSE_PRODUCTS.get(base_name(name)) if kinds == {"Sparse"} else None
    return None if left_at is None else cost_or_none(lambda: _sparse_product(arguments, left_at))


def has_formula(name: str) -> bool:
    return _formula(name) is not None


def is_product(name: str) -> bool:
    return base_name(name) in _FORMULAS or name == "aten::_sparse_sparse_matmul"


def values_matter(name: str) -> bool:
    return "conv" in name or "attention" in name


def _matmul(arguments: OpArguments, left_at: int = 0, bias_at: int | None = None, transposed: bool = False) -> Cost:
    left, right = arguments[left_at], arguments[left_at + 1]
    *left_batch, rows, inner = (1, *left.shape)
    right_shape = right.shape[::-1] if transposed else right.shape
    *right_batch, right_inner, columns = right_shape if len(right_shape) > 1 else (*right_shape, 1)
    if inner != right_inner:
        raise ValueError("the matrices do not fit")
    outputs = math.prod(np.broadcast_shapes(tuple(left_batch), tuple(right_batch))) * rows * columns
    bias = [] if bias_at is None else arguments.tensors_at(bias_at)
    # Products of 8-bit operands come out wider: int32, or as a rule a 16-bit float.
    output_width = 4 if left.dtype == "int8" else max(2, dtype_bytes(left.dtype))
    return Cost("matmul", left.dtype, 2 * outputs * inner, total_bytes([left, right, *bias]) + outputs * output_width)


def _sparse_product(arguments: OpArguments, left_at: int) -> Cost:
    """Each stored value meets a row or a column of the dense operand."""
    (left, left_values), (right, right_values) = arguments.stored_at(left_at), arguments.stored_at(left_at + 1)
    *batch, rows, _ = left.shape
    columns = right.shape[-1] if len(right.shape) > 1 else 1
    values, dense, width = (left_values, right, columns) if right_values is None else (right_values, left, rows)
    if values is None or None not in (left_values, right_values):
        raise ValueError("the work depends on where the values are")
    elements = values + min(dense.elements, values * width) + math.prod(batch) * rows * columns
    return Cost("sparse", left.dtype, 2 * values * width, elements * dtype_bytes(left.dtype))


def _convolution(arguments: OpArguments) -> Cost:
    image, weight = arguments[0], arguments[1]
    stride, padding, dilation, transposed, output_padding, groups = arguments.values[3:9]
    batch, _channels, *sizes = image.shape
    kernel_size = weight.shape[2:]
    # One number stands for every axis.
    settings = [each * len(sizes) if len(each) == 1 else each for each in (stride, padding, dilation, output_padding)]
    positions = batch
    for size, width, step, pad, spacing, extra in zip(sizes, kernel_size, *settings, strict=True):
        reach = spacing * (width - 1) + 1
        positions *= (size - 1) * step - 2 * pad + reach + extra if transposed else (size + 2 * pad - reach) // step + 1
    output = TensorSpec([positions, weight.shape[1] * groups if transposed else weight.shape[0]], image.dtype)
    flops = 2 * weight.elements * (batch * math.prod(sizes) if transposed else positions)
    return Cost("convolution", image.dtype, flops, total_bytes([image, weight, *arguments.tensors_at(2), output]))


def _convolution_backward(arguments: OpArguments) -> Cost:
    gradient, image, weight = arguments[0], arguments[1], arguments[2]
    for_image, for_weight, _for_bias = map(bool, arguments.values[10])
    batch, _channels, *sizes = (image if arguments.flag(7) else gradient).shape
    passes = for_image + for_weight
    flops = passes * 2 * weight.elements * batch * math.prod(sizes)
    # Either gradient reads one of the two and writes something the size of the other.
    return Cost("convolution", image.dtype, flops, gradient.bytes + passes * (image.bytes + weight.bytes))


def _attention(arguments: OpArguments, causal_at: int, backward: bool = False, heads_last: bool = False) -> Cost:
    query, key, value = (arguments[position + backward] for position in range(3))
    if heads_last and len(query.shape) != 4:
        raise ValueError("sequences of several lengths are packed together")
    queries, keys = (tensor.shape[-3 if heads_last else -2] for tensor in (query, key))
    depth, value_depth = query.shape[-1], value.shape[-1]
    pairs = queries * keys
    if arguments.flag(causal_at):
        square = min(queries, keys)
        # The kernels that take heads last align the mask with the last key, the others with the first.
        unmasked = (keys - square) * square if heads_last else (queries - square) * keys
        pairs = square * (square + 1) // 2 + unmasked
    heads = query.elements // (queries * depth)
    output = TensorSpec([heads, queries, value_depth], query.dtype)
    # Backward computes the scores again, then the gradients of query, key, scores and value.
    per_pair = 3 * depth + 2 * value_depth if backward else depth + value_depth
    moved = total_bytes([query, key, value, output]) * (2 if backward else 1)
    return Cost("attention", query.dtype, 2 * heads * pairs * per_pair, moved)


def _elementwise(arguments: OpArguments, name: str, in_place: bool) -> Cost:
    inputs = arguments.tensors()
    return _elementwise_of(inputs[: _OPERANDS.get(name)], name, in_place)


def _foreach(arguments: OpArguments, name: str, in_place: bool) -> Cost:
    costs = [_elementwise_of(inputs, name, in_place) for inputs in zip(*arguments.lists(), strict=True)]
    return costs[0]._replace(flops=sum(each.flops for each in costs), bytes=sum(each.bytes for each in costs))


def _elementwise_of(inputs: Sequence[TensorSpec], name: str, in_place: bool) -> Cost:
    # A Python number arrives as a float64 tensor with no axes, and does not widen the result.
    widest = max(inputs, key=lambda tensor: (bool(tensor.shape), dtype_bytes(tensor.dtype)))
    dtype = inputs[0].dtype if in_place else widest.dtype
    shape = np.broadcast_shapes(*(tuple(tensor.shape) for tensor in inputs))
    output = TensorSpec(shape, "bool" if name in _COMPARISONS and not in_place else dtype)
    if name in _OVERWRITING:
        return Cost("elementwise", dtype, 0, total_bytes([*inputs[1:], output]))
    return Cost("elementwise", dtype, output.elements, total_bytes([*inputs, output]))


_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "logical_and", "logical_or", "logical_not", "logical_xor"}
_OVERWRITING = {"copy", "fill", "zero"}
# The most tensors that each op reads. One more than that is an `out` argument.
_OPERANDS = {
    name: count
    for count, names in {
        1: "abs neg sign sqrt rsqrt reciprocal exp exp2 expm1 log log2 log1p sin cos tanh erf sigmoid floor ceil round "
        "relu gelu silu elu mish softplus leaky_relu hardtanh hardswish hardsigmoid threshold bitwise_not logical_not "
        "log10 tan asin acos atan sinh cosh asinh acosh atanh erfc erfinv lgamma digamma logit trunc frac sgn signbit "
        "isnan isinf isneginf isposinf nan_to_num celu hardshrink softshrink log_sigmoid_forward zero",
        2: "fmod fmax fmin atan2 hypot copysign xlogy logaddexp bitwise_xor logit_backward log_sigmoid_backward "
        "add sub rsub mul div pow remainder floor_divide maximum minimum clamp_min clamp_max bitwise_and bitwise_or "
        "eq ne lt le gt ge logical_and logical_or logical_xor copy fill threshold_backward gelu_backward silu_backward "
        "elu_backward mish_backward softplus_backward sigmoid_backward tanh_backward leaky_relu_backward "
        "hardtanh_backward hardswish_backward hardsigmoid_backward native_dropout_backward _masked_scale "
        "hardshrink_backward softshrink_backward bitwise_left_shift bitwise_right_shift heaviside",
        3: "addcmul addcdiv lerp where clamp masked_fill",
    }.items()
    for name in names.split()
}
ELEMENTWISE = tuple(_OPERANDS)


def _attentions(name: str, causal_at: int, backward_causal_at: int, heads_last: bool = False) -> dict[str, Formula]:
    formula = partial(_attention, heads_last=heads_last)
    backward = f"{name.removesuffix('_forward')}_backward"
    return {
        name: partial(formula, causal_at=causal_at),
        backward: partial(formula, causal_at=backward_causal_at, backward=True),
    }


_FORMULAS: dict[str, Formula] = {
    **dict.fromkeys(["mm", "bmm", "mv", "dot", "matmul", "_int_mm", "_scaled_mm"], _matmul),
    **dict.fromkeys(["addmm", "baddbmm", "addmv", "_addmm_activation"], partial(_matmul, left_at=1, bias_at=0)),
    "linear": partial(_matmul, bias_at=2, transposed=True),
    **dict.fromkeys(["convolution", "_convolution", "convolution_overrideable"], _convolution),
    "convolution_backward": _convolution_backward,
    "scaled_dot_product_attention": partial(_attention, causal_at=5),
    **_attentions("_scaled_dot_product_flash_attention", 4, 11),
    **_attentions("_scaled_dot_product_flash_attention_for_cpu", 4, 7),
    **_attentions("_scaled_dot_product_efficient_attention", 6, 11),
    **_attentions("_scaled_dot_product_cudnn_attention", 6, 14),
    **_attentions("_scaled_dot_product_fused_attention_overrideable", 5, 13),
    **_attentions("_flash_attention_forward", 8, 11, heads_last=True),
    **_attentions("_efficient_attention_forward", 9, 14, heads_last=True),
}

# Where the left operand is.
_SPARSE_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "baddbmm": 1, "addmv": 1}


def _formula(op: str) -> Formula | None:
    namespace, _, name = op.partition("::")
    if namespace != "aten":
        return None
    base = name.removesuffix("_")
    each = base.removeprefix("_foreach_")
    if each in _OPERANDS:
        return partial(_elementwise if each == base else _foreach, name=each, in_place=base != name)
    return _FORMULAS.get(base)
