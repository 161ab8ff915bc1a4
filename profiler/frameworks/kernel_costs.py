"""The cost of a kernel that states its own type, inputs and outputs, as Ascend's do.

Shapes are as the device laid them out, so a tiled layout's padding counts as work.
"""

from __future__ import annotations

import math
import re

import numpy as np

from optap.frameworks.costs import Cost, cost_or_none
from optap.frameworks.tensors import OpArguments, TensorSpec, total_bytes

_MATMUL = re.compile(r"(Batch)?MatMul(V\d)?")
_MOVING = {"Cast", "TensorMove", "Fill", "ZerosLike", "OnesLike"}
_ELEMENTWISE = re.compile(
    r"(Add|Adds|Sub|Mul|Muls|Div|RealDiv|Neg|Abs|Exp|Log|Sqrt|Rsqrt|Square|Reciprocal|Pow|Maximum|Minimum|Axpy|Addcmul"
    r"|Addcdiv|Lerp|Select|MaskedFill|ClipByValue|Equal|NotEqual|(Less|Greater)(Equal)?|Logical(And|Or|Not)|Relu"
    r"|(Fast)?Gelu|Swish|Silu|Sigmoid|Tanh|DropOutDoMask)(Grad)?(V\d)?|Foreach(Add|Sub|Mul|Div|Sqrt|Lerp)\w*"
)


def kernel_cost(
    op_type: str | None, shapes: str | None, dtypes: str | None, output_shapes: str | None, output_dtypes: str | None
) -> Cost | None:
    """None if the type has no formula, or the shapes do not determine its cost. Raises MalformedInputs."""
    if op_type is None or shapes is None or dtypes is None or output_shapes is None or output_dtypes is None:
        return None
    inputs, outputs = OpArguments(shapes, dtypes), OpArguments(output_shapes, output_dtypes)
    return cost_or_none(lambda: _cost(op_type, inputs, outputs))


def _cost(op_type: str, inputs: OpArguments, outputs: OpArguments) -> Cost:
    moved = total_bytes(inputs.tensors() + outputs.tensors())
    if _MATMUL.fullmatch(op_type):
        return Cost("matmul", inputs[0].dtype, _matmul_flops(inputs[0], inputs[1], outputs[0]), moved)
    if op_type == "Conv2D":
        return _convolution(inputs[1], outputs[0], moved)
    if op_type == "Conv2DBackpropInput":
        return _convolution(inputs[1], inputs[2], moved)
    if op_type == "Conv2DBackpropFilter":
        return _convolution(outputs[0], inputs[2], moved)
    if op_type in _MOVING:
        written_only = op_type.endswith("Like")
        return Cost("elementwise", outputs[0].dtype, 0, outputs[0].bytes if written_only else moved)
    if _ELEMENTWISE.fullmatch(op_type):
        return Cost("elementwise", inputs[0].dtype, sum(tensor.elements for tensor in outputs.tensors()), moved)
    raise LookupError(op_type)


def _matmul_flops(left: TensorSpec, right: TensorSpec, output: TensorSpec) -> int:
    """Whether an operand is transposed is not recorded, but (m k)(k n) / (m n) is k squared either way."""
    tensors = (left, right, output)
    sizes = [math.prod(tensor.shape[-2:]) for tensor in tensors]
    if not _batches_fit(*tensors):
        sizes = [math.prod(tensor.shape[-4:] if is_tiled(tensor) else tensor.shape[-2:]) for tensor in tensors]
    inner = math.isqrt(sizes[0] * sizes[1] // sizes[2])
    if inner * inner * sizes[2] != sizes[0] * sizes[1]:
        raise ValueError("the matrices do not fit")
    return 2 * output.elements * inner


def _batches_fit(left: TensorSpec, right: TensorSpec, output: TensorSpec) -> bool:
    try:
        return np.broadcast_shapes(tuple(left.shape[:-2]), tuple(right.shape[:-2])) == tuple(output.shape[:-2])
    except ValueError:
        return False


def is_tiled(tensor: TensorSpec) -> bool:
    """FRACTAL_NZ stores a matrix as a grid of tiles with 16 rows."""
    return len(tensor.shape) >= 4 and tensor.shape[-2] == 16 and tensor.shape[-1] in (8, 16, 32)


def _convolution(weight: TensorSpec, features: TensorSpec, moved: int) -> Cost:
    """`features` is the forward pass's output, or its gradient, as NCHW or NC1HWC0."""
    batch, channels, height, width, *tile = features.shape
    if not tile and channels != weight.shape[0]:
        raise ValueError("another layout")
    return Cost("convolution", features.dtype, 2 * batch * height * width * weight.elements, moved)
