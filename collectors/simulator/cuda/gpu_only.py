"""Fused ops that only a GPU has: when attention uses them, and what they compute, for the CPU."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

aten: Any = torch.ops.aten
_library = torch.library.Library("aten", "IMPL")
_HALVES = (torch.float16, torch.bfloat16)
_DEEPEST_FLASH = 256


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """Chooses as PyTorch does on CUDA: flash, else the memory-efficient kernel, else plain ops."""
    flags: Any = torch.backends.cuda
    inputs, depth = (query, key, value), query.size(-1)
    can_fuse = all(
        tensor.dim() == 4 and tensor.stride(-1) == 1 and tensor.size(0) == query.size(0) for tensor in inputs
    )
    can_fuse = can_fuse and query.dtype == key.dtype == value.dtype and key.numel() > 0
    if (
        can_fuse
        and (flags.flash_sdp_enabled() or flags.cudnn_sdp_enabled())
        and query.dtype in _HALVES
        and attn_mask is None
        and depth == value.size(-1) <= _DEEPEST_FLASH
        and (enable_gqa or query.size(1) == key.size(1))
        and not (is_causal and query.size(2) != key.size(2))
    ):
        return aten._scaled_dot_product_flash_attention(*inputs, dropout_p, is_causal, scale=scale)[0]
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, query.new_full((), -torch.inf))
    if (
        can_fuse
        and flags.mem_efficient_sdp_enabled()
        and query.dtype in (*_HALVES, torch.float32)
        and depth * query.element_size() % 16 == 0
        and query.size(1) == key.size(1)
    ):
        bias = None if attn_mask is None else attn_mask.expand(*query.shape[:3], key.size(2))
        for_backward = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        fused = aten._scaled_dot_product_efficient_attention
        return fused(*inputs, bias, for_backward, dropout_p, is_causal, scale=scale)[0]
    unfused = aten._scaled_dot_product_attention_math
    return unfused(*inputs, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]


class _Attention:
    """In float32. The backward pass works the weights out again, and draws the same dropout from the seed."""

    def __init__(self, inputs: Any, bias: Any, dropout: float, is_causal: bool, scale: Any, seed: Tensor) -> None:
        self.inputs, self.scale = inputs, inputs[0].size(-1) ** -0.5 if scale is None else scale
        heads = inputs[0].size(1)
        self.query, self.key, self.value = (x.float().repeat_interleave(heads // x.size(1), 1) for x in inputs)
        scores = self.query @ self.key.mT * self.scale + (0 if bias is None else bias)
        if is_causal:
            scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
        self.log_sum, self.weights = scores.logsumexp(-1), aten._safe_softmax(scores, -1)
        self.kept: Any = 1
        if dropout:
            draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(seed.view(-1)[0])))
            self.kept = (draws >= dropout) / max(1 - dropout, 1e-9)

    def forward(self) -> Tensor:
        """Laid out with the heads inside the tokens, as the fused kernels do."""
        output: Tensor = (self.weights * self.kept @ self.value).to(self.inputs[0].dtype)
        return output.transpose(1, 2).contiguous().transpose(1, 2)

    def backward(self, gradient: Tensor) -> list[Tensor]:
        """Of the query, key, value and bias."""
        of_weights = gradient.float() @ self.value.mT * self.kept
        of_scores = self.weights * (of_weights - (of_weights * self.weights).sum(-1, keepdim=True))
        of_value = (self.weights * self.kept).mT @ gradient.float()
        found = (of_scores @ self.key * self.scale, of_scores.mT @ self.query * self.scale, of_value)
        summed = [of.unflatten(1, (x.size(1), -1)).sum(2) for of, x in zip(found, self.inputs)]
        return [*(torch.empty_like(x).copy_(of) for of, x in zip(summed, self.inputs)), of_scores.to(gradient.dtype)]


def _flash(
    q: Tensor, k: Tensor, v: Tensor, dropout: float = 0, causal: bool = False, *_: Any, scale: Any = None
) -> Any:
    seed = torch.randint(1 << 62, (2,))
    attention = _Attention((q, k, v), None, dropout, causal, scale, seed)
    unused = (torch.zeros((), dtype=torch.int64), q.new_empty(0))
    return attention.forward(), attention.log_sum, None, None, q.size(2), k.size(2), seed, *unused


def _flash_backward(gradient: Tensor, *saved: Any, scale: Any = None) -> Any:
    dropout, causal, seed = saved[9:12]
    return tuple(_Attention(saved[:3], None, dropout, causal, scale, seed).backward(gradient)[:3])


def _efficient(
    q: Tensor, k: Tensor, v: Tensor, bias: Any, _: bool, dropout: float = 0, causal: bool = False, *, scale: Any = None
) -> Any:
    seed = torch.randint(1 << 62, ())
    attention = _Attention((q, k, v), bias, dropout, causal, scale, seed)
    return attention.forward(), attention.log_sum, seed, torch.zeros_like(seed)


def _efficient_backward(gradient: Tensor, *saved: Any, scale: Any = None) -> Any:
    bias, _, _, seed, _, dropout, wanted = saved[3:10]
    causal = any(saved[10:])  # left out if it has its default
    *found, of_bias = _Attention(saved[:3], bias, dropout, causal, scale, seed).backward(gradient)
    return *found, of_bias if wanted[3] else None


def _rms_norm_backward(*arguments: Any) -> Any:
    return torch._decomp.decomposition_table[aten._fused_rms_norm_backward.default](*arguments)


def _lstm_cell(of_input: Tensor, of_state: Tensor, cell: Tensor, *biases: Tensor | None) -> Any:
    gates = sum((bias for bias in biases if bias is not None), of_input + of_state).chunk(4, 1)
    enter, forget, new, leave = gates[0].sigmoid(), gates[1].sigmoid(), gates[2].tanh(), gates[3].sigmoid()
    cell = forget * cell + enter * new
    return leave * cell.tanh(), cell, torch.cat([enter, forget, new, leave], 1)


def _lstm_cell_backward(of_state: Any, of_cell: Any, before: Tensor, after: Tensor, gates: Tensor, biased: bool) -> Any:
    (enter, forget, new, leave), squashed = gates.chunk(4, 1), after.tanh()
    of_state, of_cell = (0 if gradient is None else gradient for gradient in (of_state, of_cell))
    of_cell = of_cell + of_state * leave * (1 - squashed**2)
    parts = [of_cell * new * enter * (1 - enter), of_cell * before * forget * (1 - forget)]
    of_gates = torch.cat([*parts, of_cell * enter * (1 - new**2), of_state * squashed * leave * (1 - leave)], 1)
    return of_gates, of_cell * forget, of_gates.sum(0) if biased else None


def _gru_cell(of_input: Tensor, of_state: Tensor, state: Tensor, input_bias: Any = None, state_bias: Any = None) -> Any:
    if input_bias is not None:
        of_input, of_state = of_input + input_bias, of_state + state_bias
    x, h = of_input.chunk(3, 1), of_state.chunk(3, 1)
    reset, update = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    new = (x[2] + reset * h[2]).tanh()
    return new + update * (state - new), torch.cat([reset, update, new, state, h[2]], 1)


def _gru_cell_backward(gradient: Tensor, saved: Tensor, biased: bool) -> Any:
    reset, update, new, state, hidden = saved.chunk(5, 1)
    of_new = gradient * (1 - update) * (1 - new**2)
    shared = [of_new * hidden * reset * (1 - reset), gradient * (state - new) * update * (1 - update)]
    both = torch.cat([*shared, of_new], 1), torch.cat([*shared, of_new * reset], 1)
    return *both, gradient * update, *(gates.sum(0) if biased else None for gates in both)


def _but_channels(image: Tensor) -> list[int]:
    return [0, *range(2, image.dim())]


def _by_channel(image: Tensor, *values: Any) -> list[Any]:
    """A weight that is left out counts as one."""
    return [1 if value is None else value.view(-1, *[1] * (image.dim() - 2)) for value in values]


def _norm_statistics(image: Tensor, epsilon: float) -> Any:
    variance, mean = torch.var_mean(image.float(), _but_channels(image), correction=0)
    return mean, (variance + epsilon).rsqrt()


def _norm_of_all_ranks(_: Tensor, means: Tensor, inverses: Tensor, *rest: Any) -> Any:
    running_mean, running_variance, momentum, epsilon, counts = rest
    total = counts.sum()
    mean = counts.float() @ means / total
    variance = counts.float() @ (inverses**-2 - epsilon + (means - mean) ** 2) / total
    for running, value in ((running_mean, mean), (running_variance, variance * total / (total - 1))):
        if running is not None:
            running.lerp_(value.to(running.dtype), momentum)
    return mean, (variance + epsilon).rsqrt()


def _normalize(image: Tensor, weight: Any, bias: Any, mean: Tensor, inverse: Tensor, _: float) -> Tensor:
    weight, mean, inverse, shift = _by_channel(image, weight, mean, inverse, bias)
    return ((image - mean) * inverse * weight + (0 if bias is None else shift)).to(image.dtype)


def _norm_sums(gradient: Tensor, image: Tensor, mean: Tensor, inverse: Tensor, *_: Any) -> Any:
    axes = _but_channels(image)
    plain, centred = gradient.float().sum(axes), (gradient * (image - _by_channel(image, mean)[0])).sum(axes)
    return plain, centred, centred * inverse, plain.clone()


def _normalize_backward(gradient: Tensor, image: Tensor, *rest: Any) -> Tensor:
    (mean, inverse, weight, plain, centred), total = _by_channel(image, *rest[:5]), rest[5].sum()
    return ((gradient - plain / total - (image - mean) * inverse**2 * centred / total) * inverse * weight).to(
        image.dtype
    )


def install() -> None:
    torch.backends.mha.set_fastpath_enabled(False)  # one op, which hides the kernels that it launches
    for vendor in ("cudnn", "miopen"):
        for overload in ("", ".Tensor"):
            _library.impl(f"_use_{vendor}_ctc_loss{overload}", lambda *_: False, "CUDA")
    for key in ("AutogradCUDA", "CUDA"):
        _library.impl("scaled_dot_product_attention", _attention, key)
    for op, kernel in _ON_THE_CPU.items():
        _library.impl(op, kernel, "CPU")
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{op}", "Meta"):
            _library.impl(op, kernel, "Meta")


_ON_THE_CPU: dict[str, Any] = {
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "_fused_rms_norm_backward": _rms_norm_backward,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_cell_backward,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    # SyncBatchNorm's
    "batch_norm_stats": _norm_statistics,
    "batch_norm_gather_stats_with_counts": _norm_of_all_ranks,
    "batch_norm_elemt": _normalize,
    "batch_norm_backward_reduce": _norm_sums,
    "batch_norm_backward_elemt": _normalize_backward,
    "mm.dtype": lambda left, right, dtype: left.to(dtype) @ right.to(dtype),
    "bmm.dtype": lambda left, right, dtype: left.to(dtype) @ right.to(dtype),
}
