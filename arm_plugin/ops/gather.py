"""Padding, per-sample shifting and subsampling in one pass over a channels-last map."""

from itertools import product
from typing import Any, Optional

import torch
from torch import Tensor

from arm_plugin.ops.modes import is_eager, triton_ops, uses_triton


def gather(
    x: Tensor, offset: Optional[Tensor], start: list[int], size: list[int], step: int, border: str
) -> Tensor:
    """Read a grid from each map: ``out[b, :, i, j] = x[b, :, start + offset[b] + step * (i, j)]``.

    Args:
        x: (B, C, H, W), in any memory format.
        offset: (B, 2) integer rows and columns, or None for zeros.
        start: First row and column; negative values pad.
        size: Rows and columns of the result, which is channels last in memory.
        step: Distance between the positions read.
        border: What lies outside the map: "circular", "replicate", "reflect" or "zeros".
    """
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this exact test)
        if uses_triton(x) and border != "reflect":
            return triton_ops("gather").gather(x, offset, start, size, step, border)
    batch, channels, height, width = x.shape
    rows = torch.arange(start[0], start[0] + step * size[0], step, device=x.device)[None]
    columns = torch.arange(start[1], start[1] + step * size[1], step, device=x.device)[None]
    if offset is not None:
        rows, columns = rows + offset[:, :1], columns + offset[:, 1:]  # (B, size)
    if border == "circular":
        source_rows, source_columns = rows % height, columns % width
    elif border == "reflect":
        source_rows, source_columns = _reflected(rows, height), _reflected(columns, width)
    else:
        source_rows, source_columns = rows.clamp(0, height - 1), columns.clamp(0, width - 1)

    first_row = torch.arange(batch, device=x.device)[:, None] * height
    index = ((first_row + source_rows) * width)[:, :, None] + source_columns[:, None, :]
    pixels = x.permute(0, 2, 3, 1).reshape(-1, channels).index_select(0, index.flatten())
    out = pixels.view(batch, size[0], size[1], channels)
    if border == "zeros":
        outside = (rows != source_rows)[:, :, None] | (columns != source_columns)[:, None, :]
        out = out.masked_fill(outside[..., None], 0.0)
    return out.permute(0, 3, 1, 2)


def _reflected(places: Tensor, side: int) -> Tensor:
    last = side - 1
    return last - (places % max(2 * last, 1) - last).abs()


def pad(x: Tensor, offset: Optional[Tensor], margin: list[int], border: str) -> Tensor:
    """Add `margin` rows and columns on both sides, and move the window by `offset`."""
    if not torch.jit.is_scripting():  # noqa: SIM102
        if offset is None and border == "circular" and _suits_copies(x, margin):
            return _Wrap.apply(x, margin[0], margin[1])
    size = [x.shape[2] + 2 * margin[0], x.shape[3] + 2 * margin[1]]
    return gather(x, offset, [-margin[0], -margin[1]], size, 1, border)


def roll(x: Tensor, shift: Tensor) -> Tensor:
    """`torch.roll` over rows and columns, with a (B, 2) shift of its own for each sample."""
    return pad(x, -shift, [0, 0], "circular")


def _suits_copies(x: Tensor, margin: list[int]) -> bool:
    wraps_once = is_eager() and 0 < margin[0] <= x.shape[2] and 0 < margin[1] <= x.shape[3]
    return wraps_once and not uses_triton(x)


class _Wrap(torch.autograd.Function):
    """Circular padding by five copies, which need no index and, going back, no scatter."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: int, columns: int) -> Tensor:
        ctx.margin = rows, columns
        shape = (*x.shape[:2], x.shape[2] + 2 * rows, x.shape[3] + 2 * columns)
        out = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
        middle = out[:, :, rows:-rows]
        middle[..., columns:-columns] = x
        middle[..., :columns], middle[..., -columns:] = x[..., -columns:], x[..., :columns]
        out[:, :, :rows], out[:, :, -rows:] = middle[:, :, -rows:], middle[:, :, :rows]
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        rows, columns = ctx.margin
        out = grad[:, :, rows:-rows, columns:-columns].clone()
        across = _pieces(columns)
        for (from_rows, to_rows), (from_columns, to_columns) in product(_pieces(rows), across):
            if (to_rows, to_columns) != (slice(None),) * 2:
                out[:, :, to_rows, to_columns].add_(grad[:, :, from_rows, from_columns])
        return out, None, None


def _pieces(margin: int) -> list[tuple[slice, slice]]:
    """The three stretches of a padded side, each with the stretch that it was copied from."""
    first, last = slice(margin), slice(-margin, None)
    return [(first, last), (slice(margin, -margin), slice(None)), (last, first)]
