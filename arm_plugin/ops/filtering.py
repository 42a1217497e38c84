"""Filtering of channels-last maps, with one kernel per position or per channel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from arm_plugin.ops.gather import pad
from arm_plugin.ops.modes import triton_ops, uses_triton


def filter_per_position(x: Tensor, weights: Tensor, size: int, border: str) -> Tensor:
    """Correlate (B, H, W, C) with (B, H, W, size²) kernels that all channels share."""
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this exact test)
        if uses_triton(x):
            return triton_ops("filtering").filter_per_position(x, weights, size, border)
    padded = pad(x.permute(0, 3, 1, 2), None, [size // 2, size // 2], border).permute(0, 2, 3, 1)
    weights = weights.to(x.dtype)
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this exact test)
        if torch.is_grad_enabled() and not torch.jit.is_tracing():
            return _WeightedTaps.apply(padded, weights, size)
    return _weighted_taps(padded, weights, size)


def filter_per_channel(x: Tensor, kernels: Tensor, border: str) -> Tensor:
    """Correlate (B, H, W, C) with (C, k, k) kernels, or with one (1, k, k) kernel."""
    channels, radius = x.shape[-1], kernels.shape[-1] // 2
    padded = pad(x.permute(0, 3, 1, 2), None, [radius, radius], border)
    weight = kernels[:, None].expand(channels, -1, -1, -1)
    return F.conv2d(padded, weight, groups=channels).permute(0, 2, 3, 1)


def _tap(padded: Tensor, tap: int, size: int) -> Tensor:
    rows = padded.narrow(1, tap // size, padded.shape[1] - size + 1)
    return rows.narrow(2, tap % size, padded.shape[2] - size + 1)


def _weighted_taps(padded: Tensor, weights: Tensor, size: int) -> Tensor:
    out = _tap(padded, 0, size) * weights[..., :1]
    for tap in range(1, size * size):
        out.addcmul_(_tap(padded, tap, size), weights[..., tap : tap + 1])
    return out


class _WeightedTaps(torch.autograd.Function):
    """Autograd would allocate a zeroed map for every tap; this backward fills a single one."""

    generate_vmap_rule = True

    @staticmethod
    def forward(padded: Tensor, weights: Tensor, size: int) -> Tensor:
        return _weighted_taps(padded, weights, size)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        padded, weights, ctx.size = inputs
        ctx.save_for_backward(padded, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        padded, weights = ctx.saved_tensors
        grad_padded = grad.new_zeros(padded.shape)
        grad_weights = []
        for tap in range(ctx.size**2):
            _tap(grad_padded, tap, ctx.size).addcmul_(grad, weights[..., tap : tap + 1])
            grad_weights.append((grad * _tap(padded, tap, ctx.size)).sum(-1))
        return grad_padded, torch.stack(grad_weights, -1), None
