"""Which ops are one kernel on a GPU. PyTorch takes every other op apart into these, as it does there."""

from __future__ import annotations

import torch

from . import gpu_only
from .native import library

# By the kernel in backend.cpp that they get in place of a launch.
_WITHOUT_LAUNCH = {
    "allocate": "empty.memory_format empty_strided",
    "change_layout": "as_strided view _reshape_alias unfold view_as_real view_as_complex resize_ is_set_to "
    "set_.source_Storage set_.source_Storage_storage_offset set_.source_Tensor",
    "copy": "copy_",
    "read_value": "_local_scalar_dense",
    "ignore": "record_stream",
}
# The CPU has no kernel of its own for these, and would take them apart.
_WHOLE_ON_A_GPU = (
    "convolution convolution_backward _fused_rms_norm _chunk_cat _chunk_cat.out split_with_sizes_copy.out _grouped_mm"
)
# And a GPU has none for these.
_APART_ON_A_GPU = "narrow_copy narrow_copy.out _stack _stack.out _fused_sdp_choice set_ _efficientzerotensor"


def register(op: str, kind: str) -> None:
    name, _, overload = op.partition(".")
    library.optap_cuda_register(f"aten::{name}".encode(), overload.encode(), kind.encode())


def _registered(key: str) -> set[str]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def install() -> None:
    gpu_only.install()
    over_lists = {op for op in _registered("CompositeExplicitAutograd") if op.startswith("_foreach_")}
    launches = _registered("CPU") | {op for op in over_lists if not op.endswith("out")} | {*_WHOLE_ON_A_GPU.split()}
    kinds = dict.fromkeys(launches - {*_APART_ON_A_GPU.split()}, "launch")
    kinds.update({op: kind for kind, ops in _WITHOUT_LAUNCH.items() for op in ops.split()})
    for op, kind in kinds.items():
        register(op, kind)
