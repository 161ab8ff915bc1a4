"""The work of a PyTorch op's kernel, from its recorded inputs.

Axes, pool and output sizes are not recorded. So a reduction's output is taken to be small, a softmax or norm to run
along the last axis, and pooling and upsampling to halve and double each spatial axis.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from functools import partial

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
from optap.frameworks.framework import Role
from optap.frameworks.ops import has_formula, has_role, op_cost
from optap.frameworks.pytorch_costs import base_name
from optap.frameworks.tensors import OpArguments, TensorSpec, dtype_bytes, special_tensors, total_bytes

Formula = Callable[[OpArguments], KernelWork]

_TRANSCENDENTAL = re.compile(r"exp|log(?!ical)|sin|cos|tan|erf|sigmoid|gelu|silu|^c?elu|mish|softplus|gamma")
_TENSORS_PER_LAUNCH = 64
_LONGEST_HELD_ROW = 2048  # a softmax keeps a row up to this long in registers, and reads a longer one again
_CHANNELS_AT_ONCE = 8
_NARROWEST_DENSE = 3  # a convolution with groups of fewer channels cannot use the matrix units


def op_work(name: str, shapes: str, dtypes: str, values: str | None) -> KernelWork | None:
    """None if the op has no formula, or its inputs do not settle the work. Raises MalformedInputs."""
    if special_tensors(dtypes):
        return None
    base = base_name(name)
    if formula := _FORMULAS.get(base):
        arguments = OpArguments(shapes, dtypes, values)
        work = settled(lambda: formula(arguments))
    elif not has_role(name, Role.WRAPPER) and (cost := op_cost(name, shapes, dtypes, values)):
        work = settled(partial(_FROM_COST[cost.kind], cost, base, OpArguments(shapes, dtypes, values)))
    else:
        return None
    return work._replace(allocates=0) if work and name.endswith("_") else work


def is_modelled(name: str) -> bool:
    """Given inputs that fit."""
    return base_name(name) in _FORMULAS or (not has_role(name, Role.WRAPPER) and has_formula(name))


def _counted(cost: Cost, arguments: OpArguments) -> KernelWork:
    return KernelWork(
        cost.kind, cost.dtype, cost.flops, cost.bytes, max(0, cost.bytes - total_bytes(arguments.tensors()))
    )


def _matmul(cost: Cost, name: str, arguments: OpArguments) -> KernelWork:
    at = int("add" in name)
    (m, k), right = (1, *arguments[at].shape)[-2:], arguments[at + 1].shape
    work = _counted(cost, arguments)
    if len(right) < 2:  # by a vector
        return work._replace(phases=2)
    return work._replace(product=Product(cost.flops // max(1, 2 * m * right[-1] * k), m, right[-1], k))


def _convolution(cost: Cost, name: str, arguments: OpArguments) -> KernelWork:
    """As a matrix product, between changes to and from the layout that the matrix units want."""
    backward = name.endswith("backward")
    weight, groups = arguments[1 + backward], arguments.values[8 + backward]
    work = _counted(cost, arguments)
    if backward:
        work = work._replace(allocates=arguments[1].bytes + weight.bytes)
    if groups > 1 and weight.shape[1] < _NARROWEST_DENSE:
        return work._replace(indexed=cost.flops // 16, phases=1 + backward)
    n, k = weight.shape[0] // groups, weight.elements // weight.shape[0]
    product = Product(groups, cost.flops // (2 * weight.elements), n, k)
    padded = cost.flops * max(weight.shape[1], _CHANNELS_AT_ONCE) // weight.shape[1]
    thin, phases = padded > cost.flops, 2 if backward else 1
    return work._replace(flops=padded, product=product, bytes=2 * cost.bytes, phases=phases, thin=thin)


def _attention(cost: Cost, name: str, arguments: OpArguments) -> KernelWork:
    backward, axis = name.endswith("backward"), -2 if name.startswith("_scaled") else -3
    query, key = arguments[backward], arguments[backward + 1]
    queries, depth = query.shape[axis], query.shape[-1]
    per_key = query.elements * (10 if backward else 4)
    keys = min(key.shape[axis], cost.flops // per_key + MASKED_KEYS)  # that an average query meets
    product = Product(query.elements // (queries * depth), queries, keys, depth)
    allocates = query.bytes + 2 * key.bytes * backward
    return KernelWork(
        cost.kind, cost.dtype, per_key * keys, cost.bytes, allocates, product, phases=3 if backward else 1
    )


def _elementwise(cost: Cost, name: str, arguments: OpArguments) -> KernelWork:
    work = _counted(cost, arguments)
    work = work._replace(flops=cost.flops * (TRANSCENDENTAL if _TRANSCENDENTAL.search(name) else SIMPLE))
    if name.startswith("_foreach"):
        return work._replace(phases=2 + len(arguments.lists()[0]) // _TENSORS_PER_LAUNCH)
    tensors = [tensor for tensor in arguments.tensors() if tensor.shape]
    # A copy that needs a kernel at all changes the layout or the dtype.
    mixed = len({(tensor.elements, tensor.dtype) for tensor in tensors if tensor.dtype != "bool"}) > 1
    if tensors and (mixed or name == "copy"):
        return work._replace(indexed=max(tensor.elements for tensor in tensors))
    return work


_FROM_COST = {"matmul": _matmul, "convolution": _convolution, "attention": _attention, "elementwise": _elementwise}


def _passes(
    kind: str, reads: int, writes: int, per_element: int = SIMPLE, *, indexed: float = 0, phases: int = 1, at: int = 0
) -> Formula:
    """For an op that reads and writes so many tensors the size of its argument `at`."""

    def formula(arguments: OpArguments) -> KernelWork:
        tensor = arguments[at]
        work = streaming(kind, [tensor] * reads, [tensor] * writes, per_element)
        return work._replace(
            allocates=tensor.bytes * bool(writes), indexed=int(indexed * tensor.elements), phases=phases
        )

    return formula


def _softmax(arguments: OpArguments, reads: int = 1) -> KernelWork:
    row = (1, *arguments[0].shape)[-1]
    is_long = row > _LONGEST_HELD_ROW
    indexed = 2 if is_long and row % 2 else 0.3  # rows of odd length cannot be loaded as vectors
    return _passes("softmax", reads + is_long, 1, NORMALIZING, indexed=indexed, phases=2)(arguments)


def _batch_norm(arguments: OpArguments, backward: bool = False) -> KernelWork:
    """cuDNN and MIOpen take all but bfloat16. PyTorch's own kernels give a channel to a core, which waits on memory."""
    work, image = _passes("normalization", 2 + 2 * backward, 1, NORMALIZING, phases=4)(arguments), arguments[0]
    if image.dtype != "bfloat16":
        return work
    indexed, phases = (7, 4) if backward else (3, 9)  # forward is three kernels
    return work._replace(indexed=indexed * image.elements, phases=phases, most_cores=image.shape[1])


def _concatenate(arguments: OpArguments) -> KernelWork:
    parts = arguments.tensors_at(0)
    return streaming("concatenate", parts, parts)._replace(indexed=sum(part.elements for part in parts) * 3 // 2)


def _resample(arguments: OpArguments, kind: str, factor: float) -> KernelWork:
    image = arguments[0]
    output = TensorSpec([math.ceil(image.elements * factor ** max(1, len(image.shape) - 2))], image.dtype)
    return streaming(kind, [image], [output])._replace(indexed=max(image.elements, output.elements))


def _select_rows(arguments: OpArguments) -> KernelWork:
    table, index = arguments[0], arguments[2]
    return gathering("gather", table, [index], index.elements * math.prod(table.shape[1:]))


def _gather(arguments: OpArguments) -> KernelWork:
    index = arguments[2]
    # An index as wide as its table is nearly always one column, expanded.
    expanded = len(index.shape) > 1 and index.shape[1:] == arguments[0].shape[1:]
    return gathering("gather", arguments[0], [] if expanded else [index], index.elements)


def _index(arguments: OpArguments, kind: str) -> KernelWork:
    source, indices = arguments[0], arguments.tensors_at(1)
    picks = max(index.elements for index in indices)
    axes = len(indices[0].shape) if indices[0].dtype == "bool" else len(indices)
    return gathering(kind, source, indices, picks * math.prod(source.shape[axes:]))


def _bags(arguments: OpArguments) -> KernelWork:
    table, index = arguments[0], arguments[1]
    work = gathering("gather", table, [index], index.elements * table.shape[1])
    return work._replace(bytes=work.bytes // 2)  # the rows are summed, not written


def _recurrent(arguments: OpArguments, products: int = 1) -> KernelWork:
    """One layer, whose time steps follow each other."""
    (length, batch, _), weights = arguments[0].shape, [arguments[1], arguments[2]]
    flops = 2 * products * length * batch * sum(weight.elements for weight in weights)
    work = KernelWork("matmul", weights[0].dtype, flops, products * (total_bytes(weights) + 2 * arguments[0].bytes))
    return work._replace(product=Product(1, batch, *weights[1].shape), phases=2 * products * length)


def _scatter(arguments: OpArguments) -> KernelWork:
    """Atomic, so each element costs more than a gather's."""
    elements = max(tensor.elements for at in (2, 3) for tensor in arguments.tensors_at(at))
    return gathering("scatter", arguments[0], [arguments[2]], elements)._replace(indexed=2 * elements)


def _pick_targets(arguments: OpArguments) -> KernelWork:
    return gathering("loss", arguments[0], [arguments[1]], arguments[1].elements)._replace(phases=4)


def _trace(arguments: OpArguments) -> KernelWork:
    rows, columns = arguments[0].shape
    return gathering("reduction", arguments[0], [], max(1, min(rows, columns)))


def _over_lists(arguments: OpArguments, kind: str, reads: int, writes: int, per_element: int = SIMPLE) -> KernelWork:
    tensors = arguments.tensors_at(0)
    work = streaming(kind, tensors * reads, tensors * writes, in_place=True)
    flops = per_element * sum(tensor.elements for tensor in tensors)
    return work._replace(flops=flops, phases=2 + len(tensors) // _TENSORS_PER_LAUNCH)


def _each_once(arguments: OpArguments, kind: str, inputs: slice, per_element: int = SIMPLE) -> KernelWork:
    """For a fused op that is handed its outputs."""
    return streaming(kind, arguments.tensors()[inputs], [], per_element)._replace(phases=2)


def _dropout(arguments: OpArguments) -> KernelWork:
    tensor = arguments[0]
    work = drawing(tensor, in_place=False)
    return work._replace(bytes=tensor.elements * (2 * dtype_bytes(tensor.dtype) + 1))


_BY_NAMES: dict[str, Formula] = {
    "_softmax _log_softmax _masked_softmax": _softmax,
    "_softmax_backward_data _log_softmax_backward_data": partial(_softmax, reads=2),
    "native_layer_norm _fused_rms_norm": _passes("normalization", 1, 1, NORMALIZING, indexed=0.5, phases=2),
    "native_layer_norm_backward _fused_rms_norm_backward": _passes(
        "normalization", 4, 1, 2 * NORMALIZING, indexed=0.5, phases=4
    ),
    "native_batch_norm _native_batch_norm_legit _batch_norm_with_update": _batch_norm,
    "native_batch_norm_backward batch_norm_backward": partial(_batch_norm, backward=True),
    "cudnn_batch_norm miopen_batch_norm native_group_norm": _passes("normalization", 2, 1, NORMALIZING, phases=4),
    "_native_batch_norm_legit_no_training _batch_norm_no_update": _passes("normalization", 1, 1, indexed=1),
    "cudnn_batch_norm_backward miopen_batch_norm_backward native_group_norm_backward": _passes(
        "normalization", 4, 1, NORMALIZING, phases=4
    ),
    "sum nansum mean prod max min amax amin aminmax argmax argmin all any norm linalg_vector_norm count_nonzero "
    "_is_all_true _is_any_true": _passes("reduction", 1, 0, phases=3),
    "var std var_mean std_mean logsumexp": _passes("reduction", 1, 0, TRANSCENDENTAL, phases=3),
    "equal": _passes("reduction", 2, 0, phases=4),
    "trace": _trace,
    "cumsum cumprod nonzero masked_select": _passes("scan", 1, 1, indexed=1, phases=3),
    "sort": _passes("sort", 8, 8, indexed=8, phases=8),
    "topk kthvalue median multinomial": _passes("sort", 4, 0, indexed=4, phases=8),
    "cat": _concatenate,
    "tril triu flip roll glu reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d pixel_shuffle "
    "pixel_unshuffle _prelu_kernel _transform_bias_rescale_qkv": _passes("elementwise", 1, 1, indexed=1),
    "glu_backward _prelu_kernel_backward reflection_pad1d_backward reflection_pad2d_backward "
    "replication_pad1d_backward replication_pad2d_backward": _passes("elementwise", 2, 1, indexed=1, at=1),
    "arange linspace eye": lambda arguments: KernelWork("elementwise", "int64", 0, 8),
    "index_select": _select_rows,
    "gather": _gather,
    "_embedding_bag _embedding_bag_forward_only": _bags,
    "mkldnn_rnn_layer": _recurrent,
    "mkldnn_rnn_layer_backward": partial(_recurrent, products=2),
    "index _unsafe_index": partial(_index, kind="gather"),
    "_index_put_impl": partial(_index, kind="scatter"),
    "scatter scatter_add scatter_reduce index_add index_copy index_fill": _scatter,
    "embedding_dense_backward": _passes("scatter", 2, 1, indexed=1, phases=12),
    "max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d "
    "adaptive_max_pool2d": partial(_resample, kind="pooling", factor=0.5),
    "max_pool2d_with_indices_backward max_pool3d_with_indices_backward avg_pool2d_backward avg_pool3d_backward "
    "_adaptive_avg_pool2d_backward adaptive_max_pool2d_backward": _passes("pooling", 1, 1, indexed=2, phases=2, at=1),
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d "
    "upsample_bicubic2d upsample_trilinear3d": partial(_resample, kind="resampling", factor=2),
    "upsample_nearest2d_backward upsample_bilinear2d_backward": partial(_resample, kind="resampling", factor=0.5),
    "nll_loss_forward nll_loss2d_forward": _pick_targets,
    "nll_loss_backward nll_loss2d_backward": _passes("loss", 0, 1, phases=3, at=1),
    "mse_loss smooth_l1_loss huber_loss binary_cross_entropy": _passes("loss", 3, 1, phases=4),
    "mse_loss_backward smooth_l1_loss_backward huber_loss_backward binary_cross_entropy_backward": _passes(
        "loss", 2, 1, indexed=1, at=1
    ),
    "bernoulli uniform normal random exponential geometric cauchy log_normal": lambda arguments: drawing(arguments[0]),
    "native_dropout": _dropout,
    "_foreach_norm _foreach_max": partial(_over_lists, kind="reduction", reads=1, writes=0),
    "_amp_foreach_non_finite_check_and_unscale": partial(_over_lists, kind="elementwise", reads=1, writes=1),
    "_fused_adam _fused_adamw": partial(_over_lists, kind="optimizer", reads=4, writes=3, per_element=TRANSCENDENTAL),
    "_fused_sgd _fused_adagrad": partial(_over_lists, kind="optimizer", reads=3, writes=2),
    # vLLM's own kernels
    "_C::rms_norm": _passes("normalization", 1, 1, NORMALIZING, phases=2),
    "_C::fused_add_rms_norm": _passes("normalization", 2, 2, NORMALIZING, phases=2),
    "_C::rotary_embedding": _passes("elementwise", 1, 1, indexed=1, phases=2, at=1),
    "_C::silu_and_mul _C::gelu_and_mul _C::gelu_tanh_and_mul": partial(
        _each_once, kind="elementwise", inputs=slice(2), per_element=TRANSCENDENTAL
    ),
    "_C::static_scaled_fp8_quant _C::dynamic_scaled_fp8_quant": partial(
        _each_once, kind="elementwise", inputs=slice(2)
    ),
    "_C_cache_ops::reshape_and_cache _C_cache_ops::reshape_and_cache_flash": _passes("scatter", 2, 2, phases=2),
}
_FORMULAS = {name: formula for names, formula in _BY_NAMES.items() for name in names.split()}
