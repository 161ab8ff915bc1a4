"""Recurrent layers as cuDNN runs them: a launch for each layer, where PyTorch alone would make several a time step."""

from __future__ import annotations

import functools
import json
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from .graphs import Capture
from .native import as_op, emulating, keep, launching

_library = torch.library.Library("aten", "IMPL")


def _launch_layers(
    kernel: str, sequence: torch.Size, dtype: torch.dtype, steps: int, weights: list[torch.Size]
) -> None:
    """The cost model knows a layer by the name of the CPU's kernel."""
    matrices = [weight for weight in weights if len(weight) == 2 and weight[0] == weights[0][0]]  # no projection
    batch, dtypes = sequence[:-1].numel() // steps, [str(dtype).removeprefix("torch.")] * 3
    for of_input, of_state in zip(matrices[::2], matrices[1::2]):
        shapes = [[steps, batch, of_input[1]], of_input, of_state]
        with launching(kernel, functools.partial("{}\n{}\n".format, json.dumps(shapes), json.dumps(dtypes))):
            pass


def _to_device(results: Any, device: torch.device) -> tuple[Any, ...]:
    moved = [torch.ones(x.shape, dtype=x.dtype, device=device) if x.is_meta else x.detach().to(device) for x in results]
    return tuple(map(keep, moved))


class _Layers(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, run: Any, place: str, steps: int, weights: list[Tensor], *tensors: Tensor) -> Any:
        sequence = tensors[0]
        context.layers = (sequence.shape, sequence.dtype, steps, [weight.shape for weight in weights])
        _launch_layers("aten::mkldnn_rnn_layer", *context.layers)
        with emulating(), torch.enable_grad():
            context.inputs = [tensor.detach().to(place).requires_grad_() for tensor in tensors]
            context.outputs = run(context.inputs)
            results = _to_device(context.outputs, sequence.device)
        if any(context.needs_input_grad):  # cuDNN keeps every gate's value for the backward pass
            gates = sum(weight.size(0) for weight in weights if weight.dim() == 2) // 2
            context.save_for_backward(sequence, results[0], sequence.new_empty(*sequence.shape[:-1], gates))
        return results

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        with as_op(b"aten::_cudnn_rnn_backward"):
            _launch_layers("aten::mkldnn_rnn_layer_backward", *context.layers)
            with emulating():
                found = context.inputs
                if not found[0].is_meta:
                    given = [gradient.cpu() for gradient in gradients]
                    found = torch.autograd.grad(context.outputs, found, given, retain_graph=True)
                return None, None, None, None, *_to_device(found, gradients[0].device)


def _run(op: Any, place: str, *arguments: Any) -> Any:
    if Capture.current:
        raise NotImplementedError("optap cannot simulate a recurrent layer inside a CUDA graph")
    is_packed = op._overloadname == "data"
    sequence, weights = arguments[0], arguments[2 + is_packed]
    steps = len(arguments[1]) if is_packed else sequence.size(int(arguments[-1]))
    leaves, layout = tree_flatten(arguments)
    places = [at for at, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and leaf.is_cuda]
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled() else sequence.dtype

    def run(tensors: list[Tensor]) -> Any:
        if place == "meta":  # whose own kernels would go through every time step in Python
            states, directions = tensors[1 : len(tensors) - len(weights)], 1 + arguments[-1 if is_packed else -2]
            return [states[0].new_empty(*sequence.shape[:-1], directions * states[0].size(-1)), *states]
        replaced = dict(zip(places, tensors))
        return op(*tree_unflatten([replaced.get(at, leaf) for at, leaf in enumerate(leaves)], layout))

    return _Layers.apply(run, place, steps, weights, *(leaves[at].to(dtype) for at in places))


def install(computes: bool) -> None:
    torch.nn.RNNBase.flatten_parameters = lambda _: None
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        for overload in ("input", "data"):
            op = getattr(getattr(torch.ops.aten, name), overload)
            for key in ("AutogradCUDA", "CUDA"):
                _library.impl(op, functools.partial(_run, op, "cpu" if computes else "meta"), key)
