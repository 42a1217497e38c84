"""The shifted gather, and its backward pass without atomic additions."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from arm_plugin.ops.gpu import launch, refuse_second_derivative, tile


@triton.jit
def source_of(place: tl.tensor, side: tl.tensor, BORDER: tl.constexpr) -> tl.tensor:
    if BORDER == "circular":
        source = (place % side + side) % side  # Triton's remainder keeps the sign, as C's does
    else:
        source = tl.minimum(tl.maximum(place, 0), side - 1)
    return source


@triton.jit
def _gather(
    x: tl.tensor,
    offset: tl.tensor,
    out: tl.tensor,
    count: int,
    channels: int,
    height: int,
    width: int,
    rows: int,
    columns: int,
    top: int,
    left: int,
    step: int,
    sample_stride: int,
    channel_stride: int,
    row_stride: int,
    column_stride: int,
    BORDER: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    pixel = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)
    live = pixel < count
    sample = pixel // (rows * columns)
    row = top + pixel // columns % rows * step
    column = left + pixel % columns * step
    if offset is not None:
        row += tl.load(offset + 2 * sample, live, 0)
        column += tl.load(offset + 2 * sample + 1, live, 0)
    source_row, source_column = source_of(row, height, BORDER), source_of(column, width, BORDER)
    inside = live
    if BORDER == "zeros":
        inside = live & (source_row == row) & (source_column == column)
    source = x + sample * sample_stride + source_row * row_stride + source_column * column_stride
    for first in range(0, channels, CHANNELS):
        channel = (first + tl.arange(0, CHANNELS)).to(tl.int64)[None, :]
        real = channel < channels
        values = tl.load(source[:, None] + channel * channel_stride, inside[:, None] & real, 0.0)
        tl.store(out + pixel[:, None] * channels + channel, values, live[:, None] & real)


@triton.jit
def _readers(
    source: tl.tensor, side: tl.tensor, low: tl.tensor, high: tl.tensor, BORDER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The places from `low` to `high` that read `source`: the first, their number, their gap."""
    if BORDER == "circular":
        first = low + source_of(source - low, side, BORDER)
        last = high
        gap = side
    elif BORDER == "replicate":
        first = tl.where(source == 0, low, tl.maximum(source, low))
        last = tl.where(source == side - 1, high, tl.minimum(source, high))
        gap = 1
    else:
        first = tl.maximum(source, low)
        last = tl.minimum(source, high)
        gap = 1
    return first, tl.where(last >= first, (last - first) // gap + 1, 0), gap


@triton.jit
def _gather_backward(
    grad: tl.tensor,
    offset: tl.tensor,
    out: tl.tensor,
    count: int,
    channels: int,
    height: int,
    width: int,
    rows: int,
    columns: int,
    top: int,
    left: int,
    step: int,
    BORDER: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    pixel = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)
    live = pixel < count
    sample = pixel // (height * width)
    first_row, first_column = top + 0 * pixel, left + 0 * pixel
    if offset is not None:
        first_row += tl.load(offset + 2 * sample, live, 0)
        first_column += tl.load(offset + 2 * sample + 1, live, 0)
    last_row, last_column = first_row + (rows - 1) * step, first_column + (columns - 1) * step
    row, downs, down = _readers(pixel // width % height, height, first_row, last_row, BORDER)
    column, acrosses, across = _readers(pixel % width, width, first_column, last_column, BORDER)
    downs, acrosses = tl.where(live, downs, 0), tl.where(live, acrosses, 0)
    for first in range(0, channels, CHANNELS):
        channel = (first + tl.arange(0, CHANNELS))[None, :]
        real = channel < channels
        total = tl.zeros((PIXELS, CHANNELS), tl.float32)
        for i in range(tl.max(downs)):
            for j in range(tl.max(acrosses)):
                below, beside = row + i * down - first_row, column + j * across - first_column
                reads = (i < downs) & (j < acrosses) & (below % step == 0) & (beside % step == 0)
                reader = (sample * rows + below // step) * columns + beside // step
                place = grad + reader[:, None] * channels + channel
                total += tl.load(place, reads[:, None] & real, 0.0).to(tl.float32)
        tl.store(out + pixel[:, None] * channels + channel, total, live[:, None] & real)


def scatter(
    grad: Tensor, offset: Tensor | None, shape: Any, start: list[int], step: int, border: str
) -> Tensor:
    """The gradient of a map of `shape`, from that of the (B, C, rows, columns) gathered from it."""
    batch, channels, height, width = shape
    out, count = grad.new_empty(batch, height, width, channels), batch * height * width
    block = tile(channels)
    launch(
        _gather_backward,
        triton.cdiv(count, block["PIXELS"]),
        *(grad.permute(0, 2, 3, 1).contiguous(), offset, out),
        *(count, channels, height, width, *grad.shape[2:], *start, step),
        BORDER=border,
        **block,
    )
    return out.permute(0, 3, 1, 2)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        offset: Tensor | None,
        start: list[int],
        size: list[int],
        step: int,
        border: str,
    ) -> Tensor:
        ctx.save_for_backward(offset)
        ctx.grid = (x.shape, start, step, border)
        batch, channels = x.shape[:2]
        shape, layout = (batch, channels, *size), torch.channels_last
        out = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)
        count, block = batch * size[0] * size[1], tile(channels)
        launch(
            _gather,
            triton.cdiv(count, block["PIXELS"]),
            *(x, offset, out),
            *(count, *x.shape[1:], *size, *start, step, *x.stride()),
            BORDER=border,
            **block,
        )
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        return scatter(grad, ctx.saved_tensors[0], *ctx.grid), None, None, None, None, None


def gather(
    x: Tensor, offset: Tensor | None, start: list[int], size: list[int], step: int, border: str
) -> Tensor:
    offset = None if offset is None else offset.expand(len(x), 2).contiguous()
    return _Gather.apply(x, offset, start, size, step, border)
