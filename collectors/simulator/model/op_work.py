"""The work of a PyTorch op's kernel, from its recorded inputs.

Axes, pool and output sizes are not recorded. So a reduction's output is taken to be small, a softmax or norm to run
along the last axis, and pooling and upsampling to halve and double each spatial axis.
"""

from __future__ import annotations

import math
import re
from functools import partial

from optap.collectors.simulator.model import library_work, product_work
from optap.collectors.simulator.model.npu_ops import as_aten
from optap.collectors.simulator.model.work import (
    NORMALIZING,
    SIMPLE,
    TRANSCENDENTAL,
    Formula,
    KernelWork,
    counted,
    drawing,
    gathering,
    passes,
    settled,
    streaming,
)
from optap.frameworks.costs import Cost
from optap.frameworks.framework import Role
from optap.frameworks.ops import has_formula, has_role, op_cost
from optap.frameworks.pytorch_costs import base_name
from optap.frameworks.tensors import OpArguments, TensorSpec, dtype_bytes, special_tensors

_TRANSCENDENTAL = re.compile(r"exp|log(?!ical)|sin|cos|tan|erf|sigmoid|gelu|silu|^c?elu|mish|softplus|gamma")
_TENSORS_PER_LAUNCH = 64
_LONGEST_HELD_ROW = 2048  # a softmax keeps a row up to this long in registers, and reads a longer one again
_NORMALIZED_AT_ONCE = 512  # a layer norm gives each row a block of threads that could take so many elements
_CHUNK, _CHUNK_STEP = 65536, 2048  # an op on lists gives each block a chunk, which it passes over in steps


def op_work(name: str, shapes: str, dtypes: str, values: str | None) -> KernelWork | None:
    """None if the op has no formula, or its inputs do not settle the work. Raises MalformedInputs."""
    if special_tensors(dtypes):
        return None
    name, shapes, dtypes, values = as_aten((name, shapes, dtypes, values))
    base = base_name(name)
    if formula := _FORMULAS.get(base) or library_work.by_pattern(name):
        arguments = OpArguments(shapes, dtypes, values)
        work = settled(lambda: formula(arguments))
    elif not has_role(name, Role.WRAPPER) and (cost := op_cost(name, shapes, dtypes, values)):
        work = settled(partial(_FROM_COST[cost.kind], cost, base, OpArguments(shapes, dtypes, values)))
    else:
        return None
    return work._replace(allocates=0) if work and name.endswith("_") else work


def is_modelled(name: str) -> bool:
    """Given inputs that fit."""
    has_own = base_name(name) in _FORMULAS or library_work.by_pattern(name) is not None
    return has_own or (not has_role(name, Role.WRAPPER) and has_formula(name))


def _elementwise(cost: Cost, name: str, arguments: OpArguments) -> KernelWork:
    work = counted(cost, arguments)
    work = work._replace(flops=cost.flops * (TRANSCENDENTAL if _TRANSCENDENTAL.search(name) else SIMPLE))
    if name.startswith("_foreach"):
        return _in_chunks(work, arguments.lists()[0])
    tensors = [tensor for tensor in arguments.tensors() if tensor.shape]
    # A copy that needs a kernel at all changes the layout or the dtype.
    mixed = len({(tensor.elements, tensor.dtype) for tensor in tensors if tensor.dtype != "bool"}) > 1
    if tensors and (mixed or name == "copy"):
        return work._replace(indexed=max(tensor.elements for tensor in tensors), round_trips=2)
    return work


def _in_chunks(work: KernelWork, tensors: list[TensorSpec]) -> KernelWork:
    launches = 1 + len(tensors) // _TENSORS_PER_LAUNCH
    steps = min(_CHUNK, max(tensor.elements for tensor in tensors)) // _CHUNK_STEP
    return work._replace(phases=launches, round_trips=launches * (1 + steps))


_FROM_COST = {
    "matmul": product_work.matmul,
    "convolution": product_work.convolution,
    "attention": product_work.attention,
    "elementwise": _elementwise,
}


def _softmax(arguments: OpArguments, reads: int = 1) -> KernelWork:
    row = (1, *arguments[0].shape)[-1]
    is_long = row > _LONGEST_HELD_ROW
    indexed = 2 if is_long and row % 2 else 0.3  # rows of odd length cannot be loaded as vectors
    return passes("softmax", reads + is_long, 1, NORMALIZING, indexed=indexed, phases=2)(arguments)


def _layer_norm(arguments: OpArguments) -> KernelWork:
    tensor, row = arguments[0], (1, *arguments[0].shape)[-1]
    threads = tensor.elements // max(1, row) * max(row, _NORMALIZED_AT_ONCE)
    work = passes("normalization", 1, 1, NORMALIZING, phases=2)(arguments)
    return work._replace(indexed=2 * threads if row % 4 else threads // 2)  # only whole vectors get the fused kernel


def _batch_norm(arguments: OpArguments, backward: bool = False) -> KernelWork:
    """cuDNN and MIOpen take all but bfloat16. PyTorch's own kernels give a channel to a core, which waits on memory."""
    work, image = passes("normalization", 2 + 2 * backward, 1, NORMALIZING, phases=4)(arguments), arguments[0]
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


def _index_put(arguments: OpArguments) -> KernelWork:
    """PyTorch's traces leave the indices out, but there is at least one for each value."""
    if arguments.tensors_at(1):
        return _index(arguments, "scatter")
    values = arguments[2]
    return gathering("scatter", arguments[0], [], values.elements)._replace(indexed=2 * values.elements)


def _bags_backward(arguments: OpArguments) -> KernelWork:
    gradient, index = arguments[0], arguments[1]
    return gathering("scatter", gradient, [index], index.elements * gradient.shape[1])._replace(phases=20)


def _sample_grid(arguments: OpArguments, backward: bool = False) -> KernelWork:
    image, grid = arguments[backward], arguments[backward + 1]
    outputs = image.shape[1] * grid.elements // grid.shape[-1]
    return gathering("resampling", image, [grid], outputs)._replace(indexed=outputs * (8 if backward else 2))


def _bags(arguments: OpArguments) -> KernelWork:
    table, index = arguments[0], arguments[1]
    work = gathering("gather", table, [index], index.elements * table.shape[1])
    return work._replace(bytes=work.bytes // 2)  # the rows are summed, not written


def _scatter(arguments: OpArguments) -> KernelWork:
    """Atomic, so each element costs more than a gather's."""
    elements = max(tensor.elements for at in (2, 3) for tensor in arguments.tensors_at(at))
    return gathering("scatter", arguments[0], [arguments[2]], elements)._replace(indexed=2 * elements)


def _pick_targets(arguments: OpArguments) -> KernelWork:
    return gathering("loss", arguments[0], [arguments[1]], arguments[1].elements)._replace(phases=4)


def _align(arguments: OpArguments, at: int = 0) -> KernelWork:
    """CTC's time steps follow each other. Backward also writes a gradient for every class."""
    scores = arguments[at]
    return passes("loss", 1, at, phases=3, at=at)(arguments)._replace(round_trips=2 * scores.shape[0])


def _trace(arguments: OpArguments) -> KernelWork:
    rows, columns = arguments[0].shape
    return gathering("reduction", arguments[0], [], max(1, min(rows, columns)))


def _over_lists(arguments: OpArguments, kind: str, reads: int, writes: int, per_element: int = SIMPLE) -> KernelWork:
    tensors = arguments.tensors_at(0)
    work = streaming(kind, tensors * reads, tensors * writes, in_place=True)
    flops = per_element * sum(tensor.elements for tensor in tensors)
    return _in_chunks(work._replace(flops=flops), tensors)


def _dropout(arguments: OpArguments) -> KernelWork:
    tensor = arguments[0]
    work = drawing(tensor, in_place=False)
    return work._replace(bytes=tensor.elements * (2 * dtype_bytes(tensor.dtype) + 1))


_BY_NAMES: dict[str, Formula] = {
    "_softmax _log_softmax _masked_softmax": _softmax,
    "_masked_softmax_backward _softmax_backward_data _log_softmax_backward_data": partial(_softmax, reads=2),
    "native_layer_norm _fused_rms_norm": _layer_norm,
    "native_layer_norm_backward _fused_rms_norm_backward": passes(
        "normalization", 4, 1, 2 * NORMALIZING, indexed=0.5, phases=4
    ),
    "native_batch_norm _native_batch_norm_legit _batch_norm_with_update": _batch_norm,
    "native_batch_norm_backward batch_norm_backward": partial(_batch_norm, backward=True),
    "cudnn_batch_norm miopen_batch_norm native_group_norm": passes("normalization", 2, 1, NORMALIZING, phases=4),
    "_native_batch_norm_legit_no_training _batch_norm_no_update batch_norm_elemt": passes(
        "normalization", 1, 1, indexed=1
    ),
    "cudnn_batch_norm_backward miopen_batch_norm_backward native_group_norm_backward": passes(
        "normalization", 4, 1, NORMALIZING, phases=4
    ),
    "sum nansum mean prod max min amax amin aminmax argmax argmin all any norm linalg_vector_norm count_nonzero "
    "_is_all_true _is_any_true": passes("reduction", 1, 0, phases=3),
    "var std var_mean std_mean logsumexp": passes("reduction", 1, 0, TRANSCENDENTAL, phases=3),
    "equal": passes("reduction", 2, 0, phases=4),
    "trace": _trace,
    "cumsum cumprod nonzero masked_select masked_scatter unique_consecutive repeat_interleave": passes(
        "scan", 1, 1, indexed=1, phases=3
    ),
    "sort _unique2 unique_dim": passes("sort", 8, 8, indexed=8, phases=8),
    "topk kthvalue median multinomial": passes("sort", 4, 0, indexed=4, phases=8),
    "cat _chunk_cat": _concatenate,
    "split_with_sizes_copy": passes("layout", 1, 1, phases=2),
    "tril triu flip roll glu reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d pixel_shuffle "
    "pixel_unshuffle _prelu_kernel _transform_bias_rescale_qkv channel_shuffle col2im unfold_backward "
    "reflection_pad3d replication_pad3d isin bucketize polar complex angle": passes("elementwise", 1, 1, indexed=1),
    "glu_backward _prelu_kernel_backward reflection_pad1d_backward reflection_pad2d_backward "
    "replication_pad1d_backward replication_pad2d_backward": passes("elementwise", 2, 1, indexed=1, at=1),
    "arange linspace logspace eye randperm": lambda arguments: KernelWork("elementwise", "int64", 0, 8),
    "index_select": _select_rows,
    "gather": _gather,
    "_embedding_bag _embedding_bag_forward_only": _bags,
    "_embedding_bag_backward _embedding_bag_dense_backward": _bags_backward,
    "_grouped_mm": product_work.grouped_matmul,
    "mkldnn_rnn_layer": product_work.recurrent_layer,
    "mkldnn_rnn_layer_backward": partial(product_work.recurrent_layer, products=2),
    "_cudnn_rnn": partial(product_work.recurrent_network, state_at=4),
    "miopen_rnn": partial(product_work.recurrent_network, state_at=3),
    "_cudnn_rnn_backward miopen_rnn_backward": partial(product_work.recurrent_network, state_at=4, products=2),
    "_thnn_fused_lstm_cell _thnn_fused_gru_cell": passes("elementwise", 2, 2, TRANSCENDENTAL),
    "_thnn_fused_lstm_cell_backward_impl": passes("elementwise", 2, 1, TRANSCENDENTAL, phases=4, at=4),
    "_thnn_fused_gru_cell_backward": passes("elementwise", 1, 1, TRANSCENDENTAL, phases=6, at=1),
    "grid_sampler_2d grid_sampler_3d cudnn_grid_sampler": _sample_grid,
    "grid_sampler_2d_backward grid_sampler_3d_backward": partial(_sample_grid, backward=True),
    "_weight_norm_interface": passes("normalization", 2, 1, phases=2),
    "_weight_norm_interface_backward": passes("normalization", 4, 1, phases=2),
    "_fft_r2c _fft_c2r _fft_c2c": passes("transform", 2, 2, NORMALIZING, phases=3),
    "_amp_update_scale": lambda arguments: KernelWork("elementwise", "float32", 0, 12),
    "batch_norm_stats batch_norm_update_stats histc bincount": passes("reduction", 1, 0, NORMALIZING, phases=3),
    "batch_norm_gather_stats batch_norm_gather_stats_with_counts": passes("reduction", 2, 0, phases=2, at=1),
    "_ctc_loss _cudnn_ctc_loss": _align,
    "_ctc_loss_backward": partial(_align, at=1),
    "batch_norm_backward_reduce": passes("reduction", 2, 0, NORMALIZING, phases=3),
    "batch_norm_backward_elemt": passes("normalization", 2, 1, indexed=1),
    "index _unsafe_index": partial(_index, kind="gather"),
    "_index_put_impl": _index_put,
    "scatter scatter_add scatter_reduce index_add index_copy index_fill": _scatter,
    "embedding_dense_backward": passes("scatter", 2, 1, indexed=1, phases=12),
    "max_pool2d_with_indices max_pool3d_with_indices avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d "
    "adaptive_max_pool2d": partial(_resample, kind="pooling", factor=0.5),
    "max_pool2d_with_indices_backward max_pool3d_with_indices_backward avg_pool2d_backward avg_pool3d_backward "
    "_adaptive_avg_pool2d_backward adaptive_max_pool2d_backward": passes("pooling", 1, 1, indexed=2, phases=2, at=1),
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d "
    "upsample_bicubic2d upsample_trilinear3d _upsample_nearest_exact1d _upsample_nearest_exact2d "
    "_upsample_nearest_exact3d _upsample_bilinear2d_aa _upsample_bicubic2d_aa": partial(
        _resample, kind="resampling", factor=2
    ),
    "upsample_nearest2d_backward upsample_bilinear2d_backward upsample_nearest1d_backward "
    "upsample_nearest3d_backward upsample_linear1d_backward upsample_bicubic2d_backward "
    "upsample_trilinear3d_backward _upsample_nearest_exact2d_backward": partial(
        _resample, kind="resampling", factor=0.5
    ),
    "nll_loss_forward nll_loss2d_forward": _pick_targets,
    "nll_loss_backward nll_loss2d_backward": passes("loss", 0, 1, phases=3, at=1),
    "mse_loss smooth_l1_loss huber_loss binary_cross_entropy": passes("loss", 3, 1, phases=4),
    "mse_loss_backward smooth_l1_loss_backward huber_loss_backward binary_cross_entropy_backward": passes(
        "loss", 2, 1, indexed=1, at=1
    ),
    "bernoulli uniform normal random exponential geometric cauchy log_normal": lambda arguments: drawing(arguments[0]),
    "native_dropout _fused_dropout": _dropout,
    "_foreach_norm _foreach_max _foreach_powsum": partial(_over_lists, kind="reduction", reads=1, writes=0),
    "_amp_foreach_non_finite_check_and_unscale _foreach_clone": partial(
        _over_lists, kind="elementwise", reads=1, writes=1
    ),
    "_fused_adam _fused_adamw": partial(_over_lists, kind="optimizer", reads=4, writes=3, per_element=TRANSCENDENTAL),
    "_fused_sgd _fused_adagrad": partial(_over_lists, kind="optimizer", reads=3, writes=2),
}
_FORMULAS = {name: formula for names, formula in _BY_NAMES.items() for name in names.split()} | library_work.FORMULAS
