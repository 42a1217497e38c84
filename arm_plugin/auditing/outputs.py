"""Reads what a model returns for a batch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from arm_plugin.errors import UsageError
from arm_plugin.metrics.dense import NOT_FINITE, Detections

_EXPECTED = (
    "Return (B, classes) logits, (B, H, W) integer labels, (B, classes, H, W) logits, or for each "
    "image a dict of boxes (left, top, right, bottom, in pixels), scores and labels."
)


def read_outputs(output: Any, images: Tensor) -> tuple[str, list[Any]]:
    """The task, and for each image its probabilities, label map or detections, on the CPU."""
    if isinstance(output, Mapping) and "pred_boxes" not in output:
        output = output.get("logits", output.get("out", output))  # transformers, torchvision
    if isinstance(output, list | tuple) and output and all(map(_is_label_map, output)):
        output = torch.stack([torch.as_tensor(each) for each in output])
    task, results = "", []
    if isinstance(output, list | tuple):
        task, results = "detection", [_detections(each) for each in output]
    elif isinstance(output, Tensor | np.ndarray):
        task, results = _from_tensor(torch.as_tensor(output), list(images.shape[2:]))
    if not task or len(results) != len(images):
        found = tuple(output.shape) if hasattr(output, "shape") else type(output).__name__
        raise UsageError(f"The model returned {found} for {len(images)} images. {_EXPECTED}")
    return task, results


def check_box_format(found: Detections) -> None:
    boxes = found.boxes
    if len(boxes) and (0 < boxes.max() <= 1 or (boxes[:, 2:] < boxes[:, :2]).any()):
        raise UsageError(f"The model's boxes are not corners in pixels. {_EXPECTED}")


def _is_label_map(item: Any) -> bool:
    is_array = isinstance(item, Tensor | np.ndarray) and item.ndim == 2
    return is_array and not torch.as_tensor(item).is_floating_point()


def _from_tensor(output: Tensor, size: list[int]) -> tuple[str, list[Any]]:
    if output.dim() == 4 and output.shape[2:] == (1, 1) and size != [1, 1]:
        output = output.flatten(1)
    if output.dim() == 4 and list(output.shape[1:3]) == size != list(output.shape[2:]):
        output = output.movedim(3, 1)
    if output.dim() == 2 and output.shape[1] > 1:
        rounding = max(torch.finfo(output.dtype).eps, 1e-5) if output.is_floating_point() else 1e-5
        scores = output.cpu().double()
        are_probabilities = (scores >= 0).all(1) & ((scores.sum(1) - 1).abs() < rounding)
        return "classification", list(scores.where(are_probabilities[:, None], scores.softmax(1)))
    if output.dim() == 4 and output.shape[1] > 1 and output.is_floating_point():
        if list(output.shape[2:]) != size:
            output = F.interpolate(output.float(), size, mode="bilinear")
        best, labels = output.max(1)
        return "segmentation", list(labels.masked_fill(~best.isfinite(), NOT_FINITE).cpu())
    if output.dim() in (3, 4) and not output.is_floating_point():
        labels = output.flatten(0, -3)[:, None].cpu().double()
        return "segmentation", list(F.interpolate(labels, size, mode="nearest-exact")[:, 0].long())
    return "", []


def _detections(item: Any) -> Detections:
    if not isinstance(item, Mapping) or not item.keys() >= set(Detections._fields):
        raise UsageError(f"The model returned a list of {type(item).__name__}. {_EXPECTED}")
    try:
        boxes, scores, labels = (torch.as_tensor(item[key]).cpu() for key in Detections._fields)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The model's boxes, scores and labels must be numbers ({error})."
        ) from error
    if boxes.numel() != 4 * scores.numel() or scores.numel() != labels.numel():
        raise UsageError(f"The model's boxes, scores and labels differ in number. {_EXPECTED}")
    return Detections(
        boxes.float().reshape(-1, 4), scores.float().flatten(), labels.long().flatten()
    )
