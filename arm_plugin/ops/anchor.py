"""One point of a picture that moves with its content, and the move that puts it on a grid."""

import torch
import torch.nn.functional as F
from torch import Tensor

from arm_plugin.ops.gather import gather, pad, take
from arm_plugin.ops.modes import cached_table, keeps_tables
from arm_plugin.ops.phase import best_pixel, quantised


def find_anchor(images: Tensor) -> Tensor:
    """The (B, 2) row and column of the strongest blob or corner of each (C, H, W) picture.

    No score reads beyond the picture.
    """
    if min(images.shape[2:]) < 3:
        return torch.zeros(images.shape[0], 2, dtype=torch.long, device=images.device)
    scale = _scale(images)
    planes = images.detach().float().unbind(1)
    grey = planes[0]
    for index, plane in enumerate(planes[1:]):  # unequal weights, so that hue alone shows too
        grey = grey + plane * (0.5 ** (index % 2) * 0.75)
    score = _blob_scores(grey, scale)
    # Without a fade, a feature that is just entering the picture would drag the anchor along.
    score = score * _fade(score, 1, scale)[:, None] * _fade(score, 2, scale)
    best = score.flatten(1).argmax(1)
    return torch.stack([best // score.shape[2], best % score.shape[2]], 1) + 3 * scale // 2


def circular_phase(images: Tensor, stride: int, frames: bool = False) -> Tensor:
    """The (B, 2) pixel that a roll must bring to the corner, to put the anchor on the grid.

    The picture counts as a torus here, so the anchor follows every circular shift. Its seam, where
    opposite edges meet, is taken to be the sharpest line across it, and holds no anchor: a blob
    there would move with the frame of a crop, and not with the scene.

    The pixel lies within half a `stride` of the corner or, with `frames`, of the seam. All circular
    shifts of a picture are then rolled into the very same one.
    """
    return _phase_and_seams(images, stride, frames)[0]


def anchored_picture(images: Tensor, stride: int, margin: list[int]) -> Tensor:
    """Roll each picture by its `circular_phase`, snap its seams, and add a circular `margin`.

    Between two crops of a scene, the seam is all that moves, and a network sees it as a sharp
    edge. So it goes to the middle of the four lines of the grid that hold it, which repeat their
    neighbours. Only a seam that is an eighth sharper than any other line moves: a thin line in
    the picture has two like edges, and must stay.
    """
    phase, lines, steps = _phase_and_seams(images, stride, False)
    if stride % 4 != 0 or _scale(images) < 8:
        return pad(images, phase, margin, "circular")
    sharpest, second = torch.stack(steps, 1).unbind(2)
    half = (8 * sharpest).sub(second, alpha=9).clamp(0, 2)  # 0 leaves the seam alone
    block = (torch.cat(lines, 1) - phase) // 4
    middle = phase.add(block, alpha=4) + 2
    sources: list[Tensor] = []
    for axis in range(2):
        side = images.shape[2 + axis]
        places = torch.arange(-margin[axis] - 2, side + margin[axis] - 2, device=images.device)
        after = places.sub(block[:, axis, None], alpha=4) % side  # counted from the middle
        after = after.clamp(half[:, axis, None], side - 1 - half[:, axis, None])
        sources.append((after + middle[:, axis, None]) % side)
    return take(images, sources[0], sources[1])


def _phase_and_seams(
    images: Tensor, stride: int, frames: bool
) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    """Also, for each axis, the (B, 1) line before a seam and the (B, 2) sharpest steps."""
    scale, channels = _scale(images), quantised(images)
    grey = channels[:, 0]
    for index in range(1, min(images.shape[1], 64)):  # more could overflow
        grey = grey.add(channels[:, index], alpha=1 + index % 2)
    size, grey = grey.shape[1:], _wrap(_wrap(grey, 1, 3 * scale - 1), 2, 3 * scale - 1)
    joins: list[Tensor] = []  # False where a seam lies between a line and the next
    lines: list[Tensor] = []
    sharpest: list[Tensor] = []
    for dim in (1, 2):
        steps = _step(grey[:, : size[0] + 2 - dim, : size[1] + dim - 1], 1, dim)
        steps = steps.abs().sum(3 - dim, dtype=torch.long)  # which is exact
        values, places = steps.topk(min(2, steps.shape[1]))
        joins.append(steps < values[:, :1])
        lines.append(places[:, :1])
        sharpest.append(values)
    # A score's place is the first pixel that it reads, which lies `centre` before its blob.
    score, centre = _blob_scores(grey.float(), scale), 3 * scale // 2
    ramp = _ramp_for(images, scale)
    score = score * _seam_fade(joins[0], ramp, scale)[:, :, None]
    anchor = best_pixel(score * _seam_fade(joins[1], ramp, scale)[:, None], channels)
    lead = (stride - 1) // 2
    if not frames:
        return (anchor + (centre + lead)) % stride - lead, lines, sharpest
    ahead = torch.stack([_next_seam(joins[axis], anchor[:, axis] + centre) for axis in (0, 1)], 1)
    return anchor + centre + (ahead + lead) // stride * stride, lines, sharpest


def _scale(images: Tensor) -> int:
    scale = 8
    while scale > 1 and 16 * scale > min(images.shape[2], images.shape[3]):
        scale = scale // 2
    return scale


def _blob_scores(grey: Tensor, scale: int) -> Tensor:
    """The determinant of the Hessian of (B, H, W), which is 0 along a straight edge.

    Each score reads a square of 3 × `scale` pixels, by the same additions wherever that lies.
    """
    width = 1
    while width < scale:  # box sums of `scale` pixels, by doubling
        grey = grey[:, width:] + grey[:, :-width]
        grey = grey[:, :, width:] + grey[:, :, :-width]
        width *= 2
    down, across = _step(grey, scale, 1), _step(grey, scale, 2)
    rows = _step(down, scale, 1)[:, :, scale:-scale]
    columns = _step(across, scale, 2)[:, scale:-scale]
    mixed = _step(_step(grey, 2 * scale, 1), 2 * scale, 2)
    return (rows * columns).sub(mixed * mixed, alpha=1 / 16).abs()


def _wrap(values: Tensor, dim: int, extra: int) -> Tensor:
    side = values.shape[dim]
    return torch.cat([values] * (1 + extra // side) + [values.narrow(dim, 0, extra % side)], dim)


def _ramp_for(images: Tensor, scale: int) -> Tensor:
    if not torch.jit.is_scripting():  # noqa: SIM102 (TorchScript skips only this exact test)
        if keeps_tables(images):
            return _cached_ramp(scale, images.device)
    return _ramp(scale, images.device)


def _ramp(scale: int, device: torch.device) -> Tensor:
    """0 where a score reads across a seam, and rising to 1 on both sides."""
    step = 3 / (9 * scale - 1)
    places = torch.arange(-1.5, 1.5 + step / 2, step, dtype=torch.float32, device=device)
    return F.softshrink(places, 0.5).abs() ** 0.25


_cached_ramp = cached_table(_ramp)


def _seam_fade(joins: Tensor, ramp: Tensor, scale: int) -> Tensor:
    """For each score's place, the least that the `ramp` around it has at a seam."""
    side, length = joins.shape[1], ramp.shape[0]
    start = (-3 * scale - 1) % side
    around = _wrap(joins, 1, start + length)[:, start : start + side + length - 1]
    return torch.maximum(around.unfold(1, length, 1), ramp).amin(2)


def _next_seam(joins: Tensor, start: Tensor) -> Tensor:
    """How far from `start`, going round, the first line after a seam is."""
    side = joins.shape[1]
    distance = (torch.arange(1, side + 1, device=joins.device) - start[:, None]) % side
    return distance.masked_fill(joins, side).amin(1)


def _step(values: Tensor, distance: int, dim: int) -> Tensor:
    length = values.shape[dim] - distance
    return values.narrow(dim, distance, length) - values.narrow(dim, 0, length)


def _fade(score: Tensor, dim: int, scale: int) -> Tensor:
    """1 in the middle, where equal scores then go to the first, in every crop alike."""
    inward = torch.arange(score.shape[dim], device=score.device) + 0.5
    return (torch.minimum(inward, inward.flip(0)) / (3 * scale)).clamp(max=1) ** 0.25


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
