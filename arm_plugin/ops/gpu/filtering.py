"""ARM's filter in one pass, with no padded copy."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from arm_plugin.ops.gpu import launch, refuse_second_derivative, tile
from arm_plugin.ops.gpu.gather import scatter, source_of


@triton.jit
def _neighbour(
    pixel: tl.tensor,
    tap: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    SIZE: tl.constexpr,
    BORDER: tl.constexpr,
) -> tl.tensor:
    row = source_of(pixel // width % height + tap // SIZE - SIZE // 2, height, BORDER)
    column = source_of(pixel % width + tap % SIZE - SIZE // 2, width, BORDER)
    return (pixel // (height * width) * height + row) * width + column


@triton.jit
def _filter(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    count: int,
    height: int,
    width: int,
    channels: int,
    SIZE: tl.constexpr,
    BORDER: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    pixel = (tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS))[:, None]
    for first in range(0, channels, CHANNELS):
        channel = (first + tl.arange(0, CHANNELS))[None, :]
        live = (pixel < count) & (channel < channels)
        total = tl.zeros((PIXELS, CHANNELS), tl.float32)
        for tap in range(SIZE * SIZE):
            source = _neighbour(pixel, tap, height, width, SIZE, BORDER)
            weight = tl.load(weights + pixel * SIZE * SIZE + tap, pixel < count, 0.0)
            values = tl.load(x + source * channels + channel, live, 0.0)
            total += weight.to(tl.float32) * values.to(tl.float32)
        tl.store(out + pixel * channels + channel, total, live)


@triton.jit
def _weights_backward(
    x: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    count: int,
    height: int,
    width: int,
    channels: int,
    SIZE: tl.constexpr,
    BORDER: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    pixel = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)
    for tap in range(SIZE * SIZE):
        source = _neighbour(pixel, tap, height, width, SIZE, BORDER)
        total = tl.zeros((PIXELS, CHANNELS), tl.float32)
        for first in range(0, channels, CHANNELS):
            channel = (first + tl.arange(0, CHANNELS))[None, :]
            live = (pixel[:, None] < count) & (channel < channels)
            values = tl.load(x + source[:, None] * channels + channel, live, 0.0)
            slopes = tl.load(grad + pixel[:, None] * channels + channel, live, 0.0)
            total += values.to(tl.float32) * slopes.to(tl.float32)
        tl.store(out + pixel * SIZE * SIZE + tap, tl.sum(total, 1), pixel < count)


@triton.jit
def _padded_backward(
    grad: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    count: int,
    height: int,
    width: int,
    channels: int,
    SIZE: tl.constexpr,
    BORDER: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """`count` is that of the padded map's pixels, each of which gathers from its readers."""
    pixel = (tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS))[:, None]
    rows, columns = height + SIZE - 1, width + SIZE - 1
    for first in range(0, channels, CHANNELS):
        channel = (first + tl.arange(0, CHANNELS))[None, :]
        total = tl.zeros((PIXELS, CHANNELS), tl.float32)
        for tap in range(SIZE * SIZE):
            row, column = pixel // columns % rows - tap // SIZE, pixel % columns - tap % SIZE
            reads = (pixel < count) & (row >= 0) & (row < height) & (column >= 0) & (column < width)
            reader = (pixel // (rows * columns) * height + row) * width + column
            weight = tl.load(weights + reader * SIZE * SIZE + tap, reads, 0.0)
            slopes = tl.load(grad + reader * channels + channel, reads & (channel < channels), 0.0)
            total += weight.to(tl.float32) * slopes.to(tl.float32)
        tl.store(out + pixel * channels + channel, total, (pixel < count) & (channel < channels))


def _run(kernel: Any, maps: Tensor, other: Tensor, out: Tensor, size: int, border: str) -> Tensor:
    count, block = out.shape[:3].numel(), tile(maps.shape[3])
    programs = triton.cdiv(count, block["PIXELS"])
    launch(
        kernel,
        programs,
        maps,
        other,
        out,
        count,
        *maps.shape[1:],
        SIZE=size,
        BORDER=border,
        **block,
    )
    return out


class _Filter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, size: int, border: str) -> Tensor:
        ctx.save_for_backward(x, weights)
        ctx.kernel = (size, border)
        return _run(_filter, x, weights, torch.empty_like(x), size, border)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        (x, weights), (size, border), grad = ctx.saved_tensors, ctx.kernel, grad.contiguous()
        batch, height, width, channels = x.shape
        padded = x.new_empty(batch, height + size - 1, width + size - 1, channels)
        padded = _run(_padded_backward, grad, weights, padded, size, border).permute(0, 3, 1, 2)
        shape, start = (batch, channels, height, width), [-(size // 2)] * 2
        grad_x = scatter(padded, None, shape, start, 1, border).permute(0, 2, 3, 1)
        grad_weights = _run(_weights_backward, x, grad, torch.empty_like(weights), size, border)
        return grad_x, grad_weights, None, None


def filter_per_position(x: Tensor, weights: Tensor, size: int, border: str) -> Tensor:
    return _Filter.apply(x.contiguous(), weights.contiguous(), size, border)
