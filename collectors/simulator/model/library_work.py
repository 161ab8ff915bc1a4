"""The work of the ops that other libraries add to PyTorch: vLLM, SGLang, AITER, FBGEMM, and Inductor's kernels."""

from __future__ import annotations

import re
from functools import partial

from optap.collectors.simulator.model.work import (
    NORMALIZING,
    SIMPLE,
    TRANSCENDENTAL,
    Formula,
    KernelWork,
    passes,
    streaming,
)
from optap.frameworks.tensors import OpArguments, dtype_bytes, total_bytes

# Made by replay/missing_inputs.py. Their inputs are the rows looked up, as one matrix, the output and the tables.
LOOKUP, LOOKUP_BACKWARD = "fbgemm::pooled_lookup", "fbgemm::pooled_lookup_backward"

_GENERATED = re.compile(r"triton_(poi|red|per)_")  # its templates multiply matrices
_CACHE_LINE = 128  # a row at a random address wastes about one
_OFTEN = 16  # rows that are read so many times on average come from the cache about half of the time
_SORTING_BYTES = 220  # for each index: a radix sort's passes over it and its position, and counting the runs


def _each_once(arguments: OpArguments, kind: str, inputs: slice = slice(None), per_element: int = SIMPLE) -> KernelWork:
    """For a fused op that is handed its outputs."""
    return streaming(kind, arguments.tensors()[inputs], [], per_element)._replace(phases=2)


def _generated(arguments: OpArguments) -> KernelWork:
    """It is handed its outputs too, and one that has a single large tensor updates it in place."""
    work = streaming("fused", arguments.tensors(), [], TRANSCENDENTAL)
    return work._replace(bytes=max(work.bytes, 2 * max(tensor.bytes for tensor in arguments.tensors())))


def _lookup(arguments: OpArguments, backward: bool = False) -> KernelWork:
    """Backward sorts the indices, reads a row of the gradient for each, and is taken to update half as many rows."""
    rows, pooled, tables = arguments[0], arguments[1], arguments[2]
    count, width = rows.shape
    is_hot = rows.bytes > _OFTEN * tables.bytes
    moved = (rows.bytes + count * _CACHE_LINE) // (1 + is_hot) + pooled.bytes
    if backward:
        moved += count * (width * dtype_bytes(pooled.dtype) + _SORTING_BYTES)
    return KernelWork("gather", pooled.dtype, SIMPLE * rows.elements, moved, pooled.bytes, phases=30 if backward else 4)


def _quantize(arguments: OpArguments, to_bytes: bool) -> KernelWork:
    tensor = arguments[0]
    output = tensor._replace(dtype="uint8" if to_bytes else "float32")
    return streaming("elementwise", [tensor] * (1 + to_bytes), [output])._replace(indexed=tensor.elements // 4)


def _regroup(arguments: OpArguments) -> KernelWork:
    """Moves lists of several lengths, once it has summed those."""
    work = streaming("gather", arguments.tensors(), arguments.tensors())
    return work._replace(indexed=total_bytes(arguments.tensors()) // 4, phases=14)


_BY_NAMES: dict[str, Formula] = {
    "_C::rms_norm sgl_kernel::rmsnorm": passes("normalization", 1, 1, NORMALIZING, phases=2),
    "_C::fused_add_rms_norm aiter::add_rmsnorm sgl_kernel::fused_add_rmsnorm": passes(
        "normalization", 2, 2, NORMALIZING, phases=2
    ),
    "_C::rotary_embedding sgl_kernel::rotary_embedding": passes("elementwise", 1, 1, indexed=1, phases=2, at=1),
    "_C::silu_and_mul _C::gelu_and_mul _C::gelu_tanh_and_mul sgl_kernel::silu_and_mul": partial(
        _each_once, kind="elementwise", inputs=slice(2), per_element=TRANSCENDENTAL
    ),
    "_C::static_scaled_fp8_quant _C::dynamic_scaled_fp8_quant": partial(
        _each_once, kind="elementwise", inputs=slice(2)
    ),
    "_C_cache_ops::reshape_and_cache _C_cache_ops::reshape_and_cache_flash": passes("scatter", 2, 2, phases=2),
    LOOKUP: _lookup,
    LOOKUP_BACKWARD: partial(_lookup, backward=True),
    "fbgemm::FloatToFP8RowwiseQuantized fbgemm::FloatToFused8BitRowwiseQuantized fbgemm::FloatToHFP8Quantized": partial(
        _quantize, to_bytes=True
    ),
    "fbgemm::FP8RowwiseQuantizedToFloat fbgemm::Fused8BitRowwiseQuantizedToFloat fbgemm::HFP8QuantizedToFloat": partial(
        _quantize, to_bytes=False
    ),
    "fbgemm::permute_2D_sparse_data fbgemm::permute_1D_sparse_data fbgemm::permute_sparse_features "
    "fbgemm::block_bucketize_sparse_features": _regroup,
    "fbgemm::permute_pooled_embs fbgemm::permute_pooled_embs_auto_grad": passes("gather", 1, 1),
    "fbgemm::asynchronous_complete_cumsum fbgemm::asynchronous_inclusive_cumsum": (passes("scan", 1, 1, phases=5)),
    "fbgemm::bounds_check_indices": passes("reduction", 1, 0, indexed=2, phases=3, at=1),
}
FORMULAS = {name: formula for names, formula in _BY_NAMES.items() for name in names.split()}


def by_pattern(name: str) -> Formula | None:
    if _GENERATED.match(name):
        return _generated
    return FORMULAS["fbgemm::permute_pooled_embs"] if "::PermutePooledEmbsFunction" in name else None
