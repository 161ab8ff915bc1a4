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


def install() -> None:
    for key in ("AutogradCUDA", "CUDA"):
        _library.impl("scaled_dot_product_attention", _attention, key)
    for op, kernel in _ON_THE_CPU.items():
        _library.impl(op, kernel, "CPU")


_ON_THE_CPU: dict[str, Any] = {
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "_fused_rms_norm_backward": _rms_norm_backward,
}
