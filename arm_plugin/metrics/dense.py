"""Agreement between what a detector or a segmenter says of two views."""

from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_area, box_iou

NOT_FINITE = -(1 << 62)  # the label of a pixel whose logits are not finite


class Detections(NamedTuple):
    boxes: Tensor  # (n, 4): left, top, right, bottom, in pixels
    scores: Tensor
    labels: Tensor
    masks: Tensor | None = None  # (n, H, W)


class BoxAgreement(NamedTuple):
    """One entry for each confident detection in the overlap, of either view."""

    matched: Tensor  # it has a counterpart at IoU > 0.9
    jitter: Tensor  # mean distance of its edges from its counterpart's; NaN below IoU 0.5
    score_change: Tensor  # likewise


def compare_boxes(
    first: Detections,
    second: Detections,
    shift: tuple[float, float],
    size: list[int],
    confident: float,
) -> BoxAgreement:
    """`second` comes from a view of `size` whose content lies `shift` further down and right."""
    move = torch.tensor([shift[1], shift[0]] * 2, dtype=torch.float32)
    low, high = (-move).clamp_min(0), torch.tensor(size[::-1] * 2) - move.clamp_min(0)
    views = [first, second._replace(boxes=second.boxes - move)]
    # A box that one view's border cuts must be cut alike in the other.
    clipped = [view.boxes.clamp(low, high) for view in views]
    parts = []
    for own, other in ((0, 1), (1, 0)):
        visible = box_area(views[own].boxes.clamp(low - move.abs(), high + move.abs()))
        inside = (box_area(clipped[own]) >= visible / 2) & (visible > 0)
        counted = (views[own].scores >= confident) & inside
        boxes, scores = clipped[own][counted], views[own].scores[counted]
        same = views[own].labels[counted, None] == views[other].labels
        overlaps = box_iou(boxes, clipped[other]).nan_to_num(0) * same
        # The last column stands for "no counterpart".
        best, index = torch.cat([overlaps, torch.full((len(boxes), 1), 0.5)], 1).max(1)
        their_boxes = torch.cat([clipped[other], torch.full((1, 4), torch.nan)])[index]
        their_scores = torch.cat([views[other].scores, torch.tensor([torch.nan])])[index]
        parts.append(
            (best > 0.9, (boxes - their_boxes).abs().mean(1), (scores - their_scores).abs())
        )
    return BoxAgreement(*map(torch.cat, zip(*parts, strict=True)))


def same_pixels(first: Tensor, second: Tensor, shift: tuple[float, float]) -> Tensor:
    """Where two (H, W) label maps agree in their overlap."""
    for axis, move in enumerate(map(round, shift)):
        length = max(first.shape[axis] - abs(move), 0)
        first = first.narrow(axis, min(max(-move, 0), first.shape[axis]), length)
        second = second.narrow(axis, min(max(move, 0), second.shape[axis]), length)
    return (first == second) & (first != NOT_FINITE)
