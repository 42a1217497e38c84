"""One point of a picture that moves with its content, and the move that puts it on a grid."""

import torch
from torch import Tensor

from arm_plugin.ops.gather import gather

_LARGEST_SCALE = 8
_RIM_PER_SCALE = 3


def find_anchor(images: Tensor) -> Tensor:
    """The (B, 2) row and column of the strongest blob or corner of each (C, H, W) picture.

    The score is the determinant of the Hessian, which is 0 along a straight edge. Each score
    comes from the same additions wherever it lies, and none reads beyond the picture.
    """
    side, scale = min(images.shape[2:]), _LARGEST_SCALE
    if side < 3:
        return torch.zeros(images.shape[0], 2, dtype=torch.long, device=images.device)
    while scale > 1 and 16 * scale > side:
        scale //= 2
    planes = images.detach().float().unbind(1)
    grey = planes[0]
    for index, plane in enumerate(planes[1:]):  # unequal weights, so that hue alone shows too
        grey = grey + plane * 0.5 ** (index % 2) * 0.75
    width = 1
    while width < scale:  # box sums of `scale` pixels, by doubling
        grey = grey[:, width:] + grey[:, :-width]
        grey = grey[:, :, width:] + grey[:, :, :-width]
        width *= 2

    down, across = _step(grey, scale, 1), _step(grey, scale, 2)
    rows = _step(down, scale, 1)[:, :, scale:-scale]
    columns = _step(across, scale, 2)[:, scale:-scale]
    mixed = _step(_step(grey, 2 * scale, 1), 2 * scale, 2) / 4
    score = (rows * columns - mixed * mixed).abs()
    # Without a fade, a feature that is just entering the picture would drag the anchor along.
    score = score * _fade(score, 1, scale)[:, None] * _fade(score, 2, scale)
    best = score.flatten(1).argmax(1)
    return torch.stack([best // score.shape[2], best % score.shape[2]], 1) + 3 * scale // 2


def _step(values: Tensor, distance: int, dim: int) -> Tensor:
    length = values.shape[dim] - distance
    return values.narrow(dim, distance, length) - values.narrow(dim, 0, length)


def _fade(score: Tensor, dim: int, scale: int) -> Tensor:
    """1 in the middle, where equal scores then go to the first, in every crop alike."""
    inward = torch.arange(score.shape[dim], device=score.device) + 0.5
    return (torch.minimum(inward, inward.flip(0)) / (_RIM_PER_SCALE * scale)).clamp(max=1) ** 0.25


def spread(images: Tensor, move: Tensor, size: list[int]) -> Tensor:
    """Put each picture at its (B, 2) `move` on a canvas of `size`, and repeat its edges."""
    canvas = gather(images, -move, [0, 0], size, 1, "replicate")
    return canvas.contiguous() if images.is_contiguous() else canvas  # a model may rely on it


def place(images: Tensor, move: Tensor, step: int) -> tuple[Tensor, Tensor]:
    """Move each picture down and right by its (B, 2) `move`, within its own frame.

    Its edges are trimmed to multiples of `step`, and their mean colour fills the gap. Two crops of
    a scene that are moved onto each other then mostly give the very same result. Returns that,
    and the (B, 2, 2) first and last row and column that hold the picture.
    """
    size = list(images.shape[2:])
    first = ((move + step - 1) // step * step).clamp(min=0)
    spare = int(step > 1)  # both edges then jump at the same moves
    ends = [
        ((move[:, axis] + size[axis] - spare) // step * step).clamp(max=size[axis])
        for axis in range(2)
    ]
    kept = torch.stack([first, torch.stack(ends, 1) - 1], 1)
    rows, columns = (torch.arange(side, device=images.device) for side in size)
    rows = (rows >= kept[:, 0, :1]) & (rows <= kept[:, 1, :1])
    columns = (columns >= kept[:, 0, 1:]) & (columns <= kept[:, 1, 1:])

    canvas = spread(images, move, size)
    rim = _edge_sums(canvas, kept[..., 0], columns) + _edge_sums(canvas.mT, kept[..., 1], rows)
    colour = rim / (2 * (rows.sum(1) + columns.sum(1)))[:, None]
    inside = rows[:, None, :, None] & columns[:, None, None, :]
    return torch.where(inside, canvas, colour.to(images.dtype)[..., None, None]), kept


def _edge_sums(canvas: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """(B, C) sums along (B, 2) `rows`, over the columns of a (B, W) mask."""
    index = rows[:, None, :, None].expand(-1, canvas.shape[1], -1, canvas.shape[3])
    edges = canvas.gather(2, index).masked_fill(~columns[:, None, None], 0)
    return edges.sum([2, 3], dtype=torch.promote_types(canvas.dtype, torch.float32))
