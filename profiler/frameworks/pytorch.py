"""The names that PyTorch, and optap's probe for it, give to ops and ranges."""

from __future__ import annotations

import re

from optap.frameworks import pytorch_costs
from optap.frameworks.framework import Framework, Role

STEP_PREFIX = "ProfilerStep#"  # which trace viewers know too
# On the stack of a thread that waits: in a collective, for a loader's workers, and for the ranks that it started.
COLLECTIVES_FILE = "torch/distributed/distributed_c10d.py"
LOADER_FOLDER, SPAWN_FOLDER = "torch/utils/data/", "torch/multiprocessing/"


def _aten(names: str) -> str:
    return f"aten::({'|'.join(names.split())})$"


_BACKWARD = r"autograd::engine|.*Backward\d*$"
_FETCH = r"enumerate\(DataLoader\)"
_WORKER_BATCH = "DataLoader worker: batch$"

PYTORCH = Framework(
    roles={
        Role.OPERATOR: r"(?!(autograd|profiler|prim|c10d|_c10d_functional\w*)::)\w+::\w+$",
        Role.BUILT_IN: "aten::",
        Role.LAYER: r"CompiledFunction$|\w*DataParallel\.forward$|quantized::|\w+::\w*(attention|attn|gemm)|"
        + _aten(
            r"(bi)?linear matmul b?mm addmm baddbmm einsum _?conv(olution|_transpose\dd|\dd) embedding(_bag)? "
            r"\w*(batch|layer|group|instance|rms)_norm (lstm|gru|rnn_tanh|rnn_relu)(_cell)? "
            "_transformer_encoder_layer_fwd"
        ),
        Role.LINEAR: _aten("mm addmm"),
        Role.MAY_MULTIPLY: r"aten::\w*(conv|mm|matmul|linear|attention|rnn|lstm|gru|transformer)",
        Role.CPU_PRODUCT: _aten("mm addmm bmm baddbmm convolution convolution_backward"),
        Role.WRAPPER: _aten("linear matmul scaled_dot_product_attention"),
        Role.SPARSE: _aten("_nnz sparse_dim _sparse_addmm"),
        Role.IN_PLACE: _aten(r"(?!(detach|requires_grad|(un)?squeeze)_)\w*[^_]_"),
        Role.ELEMENTWISE: _aten(" ".join(f"{name}_?" for name in pytorch_costs.ELEMENTWISE)),
        Role.TRANSCENDENTAL: r".*[:_](a?(sin|cos|tan)h?|exp(2|m1)?|log(2|10|1p)?|erfc?|sigmoid|[gs]?elu|silu|mish|"
        r"soft\w+)(_|$)",
        Role.NO_DATA: _aten(
            "view reshape (un)?flatten t transpose permute expand (un)?squeeze slice select narrow split chunk unbind "
            "as_strided detach empty"
        ),
        Role.ALLOCATION: "aten::(empty|new_empty|resize_|zeros|ones|full|clone|contiguous|_to_copy|to$)|empty_tensor$",
        Role.ELEMENT: _aten("select"),
        Role.COPY: _aten("to _to_copy copy_"),
        Role.ITEM: _aten("item _local_scalar_dense"),
        Role.ITEM_COPY: _aten("_local_scalar_dense"),
        Role.TO_ARRAY: _aten("resolve_neg"),
        Role.CONDITION: _aten("is_nonzero"),
        Role.DATA_DEPENDENT: _aten("nonzero nonzero_numpy where index index_put_ masked_select _unique2"),
        Role.STEP: r"ProfilerStep($|\s*#)",
        Role.ANNOTATION: r".*#|execute_(\d+_)?context_\d|step\[\w+ ",  # with the labels that serving.py reads
        Role.FETCH: _FETCH,
        Role.FETCH_FROM_WORKERS: f"{_FETCH}.*MultiProcessing",
        Role.WORKER_BATCH: _WORKER_BATCH,
        Role.BACKWARD: _BACKWARD,
        Role.BACKWARD_TASK: "autograd::engine::",
        Role.FIRST_GRADIENT: _aten("ones_like"),
        Role.OPTIMIZER_STEP: r"Optimizer\.step#",
        Role.COLLECTIVE: "_?c10d|gloo:|mpi:|record_param_comms",
        Role.COLLECTIVE_CALL: "c10d::",
        Role.DATA_PARALLEL: "DistributedDataParallel",
        Role.BUFFER_PACKING: _aten("(un)?flatten_dense_tensors"),
        Role.GRADIENT_COPY: ".*copy_bucket_to_grad",
        Role.COMPILING: r"torch\.compile: compiling$|.* \(dynamo_timed\)$",  # the second is torch.profiler's
        Role.GENERATED_FILE: r".*/(\w\w)/c\1\w{49}\.py$",
        Role.CACHE_LOOKUP: "TorchDynamo Cache Lookup$",
        Role.COMPILED: "Torch-Compiled Region|CompiledFunction(Backward)?$",
        Role.GENERATED: r"(cpp|triton_[a-z]+)_(fused_\w*)?\d+( \(\d+\))?$",
    },
    phases={
        "data": f"{_FETCH}|{_WORKER_BATCH}|aten::pin_memory$",
        # DDP and FSDP finish their work in callbacks, after the last node.
        "backward": rf"{_BACKWARD}|torch\W+distributed\W.*reducer::|FSDP::\w*post_backward",
        "optimizer": r"Optimizer\.(step|zero_grad)#",
    },
    step_number=re.compile(r"ProfilerStep\s*#\s*([0-9]{1,18})"),
    compiled_version=re.compile(r"Torch-Compiled Region: (\d+)/(\d{1,9})"),
    compiled_region=re.compile(r"Torch-Compiled Region: (\S+)"),
    serial_number=re.compile(r", (seq|op_id) = \d+|(?<=^ProfilerStep)#\d+$"),
    backward_prefix="autograd::engine::evaluate_function: ",
    cost=pytorch_costs.cost,
    has_formula=pytorch_costs.has_formula,
    is_product=pytorch_costs.is_product,
    values_matter=pytorch_costs.values_matter,
)
